"""The user's files on their way into a step, and an agent's files on their way out."""

from agentteam.inputs.checkouts import apply, differs
from agentteam.inputs.collection import collect, mask, read
from agentteam.inputs.disk import place, remove, settle
from agentteam.inputs.versions import delivered, freeze, keep, stage, text

__all__ = [
    "apply",
    "collect",
    "delivered",
    "differs",
    "freeze",
    "keep",
    "mask",
    "place",
    "read",
    "remove",
    "settle",
    "stage",
    "text",
]
