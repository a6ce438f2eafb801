"""The user's files on their way into a step, and an agent's files on their way out."""

from agentteam.inputs.applying import apply
from agentteam.inputs.collection import collect, mask, read
from agentteam.inputs.disk import place, remove, settle
from agentteam.inputs.selection import Selection
from agentteam.inputs.versions import delivered, freeze, keep, stage, text

__all__ = [
    "Selection",
    "apply",
    "collect",
    "delivered",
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
