"""Runs that a release stored open whole, and go on without paying twice."""

import io
import json
from pathlib import Path

import pytest
from PIL import Image

from tests.release import cases, stored
from tests.support.checkouts import fill
from tests.support.project import steps

EVERY = sorted(stored.RUNS.glob("*/*.json"))
PAUSED = [path for path in EVERY if path.name.endswith(".paused.json")]
CALLED = "called after the pause"
PRICE = 1  # not the stored runs' price: a broker that chose again would find no team within its budget


def label(path):
    return f"{path.parent.name}/{path.stem}"


def differences(old, new, path=""):
    """Later releases may add fields, but neither drop nor change one."""
    if isinstance(old, dict) and isinstance(new, dict):
        gone = [f"{path}.{key} is gone" for key in old if key not in new]
        return gone + [each for key in old if key in new for each in differences(old[key], new[key], f"{path}.{key}")]
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return [each for n, item in enumerate(old) for each in differences(item, new[n], f"{path}[{n}]")]
    same = new == (pytest.approx(old) if isinstance(old, float) else old)
    return [] if same else [f"{path} was {old!r}, and is {new!r}"]


def outcome(document):
    """What doesn't depend on when, where and at what price a run was made."""

    def of_step(step):
        return {key: step[key] for key in ("id", "phase", "agent", "persona", "attempts", "inbox", "fields", "score")}

    def of_trial(trial):
        found = {"fields": trial["result"]["fields"], "steps": list(map(of_step, trial["steps"]))}
        return found | {key: trial[key] for key in ("row", "arm", "status", "score")}

    found = {key: document[key] for key in ("status", "calls", "arms", "comparisons")}
    return found | {"trials": list(map(of_trial, document["trials"]))}


def content(name, data):
    if name.endswith(".png"):  # another version of Pillow may compress it differently
        return Image.open(io.BytesIO(data)).convert("RGB").tobytes()
    if name.endswith(".json"):
        rounds = json.loads(data)
        for key in ("run", "timestamp", "cost_usd"):
            del rounds["metadata"][key]
        return rounds
    return data


def test_each_case_is_stored_finished_and_paused():
    wanted = {f"{name}.{state}.json" for name in cases.CASES for state in ("finished", "paused")}
    assert {path.name for path in EVERY} == wanted


@pytest.mark.parametrize("path", EVERY, ids=label)
def test_a_stored_run_opens_whole(project, path):
    saved = stored.restore(path, project.folder)
    shown = stored.look("show")
    assert not differences(saved["show"], shown)
    assert all(Path(file).exists() for step in steps(shown) for file in step["files"].values())
    report = stored.look("report", "--html", project.folder / "report.html")
    del saved["report"]["warnings"]  # these may be reworded
    assert not differences(saved["report"], report)
    page = (project.folder / "report.html").read_text()
    assert shown["run"] in page
    assert all(step["phase"] in page for step in steps(shown) if step["status"] == "ok")


@pytest.mark.parametrize("path", PAUSED, ids=label)
def test_a_paused_run_makes_the_calls_that_were_left_and_ends_like_an_unbroken_one(project, path):
    case = cases.CASES[path.name.partition(".")[0]]
    unbroken = stored.read(path.with_name(path.name.replace(".paused.", ".finished.")), project.folder)
    paused = stored.restore(path, project.folder)
    cases.write_checkout(project)
    fill(project.folder, {name: stored.unpack_file(it) for name, it in paused["delivered"].items()})
    left = unbroken["show"]["calls"] - paused["show"]["calls"]
    finished = {step["id"]: step for step in steps(paused["show"]) if step["status"] == "ok"}
    assert left > 0 and finished

    with cases.agents(project, price=PRICE, says=CALLED):
        printed = project.cli("resume", "--max-calls", 100, code=case.exit_code).stdout
    resumed = stored.look("show")

    assert sum(CALLED in file.read_text() for file in Path(resumed["folder"]).rglob("stderr.txt")) == left
    assert resumed["cost_usd"] == paused["show"]["cost_usd"] + left * PRICE
    now = {step["id"]: step for step in steps(resumed)}
    # A step gets its score only when its trial is graded.
    assert not differences({id: {k: v for k, v in step.items() if k != "score"} for id, step in finished.items()}, now)
    assert not differences(outcome(unbroken["show"]), outcome(resumed))
    if not resumed["arms"]:  # an experiment prints a table of costs and times
        assert printed.strip()
        assert printed == unbroken["printed"].replace(unbroken["show"]["run"], resumed["run"])
    if name := case.delivers:
        assert paused["delivered"] != unbroken["delivered"]
        wanted = content(name, stored.unpack_file(unbroken["delivered"][name]))
        assert not differences(wanted, content(name, (project.folder / name).read_bytes()))
