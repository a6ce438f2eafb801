"""A run as one web page that needs no other file and no network."""

from agentteam.views.html.page import SIGNATURE, write

__all__ = ["SIGNATURE", "write"]
