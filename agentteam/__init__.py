"""Make agent CLIs work as one sandboxed team."""
