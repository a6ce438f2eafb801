import csv
import io

import pytest

from agentteam.views.report import write_csv
from tests.support.recorded import recording

pytestmark = pytest.mark.quick


def exported(run):
    write_csv(run, stream := io.StringIO(newline=""))
    return list(csv.DictReader(io.StringIO(stream.getvalue(), newline="")))


def test_a_line_per_trial_with_unknowns_left_empty():
    with recording() as it:
        it.trial("007", "solo", True, fields={"answer": 'Two\n"lines", é'})
        it.step("007", "solo")
        it.step("007", "solo", "grade", stage="judge", known_cost_usd=0.5)
        it.trial("007", "team", None, error="Ungraded.")
        it.step("007", "team", open_calls=1, tokens=None)
    solo, team = exported(it.run)
    names = ("row", "score", "cost_usd", "input_tokens", "judge_cost_usd", "result.answer")
    assert [solo[name] for name in names] == ["007", "1", "0.25", "900", "0.5", 'Two\n"lines", é']
    assert [team[name] for name in names] == ["007", "", "", "", "0", ""]


@pytest.mark.parametrize(
    ("answer", "cell"),
    [
        ("=1+1", "'=1+1"),
        ("@SUM(A1)", "'@SUM(A1)"),
        ("-2+3", "'-2+3"),
        (" +A1", "' +A1"),
        ("\r=A1", "\\r=A1"),
        ("a;=A1", "a;'=A1"),
        ("-1.5", "-1.5"),
        ("x = 3", "x = 3"),
    ],
)
def test_no_text_becomes_a_formula(answer, cell):
    with recording() as it:
        it.trial(answer, "solo", False, fields={"answer": answer}, error=answer)
    (line,) = exported(it.run)
    assert line["row"] == line["error"] == line["result.answer"] == cell
