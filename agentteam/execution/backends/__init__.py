"""Sandboxes. A back end wraps a command, and only `launcher` starts one."""

from agentteam.execution.backends.base import Sandbox
from agentteam.inputs.installation import python, python_access

__all__ = ["Sandbox", "python", "python_access"]
