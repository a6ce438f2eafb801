"""`mine`: finds commits whose tests fail before them and pass after them, and writes each as a task for `bench`.

It calls no agent. Every test runs in the sandbox, on the same copies that `bench` will grade with.
"""

import asyncio
import json
import os
import re
import shlex
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

from agentteam import config, inputs
from agentteam.core import errors
from agentteam.core.errors import Rejected, UsageError
from agentteam.core.model import InputVersion, Step, WorkingCopy
from agentteam.core.seeds import digest
from agentteam.core.text import decode, one_line, printable, well_formed
from agentteam.execution.attempt import OUTPUT_FILE, Assignment, off_loop
from agentteam.execution.executor import Executor
from agentteam.execution.local import open_local
from agentteam.inputs.git import check_files, history, repositories, repository_settings, revisions
from agentteam.inputs.git.checkouts import Checkout
from agentteam.runs.plan import require_sealing
from agentteam.runs.repository import checkout_around, scratch_folder
from agentteam.store.records import Options

TESTS = "{tests}"
MOST_COMMITS = 2000  # how far back it looks
MOST_LINES, MOST_FILES = 1000, 30  # of code that one task may change
MOST_FAILURES = 10  # commits in a row whose own tests fail, before it stops looking
MOST_TRIES = 40  # test runs for one commit, to find the test files that pass
TIMEOUT = 1200  # seconds for one test run, as in bench.yaml
_PROSE = re.compile(r"(?i)\.(md|rst|txt|adoc)$|(^|/)(docs?/|\.github/|(changes|changelog|news|history|authors)$)")
_TRAILER = re.compile(r"(?im)^(signed-off-by|co-authored-by|reviewed-by|change-id|\(cherry picked from)\b.*\n?")

# The reasons for leaving a commit out, as the summary gives them.
MERGE = "a merge, or a commit with no parent"
NO_TESTS = "no test changes"
NO_CODE = "only tests, settings or documents change"
REVERT = "a revert"
DUPLICATE = "the same patch as an older commit"
HUGE = f"over {MOST_LINES:,} lines or {MOST_FILES} files of code change"
PASSES_BEFORE = "its tests pass without the change"
FAILS_AFTER = "its tests fail with the change"
UNSTABLE = "its tests don't end the same way twice"


@dataclass
class Progress:
    wanted: int
    found: int = 0  # This includes the tasks that the file had before.
    examined: int = 0
    lost: Counter[str] = field(default_factory=Counter)
    current: str = ""  # the subject of the commit that was examined last
    stopped: str = ""  # why it found fewer tasks than were wanted


@dataclass(frozen=True)
class _Candidate:
    commit: str
    parent: str
    message: str
    tests: Sequence[str]  # the test files that it adds or changes


class _Lost(Exception):
    """A commit is left out, for one of the reasons above."""

    def __init__(self, reason: str, output: str = "") -> None:
        self.reason, self.output = reason, output


async def mine(
    folder: Path, check: str | None, output: Path, options: Options, progress: Progress, tell: Callable[[], None]
) -> None:
    """Add tasks to `output` until it has enough. Each is written as soon as it is found, and `tell` is called then."""
    checkout = checkout_around(folder)
    check = (check or repository_settings.load(checkout.top).build.check or "").strip()
    if not check:
        raise UsageError(f'Name the command that runs the tests, as in: agentteam mine --check "pytest -q {TESTS}"')
    known = _known_commits(output)
    progress.found = len(known)
    with open_local(config.load(), options, rehearsal=False) as executor, scratch_folder() as root:
        require_sealing(executor.sandbox.name)
        miner = _Miner(checkout, check, executor, root)
        try:
            await _collect(miner, _candidates(checkout, known, progress), output, options.jobs, progress, tell)
        except Rejected as error:
            raise UsageError(f"Can't read the history of {printable(str(checkout.top))}: {error}") from None
    if progress.found < progress.wanted and not progress.stopped:
        progress.stopped = _why_so_few(checkout, progress)


async def _collect(
    miner: "_Miner",
    candidates: Iterator[_Candidate],
    output: Path,
    jobs: int,
    progress: Progress,
    tell: Callable[[], None],
) -> None:
    """Several commits are tested at once, but their results are taken in order, so `jobs` doesn't change the tasks."""
    testing: deque[tuple[_Candidate, asyncio.Task[dict[str, str]]]] = deque()
    failures: list[_Lost] = []
    try:
        while progress.found < progress.wanted and len(failures) < MOST_FAILURES:
            while len(testing) < min(jobs, progress.wanted - progress.found) and (each := next(candidates, None)):
                testing.append((each, asyncio.create_task(miner.commands(each))))
            if not testing:
                break
            candidate, test = testing.popleft()
            try:
                _append(output, _row(candidate, await test, miner.checkout.top, output))
                progress.found, failures = progress.found + 1, []
            except _Lost as lost:
                progress.lost[lost.reason] += 1
                failures = [*failures, lost] if lost.reason == FAILS_AFTER else []
            progress.examined, progress.current = progress.examined + 1, candidate.message.partition("\n")[0]
            tell()
        if failures and (len(failures) == MOST_FAILURES or not progress.found):
            progress.stopped = (
                "The check fails on commits that should pass it. Older commits may need other packages or another "
                f"command than today's. `agentteam shell` shows what a check sees. Its output:\n{failures[0].output}"
            )
    finally:
        for _, test in testing:
            test.cancel()
        await asyncio.gather(*(test for _, test in testing), return_exceptions=True)


def _why_so_few(checkout: Checkout, progress: Progress) -> str:
    if checkout.shallow_commits():
        return "This is a shallow clone, so older commits are missing. Run `git fetch --unshallow`, and mine again."
    if not progress.found and progress.lost.keys() <= {MERGE, NO_TESTS, NO_CODE}:
        return (
            "No commit changes both code and tests. Tests are known by their usual names and folders, such as "
            "tests/, test_*.py, *_test.go and *.test.js."
        )
    return f"It looks back {MOST_COMMITS:,} commits at most." if progress.examined >= MOST_COMMITS else ""


def _known_commits(output: Path) -> list[str]:
    """The commits of the tasks that the file already has, which a person may have edited."""
    if output.suffix.lower() not in (".jsonl", ".ndjson", ".json"):
        raise UsageError(f"Tasks are written as JSON Lines. End the name {printable(output.name)} in .jsonl.")
    if not output.exists():
        if not output.parent.is_dir():
            raise UsageError(f"The folder {printable(str(output.parent))} doesn't exist. Name another --output.")
        return []
    try:
        lines = filter(str.strip, decode(output.read_bytes()).split("\n"))
        return [json.loads(line)["solution"].rpartition("..")[2] for line in lines]
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        raise UsageError(
            f"{printable(str(output))} exists, and isn't a file of tasks. Name another --output."
        ) from None


def _candidates(checkout: Checkout, known: Sequence[str], progress: Progress) -> Iterator[_Candidate]:
    """The commits that could be tasks, the newest first. Those that an earlier run went through are skipped."""
    if not checkout.commit("HEAD"):
        raise UsageError("This repository has no commits to mine.")
    listed = checkout.git.line("rev-list", "--parents", f"--max-count={MOST_COMMITS}", "HEAD", "--")
    commits = [line.split() for line in listed.splitlines()]
    ids = [commit for commit, *_ in commits]
    # Each run goes back in time, so it has examined all commits between a task and the next one, if that is older.
    places = [ids.index(commit) for commit in map(checkout.commit, known) if commit and commit in ids]
    examined = {*places, *(index for start, end in pairwise(places) for index in range(start, end))}
    for index, (commit, *parents) in enumerate(commits):
        if index in examined:
            continue
        try:
            yield _candidate(checkout, commit, parents, ids[index + 1 :][: history.MOST_COMMITS])
        except _Lost as lost:
            progress.lost[lost.reason] += 1
            progress.examined += 1


def _candidate(checkout: Checkout, commit: str, parents: Sequence[str], older: Sequence[str]) -> _Candidate:
    if len(parents) != 1:
        raise _Lost(MERGE)
    counted = (line.split("\t", 2) for line in checkout.git.fields("diff-tree", "-r", "--numstat", parents[0], commit))
    sizes = {path: sum(int(it) for it in counts if it.isdigit()) for *counts, path in counted}
    tests = [path for path in sizes if check_files.is_test(path)]
    code = [path for path in sizes if not (path in tests or check_files.is_setting(path) or _PROSE.search(path))]
    if not (tests or any(map(check_files.has_inline_tests, code))):
        raise _Lost(NO_TESTS)
    if not code:
        raise _Lost(NO_CODE)
    message = checkout.git("log", "-1", "--no-show-signature", "--encoding=UTF-8", "--format=%B", commit, "--")
    if re.search(rb'\ARevert "|^This reverts commit ', message, re.MULTILINE):  # `git revert` writes both.
        raise _Lost(REVERT)
    if len(code) > MOST_FILES or sum(sizes[path] for path in code) > MOST_LINES:
        raise _Lost(HUGE)
    if _was_made_before(checkout, commit, code, older):
        raise _Lost(DUPLICATE)
    runnable = _runnable_tests(checkout, commit)
    statement = _TRAILER.sub("", message.decode(errors="replace")).strip()
    return _Candidate(commit, parents[0], statement, [path for path in tests if path in runnable])


def _was_made_before(checkout: Checkout, commit: str, code: Sequence[str], older: Sequence[str]) -> bool:
    """A change that was taken back and then made again is no task, because an agent can read it in the history."""
    git, commits = checkout.git.with_env(GIT_LITERAL_PATHSPECS="1"), "\n".join([commit, *older, ""]).encode()
    patches = git("diff-tree", "--stdin", "-U0", "--no-ext-diff", "--no-textconv", "--", *code, feed=[commits])
    ids = git("patch-id", "--stable", feed=[patches]).split()[::2]
    return any(each == ids[0] for each in ids[1:])


def _runnable_tests(checkout: Checkout, commit: str) -> set[str]:
    """A dataset is text, so its commands can't name a file whose name is not UTF-8."""
    return {path for path in check_files.runnable_tests(checkout.tree(commit)) if path == well_formed(path)}


def _row(candidate: _Candidate, commands: dict[str, str], top: Path, output: Path) -> dict[str, str]:
    path = os.path.relpath(top, output.parent.resolve())
    return {
        "id": f"task-{digest(candidate.commit)[:8]}",  # It may appear in paths, so it doesn't name the commit.
        "task": candidate.message or "Make the change that the project's maintainers made next.",
        "repo": f"{path}@{candidate.parent}",
        "solution": f"{path}@{candidate.parent}..{candidate.commit}",
        **commands,
    }


def _append(output: Path, row: dict[str, str]) -> None:
    line = json.dumps(row, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"
    with errors.explained(output.parent), output.open("a+b") as file:
        file.seek(max(0, file.tell() - 1))
        file.write(line if file.read() in (b"", b"\n") else b"\n" + line)


class _Miner:
    def __init__(self, checkout: Checkout, check: str, executor: Executor, root: Path) -> None:
        self.checkout, self._check, self._executor, self._root = checkout, check, executor, root
        self._failing: set[str] = set()  # test files that failed on a newer commit, and so probably will again
        self._has_passed = False
        self._finds_tests = False  # whether the check has been seen to run tests when it is given no files

    async def commands(self, candidate: _Candidate) -> dict[str, str]:
        """Return the task's `check`, which agents see, and its `grade`, which they don't. May raise _Lost."""
        try:
            return await self._test(candidate)
        finally:
            await off_loop(inputs.remove, self._root / candidate.commit)

    async def _test(self, candidate: _Candidate) -> dict[str, str]:
        own_tests = self._command(candidate.tests)
        solution = await off_loop(self._freeze, candidate, "solution", f"{candidate.parent}..{candidate.commit}")
        after = WorkingCopy(version=solution, keep=False)
        if output := await self._failure(own_tests, after):
            raise _Lost(FAILS_AFTER, output)
        parent = await off_loop(self._freeze, candidate, "repo", candidate.parent)
        hidden = await off_loop(repositories.judges, self._root / solution.path, own_tests, self._root / parent.path)
        before = WorkingCopy(version=parent, keep=False, restore=tuple(hidden), restore_from=solution)
        for reason in (PASSES_BEFORE, UNSTABLE):  # The tests must fail twice without the change.
            if not await self._failure(own_tests, before):
                raise _Lost(reason)
        whole = self._command(())
        grade = _both(own_tests, whole)
        # Given no files, some runners find no test and pass. That would let a fix break all the other tests.
        finds_tests = self._finds_tests or own_tests == whole or await self._failure(whole, before)
        if finds_tests and not await self._failure(grade, after):
            self._finds_tests = True
            return {"check": whole, "grade": grade}
        if own_tests == whole or await self._failure(own_tests, after):
            raise _Lost(UNSTABLE)
        # The whole suite can't guard against breakage, so the test files that pass on the real commit are named.
        others = await self._passing(candidate, after)
        existing = self.checkout.tree(candidate.parent).keys() & {*others, *candidate.tests}
        check = self._command(sorted(existing)) if existing else ""
        return {"check": check, "grade": _both(own_tests, self._command(others)) if others else own_tests}

    async def _passing(self, candidate: _Candidate, after: WorkingCopy) -> list[str]:
        """Find the commit's other test files that pass, by halving each group that fails."""
        files = _runnable_tests(self.checkout, candidate.commit).difference(candidate.tests)
        groups = deque(filter(None, [sorted(files - self._failing), sorted(files & self._failing)]))
        passing: list[list[str]] = []
        for _ in range(MOST_TRIES):
            if not groups:
                break
            if not await self._failure(self._command(group := groups.popleft()), after):
                passing.append(group)
            elif len(group) > 1:
                groups += [group[: len(group) // 2], group[len(group) // 2 :]]
        together = sorted(path for group in passing for path in group)
        if len(passing) > 1 and await self._failure(self._command(together), after):
            raise _Lost(UNSTABLE)
        self._failing = files.difference(together)
        return together

    def _command(self, tests: Sequence[str]) -> str:
        words = shlex.join(f"./{path}" if path.startswith("-") else path for path in tests)
        return self._check.replace(TESTS, words).strip()

    def _freeze(self, candidate: _Candidate, name: str, revision: str) -> InputVersion:
        with revisions.selected(self.checkout.top, revision) as selection, errors.explained(self._root):
            return inputs.freeze(name, "git", selection, self._root, f"{candidate.commit}/{name}")

    async def _failure(self, command: str, copy: WorkingCopy) -> str:
        """Run the command in a fresh copy. Returns the end of its output if it fails, and otherwise nothing."""
        folder = os.path.dirname(copy.version.folder or "")
        step = Step(member=None, prompt=command, works_on=copy, timeout=TIMEOUT)
        inputs.remove(self._root / folder / "output")
        result = await self._executor.attempt(Assignment(step, self._root, f"{folder}/output", f"{folder}/scratch"))
        if result.failure:
            return result.failure.message
        if result.fields["passed"]:
            self._has_passed = True
            return ""
        lines = (self._root / result.files[OUTPUT_FILE]).read_text("utf-8", "replace").splitlines()[-15:]
        output = "\n".join(f"    {one_line(line, 300)}" for line in [f"$ {command}", *lines])
        # These are the shell's own exit codes for a command that can't be found or can't be started.
        if result.exit_code in (126, 127) and not self._has_passed:
            raise UsageError(f"The check can't start in the sandbox. `agentteam shell` shows what it sees.\n{output}")
        return output


def _both(first: str, second: str) -> str:
    return first if first == second else f"({first}) && ({second})"
