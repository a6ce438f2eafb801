"""The user's files on their way into a step, and an agent's files on their way out."""

from agentteam.inputs.files.disk import place, remove, settle
from agentteam.inputs.files.trees import collect, mask, read
from agentteam.inputs.git.applying import apply
from agentteam.inputs.git.selection import Selection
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
