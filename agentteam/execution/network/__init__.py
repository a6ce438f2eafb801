"""The gateway: a reverse proxy between a CLI and its vendor, which holds the key and meters each request.

It is imported only when a step needs it, since aiohttp takes a while to load.
"""
