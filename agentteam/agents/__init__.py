"""Everything that can take a step, behind one interface: `Agent` in `base.py`."""

from pkgutil import resolve_name

from agentteam.agents.base import Agent
from agentteam.agents.cli import Cli
from agentteam.agents.events import Event, json_record

# A new kind of agent is one module and one line here. The configuration's kinds and built-in agents, `setup`,
# `doctor`, the default team of `ask`, rehearsals and the screen all follow from this list.
_REGISTRY = (
    "agentteam.agents.claude:Claude",
    "agentteam.agents.codex:Codex",
    "agentteam.agents.gemini:Gemini",
    "agentteam.agents.command:CommandAgent",
    "agentteam.agents.acp_agent:AcpAgent",
    "agentteam.agents.api_agent:ApiAgent",
)
KINDS: dict[str, type[Agent]] = {kind.name: kind for kind in map(resolve_name, _REGISTRY)}
CLIS: dict[str, type[Cli]] = {name: kind for name, kind in KINDS.items() if issubclass(kind, Cli)}
_REPEATS = tuple(prefix for cli in CLIS.values() for prefix in cli.reader.repeats)


def parse(line: str) -> list[Event]:
    """Parse one line of any agent's transcript. A line that no kind of agent knows is plain text.

    Every kind is tried, since a stored step has its agent's name but not its kind.
    """
    if line.startswith(_REPEATS):
        return []
    if record := json_record(line):
        for kind in KINDS.values():
            if (events := kind.parse(record)) is not None:
                return [event for event in events if event.kind != "status"]
    return [Event("text", line)]
