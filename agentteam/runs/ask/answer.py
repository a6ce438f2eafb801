"""A team's answer, read back from its run: round by round, and as one JSON document."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from agentteam.core.answers import equality
from agentteam.core.model import StepOutput
from agentteam.language.phases import SandboxedPhase, TallyPhase, voting
from agentteam.store.reader import RunReader
from agentteam.store.records import StepRecord

_MENTION = re.compile(r"\[([A-Z]{1,3})\]|\b(?i:response|analysis|member) ([A-Z]{1,3})\b")
_NOTHING = re.compile(r"\W*(none|n/a|no dissent|nothing|empty)?\W*", re.IGNORECASE)


@dataclass(frozen=True)
class Round:
    """One decision, by an agent or by a tally, and what led to it."""

    decision: StepRecord
    responses: tuple[StepRecord, ...]  # failed ones too
    ballots: tuple[voting.Ballot, ...]

    @property
    def author(self) -> StepRecord:
        """Whose words the answer is in."""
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
        """With a number, if its member answered more than once."""
        twins = [each.id for each in self.responses if each.member_name == step.member_name]
        if len(twins) < 2:
            return step.member_name
        return f"{step.member_name}#{twins.index(step.id) + 1}" if step.id in twins else step.seat

    def remark(self, field: str) -> str:
        """A text field of the decision, with members' names for the letters under which it saw them."""
        names = {step.id: self.name(step) for step in self.responses}
        by_label = {place.rpartition("/")[2]: names.get(step) for place, step in self.decision.inbox.items()}
        text = str(self.decision.fields.get(field, "")).strip()
        named = _MENTION.sub(lambda match: by_label.get(match[1] or match[2]) or match[0], text)
        return "" if _NOTHING.fullmatch(text) else named


class Answer:
    """The one trial of a run of a workflow that answers a question."""

    def __init__(self, run: RunReader) -> None:
        self.run, self.record = run, run.record()
        self.trial = run.trials()[0]
        self._method = run.workflow.arms[self.trial.arm].method
        self.rounds = list(self._rounds(run.steps(self.trial)))

    @property
    def text(self) -> str | None:
        """The latest answer, if there is any."""
        return self.read(self.rounds[-1].author) if self.rounds else None

    @property
    def error(self) -> str | None:
        """Why the run didn't reach its end. Having no consensus is an end."""
        run, status = self.record.id, self.record.status
        if status in ("done", "unmet"):
            return None
        way_on = f"agentteam resume {run}" + (" --retry-failed" if status == "failed" else "")
        return f"Run {run} {status}: {self.trial.error or self.record.reason} To go on: {way_on}"

    def _rounds(self, steps: list[StepRecord]) -> Iterator[Round]:
        method, decided = self._method, {step.phase for step in steps if step.status == "ok"}
        deciding = method.phase(next((name for name in method.result if name in decided), ""))
        if deciding is None:
            return
        reads = deciding.reads if isinstance(deciding, SandboxedPhase) else ()
        sources = deciding.chooses_from(method) or [*filter(None, map(method.phase, reads))][:1] or [deciding]
        answering = {phase.name for phase in sources}
        for decision in (step for step in steps if step.phase == deciding.name and step.status == "ok"):
            same_round = [step for step in steps if step.round == decision.round]
            responses = [step for step in same_round if step.phase in answering]
            ballots = []
            if isinstance(deciding, TallyPhase):
                voting_phases = {phase.name for phase in deciding.voters(method)} - answering
                voters = [step for step in same_round if step.phase in voting_phases and step.status == "ok"]
                ballots = voting.read_ballots(voters, deciding.field, responses)
            yield Round(decision, tuple(responses), tuple(ballots))

    def read(self, step: StepRecord) -> str:
        try:
            texts = [(self.run.folder / path).read_text("utf-8", "replace") for path in step.files.values()]
        except OSError as error:
            return f"(This answer's file can't be read: {error.strerror}.)"
        return "\n\n".join(text.strip() for text in texts)

    def document(self, prompt: str) -> dict[str, Any]:
        """With the keys that llm-consortium's users know. `synthesis` is None if there is no answer."""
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
