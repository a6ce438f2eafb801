"""Run the program in a result's answer.md against a LiveCodeBench problem's tests, and write result.json.

It runs inside a step's sandbox, on the system's Python, so it uses only the standard library.
Grading takes two steps, so that the program can reach neither the expected outputs nor the verdict. `execute` runs it
on the tests' inputs and prints a digest of each output. `grade`, in another sandbox, compares those with the tests.
"""

import base64
import builtins
import contextlib
import hashlib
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
from decimal import MAX_EMAX, MAX_PREC, MIN_EMIN, Context, Decimal
from pathlib import Path

SECONDS = 6  # of processor time per test, so that a busy machine fails no program
WALL_SECONDS = 5 * SECONDS
MAX_TESTS_BYTES = 1_000_000_000
MAX_OUTPUT_BYTES = 64_000_000
MAX_MEMORY_BYTES = 4_000_000_000
# Starter code names `List` and the like without importing them, as on the site it comes from.
PRELOADED = ("typing", "string", "re", "math", "heapq", "bisect", "itertools", "functools", "collections")
INBOX = Path("inbox")
TEST_FILES = (INBOX / "public_test_cases.txt", INBOX / "private_test_cases.txt")
INPUTS = "inputs.json"
THIS_PROGRAM = (sys.executable, "-I", "-X", "utf8", os.path.abspath(__file__))
EXACT = Context(prec=MAX_PREC, Emax=MAX_EMAX, Emin=MIN_EMIN)
STARTED, NO_PROGRAM = "A digest of each output follows.", "answer.md holds no Python code block."
FAULT = re.compile(r"it ran out of time|it ended with status -?\d{1,3}")


class DataOnly(pickle.Unpickler):
    def find_class(self, module, name):
        raise pickle.UnpicklingError(f"the tests name the code {module}.{name}, and may hold only data")


def read_tests(path):
    text = path.read_text("utf-8").strip()
    if not text.startswith("["):
        stream = zlib.decompressobj()
        pickled = stream.decompress(base64.b64decode(text), MAX_TESTS_BYTES)
        if not stream.eof:
            sys.exit(f"{path.stem} is cut short, or unpacks to more than {MAX_TESTS_BYTES:,} bytes.")
        text = DataOnly(io.BytesIO(pickled)).load()
    return json.loads(text)


def program_in(answer):
    blocks = re.findall(r"(?ms)^( *)(`{3,}) *(\w*)[^\n`]*\n(.*?)^ *\2`* *$", answer)
    marked = [block for block in blocks if block[2].lower() in ("python", "python3", "py")]
    if not (usable := marked or [block for block in blocks if not block[2]]):
        return None
    indent, _, _, code = usable[-1]
    return re.sub(f"(?m)^{indent}", "", code)


def digest(output, is_call):
    """The same for outputs that count as equal, and short enough to hand from one step to the next."""
    if is_call:
        try:
            plain = json.dumps(plain_value(json.loads(output)), sort_keys=True)
        except (ValueError, RecursionError):
            return "unreadable"
    else:
        plain = "\n".join(plain_line(line.strip()) for line in output.strip().split("\n"))
    return hashlib.sha256(plain.encode("utf-8", "replace")).hexdigest()


def plain_line(line):
    try:
        return " ".join(str(EXACT.normalize(Decimal(word)) or 0) for word in line.split())
    except ArithmeticError:
        return line


def plain_value(value):
    """As Python compares them, 1, 1.0 and true are one value."""
    if isinstance(value, list):
        return [plain_value(each) for each in value]
    if isinstance(value, dict):
        return {name: plain_value(each) for name, each in value.items()}
    return int(value) if isinstance(value, bool) or (isinstance(value, float) and value.is_integer()) else value


def attempt(program, given, function):
    """The digest of the program's output for one input, or why there is none."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "solution.py").write_text(program, "utf-8")
        (folder / "in").write_text(given, "utf-8")
        with (folder / "in").open() as stdin, (folder / "out").open("w+b") as stdout:
            command = [*THIS_PROGRAM, "solution", function]
            child = subprocess.Popen(
                command, cwd=folder, stdin=stdin, stdout=stdout, stderr=subprocess.DEVNULL, start_new_session=True
            )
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
    return f"it ended with status {code}" if code else digest(got, bool(function))


def problem():
    """Its tests, each with the name of the function to call, which is empty for a test on standard input."""
    tests = [test for column in TEST_FILES for test in read_tests(column)]
    function = json.loads((INBOX / "metadata.txt").read_text("utf-8")).get("func_name")
    if not tests or (not function and any(test["testtype"] == "functional" for test in tests)):
        sys.exit("The problem has no tests, or its metadata names no function to call.")
    return [(test, function if test["testtype"] == "functional" else "") for test in tests]


def execute():
    """Leave the expected outputs neither on disk nor in memory, by going on as a new program."""
    Path(INPUTS).write_text(json.dumps([(test["input"], function) for test, function in problem()]))
    for path in TEST_FILES:
        path.unlink()
    os.execv(sys.executable, [*THIS_PROGRAM, "inputs"])


def run_on_inputs():
    """Print a line for each test, as far as the first on which the program fails to end well."""
    inputs = json.loads(Path(INPUTS).read_text())
    program = program_in((INBOX / "result/A/answer.md").read_text("utf-8", "replace"))
    print(NO_PROGRAM if program is None else STARTED, flush=True)
    for given, function in inputs if program is not None else ():
        print(outcome := attempt(program, given, function), flush=True)
        if FAULT.fullmatch(outcome):
            return


def grade():
    """The program could have written anything in the other step's output, but never knew which digests are right."""
    tests = problem()
    first, *outcomes = (INBOX / "execute/A/output.txt").read_text("utf-8", "replace").split("\n")
    if first == NO_PROGRAM:
        return False, NO_PROGRAM
    if first != STARTED:
        sys.exit("The program was never started. See the output of the phase `execute`.")
    outcomes += [""] * len(tests)
    for number, ((test, function), outcome) in enumerate(zip(tests, outcomes), 1):  # noqa: B905 (Python 3.9)
        if outcome == "unreadable" or outcome != digest(test["output"], bool(function)):
            why = outcome if FAULT.fullmatch(outcome) else "its answer is wrong"
            return False, f"On test {number} of {len(tests)}, {why}."
    return True, f"It passed all {len(tests)} tests."


def write_verdict():
    correct, reason = grade()
    print(reason)
    Path("result.json").write_text(json.dumps({"correct": correct, "reason": reason}))
    sys.exit(0 if correct else 1)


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
    jobs = {"execute": execute, "inputs": run_on_inputs, "solution": run_solution, "grade": write_verdict}
    jobs[sys.argv[1]](*sys.argv[2:])
