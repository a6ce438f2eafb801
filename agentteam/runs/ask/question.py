"""From a question and a team to a request for one of the built-in workflows."""

import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agentteam import config as configuration
from agentteam import inputs
from agentteam.agents.base import NotReady
from agentteam.config import BUILT_IN, Config
from agentteam.core import paths
from agentteam.core.errors import Rejected, UsageError
from agentteam.core.model import InputKind
from agentteam.core.text import well_formed
from agentteam.inputs.files import credentials, images, trees
from agentteam.inputs.git import repository_settings
from agentteam.inputs.git.checkouts import Checkout
from agentteam.inputs.git.snapshots import Snapshot
from agentteam.language import lookup
from agentteam.runs.ask.answer import Answer
from agentteam.runs.ask.teams import Team, resolve, spell
from agentteam.runs.request import RunRequest
from agentteam.store import RunReader, Store

# MERGED: Files, folders and images, gathered into the one folder that a question's workflow takes.


@contextmanager
def gathered(sources: Sequence[Path]) -> Iterator[inputs.Selection | None]:
    """Each keeps its name; of two with one name, the later gets a number."""
    if not sources:
        yield None
        return
    with tempfile.TemporaryDirectory(prefix="agentteam-") as scratch:
        folder = Path(scratch, "attachments")
        folder.mkdir()
        for number, source in enumerate(dict.fromkeys(Path(os.path.abspath(paths.expand(it))) for it in sources)):
            try:
                copy, wanted = _copy(source, Path(scratch), str(number)), folder / (source.name or "root")
            except (Rejected, OSError) as error:
                raise UsageError(f"Can't attach {source}: {error}") from None
            if copy.suffix in images.SUFFIXES and copy.suffix != source.suffix.lower().replace(".jpeg", ".jpg"):
                wanted = wanted.with_suffix(copy.suffix)  # its true format
            copy.rename(next(name for name in paths.numbered(wanted) if not name.exists()))
        yield inputs.Selection(folder, include=("*",))  # any credential among them was named, or is tracked


def _copy(source: Path, scratch: Path, slot: str) -> Path:
    if not source.exists():
        raise Rejected("There is no such file or folder. Check the path.")
    if source.is_dir() and (entries := _unignored(source.resolve())) is not None:
        trees.store(trees.without_outward_links(entries, source.resolve()), scratch / slot)
        return scratch / slot
    kind: InputKind = "folder" if source.is_dir() else "image" if source.suffix.lower() in images.SUFFIXES else "file"
    return scratch / slot / inputs.freeze("attachment", kind, source, scratch, slot).entry


def _unignored(folder: Path) -> Iterator[trees.Entry] | None:
    """In a checkout, the files that `review` would copy. Environments, build output and credentials stay behind."""
    try:
        top = Checkout.around(folder).top
    except Rejected:
        return None
    selection, _ = repository_settings.with_patterns(inputs.Selection(top), repository_settings.load(top), None)
    snapshot = Snapshot(selection)
    prefix = "" if folder == top else f"{os.path.relpath(folder, top)}/"
    if not any(path.startswith(prefix) for path in (*snapshot.paths, *snapshot.excluded, *snapshot.credentials)):
        return None  # the folder itself is ignored, and the user has named it all the same
    credentials.announce((it.removeprefix(prefix) for it in snapshot.credentials if it.startswith(prefix)), folder)
    inside = snapshot.files(lambda path: path.startswith(prefix))
    return (entry._replace(path=entry.path.removeprefix(prefix)) for entry in inside)


# MERGED: From a question and a team to a request for one of the built-in workflows.


COMMAND = "ask"
MAX_PROMPT = 1_000_000  # characters
MAX_HISTORY = 100_000
_ROUNDS = 3
_FOLLOWS = "\n\nThis follows up on an earlier conversation:\n"


@dataclass(frozen=True)
class Question:
    prompt: str
    team: Team
    files: Sequence[Path] = ()
    history: str = ""  # earlier exchanges, as `exchange` words them

    @classmethod
    def of(cls, run: RunReader) -> "Question":
        """What a run was asked. The text is kept once, as its input."""
        given, notes = next(run.rows()).inputs, run.record().delivery
        text, length = given["question"].text or "", notes["prompt_length"]
        folder = given.get("attachments")
        files = sorted((run.folder / folder.path).iterdir()) if folder else []
        return cls(text[:length], Team.model_validate(notes["team"]), files, text[length:].removeprefix(_FOLLOWS))

    @contextmanager
    def request(self, **delivery: Any) -> Iterator[RunRequest]:
        """The attachments are in place while the block lasts."""
        if not self.prompt.strip():
            raise UsageError('There is no question. Give one, as in: agentteam ask "Why is the sky blue?"')
        if len(self.prompt) > MAX_PROMPT:
            raise UsageError(f"The question is over {MAX_PROMPT:,} characters long. Attach its bulk as a file.")
        history = self.history if len(self.history) <= MAX_HISTORY else f"[...]{self.history[-MAX_HISTORY:]}"
        text = well_formed(self.prompt + (history and _FOLLOWS + history))
        notes = {"prompt_length": len(self.prompt), "team": self.team.given(), **delivery}
        settings = _settings(self.team)
        with gathered(self.files) as folder:
            values = {"question": text, **settings, **({"attachments": folder} if folder else {})}
            yield RunRequest(
                str(lookup.built_in_workflows()[self.team.effective_method]), values, command=COMMAND, delivery=notes
            )


def exchange(prompt: str, answer: str) -> str:
    return f"\n<earlier_question>\n{prompt}\n</earlier_question>\n<earlier_answer>\n{answer}\n</earlier_answer>\n"


def _settings(team: Team) -> dict[str, Any]:
    if not team.members:
        raise UsageError("The team has no members. Name some, such as claude and codex.")
    lead = spell(team.arbiter or team.members[:1])
    least = team.min_iterations or 1
    rounds = {"min_rounds": least, "rounds": team.max_iterations or max(least, _ROUNDS)}
    threshold = {} if team.confidence_threshold is None else {"threshold": team.confidence_threshold}
    members = spell(team.members)
    own: dict[str, dict[str, Any]] = {
        "explore": {"members": members, "solver": lead},
        "consortium": {"members": members, "arbiter": lead, **rounds, **threshold},
        "deliberate": {"members": members, **rounds},
        "cascade": {"first": spell(team.members[:2]), "then": spell(team.members[2:])},
        "solo": {"solver": members},
    }
    return {"system": team.system or "", **own[team.effective_method]}


def latest(store: Store, *, rehearsal: bool) -> tuple[str, Question]:
    """The last run that answered a question, and what a follow-up to it starts from."""
    for run in store.runs():
        record = run.record()
        if record.command == COMMAND and record.rehearsal == rehearsal and record.status in ("done", "unmet"):
            asked = Question.of(run)
            history = asked.history + exchange(asked.prompt, Answer(run).text or "")
            return run.id, Question("", asked.team, asked.files, history)
    kind = "rehearsed answer" if rehearsal else "answer"
    raise UsageError(f"There is no earlier {kind} to follow up on. Leave out --continue.")


def refuse_run_id(follow_up: str) -> None:
    """The vendors' CLIs take an id after such a flag. Here it would be paid for as a message to the latest run."""
    first, *rest = follow_up.split() or [""]
    if not re.fullmatch(r"[0-9a-f]{4,}", first):
        return
    with Store() as store:
        if any(run.id == first or (run.id.startswith(first) and not rest) for run in store.runs()):
            raise UsageError(
                f"'{first}' is a run's id, but --continue takes none: it always follows up on the latest run. "
                "Give only your own words after it. Nothing was spent."
            )


def choose_team(usual: Team, named: str | None, changes: dict[str, Any], *, rehearsal: bool) -> tuple[Team, list[str]]:
    """The team named, or else the usual one, with changes. Also gives lines for the user."""
    config, remarks = configuration.load(), []
    team = (usual if named is None else resolve(named, config)).but(**changes)
    if not team.members:
        ready, missing = ready_clis(config, rehearsal=rehearsal)
        reasons = [f"  {name}: {why}" for name, why in missing.items()]
        if not ready:
            raise UsageError("\n".join(["No CLI is ready. Mend one, or name another agent with -m.", *reasons]))
        team = team.with_members_from(ready)
        left_out = f" Not ready: {', '.join(missing)} (`agentteam doctor` says why)." if missing else ""
        remarks.append(f"Asking the CLIs that are ready: {', '.join(spell(team.members))}.{left_out}")
    for member in (*team.members, *team.arbiter):
        config.agent(member)  # so that the error doesn't point into a built-in workflow
    return team, remarks + [f"The method {team.effective_method} has no use for {flag}." for flag in team.unused]


def ready_clis(config: Config, *, rehearsal: bool) -> tuple[list[str], dict[str, str]]:
    """The built-in CLIs that can start, and for each of the others why not."""
    environ = dict(os.environ)
    if rehearsal:
        from agentteam.rehearsal import redirect

        config, environ = redirect(config, "http://stand-in.invalid")  # being ready takes no request
    ready, missing = [], {}
    for name in (name for name in BUILT_IN if config.agents[name].capabilities.tools):
        try:
            config.agents[name].create().preflight(environ)
            ready.append(name)
        except NotReady as error:
            missing[name] = str(error)
    return ready, missing
