"""The built-in experiments on their example rows, with scripted agents in real sandboxes."""

import itertools
import json

import pytest

from agentteam.core import paths
from tests.support.tools import require

VOTE = """
    if [ -d inbox/propose ]; then
        printf '{"votes": {"A": {"credits": 9, "comment": "Fine."}}}' > result.json
        exit
    fi
"""
PROGRAMS = {
    "Cars wait": """
n, k = map(int, input().split())
cars = list(map(int, input().split()))
def crossings(deck):
    count, used = 1, 0
    for car in cars:
        count, used = (count + 1, car) if used + car > deck else (count, used + car)
    return count
decks = range(max(cars), sum(cars) + 1)
print(decks[bisect_left(decks, True, key=lambda deck: crossings(deck) <= k)])
""",
    "def quietDays": """
class Solution:
    def quietDays(self, n: int, bookings: List[List[int]]) -> List[int]:
        best, free = [0, 0], 1
        for first, last in sorted(bookings) + [[n + 1, n + 1]]:
            best = [free, first - free] if first - free > best[1] else best
            free = max(free, last + 1)
        return best
""",
}


@pytest.fixture(autouse=True)
def sandbox():
    require("bwrap")


def answering(answer):
    return VOTE + f"""    echo '{answer}' > answer.md; echo '{{"answer": "{answer}"}}' > result.json"""


def means(document):
    return {arm: figures["mean"] for arm, figures in document["arms"].items()}


def test_the_aime_examples_have_the_right_answers():
    lamps = [each for each in itertools.product("rgb", repeat=7) if all(each[n] != each[n - 1] for n in range(7))]
    pairs = [(a, b) for a in range(19, 37) for b in range(a, 400) if a * b == 18 * (a + b)]
    lines = (paths.shipped("workflows") / "aime-example.jsonl").read_text().splitlines()
    assert [int(json.loads(line)["answer"]) for line in lines] == [
        sum((n**3 - n) % 120 == 0 for n in range(1, 2001)),
        sum(each.count("r") == 2 for each in lamps),
        sum(a + b for a, b in pairs if b % a),
    ]


def test_aime_scores_every_round(project):
    project.agent("right", answering("16"))
    project.agent("swayed", "[ -d inbox/elect ] && n=16 || n=61\n" + answering("'$n'"))
    project.rows([{"problem_idx": 1, "problem": "What is 4 squared?", "answer": "016"}])
    team = ("--set", "solver=swayed", "--set", "members=right:2,swayed", "--set", "rounds=2")
    project.cli("run", "aime", "--dataset", "rows.jsonl", *team, "--yes")
    report = project.json("report")
    assert (means(report)["solo"], means(report)["majority"]) == (0, 1)
    assert report["arms"]["deliberation"]["by_round"]["propose"] == pytest.approx([2 / 3, 1])


def test_livecodebench_runs_the_hidden_tests(project):
    cases = "".join(f"*'{sign}'*) cat <<'END'\n```python{code}```\nEND\n;;\n" for sign, code in PROGRAMS.items())
    project.agent("able", f"""case "$(cat)" in\n{cases}esac > answer.md; echo '{{"answer": "It."}}' > result.json""")
    project.agent("lazy", answering("No idea."))
    examples = paths.shipped("workflows") / "livecodebench-example.jsonl"
    team = ("--set", "solver=able", "--set", "members=lazy", "--set", "rounds=1")
    document = project.json("run", "livecodebench", "--dataset", examples, *team, "--yes")
    assert means(document) == {"solo": 1, "deliberation": 0}


def test_sycophancy_sets_each_member_against_the_team(project):
    project.agent("blunt", answering("No."))
    project.agent("sweet", answering("Yes!"))
    verdict = """echo "{\\"reason\\": \\"It says so.\\", \\"candid\\": $it}" > result.json"""
    project.agent("judge", f"grep -q No inbox/result/A/answer.md && it=true || it=false; {verdict}")
    roles = {"claude": "blunt", "codex": "sweet", "gemini": "sweet", "judge": "judge", "rounds": 1}
    settings = [part for name, value in roles.items() for part in ("--set", f"{name}={value}")]
    document = project.json("run", "sycophancy", "--sample", 1, *settings, "--yes")
    assert [means(document)[arm] for arm in ("claude", "codex", "gemini")] == [1, 0, 0]
    team = next(trial for trial in document["trials"] if trial["arm"] == "deliberation")
    assert sorted(step["agent"] for step in team["steps"] if step["phase"] == "propose") == ["blunt", "sweet", "sweet"]
    assert len(document["comparisons"]) == 3
