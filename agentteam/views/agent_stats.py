"""Each agent's record in live runs."""

import time
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from agentteam.config import Config
from agentteam.core.model import Member
from agentteam.core.text import dollars, duration, one_line
from agentteam.store import Store, agent_stats

_NOTE = (
    f"From each agent's last {agent_stats.WINDOW} steps in live runs; rehearsals don't count. Quality (from grades and "
    "peers' votes) and success start at 0.50. Time and cost are means per step."
)


def gather(store: Store, config: Config) -> list[dict[str, Any]]:
    """Every configured agent, and each other model that it has been asked for."""
    found = []
    for name, agent in config.agents.items():
        others = [model for model in agent_stats.models(store.database, name) if model != agent.model]
        for member in (Member(agent=name, model=model) for model in (None, *others)):
            model = member.model or agent.model
            stats = agent_stats.read(store.database, name, model)
            found.append(
                {"agent": str(member), "kind": agent.kind, "model": model}
                | {"steps": stats.steps, "failed": stats.failed, "rated": len(stats.marks)}
                | {"quality": stats.quality(), "success": stats.success, "seconds": stats.seconds}
                | {"cost_usd": stats.cost_usd, "out_of_quota_until": stats.out_until}
            )
    return found


def show(found: list[dict[str, Any]], console: Console) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    table.add_column("Agent", overflow="fold")
    for header in ("Steps", "Failed", "Rated", "Quality", "Success", "Time", "Cost"):
        table.add_column(header, justify="right", no_wrap=True)
    for each in found:
        cost = dollars(each["cost_usd"]) if each["cost_usd"] is not None else "unknown" if each["steps"] else "-"
        table.add_row(
            Text(one_line(each["agent"])),
            *(str(each[key]) for key in ("steps", "failed", "rated")),
            *(f"{each[key]:.2f}" for key in ("quality", "success")),
            "-" if each["seconds"] is None else duration(each["seconds"]),
            cost,
        )
    console.print(table)
    for each in found:
        if until := each["out_of_quota_until"]:
            when = time.strftime("%Y-%m-%d %H:%M", time.localtime(until))
            console.print(Text(f"{one_line(each['agent'])} is out of quota until {when}.", style="yellow"))
    console.print(Text(_NOTE, style="dim"))
