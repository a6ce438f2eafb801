"""A front end for other agents: a Model Context Protocol server, and its registration in the CLIs.

The caller is a model that may have read hostile text, so no argument reaches a limit, a sandbox or the user's files.
"""
