"""Lists of plain values, `$item` in prompts, conditions on words, and the other ways to score `compare`."""

import pytest

from agentteam.core.answers import equality
from tests.support.project import steps
from tests.support.scripted import done

pytestmark = pytest.mark.quick

CLAIMS = """
inputs: {text: text}
phases:
  - {name: split, ask: splitter, prompt: $text, returns: {claims: %s}}
  - name: test
    for_each: split.claims
    max: 5
    ask: checker:3
    prompt: "Is it so? %s. Price: $$5"
    returns: {verdict: holds | fails}
  - {name: vote, tally: test.verdict}
  - {name: praise, when: vote.verdict == Holds, ask: splitter, prompt: Well done}
  - {name: warn, when: not vote.verdict == holds, ask: splitter, prompt: Careful}
result: vote
"""


@pytest.mark.parametrize(
    ("kind", "mention", "claims"),
    [
        ("[text]", "$item", ["Ice is cold", "$text is $item.cold"]),
        ("[{claim: text}]", "$item.claim", [{"claim": "Ice is cold"}, {"claim": "$text is $item.cold"}]),
    ],
)
def test_a_claim_checker_has_one_verdict_for_each_claim(project, scripted, kind, mention, claims):
    project.write("claims.yaml", CLAIMS % (kind, mention))
    scripted.agent("splitter", lambda call: done(claims=claims))
    scripted.agent("checker", lambda call: done(verdict="holds" if "Ice" in call.prompt else "fails"))
    document = scripted.json("run", "claims.yaml", "--set", "text=Two claims")
    prompts = {call.prompt for call in scripted.calls if call.agent == "checker"}
    assert prompts == {"Is it so? Ice is cold. Price: $5", "Is it so? $text is $item.cold. Price: $5"}
    assert [step["fields"]["verdict"] for step in steps(document, "vote")] == ["holds", "fails"]
    assert (len(steps(document, "praise")), len(steps(document, "warn"))) == (0, 1)


@pytest.mark.parametrize(
    ("old", "new", "hint"),
    [
        ("$item.claim", "$item.clam", "Did you mean 'claim'?"),
        ("== Holds", "== hold", "Did you mean 'holds'?"),
        ("vote.verdict == Holds", "vote.settled == true", "Name a boolean alone"),
        ("claim: text", "claim: string", "Did you mean 'text'?"),
        ("[{claim: text}]", "[integer]", "Did you mean 'number'?"),
        ("prompt: Careful", "prompt: $item", "'$item' is no input or setting"),
    ],
)
def test_mistakes_get_a_hint(project, scripted, old, new, hint):
    project.write("claims.yaml", (CLAIMS % ("[{claim: text}]", "$item.claim")).replace(old, new))
    scripted.agent("splitter")
    scripted.agent("checker")
    assert hint in scripted.cli("check", "claims.yaml", code=2).err


def test_a_list_of_numbers_is_read_from_a_real_step(project):
    project.write("list.yaml", "phases: [{name: count, ask: counter, prompt: Count, returns: {found: [number]}}]")
    project.agent("counter", """echo '{"found": [1, "2.5"]}' > result.json""")
    assert steps(project.json("run", "list.yaml"))[0]["fields"] == {"found": [1, 2.5]}


@pytest.mark.parametrize(
    ("answer", "reference", "grade"),
    [
        ("about 101", "100", "right"),
        ("101.1", "100", "wrong"),
        ("-99.5", "-100", "right"),
        ("0.001", "0", "wrong"),
        ("25.1%", "0.25", "right"),
        ("100 kg", "100.5 km", "wrong"),
        ("10000", "100", "wrong"),
        ("0.333", r"\frac{1}{3}", "right"),
        ("Apollo 1001", "Apollo 1000", "wrong"),
    ],
)
def test_tolerance_is_a_share_of_the_reference(answer, reference, grade):
    assert equality.grade(answer, [reference], "auto", tolerance=0.01) == grade


@pytest.mark.parametrize(
    ("setting", "scores", "judged"),
    [("judge=", [False, False], 0), ("tolerance=0.01", [True, False], 0), ("judge=judge", [True, True], 6)],
)
def test_compare_matches_or_asks_a_judge(project, scripted, setting, scores, judged):
    project.rows([{"question": "Pi?", "answer": "3.14159"}, {"question": "Why?", "answer": "Light is scattered."}])
    scripted.agent("member", lambda call: done(answer="3.14" if "Pi" in call.prompt else "By scattering"))
    scripted.agent("judge", lambda call: done(correct=True))
    document = scripted.json("run", "compare", "--dataset", "rows.jsonl", "--set", "members=member:2", "--set", setting)
    assert [trial["score"] for trial in document["trials"]] == scores
    assert sum(call.agent == "judge" for call in scripted.calls) == judged
