"""YAML in; validated, frozen objects out."""
