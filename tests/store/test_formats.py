"""Runs of every released format open, whole. A file in formats/ is never changed once it is released."""

import fcntl
import json
import signal
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from agentteam.core import paths
from agentteam.store import Store, migrations

FORMATS = Path(__file__).parent / "formats"
AGENTS = {
    "one": """echo idea > idea.md; echo '{"answer": "1", "votes": {"A": 60}}' > result.json""",
    "two": """echo idea > idea.md; echo '{"answer": "2", "votes": {"A": 30}}' > result.json""",
    "editor": 'echo more >> draft.txt; echo \'{"answer": "2"}\' > result.json',
    "broken": "exit 1",
}


def restore(version):
    """Gives the run's JSON document as its own release printed it."""
    home = paths.data_folder()
    saved = json.loads((FORMATS / f"{version}.json").read_text().replace("$HOME", str(home)))
    for name, text in saved["files"].items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(text)
    with closing(sqlite3.connect(home / "agentteam.db")) as database:
        database.executescript("\n".join([*saved["sql"], f"PRAGMA user_version = {version};"]))
    return saved["document"]


def within(old, new):
    """Later releases may add fields."""
    if isinstance(old, dict):
        return all(key in new and within(value, new[key]) for key, value in old.items())
    if isinstance(old, list):
        return len(old) == len(new) and all(map(within, old, new))
    return new == (pytest.approx(old) if isinstance(old, float) else old)


@pytest.mark.parametrize("version", [int(path.stem) for path in FORMATS.glob("*.json")])
def test_a_paused_run_opens_reports_and_goes_on(project, version):
    stored = restore(version)
    assert within(stored, project.json("show"))
    project.cli("report", "--html", "report.html")
    question = next(iter(project.json("show")["trials"][0]["inputs"].values()))
    [listed] = project.json("runs", "--search", question)
    assert listed["run"] == stored["run"] and listed["size_bytes"] > 0
    for name, script in AGENTS.items():
        project.agent(name, script, cost_per_call=0.5)
    resumed = project.json("resume", "--max-calls", 100)
    assert [trial["score"] for trial in resumed["trials"]] == [True, False]
    assert resumed["calls"] == 12 > stored["calls"]


def layout():
    with closing(sqlite3.connect(paths.data_folder() / "agentteam.db")) as database:
        tables = database.execute("SELECT name, sql FROM sqlite_master ORDER BY name").fetchall()
        return database.execute("PRAGMA user_version").fetchone()[0], tables


def test_a_migration_that_fails_changes_nothing_and_one_that_succeeds_gives_a_new_stores_layout(command, monkeypatch):
    command("runs")
    new = layout()
    (paths.data_folder() / "agentteam.db").unlink()
    restore(1)
    old = layout()
    with monkeypatch.context() as patch:
        patch.setattr(migrations, "MIGRATIONS", (*migrations.MIGRATIONS, "no statement"))
        command("runs", code=2)
    assert layout() == old != new
    command("runs")
    assert layout() == new


def test_a_newer_store_is_refused_and_left_alone(project):
    restore(1)
    with closing(sqlite3.connect(paths.data_folder() / "agentteam.db")) as database:
        database.execute("PRAGMA user_version = 99")
        assert "newer agentteam" in project.cli("runs", code=2).stderr
        assert database.execute("PRAGMA user_version").fetchone() == (99,)


def test_an_older_store_that_is_read_only_is_read_and_left_alone(command, monkeypatch):
    stored = restore(2)
    before = layout()
    monkeypatch.setattr("agentteam.store._is_writable", lambda _: False)  # root may write to any file
    assert within(stored, json.loads(command("show", "--json").out))
    assert stored["run"] in command("runs", "--search", stored["workflow"]).out
    with Store() as store, pytest.raises(sqlite3.OperationalError, match="readonly"):
        store.database.execute("DELETE FROM runs")
    assert layout() == before


@pytest.mark.parametrize("writing", [False, True])
def test_while_the_older_release_uses_the_store_it_is_read_and_the_upgrade_waits(project, writing):
    run = restore(2)["run"]
    for name, script in AGENTS.items():
        project.agent(name, script, cost_per_call=0.5)
    before = layout()
    with closing(sqlite3.connect(paths.data_folder() / "agentteam.db", isolation_level=None)) as older:
        older.execute("PRAGMA journal_mode = WAL")
        older.execute("UPDATE runs SET status = 'running'")
        older.execute("BEGIN IMMEDIATE" if writing else "SELECT 1")
        with (paths.data_folder() / "runs" / run / "lock").open("ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            assert [each["status"] for each in project.json("runs")] == ["running"]
        waiting = project.spawn("resume", "--max-calls", 100)
        assert "Waiting to upgrade the store" in waiting.stderr.readline()
        if writing:
            waiting.send_signal(signal.SIGINT)
            waiting.wait(10)
        assert layout() == before
    assert "Traceback" not in waiting.communicate(timeout=60)[1]
    assert waiting.returncode == (130 if writing else 0)
