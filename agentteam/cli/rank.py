"""The command `rank`, in which a person orders each row's results without knowing which arm made which."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from agentteam.cli.flags import Json, RunId
from agentteam.core.errors import UsageError

if TYPE_CHECKING:
    from agentteam.engine.scoring import Ranking
    from agentteam.store import RunReader

_HELP = "Type each row's letters, best first, like B A C, or B A=C for a tie; or skip, or quit. Each row is saved."


def rank(
    run_id: RunId = None,
    again: Annotated[bool, typer.Option("--again", help="Also go through the rows that are ranked already.")] = False,
    as_json: Json = False,
) -> None:
    """Rank each row's results, blind and shuffled. Reads one line per row.

    $ agentteam rank
    """
    from agentteam.core.text import plural
    from agentteam.engine import scoring
    from agentteam.runs import document
    from agentteam.store import Store
    from agentteam.views.report import print_report
    from agentteam.views.terminal import console, label_rehearsal, say

    with Store() as store:
        run = store.find(run_id)
        _check(run)
        if not (contests := list(scoring.contests(run))):
            raise UsageError(f"No row of run {run.id} has two finished results yet. See `agentteam show {run.id}`.")
        if run.record().rehearsal:
            label_rehearsal(sys.stderr)
        _go_through(run, contests, again)
        if as_json:
            sys.stdout.writelines(document.stream(run))
        else:
            print_report(run, console())
        if left := sum(not contest.ranked for contest in scoring.contests(run)):
            say(f"{plural(left, 'row')} left. To go on: agentteam rank {run.id}", "yellow")


def _check(run: "RunReader") -> None:
    run.refuse_if_pruned()
    if run.workflow.score_kind != "rank" or not run.workflow.experiment:
        raise UsageError(f"Run {run.id} is no experiment with 'score: rank'. `agentteam runs` lists the others.")
    if run.workflow.ranker:
        raise UsageError(f"Run {run.id} is model-ranked, by {run.workflow.ranker[0]}. See `agentteam report {run.id}`.")
    if run.record().status == "running":
        raise UsageError(f"Run {run.id} is still going. Rank it when it has ended.")


def _go_through(run: "RunReader", contests: Sequence["Ranking"], again: bool) -> None:
    from agentteam.core.text import one_line
    from agentteam.engine import scoring
    from agentteam.store.writer import RunWriter
    from agentteam.views.terminal import say

    waiting = [(number, each) for number, each in enumerate(contests, 1) if again or not each.ranked]
    say(_HELP if waiting else "Every row is ranked. To rank them anew, add --again.")
    for number, contest in waiting:
        say(f"\nRow {number} of {len(contests)}: {one_line(contest.row.id, 60)}", "bold")
        _present(run, contest, run.folder / "ranking" / str(number))
        if (ranks := _ask(list(contest.entries))) is None:
            return
        with RunWriter(run) as writer:
            for letter, place in scoring.on_full_scale(ranks, len(run.workflow.arms)).items():
                writer.save_trial(contest.entries[letter].model_copy(update={"score": place}))


def _present(run: "RunReader", contest: "Ranking", folder: Path) -> None:
    """Show copies of the results, because the path of an original names the arm that made it."""
    import json

    from agentteam import inputs
    from agentteam.core.text import one_line
    from agentteam.engine import scoring
    from agentteam.inputs.files import images
    from agentteam.views import contact_sheet
    from agentteam.views.terminal import say, say_as_is

    for name, version in scoring.task(contest.row, run.workflow).items():
        shown = one_line(version.text, 2000) if version.text is not None else run.folder / version.path
        say(f"{name}: {shown}")
    inputs.remove(folder)
    tiles = []
    for letter, trial in contest.entries.items():
        for name, path in trial.files.items():
            copy = folder / letter / name
            _copy(run.folder / path, copy)
            say_as_is(f"  {letter}  {copy}")
            tiles += [contact_sheet.Tile(copy, letter)] if copy.suffix.lower() in images.SUFFIXES else []
        if trial.fields:
            say(f"  {letter}  {one_line(json.dumps(trial.fields, ensure_ascii=False), 2000)}")
    if tiles:
        heading = ("Rehearsal: " if run.record().rehearsal else "") + contest.row.id
        inputs.place(contact_sheet.draw(contact_sheet.wrap(tiles), heading), folder / "sheet.png")
        say(f"Side by side: {folder / 'sheet.png'}")


def _copy(source: Path, target: Path) -> None:
    import shutil

    from agentteam import inputs

    if source.is_dir():
        shutil.copytree(source, target, symlinks=True)
    else:
        inputs.place(source, target)


def _ask(letters: Sequence[str]) -> dict[str, float] | None:
    """Read one row's ranks. The result is empty for `skip`, and None for `quit` or the end of input."""
    from agentteam.engine import scoring
    from agentteam.views.terminal import say, user_can_type

    typing = user_can_type()
    while True:
        if typing:
            print("Best first: ", end="", file=sys.stderr, flush=True)
        line = sys.stdin.buffer.readline() if sys.stdin else b""
        typed = line.decode("utf-8-sig", "replace").strip()
        if not line or typed.lower() in ("q", "quit"):
            return None
        if typed.lower() in ("s", "skip"):
            return {}
        try:
            if typed:
                return scoring.parse_order(typed, letters)
        except ValueError as error:
            if not typing:  # in a pipe, every later line would be applied to the wrong row
                raise UsageError(f"{error} The rows before this one are saved.") from None
            say(str(error), "red")
