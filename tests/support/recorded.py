"""Write a run straight into the store, for tests of what reads it."""

import itertools
from contextlib import contextmanager

from agentteam.core.model import InputVersion, Tokens
from agentteam.language.resolved import ResolvedWorkflow
from agentteam.store import Store
from agentteam.store.reader import ROWS_FILE
from agentteam.store.records import Row, RunRecord, StepRecord, TrialRecord
from agentteam.store.writer import RunWriter

METHOD = {
    "phases": [
        {"name": "explore", "ask": ["claude:3"], "prompt": "?", "returns": {"answer": "text"}},
        {"name": "solve", "ask": ["claude"], "prompt": "?", "returns": {"answer": "text", "merit": "number"}},
    ],
    "result": "solve",
}
SCORES = {"boolean": {"field": "solve.answer", "equals": "answer"}, "number": "solve.merit", "rank": "rank"}


class Recorder:
    def __init__(self, run):
        self.run, self.rows, self.trials, self._numbers = run, {}, [], itertools.count()
        self.workflow = {}  # keys that replace the usual ones

    def row(self, id, question="What is it?", answer="42", **inputs):
        inputs["question"] = InputVersion(name="question", kind="text", entry="question.txt", text=question)
        self.rows[id] = Row(id=id, inputs=inputs, columns={"answer": answer})

    def trial(self, row, arm, score=None, **more):
        if row not in self.rows:
            self.row(row)
        values = {"row": row, "arm": arm, "position": len(self.trials), "status": "done", "score": score}
        self.trials.append(TrialRecord(**values | more))

    def file(self, name, content):
        path = f"steps/{next(self._numbers)}/{name}"
        (self.run.folder / path).parent.mkdir(parents=True)
        (self.run.folder / path).write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    def step(self, row, arm, phase="solve", superseded=False, **more):
        number = next(self._numbers)
        values = {"id": f"s{number}", "row": row, "arm": arm, "repetition": 1, "phase": phase, "round": 1}
        values |= {"member": 0, "subject": "", "stage": "solve", "sequence": number, "verb": "ask", "status": "ok"}
        values |= {"agent": "claude", "attempts": 1, "tokens": Tokens(input=900, output=100)}
        values |= {"known_cost_usd": 0.25, "seconds": 10}
        agent = more.get("agent", "claude")
        step = StepRecord(**values | {"seat": f"{agent}#1" if agent else ""} | more)
        step.save(self.run.database, run=self.run.id, superseded=superseded)
        return step


@contextmanager
def recording(arms=("solo", "team"), kind="boolean", record=None, **workflow):
    """Yields a Recorder. Its `run` can be read once the block has ended."""
    run = Store().reserve()
    recorder = Recorder(run)
    yield recorder
    run.database.commit()
    (run.folder / ROWS_FILE).write_text("".join(f"{row.model_dump_json()}\n" for row in recorder.rows.values()))
    workflow = {
        "name": "quiz",
        "experiment": True,
        "arms": {arm: {"method": METHOD} for arm in arms},
        "score": SCORES.get(kind),
        "compare": [(arm, arms[0]) for arm in arms[1:]],
        **workflow,
        **recorder.workflow,
    }
    values = {"id": run.id, "workflow": "quiz", "title": "quiz.jsonl", "seed": 7, "rehearsal": False}
    values |= {"status": "done", "sandbox": "bubblewrap", "created_at": 1.79e9, "resumed_at": 1.79e9}
    with RunWriter(run) as writer:
        writer.register(RunRecord(**values | (record or {})), ResolvedWorkflow.model_validate(workflow), ())
        for trial in recorder.trials:
            writer.save_trial(trial)


def published(**options):
    """Fifty rows: 18 right in both arms, 8 only in the team, 3 only solo, and 21 in neither."""
    outcomes = [(True, True)] * 18 + [(False, True)] * 8 + [(True, False)] * 3 + [(False, False)] * 21
    with recording(("solo", "mixture"), **options) as it:
        for number, scores in enumerate(outcomes):
            for arm, score, steps in zip(("solo", "mixture"), scores, (1, 4), strict=True):
                it.trial(f"q{number}", arm, score, fields={"answer": "42" if score else "41", "confidence": 0.8})
                for _ in range(steps):
                    it.step(f"q{number}", arm)
                it.step(f"q{number}", arm, "grade", stage="judge", known_cost_usd=0.01)
    return it.run


def compared(answers, costs=None, **options):
    """A run of `compare` in which each member (`a`, or `a#2` for a second try) gave these answers. 42 is right.

    In place of an answer, a dictionary gives the step's own values.
    """
    phase = {"name": "solve", "ask": [seat.split("#")[0] for seat in answers], "prompt": "?"}
    arm = {"method": {"phases": [phase | {"returns": {"answer": "text"}}], "result": "solve"}}
    with recording(("majority",), also_score=["solve.answer"], **options) as it:
        it.workflow["arms"] = {"majority": arm}
        for row, given in enumerate(zip(*answers.values(), strict=True)):
            scores = {}
            for seat, answer in zip(answers, given, strict=True):
                name = seat.split("#")[0]
                values = {"agent": name, "seat": seat if "#" in seat else f"{seat}#1"}
                values |= {"known_cost_usd": (costs or {}).get(name, 0.25)}
                values |= answer if isinstance(answer, dict) else {"fields": {"answer": answer}}
                step = it.step(f"q{row}", "majority", **values)
                scores |= {step.id: answer == "42"} if step.status == "ok" else {}
            it.trial(f"q{row}", "majority", given[0] == "42", also_scores=scores)
    return it.run
