"""What the made-up model has an agent do, turn by turn, whichever vendor's API it speaks."""

import base64
import json
from collections.abc import Iterable
from dataclasses import dataclass
from shlex import quote
from typing import Literal

from agentteam.agents.contract.briefing import Briefing, recognise
from agentteam.agents.contract.fields import RESULT_FILE
from agentteam.core.image_formats import is_image
from agentteam.rehearsal.examples import NOTICE, example, picture
from agentteam.rehearsal.exchange import Request, Script

_MOST_READS = 40


@dataclass(frozen=True)
class Action:
    verb: Literal["read", "look", "write", "shell"]
    subject: str  # a path, or a shell command
    content: str = ""

    def as_shell(self) -> str:
        """For an agent whose tools for files aren't known."""
        path = quote(f"./{self.subject}")
        folder = f"mkdir -p {quote('./' + self.subject.rpartition('/')[0])}; " if "/" in self.subject else ""
        return {
            "read": f"head -c 20000 {path}",
            "look": f"ls {path}",
            "write": f"{folder}printf %s {quote(self.content)} > {path}",
            "shell": self.subject,
        }[self.verb]


def actions(request: Request, script: Script, said: Iterable[str], turn: int) -> list[Action]:
    """The tool calls of one turn, counted from 0; none once all is done. `said` is the user's side so far."""
    turns = [[Action("shell", command)] for command in script.commands]
    briefing = next(filter(None, map(recognise, said)), None)
    if briefing and script.meet_contract:
        turns += filter(None, [_reading(briefing), _writing(briefing, request)])
    return turns[turn] if turn < len(turns) else []


def _reading(briefing: Briefing) -> list[Action]:
    paths = [*filter(None, [briefing.edits, briefing.works_in]), *briefing.inbox][:_MOST_READS]
    return [
        Action("shell", f"ls {quote('./' + path)}")
        if path.endswith("/")
        else Action("look" if is_image(path) else "read", path)
        for path in paths
    ]


def _writing(briefing: Briefing, request: Request) -> list[Action]:
    steps = [Action("write", name, NOTICE + "\n") for name in briefing.writes if not is_image(name)]
    if briefing.schema:
        steps.append(Action("write", RESULT_FILE, json.dumps(example(briefing.schema)) + "\n"))
    commands = [_draw(name, briefing, request) for name in briefing.writes if is_image(name)]
    if edited := briefing.edits:
        target = edited + "REHEARSAL.md" if edited.endswith("/") else edited
        append = f"printf '\\n%s\\n' {quote(NOTICE)} >> {quote(target)}"
        commands.append(_draw(edited, briefing, request) if is_image(edited) else append)
    # One command line, because some CLIs run a turn's calls at the same time.
    return [*steps, Action("shell", " && ".join(commands))] if commands else steps


def _draw(name: str, briefing: Briefing, request: Request) -> str:
    folder = f"mkdir -p {quote('./' + name.rpartition('/')[0])} && " if "/" in name else ""
    if briefing.image_tool:
        own = briefing.edits or briefing.works_in or ""
        source = f"--from {quote(own)} " if is_image(own) else ""
        # Each vendor words it differently, so that a panel's candidates differ.
        instruction = f"This is a rehearsal for {request.vendor}. Make any visible change."
        return f"{folder}edit-image {source}--to {quote(name)} {quote(instruction)}"
    # The request holds the image that the agent just looked at, so each round gets another colour.
    data = base64.b64encode(picture(name, name + request.text)).decode()
    return f"{folder}echo {data} | base64 --decode > {quote(name)}"
