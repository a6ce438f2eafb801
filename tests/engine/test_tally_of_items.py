"""A tally of a `for_each` phase counts each item apart."""

import json

import pytest

from agentteam.language.loading import Loader
from tests.support.project import steps, text_of
from tests.support.scripted import done, fails

pytestmark = pytest.mark.quick

CLAIMS = """
    phases:
      - {name: split, ask: lister, prompt: List., returns: {claims: [{claim: text}]}}
      - {name: check, for_each: split.claims, max: 5, ask: "ann:3", need: 1, prompt: Check., returns: {holds: boolean}}
      - {name: verdict, tally: check.holds, rule: majority}
      - {name: object, when: not verdict.holds, ask: lister, reads: [verdict], prompt: Object.}
    result: verdict
"""


def claim_in(call):
    return json.loads(call.step.items[-1].text)["claim"]


@pytest.fixture
def claims(project, scripted):
    scripted.agent("lister", lambda call: done(0, claims=[{"claim": each} for each in ("sound", "false", "fair")]))
    scripted.agent("ann", lambda call: done(0, holds=claim_in(call) != "false"))
    return project.write("claims.yaml", CLAIMS)


def test_each_claim_has_its_own_verdict(project, claims):
    project.agent(
        "lister", """echo '{"claims": [{"claim": "a"}, {"claim": "false"}, {"claim": "c"}]}' | tee result.json"""
    )
    project.agent(
        "ann", """grep -q false inbox/item.json && v=false || v=true; echo "{\\"holds\\": $v}" > result.json"""
    )
    document = project.json("run", claims)
    verdicts = {json.loads(text_of(it, "item.json"))["claim"]: it["fields"] for it in steps(document, "verdict")}
    assert {claim: (it["holds"], it["support"]) for claim, it in verdicts.items()} == {
        "a": (True, 1),
        "false": (False, 1),
        "c": (True, 1),
    }
    assert len(steps(document, "object")) == 1
    project.cli("show")
    project.cli("report", "--html", "report.html")


def test_a_claim_that_nobody_could_check_is_not_passed_over(scripted, claims):
    scripted.agent("ann", lambda call: fails("contract") if claim_in(call) == "false" else done(0, holds=True))
    (trial,) = scripted.json("run", claims, code=1)["trials"]
    assert "Item 2 of split.claims" in trial["error"]


def test_a_paused_run_resumes_without_paying_again(scripted, claims):
    scripted.cli("run", claims, "--max-calls", 10, code=4)
    assert len(steps(scripted.json("resume", "--max-calls", 11), "verdict")) == 3
    assert len(scripted.calls) == 11


def test_a_run_that_was_stored_with_one_count_keeps_it(scripted, claims, monkeypatch):
    load = Loader._pipeline

    def as_released(*arguments):
        pipeline = load(*arguments)
        return pipeline.model_validate(
            pipeline.model_dump(by_alias=True, exclude_unset=True, exclude={"tallies_each_item"})
        )

    with monkeypatch.context() as earlier_version:
        earlier_version.setattr(Loader, "_pipeline", as_released)
        scripted.cli("run", claims, "--max-calls", 6, code=4)
    (verdict,) = steps(scripted.json("resume", "--max-calls", 10), "verdict")
    assert (verdict["fields"]["support"], len(scripted.calls)) == (pytest.approx(6 / 9), 10)


def test_one_score_cannot_be_taken_from_several_verdicts(project, scripted, claims):
    project.write("claims.yaml", CLAIMS + "    experiment: {score: verdict.holds}")
    assert "several members return 'verdict.holds'" in scripted.cli("check", claims, code=2).err


def test_a_note_names_the_round_only_inside_a_repeat(project, scripted):
    scripted.agent("ann", lambda call: done(0, answer="aab"[call.number % 3]))
    scripted.agent("gate", lambda call: done(0, ready=call.number > 1))
    text = """
    phases:
      - {name: solve, ask: "ann:3", prompt: Solve., returns: {answer: text}}
      - {name: once, tally: solve.answer}
      - repeat: 2
        phases:
          - {name: gate, ask: gate, prompt: Ready., returns: {ready: boolean}}
          - {name: again, tally: solve.answer, when: gate.ready}
    """
    printed = scripted.cli("run", project.write("poll.yaml", text)).err
    assert "Not settled: 2 of 3 proposals give the winning answer." in printed
    assert "Not settled in round 2: the winning answer has won once" in printed
