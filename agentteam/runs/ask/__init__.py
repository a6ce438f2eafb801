"""One question for a team. The command line, the `llm` plugin and `create_consortium` all ask this way."""
