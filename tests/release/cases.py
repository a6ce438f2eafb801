"""The runs that a release stores in runs/, with the agents and files that they need.

The stored runs were made with these very agents, so add new ones rather than change them.
"""

import base64
import io
import json
import os
import shlex
from contextlib import contextmanager
from dataclasses import dataclass
from unittest.mock import patch

from PIL import Image

from agentteam.rehearsal import StandIn
from tests.support.checkouts import checkout, fill

PAUSED = 4  # the exit code


@dataclass(frozen=True)
class Case:
    command: str
    pause_after: int  # calls
    delivers: str | None = None  # a file in the user's folder
    exit_code: int = 0


CASES = {
    "run-experiment": Case("run quiz.yaml --copy-to out", 12, "out/two/team/answer.md"),
    "run-broker": Case("run poll.yaml --set question=1+1", 1),
    "ask-explore": Case("ask 1+1 -m ann -m bob --method explore --arbiter cy -f note.txt -o out.json", 1, "out.json"),
    "ask-consortium": Case("ask 1+1 -m ann -m bob --arbiter cy --min-iterations 2 -o out.json", 4, "out.json"),
    "ask-deliberate": Case("ask 1+1 -m ann -m bob --method deliberate --max-iterations 1 -o out.json", 3, "out.json"),
    "refine": Case("refine poster.png --team painter --rounds 2 --brief Bolder", 1, "poster.refined.png"),
    "build": Case(
        "build 'Count to two' --plan planner --execute editor --verify verifier --check 'grep -q 2 count' --apply",
        3,
        "count",
    ),
    "review": Case("review --team critic:2 --verify critic --fail-on high", 1, exit_code=5),
}

QUIZ = """
    inputs: {question: text}
    settings: {members: [ann, bob, cy]}
    phases:
      - {name: solve, ask: $members, prompt: $question, writes: [answer.md], returns: {answer: text}}
      - {name: elect, tally: solve.answer, rule: majority}
    experiment:
      dataset: rows.jsonl
      arms: {solo: {members: [cy]}, team: {}}
      judge:
        - {name: grade, ask: judge, reads: [result], prompt: "Reference: $answer", returns: {correct: boolean}}
      score: grade.correct
      also_score: [solve.answer]
"""
POLL = """
    inputs: {question: text}
    phases:
      - name: solve
        ask: {choose_from: [ann, bob, cy], budget: 0.6, at_least: 2}
        personas: [contrarian, professor]
        prompt: $question
        writes: [answer.md]
        returns: {answer: text}
      - {name: elect, tally: solve.answer, rule: majority}
"""
FINDING = {"severity": "high", "file": "count", "line": 1, "title": "Starts at 0", "detail": "It should be 1."}


def picture(colour):
    file = io.BytesIO()
    Image.new("RGB", (8, 8), colour).save(file, "PNG")
    return file.getvalue()


def _returning(**fields):
    return f"printf %s {shlex.quote(json.dumps(fields))} > result.json"


def _painting(colour):
    return f"echo {base64.b64encode(picture(colour)).decode()} | base64 -d > image.png"


def _member(answer):
    """Its text holds what it read, so another inbox or other labels give another result."""
    return f"""
        {{ echo I say {answer}.; grep -r . inbox --exclude=result.json | LC_ALL=C sort | cksum; }} > answer.md
        cp answer.md analysis.md
        label=$(ls inbox/propose 2> /dev/null | head -1)
        printf '{{"answer": "{answer}", "confidence": 0.9, "analysis": "Sound.", "dissent": "", "gaps": "Check it.",
            "votes": {{"%s": {{"credits": 50, "comment": "Right."}}}}}}' "$label" > result.json
    """


AGENTS = {
    "ann": _member(2),
    "bob": _member(2),
    "cy": _member(3),
    "judge": f"""
        if grep -rq "\\"$(sed -n 's/^Reference: //p')\\"" inbox --include=result.json
        then {_returning(correct=True)}; else {_returning(correct=False)}; fi
    """,
    "painter": f"""
        cksum < image.png > notes.md
        if grep -qi architect; then {_painting("green")}; else {_painting("blue")}; fi
    """,
    "planner": "echo Add one at a time. > plan.md",
    "editor": "n=$(cat repo/count); echo $((n + 1)) > repo/count; cp inbox/plan/A/plan.md notes.md",
    "verifier": _returning(approved=True, reasons="It counts."),
    "critic": f"grep -q '^+0' inbox/changes.patch && {_returning(summary='Not yet.', findings=[FINDING])}",
}


def write_inputs(project):
    """What the runs start from. A resumed run must do without these."""
    project.write("quiz.yaml", QUIZ)
    project.write("poll.yaml", POLL)
    project.write("note.txt", "Count in whole numbers.\n")
    project.rows([{"id": "one", "question": "1+2", "answer": "3"}, {"id": "two", "question": "1+1", "answer": "2"}])
    fill(project.folder, {"poster.png": picture("red")})


def write_checkout(project):
    """With a change to review, which is also where a build starts."""
    fill(checkout(project.folder, {"count": "7\n", ".gitignore": "*.*\n!.gitignore\n"}), {"count": "0\n"})


@contextmanager
def agents(project, price, says=""):
    """Each prints `says` on stderr. `refine` needs an image model to start, though the painter never calls it."""
    with StandIn() as stand_in, patch.dict(os.environ, GEMINI_API_KEY="made-up"):
        commands = {name: ["sh", "-c", f"printf '{says}' >&2\n{script}"] for name, script in AGENTS.items()}
        entries = {name: {"kind": "command", "command": it, "cost_per_call": price} for name, it in commands.items()}
        project.configure(agents=entries, image_tool={"base_url": stand_in.url})
        yield
