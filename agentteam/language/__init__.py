"""The workflow language: reads a YAML file, checks it, and turns it into frozen objects that the engine runs."""
