"""What a stored review found."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from agentteam.core.text import one_line, plural
from agentteam.inputs.git.repository_settings import Severity
from agentteam.store import RunReader

SEVERITIES: tuple[str, ...] = get_args(Severity)  # the worst first
FINDING_FIELDS = {"severity": "choice", "file": "text", "line": "number", "title": "text", "detail": "text"}
_LAST_LINE = 2**31 - 1  # the most that readers of SARIF take


@dataclass(frozen=True)
class ReviewFinding:
    """All its text is an agent's."""

    severity: str
    file: str  # from the top of the repository, and never out of it; "." for no file in particular
    line: int  # 0 for the file as a whole
    title: str  # one line
    detail: str

    @property
    def place(self) -> str:
        return one_line(self.file, 700) + (f":{self.line}" if self.line else "")


@dataclass(frozen=True)
class ReviewResult:
    findings: tuple[ReviewFinding, ...] = ()  # the worst first
    summary: str = ""
    heard: int = 0  # reviewers who answered
    asked: int = 0
    rehearsal: bool = False
    fail_on: str | None = None

    @classmethod
    def of(cls, run: RunReader) -> "ReviewResult | None":
        """None unless the review was finished: an empty list would pass for a sound change."""
        record, trial = run.record(), run.trials()[0]
        if record.status != "done":
            return None
        files = run.folder / next(it for it in next(run.rows()).inputs.values() if it.kind == "git").path
        findings = [_finding(fields, files) for fields in trial.fields["findings"]]
        findings.sort(key=lambda it: (SEVERITIES.index(it.severity), it.file, it.line))
        steps = run.steps(trial)
        first = next(step for step in steps if "findings" in step.fields)
        reviews = [step for step in steps if (step.phase, step.round) == (first.phase, first.round)]
        return cls(
            findings=tuple(findings),
            summary=str(trial.fields.get("summary", "")).strip(),
            heard=sum(step.status == "ok" for step in reviews),
            asked=len(reviews),
            rehearsal=record.rehearsal,
            fail_on=record.delivery["fail_on"],
        )

    @property
    def headline(self) -> str:
        if not self.asked:
            return "There was nothing to review."
        count = plural(len(self.findings), "finding") if self.findings else "No findings"
        return f"{count}, from {self.heard} of {plural(self.asked, 'reviewer')}."

    @property
    def fails(self) -> bool:
        """Whether a finding is as severe as `--fail-on`."""
        failing = SEVERITIES[: SEVERITIES.index(self.fail_on) + 1] if self.fail_on else ()
        return any(finding.severity in failing for finding in self.findings)


def _finding(fields: dict[str, Any], files: Path) -> ReviewFinding:
    line = int(fields["line"]) if 1 <= fields["line"] <= _LAST_LINE else 0
    title, detail = one_line(fields["title"], 500), fields["detail"].strip()
    return ReviewFinding(fields["severity"], _from_top(fields["file"], files), line, title, detail)


def _from_top(written: str, files: Path) -> str:
    """Agents also write `repo/a.py`, `./a.py`, `b/a.py` as in a patch, or the whole path in their sandbox."""
    parts = [part for part in os.path.normpath(written.strip()).split("/") if part not in ("", ".", "..")]
    spellings = [parts]
    if files.name in parts:
        spellings.append(parts[parts.index(files.name) + 1 :])
    if parts[:1] in (["a"], ["b"]):
        spellings.append(parts[1:])
    return "/".join(next((it for it in spellings if os.path.lexists(files.joinpath(*it))), parts)) or "."
