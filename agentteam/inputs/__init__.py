"""The user's files on their way into a step, and an agent's files on their way out."""

from agentteam.inputs.files.disk import place, remove, settle
from agentteam.inputs.files.selection import Selection
from agentteam.inputs.files.trees import collect, mask, read
from agentteam.inputs.git.applying import apply
from agentteam.inputs.types import TYPES, InputType, delivered, freeze, keep, listed_name, stage, text, type_of

__all__ = [
    "TYPES",
    "InputType",
    "Selection",
    "apply",
    "collect",
    "delivered",
    "freeze",
    "keep",
    "listed_name",
    "mask",
    "place",
    "read",
    "remove",
    "settle",
    "stage",
    "text",
    "type_of",
]
