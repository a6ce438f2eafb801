import io

import pytest
from rich.console import Console

from agentteam.views.report import print_report
from tests.support.recorded import published, recording

pytestmark = pytest.mark.quick


def shown(run, **options):
    console = Console(file=io.StringIO(), width=80)
    print_report(run, console, **options)
    return console.file.getvalue()


def rows(text):
    return [" ".join(line.split()) for line in text.splitlines()]


def test_scores_spending_and_verdict():
    text = shown(published())
    assert "mixture 26/50 52% 38.5 to 65.2%" in rows(text)
    assert "solo 21/50 42% 29.4 to 55.8%" in rows(text)
    assert "mixture 200 $50.00 200.0k 33m20s $1.92 7.7k 1m17s" in rows(text)
    assert "(judges) 100 $1.00 100.0k 16m40s" in rows(text)
    assert "mixture +10 points over solo, inconclusive at 50 rows" in text
    assert "p = 0.227" in " ".join(text.split())


def test_a_rehearsal_has_no_verdict():
    text = shown(published(record={"rehearsal": True}))
    assert "Scores: meaningless in a rehearsal" in text
    assert "inconclusive" not in text
    assert "p =" not in text


def test_the_widest_tables_fit_eighty_columns_whole():
    with recording(("single-model", "deliberation"), record={"status": "paused"}) as it:
        for arm in ("single-model", "deliberation"):
            for row, status, score in [("a", "done", True), ("b", "failed", False), ("c", "done", None)]:
                it.trial(row, arm, score, status=status)
                it.step(row, arm, known_cost_usd=411.5, open_calls=1, seconds=400_000, attempts=4000)
        it.trial("d", "single-model", status="pending")
    text = shown(it.run)
    assert "single-model 1/2 50% 9.5 to 90.5% 1 100% 1" in rows(text)
    assert "single-model 12,000 ≥ $1,234.50 3.0k 333h20m ≥ $823.00 2.0k 222h13m" in rows(text)
    assert "The run is paused: these figures lack 1 trial." in text


def test_names_stay_text():
    with recording(("[red]a\x1b[2J", "b")) as it:
        it.trial("a", "b", True)
    assert "[red]a\\x1b[2J" in shown(it.run)
