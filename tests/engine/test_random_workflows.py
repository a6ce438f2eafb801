"""Seeded random workflows: `check` bounds their calls, and pausing after every call changes nothing."""

import json
import random
import re

import pytest
import yaml

from agentteam import inputs
from agentteam.core.model import AttemptResult
from tests.support.project import steps
from tests.support.scripted import fails

pytestmark = pytest.mark.quick

RETURNS = {"ok": "boolean", "answer": "text", "parts": [{"title": "text"}]}


class Generator:
    def __init__(self, seed):
        self.random, self.count = random.Random(seed), 0
        self.conditions, self.asked = [], []

    def chance(self, share):
        return self.random.random() < share

    def condition(self, among):
        return self.random.choice(["", "not "]) + self.random.choice(among)

    def phase(self, prefix, field, **keys):
        self.count += 1
        phase = {"name": f"{prefix}{self.count}", **keys}
        if self.conditions and self.chance(0.3):
            phase["when"] = self.condition(self.conditions)
        self.conditions.append(f"{phase['name']}.{field}")
        return phase

    def ask(self, sizes=(0, 1, 1, 2, 2, 3), **keys):
        team = self.random.choices(["ann", "bob"], k=self.random.choice(sizes))
        usual = {"prompt": f"Step {self.count}.", "returns": RETURNS, "reads": self.asked[-1:], "retries": 0}
        phase = self.phase("ask", "ok", ask=team, **usual | {"need": self.random.choice([0, 1])} | keys)
        self.asked.append(phase["name"])
        return phase

    def plain(self):
        return [self.ask(take_turns=self.chance(0.2))]

    def listed(self):
        source = self.ask(sizes=(0, 1, 1, 2))
        return [source, self.ask(for_each=f"{source['name']}.parts", max=2)]

    def counted(self):
        voters = [self.ask() for _ in range(self.random.randint(1, 2))]
        fields = [f"{each['name']}.answer" for each in voters]
        return [*voters, self.phase("tally", "settled", tally=fields, rule="majority", need=0)]

    def voted(self):
        among = self.ask()
        votes = self.ask(reads=[among["name"]], hide_own=self.chance(0.5), returns=RETURNS | {"votes": "ballot"})
        return [among, votes, self.phase("tally", "settled", tally=f"{votes['name']}.votes", rule="rank", need=0)]

    def picked(self):
        edit = self.ask(edits="draft")
        test = self.ask(sizes=(0, 1, 1, 2), for_each=edit["name"], **{"in": "draft"})
        where = {"where": self.condition([f"{test['name']}.ok", f"{edit['name']}.ok"])} if self.chance(0.7) else {}
        judge = self.ask(sizes=(0, 1), reads=[edit["name"]], returns=RETURNS | {"best": "letter"}, **where)
        return [edit, test, judge, self.phase("pick", "picked", pick=edit["name"], by=f"{judge['name']}.best", **where)]

    def approved(self):
        return [self.phase("approve", "approved", approve="Go on?", reads=self.asked[-1:])]

    def some(self):
        kinds = [self.plain, self.listed, self.counted, self.voted, self.picked, self.approved]
        return self.random.choice(kinds)()

    def block(self):
        if self.chance(0.6):
            return self.some()
        before = len(self.conditions)
        block = {"when": self.condition(self.conditions)} if before and self.chance(0.3) else {}
        block |= {"repeat": self.random.choice([0, 2, 2, {"min": 2, "max": 3}]), "phases": self.some()}
        ends = [key for key, share in (("until", 0.7), ("stop_if", 0.2)) if self.chance(share)]
        if self.chance(0.3):  # on the round before
            self.random.choice(block["phases"])["when"] = self.condition(self.conditions[before:])
        return [block | {key: self.condition(self.conditions[before:]) for key in ends}]

    def workflow(self):
        prepare = self.block() if self.chance(0.2) else None
        self.asked.clear()
        phases = [*self.block(), *self.block(), self.ask(sizes=(1,))]
        workflow = {"inputs": {"draft": "text"}, "phases": phases}
        if prepare is None:
            return workflow | {"result": [phases[-1]["name"], *self.asked[:1]]}
        self.conditions.clear()
        self.asked.clear()
        judge = [*self.block(), self.ask(sizes=(1,), reads=["result"])]
        score = {"score": f"{judge[-1]['name']}.ok", "also_score": [f"{phases[-1]['name']}.answer"]}
        return workflow | {"experiment": {"dataset": "rows.jsonl", "prepare": prepare, "judge": judge, **score}}


def script(failing):
    """What it answers depends only on what it is shown."""

    def answer(call):
        step = call.step
        draw = random.Random(repr([call.agent, step.prompt, step.items, [each.text for each in step.versions]]))
        if draw.random() < failing:
            return fails("crash")
        fields = {
            "ok": draw.random() < 0.6,
            "answer": draw.choice("12"),
            "parts": [{"title": "t"}] * draw.randint(0, 2),
        }
        if "best" in step.contract.returns:
            fields["best"] = draw.choice(step.contract.returns["best"].split(" | "))
        if step.contract.labels:
            fields["votes"] = {label: {"credits": draw.randint(1, 30), "comment": ""} for label in step.contract.labels}
        edited = step.works_on and step.works_on.keep
        return AttemptResult(fields=fields, version=inputs.text("draft", str(draw.random())) if edited else None)

    return answer


def hire(scripted, failing):
    for name in ("ann", "bob"):
        scripted.agent(name, script(failing))


def write(project, seed):
    """Gives the workflow, and the command that runs it."""
    workflow = Generator(seed).workflow()
    project.rows([{"draft": "A draft."}])
    project.write("w.yaml", yaml.safe_dump(json.loads(json.dumps(workflow))))
    return workflow, [
        "run",
        "w.yaml",
        "--seed",
        seed,
        *([] if "experiment" in workflow else ["--set", "draft=A draft."]),
    ]


def carry_out(scripted, *command, pausing=False):
    """To its end, approving everything."""
    calls = 0
    while True:
        limit = ["--max-calls", calls + 1] if pausing else []
        run = json.loads(scripted.cli(*command, *limit, "--yes", "--json", code=None).out)
        if run["status"] != "paused":
            return run
        command, calls = ["approve" if "approval" in run["reason"] else "resume"], run["calls"]


def course(run):
    trials = [(it["status"], it["score"], it["notes"], it["result"] and it["result"]["fields"]) for it in run["trials"]]
    return run["status"], trials, sorted((it["id"], it["status"], str(it["fields"])) for it in steps(run))


@pytest.mark.parametrize("seed", [*range(16), 85, 100])
def test_the_stated_calls_bound_the_real_ones_and_pauses_change_nothing(project, scripted, seed):
    (_, start), failing = write(project, seed), 0.2 * (seed % 3 == 0)
    hire(scripted, failing)
    stated = re.search(r"Best case\D*(\d+).*\nWorst case\D*(\d+)", scripted.cli("check", "w.yaml").out)
    run = carry_out(scripted, *start)
    assert (0 if failing else int(stated[1])) <= run["calls"] == len(scripted.calls) <= int(stated[2])
    scripted.cli("show", code=None)
    scripted.cli("report", "--html", "report.html", code=None)
    if seed % 2:
        assert course(carry_out(scripted, *start, pausing=True)) == course(run)
        assert len(scripted.calls) == 2 * run["calls"]


@pytest.mark.parametrize("seed", range(100, 108))
def test_retrying_the_failures_ends_as_if_nothing_had_failed_and_regrading_pays_only_judges(project, scripted, seed):
    workflow, start = write(project, seed)
    hire(scripted, failing=0)
    expected = course(carry_out(scripted, *start))
    hire(scripted, failing=0.3)
    carry_out(scripted, *start)
    hire(scripted, failing=0)
    assert course(carry_out(scripted, "resume", "--retry-failed")) == expected
    if "experiment" in workflow:
        solving = {call.prompt for call in scripted.calls} - set(
            re.findall(r"Step \d+\.", str(workflow["experiment"]["judge"]))
        )
        scripted.calls.clear()
        carry_out(scripted, "regrade")
        assert not solving & {call.prompt for call in scripted.calls}
