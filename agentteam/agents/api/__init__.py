"""Agents of kind `api`: one call to an OpenAI-compatible endpoint, with no tools and no process."""
