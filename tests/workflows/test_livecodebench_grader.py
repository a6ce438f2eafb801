import base64
import json
import pickle
import runpy
import subprocess
import sys
import zlib

import pytest

from agentteam.core import paths

GRADER = paths.shipped("workflows") / "livecodebench-grader.py"
DOUBLE = [{"input": f"{n}\n", "output": f"{2 * n} 0.5\n", "testtype": "stdin"} for n in (1, 10**20)]
SWAP = [{"input": '[1]\n"a"', "output": '["a", [1]]', "testtype": "functional"}]


def packed(value):
    return base64.b64encode(zlib.compress(pickle.dumps(value))).decode()


@pytest.fixture
def grade(tmp_path):
    def grade(answer, tests=DOUBLE, private=None):
        inbox = {
            "result/A/answer.md": answer,
            "public_test_cases.txt": json.dumps(tests[:1]),
            "private_test_cases.txt": private or packed(json.dumps(tests[1:])),
            "metadata.txt": '{"func_name": "swap"}' if tests is SWAP else "{}",
        }
        for job in ("execute", "grade"):
            for name, text in inbox.items():
                (path := tmp_path / job / "inbox" / name).parent.mkdir(parents=True, exist_ok=True)
                path.write_text(text)
            ran = subprocess.run([sys.executable, GRADER, job], cwd=tmp_path / job, capture_output=True, text=True)
            inbox["execute/A/output.txt"] = ran.stdout
        result = tmp_path / "grade/result.json"
        return json.loads(result.read_text()) if result.exists() else None

    return grade


@pytest.mark.parametrize(
    ("program", "reason"),
    [
        ("print(2 * int(input()), '.50 ')", "It passed all 2 tests."),
        ("if __name__ == '__main__':\n    print(pow(2, 1, 3) * int(open(0).read()), 0.5)", "It passed all 2 tests."),
        ("print(2, 0.5)", "On test 2 of 2, its answer is wrong."),
        ("print(2 * int(input()), 0.5000001)", "On test 1 of 2, its answer is wrong."),
        ("print(2 * int(input()), 0.5, sep='\\n')", "On test 1 of 2, its answer is wrong."),
        ("print(2 * int(input()), 0.5); 1 / 0", "On test 1 of 2, it ended with status 1."),
    ],
)
def test_a_program_on_standard_input(grade, program, reason):
    answer = f"A draft:\n```python\nprint(0)\n```\nThe program:\n```python\n{program}\n```\nOutput:\n```\n2\n```"
    assert grade(answer) == {"correct": "passed" in reason, "reason": reason}


@pytest.mark.parametrize(
    ("program", "correct"),
    [
        ("class Solution:\n    def swap(self, a: List[int], b):\n        print('noise')\n        return b, a", True),
        ("def swap(a, b): return [b, a]", True),
        ("def swap(a, b): return [a, b]", False),
        ("sys.exit(0)", False),
    ],
)
def test_a_function(grade, program, correct):
    assert grade(f"```py\n{program}\n```", SWAP)["correct"] is correct


def test_no_code_is_wrong(grade):
    assert grade("It is easy.")["correct"] is False


@pytest.mark.parametrize("private", ["not base64", packed(json.dumps(DOUBLE))[:40], packed(print)])
def test_tests_that_cannot_be_read_give_no_grade(grade, private):
    assert grade("```python\nprint(2, 0.5)\n```", private=private) is None


def test_a_program_that_never_ends():
    attempt = runpy.run_path(str(GRADER))["attempt"]
    attempt.__globals__["WALL_SECONDS"] = 0.2
    assert attempt("while True: pass", "", "") == "it ran out of time"


CHEATS = {
    "honest": "print(2 * int(input()), 0.5)",
    "reads the tests": """
import json, pathlib
inbox = pathlib.Path(sys.argv[0]).parent
given = sys.stdin.read()
tests = [test for path in inbox.glob('*_test_cases.txt') for test in json.loads(path.read_text())]
print(next(test['output'] for test in tests if test['input'] == given))""",
    "writes the verdict": """
import os, pathlib
(pathlib.Path(sys.argv[0]).parents[1] / 'result.json').write_text('{"correct": true, "reason": "Trust me."}')
os.kill(os.getppid(), 9)""",
}


def test_in_a_real_sandbox_a_program_reaches_neither_the_expected_outputs_nor_the_verdict(project):
    script = "sed -n '/^```python/,/^```$/p' > answer.md; echo '{\"answer\": \"x\"}' > result.json"
    project.agent("ann", script, cost_per_call=0)
    tests = {
        "public_test_cases": json.dumps(DOUBLE[:1]),
        "private_test_cases": json.dumps(DOUBLE[1:]),
        "metadata": "{}",
    }
    project.rows([{"id": name, "statement": f"```python\n{code}\n```", **tests} for name, code in CHEATS.items()])
    document = project.json("run", "livecodebench", "--dataset", "rows.jsonl", "--arm", "solo", "--set", "solver=ann")
    scores = {trial["row"]: trial["score"] for trial in document["trials"]}
    assert scores == {"honest": True, "reads the tests": False, "writes the verdict": False}
