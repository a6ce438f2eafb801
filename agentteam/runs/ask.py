"""`ask`: turns a question into a request for a built-in workflow, and reads the team's answer from that run.

The command line, the MCP server, the `llm` plugin and Python all ask this way.
"""

import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from agentteam.agents.base import NotReady
from agentteam.config import BUILT_IN, Config, load
from agentteam.core.answers import equality
from agentteam.core.errors import UsageError
from agentteam.core.model import StepOutput
from agentteam.core.text import well_formed
from agentteam.language import lookup
from agentteam.language.phases.tally import Ballot, read_ballots
from agentteam.runs.request import RunRequest, attached
from agentteam.runs.teams import Team, resolve, spell
from agentteam.store import RunReader, Store
from agentteam.store.records import StepRecord

COMMAND = "ask"
MAX_PROMPT = 1_000_000  # characters
MAX_HISTORY = 100_000
MAX_ANSWER_FILE = 100_000_000  # bytes
_ROUNDS = 3
_FOLLOWS = "\n\nThis follows up on an earlier conversation:\n"


@dataclass(frozen=True)
class Question:
    prompt: str
    team: Team
    files: Sequence[Path] = ()
    history: str = ""  # earlier questions and answers, in the form that `exchange` gives them
    follows: str = ""  # the id of the run that it follows up on

    @classmethod
    def of(cls, run: RunReader) -> "Question":
        """Read back what a run was asked."""
        given, notes = next(run.rows()).inputs, run.record().delivery
        text, length = given["question"].text or "", notes["prompt_length"]
        folder = given.get("attachments")
        files = sorted((run.folder / folder.path).glob("*")) if folder else []
        history = text[length:].removeprefix(_FOLLOWS)
        return cls(text[:length], Team.model_validate(notes["team"]), files, history, notes.get("follows", ""))

    def attachment_names(self, run: RunReader) -> list[str]:
        """The names of what was attached to this question in the run. Its notes keep them after it is pruned."""
        return [path.name for path in self.files] or list(run.record().delivery.get("attachments", ()))

    def exchanges(self) -> list[tuple[str, str]]:
        """The earlier questions, each with its answer."""
        return re.findall(exchange("(.*?)", "(.*?)"), self.history, re.DOTALL)

    @contextmanager
    def request(self, **delivery: Any) -> Iterator[RunRequest]:
        """Yield the request that asks the question. Its attachments exist only inside the `with` block."""
        if not self.prompt.strip():
            raise UsageError('There is no question. Give one, as in: agentteam ask "Why is the sky blue?"')
        if len(self.prompt) > MAX_PROMPT:
            raise UsageError(f"The question is over {MAX_PROMPT:,} characters long. Attach its bulk as a file.")
        history = self.history if len(self.history) <= MAX_HISTORY else f"[...]{self.history[-MAX_HISTORY:]}"
        text = well_formed(self.prompt + (history and _FOLLOWS + history))
        notes = {"prompt_length": len(self.prompt), "team": self.team.given(), "follows": self.follows, **delivery}
        settings = _settings(self.team)
        with attached(self.files) as folder:
            values = {"question": text, **settings, **({"attachments": folder} if folder else {})}
            notes["attachments"] = [well_formed(it.name) for it in sorted(folder.folder.iterdir())] if folder else []
            workflow = str(lookup.built_in_workflows()[self.team.effective_method])
            yield RunRequest(workflow, values, command=COMMAND, delivery=notes, title=well_formed(self.prompt))


def exchange(prompt: str, answer: str) -> str:
    return f"\n<earlier_question>\n{prompt}\n</earlier_question>\n<earlier_answer>\n{answer}\n</earlier_answer>\n"


def _settings(team: Team) -> dict[str, Any]:
    """Translate the team into the settings of its method's workflow."""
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
    common = {"system": team.system or "", "tools": ["web"] if team.web else [], "effort": team.effort}
    return {**common, **own[team.effective_method]}


def follow_up(store: Store, prefix: str | None, *, rehearsal: bool) -> Question:
    """Return what a follow-up starts from: the run that `prefix` names, or else the latest that answered a question."""
    run = _latest(store, rehearsal) if prefix is None else _named(store, prefix, rehearsal)
    asked = Question.of(run)
    if not asked.files and (names := asked.attachment_names(run)):
        raise UsageError(f"The attachments of run {run.id} ({', '.join(names)}) are gone. Ask anew, and attach them.")
    return Question("", asked.team, asked.files, asked.history + exchange(asked.prompt, Answer(run).text or ""), run.id)


def _latest(store: Store, rehearsal: bool) -> RunReader:
    for run in store.runs():
        record = run.record()
        if record.command == COMMAND and record.rehearsal == rehearsal and record.status in ("done", "unmet"):
            return run
    kind = "rehearsed answer" if rehearsal else "answer"
    raise UsageError(f"There is no earlier {kind} to follow up on. Leave out --continue.")


def _named(store: Store, prefix: str, rehearsal: bool) -> RunReader:
    if not prefix.strip():
        raise UsageError("--from needs a run's id. `agentteam runs` lists them.")
    record = (run := store.find(prefix)).record()
    if record.command != COMMAND:
        raise UsageError(f"Run {run.id} wasn't started by `agentteam ask`, so it has no conversation to follow up on.")
    if record.status not in ("done", "unmet"):
        raise UsageError(
            f"Run {run.id} has no answer to follow up on: it is {record.status}. See `agentteam show {run.id}`."
        )
    if record.rehearsal and not rehearsal:
        raise UsageError(f"Run {run.id} is a rehearsal, whose answer is made up. Add --rehearse, or name another run.")
    return run


def may_replace(path: Path) -> bool:
    """Whether `ask --output` loses nothing by writing here: the file is absent, empty, or just an earlier answer."""
    try:
        if not path.is_file() or not (size := path.stat().st_size):
            return True
        if size > MAX_ANSWER_FILE:
            return False
        data = path.read_bytes()
    except OSError:
        return False
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        document = json.loads(data)
        return "run" in document["metadata"] and "original_prompt" in document
    with Store() as store:
        answers = map(Answer, store.delivered_to(str(path)))
        # A run that paused has saved the answer of an earlier round than its last.
        return any(f"{answer.read(each.author)}\n".encode() == data for answer in answers for each in answer.rounds)


def refuse_run_id(message: str) -> None:
    """Refuse `--continue ID`. The vendors' CLIs accept that, but here the id would be sent as a paid message."""
    first, *rest = message.split() or [""]
    if not re.fullmatch(r"[0-9a-f]{4,}", first):
        return
    with Store() as store:
        if any(run.id == first or not rest for run in store.starting_with(first)):
            raise UsageError(
                f"'{first}' is a run's id, but --continue takes none: it always follows up on the latest run. "
                f"To follow up on that one, write --from {first} and then your own words. Nothing was spent."
            )


def choose_team(usual: Team, named: str | None, changes: dict[str, Any], *, rehearsal: bool) -> tuple[Team, list[str]]:
    """Return the named team, or else the usual one, with the changes applied. Also return remarks for the user."""
    config, remarks = load(), []
    team = (usual if named is None else resolve(named, config)).but(**changes)
    if not team.members:
        ready, missing = ready_clis(config, rehearsal=rehearsal)
        reasons = [f"  {name}: {why}" for name, why in missing.items()]
        if not ready:
            raise UsageError("\n".join(["No CLI is ready. Fix one, or name another agent with -m.", *reasons]))
        team = team.with_members_from(ready)
        left_out = f" Not ready: {', '.join(missing)} (`agentteam doctor` says why)." if missing else ""
        remarks.append(f"Asking the CLIs that are ready: {', '.join(spell(team.members))}.{left_out}")
    for member in (*team.members, *team.arbiter):
        # Fail here, or the error would point into a built-in workflow.
        if not config.agent(member).capabilities.tools and team.web:
            raise UsageError(
                f"'{member}' is an api agent, which has no tools and can't search. Ask CLIs, or add --no-web."
            )
    return team, remarks + [f"The method {team.effective_method} has no use for {flag}." for flag in team.unused]


def ready_clis(config: Config, *, rehearsal: bool) -> tuple[list[str], dict[str, str]]:
    """Return the built-in CLIs that can start, and for each of the others the reason why it can't."""
    environ = dict(os.environ)
    if rehearsal:
        from agentteam.rehearsal import redirect

        config, environ = redirect(config, "http://mock.invalid")  # the check of readiness makes no request
    ready, missing = [], {}
    for name in (name for name in BUILT_IN if config.agents[name].capabilities.tools):
        try:
            config.agents[name].create().preflight(environ)
            ready.append(name)
        except NotReady as error:
            missing[name] = str(error)
    return ready, missing


# How an agent refers to a response by its letter, and how it says that it has no remark.
_MENTION = re.compile(r"\[([A-Z]{1,3})\]|\b(?i:response|analysis|member) ([A-Z]{1,3})\b")
_NOTHING = re.compile(r"\W*(none|n/a|no dissent|nothing|empty)?\W*", re.IGNORECASE)


@dataclass(frozen=True)
class Round:
    """One round's decision, by an agent or by a tally, with the responses and ballots that led to it."""

    decision: StepRecord
    responses: tuple[StepRecord, ...]  # including those that failed
    ballots: tuple[Ballot, ...]

    @property
    def author(self) -> StepRecord:
        """The step that wrote the answer: a tally's winner, or else the deciding agent."""
        winner = self.decision.fields.get("winner")
        return next((step for step in self.responses if step.id == winner), self.decision)

    @property
    def dissenters(self) -> list[StepRecord]:
        heard = [step for step in self.responses if step.status == "ok"]
        *groups, chosen = equality.pool([step.fields.get("answer") for step in (*heard, self.decision)])
        differing = (step for step, group in zip(heard, groups, strict=True) if group is None or group != chosen)
        return [step for step in differing if step.id != self.author.id]

    @property
    def heard(self) -> int:
        return sum(step.status == "ok" for step in self.responses)

    def name(self, step: StepOutput) -> str:
        """Return the step's member, with a number if that member answered more than once."""
        twins = [each.id for each in self.responses if each.member_name == step.member_name]
        if len(twins) < 2:
            return step.member_name
        return f"{step.member_name}#{twins.index(step.id) + 1}" if step.id in twins else step.seat

    def remark(self, field: str) -> str:
        """Return a text field of the decision, with the members' names in place of the letters that it used."""
        names = {step.id: self.name(step) for step in self.responses}
        by_label = {place.rpartition("/")[2]: names.get(step) for place, step in self.decision.inbox.items()}
        text = str(self.decision.fields.get(field, "")).strip()
        named = _MENTION.sub(lambda match: by_label.get(match[1] or match[2]) or match[0], text)
        return "" if _NOTHING.fullmatch(text) else named


class Answer:
    """A team's answer, read back from its run, round by round."""

    def __init__(self, run: RunReader) -> None:
        self.run, self.record = run, run.record()
        self.trial = run.trials()[0]
        self._kept = run.kept_answer.strip() if run.is_pruned else None  # read now, while the store is open
        self._method = run.workflow.arms[self.trial.arm].method
        self.rounds = list(self._rounds(run.steps(self.trial)))

    @property
    def text(self) -> str | None:
        """The latest answer, if there is any."""
        return self.read(self.rounds[-1].author) if self.rounds else None

    def as_file(self) -> bytes:
        """The content of the file that `--output` named. Earlier releases always wrote JSON, and stored no choice."""
        if self.record.delivery.get("output_is_text"):
            return f"{self.text}\n".encode()
        return json.dumps(self.document(Question.of(self.run).prompt), indent=2).encode() + b"\n"

    @property
    def error(self) -> str | None:
        """Why the run didn't finish, or None if it did. A run that ends without consensus has finished."""
        run, status = self.record.id, self.record.status
        if status in ("done", "unmet"):
            return None
        way_on = f"agentteam resume {run}" + (" --retry-failed" if status == "failed" else "")
        return f"Run {run} {status}: {self.trial.error or self.record.reason} To go on: {way_on}"

    def _rounds(self, steps: list[StepRecord]) -> Iterator[Round]:
        """Yield a round for each step of the phase that gives the result. Its responses are what that phase read."""
        method, decided = self._method, {step.phase for step in steps if step.status == "ok"}
        deciding = method.phase(next((name for name in method.result if name in decided), ""))
        if deciding is None:
            return
        read = [*filter(None, map(method.phase, deciding.read_names))]
        sources = deciding.chooses_from(method) or read[:1] or [deciding]
        answering = {phase.name for phase in sources}
        for decision in (step for step in steps if step.phase == deciding.name and step.status == "ok"):
            same_round = [step for step in steps if step.round == decision.round]
            responses = [step for step in same_round if step.phase in answering]
            ballots = []
            if counted := deciding.counted_ballots(method):
                voting_phases = {each.phase for each in counted} - answering
                voters = [step for step in same_round if step.phase in voting_phases and step.status == "ok"]
                ballots = read_ballots(voters, counted[0].field, responses)
            yield Round(decision, tuple(responses), tuple(ballots))

    def read(self, step: StepRecord) -> str:
        if self._kept is not None:
            return self._kept if step.id == self.rounds[-1].author.id else ""
        try:
            texts = [(self.run.folder / path).read_text("utf-8", "replace") for path in step.files.values()]
        except OSError as error:
            return f"(This answer's file can't be read: {error.strerror}.)"
        return "\n\n".join(text.strip() for text in texts)

    def document(self, prompt: str) -> dict[str, Any]:
        """Return all rounds as JSON, with llm-consortium's keys. `synthesis` is None if there is no answer."""
        iterations = [
            {
                "iteration": each.decision.round,
                "model_responses": [self._response(step) for step in each.responses],
                "synthesis": self._synthesis(each),
            }
            for each in self.rounds
        ]
        last = self.rounds[-1] if self.rounds else None
        members = [step.member_name for step in last.responses] if last else []
        return {
            "original_prompt": prompt,
            "synthesis": iterations[-1]["synthesis"] if iterations else None,
            "model_responses": iterations[-1]["model_responses"] if iterations else [],
            "iterations": iterations,
            "metadata": {
                "run": self.record.id,
                "status": self.record.status,
                "error": self.trial.error or self.record.reason or None,
                "method": self.record.workflow,
                "rehearsal": self.record.rehearsal,
                "models_used": {member: members.count(member) for member in members},
                "arbiter": (last.decision.member_name or None) if last else None,
                "iteration_count": len(iterations),
                "total_iterations": len(iterations),
                "timestamp": datetime.fromtimestamp(self.record.created_at, UTC).isoformat(),
                "cost_usd": self.record.cost_usd,
                "notes": list(self.trial.notes),
            },
        }

    def _response(self, step: StepRecord) -> dict[str, Any]:
        member, _, instance = step.seat.rpartition("#")
        who = {"model": member, "instance": int(instance)}
        if step.status != "ok":
            return who | {"error": step.failure.message if step.failure else step.status}
        return who | {"response": self.read(step), **step.fields}

    def _synthesis(self, each: Round) -> dict[str, Any]:
        return {
            "synthesis": self.read(each.author),
            "answer": each.decision.fields.get("answer"),
            "confidence": each.decision.fields.get("confidence"),
            "analysis": each.remark("analysis"),
            "dissent": each.remark("dissent"),
            "dissenters": [each.name(step) for step in each.dissenters],
            "refinement_areas": [line.strip() for line in each.remark("gaps").splitlines() if line.strip()],
            "needs_iteration": each is not self.rounds[-1] or self.trial.status != "done",
        }
