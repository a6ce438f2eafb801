"""Sandboxes. A back end wraps a command, and only `launcher` starts one."""

from agentteam.interpreter import python, python_access
from agentteam.sandboxes.backend import Sandbox

__all__ = ["Sandbox", "python", "python_access"]
