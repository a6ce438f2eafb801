"""Run the program in a result's answer.md against a LiveCodeBench problem's tests, and write result.json.

It runs inside a step's sandbox, on the system's Python, so it uses only the standard library.
Without arguments it grades. With them it is the child process that runs one test.
"""

import base64
import builtins
import contextlib
import importlib
import io
import json
import os
import pickle
import re
import resource
import signal
import subprocess
import sys
import tempfile
import zlib
from decimal import Decimal, InvalidOperation
from pathlib import Path

SECONDS = 6  # of processor time per test, so that a busy machine fails no program
WALL_SECONDS = 5 * SECONDS
MAX_TESTS_BYTES = 1_000_000_000
MAX_OUTPUT_BYTES = 64_000_000
MAX_MEMORY_BYTES = 4_000_000_000
# Starter code names `List` and the like without importing them, as on the site it comes from.
PRELOADED = ("typing", "string", "re", "math", "heapq", "bisect", "itertools", "functools", "collections")
INBOX = Path("inbox")


class DataOnly(pickle.Unpickler):
    def find_class(self, module, name):
        raise pickle.UnpicklingError(f"the tests name the code {module}.{name}, and may hold only data")


def take_tests(name):
    """Read a column of tests, and remove its file, so that no program finds the expected outputs there."""
    path = INBOX / f"{name}.txt"
    text = path.read_text("utf-8").strip()
    with contextlib.suppress(OSError):
        path.unlink()
    if not text.startswith("["):
        stream = zlib.decompressobj()
        pickled = stream.decompress(base64.b64decode(text), MAX_TESTS_BYTES)
        if not stream.eof:
            sys.exit(f"{name} is cut short, or unpacks to more than {MAX_TESTS_BYTES:,} bytes.")
        text = DataOnly(io.BytesIO(pickled)).load()
    return json.loads(text)


def program_in(answer):
    blocks = re.findall(r"(?ms)^( *)(`{3,}) *(\w*)[^\n`]*\n(.*?)^ *\2`* *$", answer)
    marked = [block for block in blocks if block[2].lower() in ("python", "python3", "py")]
    if not (usable := marked or [block for block in blocks if not block[2]]):
        return None
    indent, _, _, code = usable[-1]
    return re.sub(f"(?m)^{indent}", "", code)


def same_output(got, expected):
    lines = [[line.strip() for line in text.strip().split("\n")] for text in (got, expected)]
    return len(lines[0]) == len(lines[1]) and all(map(same_line, *lines))


def same_line(got, expected):
    try:
        return got == expected or list(map(Decimal, got.split())) == list(map(Decimal, expected.split()))
    except InvalidOperation:
        return False


def same_value(got, expected):
    try:
        return json.loads(got) == expected
    except ValueError:
        return False


def fault(program, test, function):
    """What is wrong with the program on this test, if anything."""
    is_call = test["testtype"] == "functional"
    expected = json.loads(test["output"]) if is_call else test["output"]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "solution.py").write_text(program, "utf-8")
        (folder / "in").write_text(test["input"], "utf-8")
        command = [sys.executable, "-I", "-X", "utf8", os.path.abspath(__file__), function if is_call else ""]
        with (folder / "in").open() as stdin, (folder / "out").open("w+b") as stdout:
            child = subprocess.Popen(command, cwd=folder, stdin=stdin, stdout=stdout, start_new_session=True)
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(WALL_SECONDS)
            code = child.poll()
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()
            stdout.seek(0)
            got = stdout.read().decode("utf-8", "replace")
    if code in (None, -signal.SIGXCPU, -signal.SIGKILL):
        return "it ran out of time"
    if code:
        return f"it ended with status {code}"
    return None if (same_value if is_call else same_output)(got, expected) else "its answer is wrong"


def grade():
    tests = take_tests("public_test_cases") + take_tests("private_test_cases")
    function = json.loads((INBOX / "metadata.txt").read_text("utf-8")).get("func_name")
    if not tests or (not function and any(test["testtype"] == "functional" for test in tests)):
        sys.exit("The problem has no tests, or its metadata names no function to call.")
    program = program_in((INBOX / "result/A/answer.md").read_text("utf-8", "replace"))
    if program is None:
        return False, "answer.md holds no Python code block."
    for number, test in enumerate(tests, 1):
        if problem := fault(program, test, function):
            return False, f"On test {number} of {len(tests)}, {problem}."
    return True, f"It passed all {len(tests)} tests."


def run_solution(function):
    limits = {
        resource.RLIMIT_CPU: SECONDS,
        resource.RLIMIT_FSIZE: MAX_OUTPUT_BYTES,
        resource.RLIMIT_AS: MAX_MEMORY_BYTES,
        resource.RLIMIT_CORE: 0,
    }
    for limit, most in limits.items():
        with contextlib.suppress(ValueError, OSError):  # macOS refuses some
            resource.setrlimit(limit, (most, most))
    sys.setrecursionlimit(50_000)
    scope = {"sys": sys}
    for module in map(importlib.import_module, PRELOADED):
        names = getattr(module, "__all__", dir(module))
        scope.update({name: getattr(module, name) for name in names if not hasattr(builtins, name)})
    scope.update({name: sys.modules[name] for name in PRELOADED}, __name__="solution" if function else "__main__")
    code = compile(Path("solution.py").read_text("utf-8"), "solution.py", "exec")
    if not function:
        exec(code, scope)
        return
    arguments = [json.loads(line) for line in sys.stdin.read().split("\n") if line.strip()]
    with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere):
        exec(code, scope)
        value = (getattr(scope["Solution"](), function) if "Solution" in scope else scope[function])(*arguments)
    print(json.dumps(value))


if __name__ == "__main__":
    if sys.argv[1:]:
        run_solution(sys.argv[1])
    else:
        correct, reason = grade()
        print(reason)
        Path("result.json").write_text(json.dumps({"correct": correct, "reason": reason}))
        sys.exit(0 if correct else 1)
