"""Make agent CLIs work as one sandboxed team."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from agentteam.consortium import create_consortium
    from agentteam.core.errors import UsageError
    from agentteam.runs.api import arun, load, run
    from agentteam.runs.document import Run

__all__ = ["Run", "UsageError", "arun", "create_consortium", "load", "run"]
_HOMES = {"Run": "runs.document", "UsageError": "core.errors", "create_consortium": "consortium"}


def __getattr__(name: str) -> Any:
    """Import a public name when it is first used, so that the command line starts quickly."""
    if name not in __all__:
        raise AttributeError(f"module 'agentteam' has no attribute '{name}'")
    return getattr(import_module(f"agentteam.{_HOMES.get(name, 'runs.api')}"), name)


def __dir__() -> list[str]:
    return list(__all__)
