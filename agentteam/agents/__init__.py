"""One adapter for each kind of agent that is a program."""

from agentteam.agents.adapter import Adapter
from agentteam.agents.claude import Claude
from agentteam.agents.codex import Codex
from agentteam.agents.command import AnyCommand
from agentteam.agents.gemini import Gemini
from agentteam.config import AgentConfig

_ADAPTERS: dict[str, Adapter] = {
    "claude": Claude(),
    "codex": Codex(),
    "gemini": Gemini(),
    "command": AnyCommand(),
}


def adapter_for(agent: AgentConfig) -> Adapter:
    """For every kind but `api`, which is no program."""
    return _ADAPTERS[agent.kind]
