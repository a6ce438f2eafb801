"""The check's first run, on the untouched code. It is free, and tells a failing test from a check that can't work."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from agentteam import inputs
from agentteam.core.errors import UsageError
from agentteam.core.model import InboxFile, InputVersion, Step, WorkingCopy
from agentteam.core.text import printable
from agentteam.execution.attempt import OUTPUT_FILE
from agentteam.execution.executor import Executor
from agentteam.runs.diagnosis import SCRATCH_NAME, Diagnosis
from agentteam.store.reader import SCRATCH
from agentteam.store.records import Row

INPUT = "precheck"
SHOWN_LINES, PLANNER_LINES = 15, 200
_COLOURS = re.compile(r"\x1b\[[\d;]*[A-Za-z]")


async def run(check: str, executor: Executor, sandbox: str, root: Path, row: Row) -> tuple[str, Row]:
    """Gives words for the plan, and the row with the outcome as an input.

    Raises UsageError if no edit could make the check pass, or if its passing would prove nothing.
    """
    repository = next(version for version in row.inputs.values() if version.kind == "git")
    copies, diagnosis = _Copies(executor, root, repository), Diagnosis(root / repository.path, sandbox)
    if risk := diagnosis.risk():
        raise UsageError(f"The check might not run the edited code. {risk}")
    code, output = await copies.execute(check)
    shown = _last_lines(output, SHOWN_LINES, "    ")
    if code and (cause := await _cause(check, code, output, copies, diagnosis)):
        raise UsageError(
            f"The check can't work in the sandbox.{shown}\n{cause}\n"
            "Nothing was spent. `agentteam shell` shows what a check sees, and --no-precheck goes ahead regardless."
        )
    verdict = f"{'passes' if code == 0 else 'fails'} on the untouched code"
    told = f"The check {verdict}.\n{'' if code == 0 else _last_lines(output, PLANNER_LINES)}"
    row = row.model_copy(update={"inputs": {**row.inputs, INPUT: inputs.text(INPUT, told)}})
    return f"check: {verdict}{'' if code == 0 else shown}", row


@dataclass(frozen=True)
class _Copies:
    executor: Executor
    root: Path
    repository: InputVersion

    async def execute(self, command: str, more: Sequence[str] = (), top: Path = Path()) -> tuple[int | None, str]:
        """In a new copy, with `more` of the files under `top`. Gives the exit status, if any, and the output."""
        step = Step(
            member=None,
            prompt=f"cp -R ../inbox/more/. .\n{command}" if more else command,
            items=tuple(InboxFile(path=f"more/{path}", source=str(top / path)) for path in more),
            works_on=WorkingCopy(version=self.repository, keep=False),
        )
        try:
            stored, scratch = f"{SCRATCH}/output", f"{SCRATCH}/{SCRATCH_NAME}"
            result = await self.executor.attempt(step, self.root, stored, scratch, lambda _: None)
            if result.failure and result.failure.kind in ("timeout", "silence"):  # a hang may be the task
                return None, result.failure.message
            if result.failure:
                raise UsageError(f"The check can't finish. {result.failure.message} Nothing was spent.")
            output = (self.root / result.files[OUTPUT_FILE]).read_text("utf-8", "replace") if result.files else ""
            return 0 if result.fields["passed"] else result.exit_code or 1, _COLOURS.sub("", output)
        finally:
            inputs.remove(self.root / SCRATCH)


async def _cause(check: str, code: int, output: str, copies: _Copies, diagnosis: Diagnosis) -> str | None:
    suspects, lacking = diagnosis.suspects(code, output), []
    if tests := [f"({it.test}) >/dev/null 2>&1 || echo {at}" for at, it in enumerate(suspects) if it.test]:
        lacking = (await copies.execute("\n".join(tests)))[1].split()
    named = [it.file for it in suspects if it.file]
    sure = (it for at, it in enumerate(suspects) if not it.file and (not it.test or str(at) in lacking))
    advice = next((it.advice for it in sure), None)
    if (advice and not named) or not (files := diagnosis.generated(named)):
        return advice
    # A word can match a file's name by chance, and a compiler doesn't name the generated file that it misses.
    again, output = await copies.execute(check, files, diagnosis.top)
    still = {it.file for it in diagnosis.suspects(again, output)} if again else set()
    if helped := [file for file in named if file in files and file not in still]:
        return diagnosis.include(helped)
    return diagnosis.include(files) if again == 0 else advice


def _last_lines(output: str, count: int, indent: str = "") -> str:
    return "".join(f"\n{indent}{printable(line[:300])}" for line in output.rstrip().splitlines()[-count:])
