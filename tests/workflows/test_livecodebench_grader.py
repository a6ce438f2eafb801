import base64
import json
import pickle
import runpy
import subprocess
import sys
import zlib

import pytest

from agentteam import paths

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
        (tmp_path / "inbox/result/A").mkdir(parents=True)
        for name, text in inbox.items():
            (tmp_path / "inbox" / name).write_text(text)
        subprocess.run([sys.executable, GRADER], cwd=tmp_path, capture_output=True)
        result = tmp_path / "result.json"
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
    fault = runpy.run_path(str(GRADER))["fault"]
    fault.__globals__["WALL_SECONDS"] = 0.2
    assert fault("while True: pass", DOUBLE[0], None) == "it ran out of time"
