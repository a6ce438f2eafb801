"""Putting one question to a team. The command line, the MCP server, the `llm` plugin and Python all ask this way."""
