"""Sandboxes. A back end wraps a command, and only `launcher` starts one."""

from agentteam.sandboxes.backend import Sandbox
from agentteam.sandboxes.interpreter import python, python_access

__all__ = ["Sandbox", "python", "python_access"]
