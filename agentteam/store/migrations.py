"""The store's format. Entry N takes a database from version N to N + 1, and a released entry is never changed."""

import sqlite3
from pathlib import Path

from agentteam.core.errors import UsageError

MIGRATIONS = (
    """
    CREATE TABLE runs (
        id TEXT PRIMARY KEY, workflow TEXT, title TEXT, seed INTEGER, rehearsal INTEGER, command TEXT,
        delivery TEXT, options TEXT, sandbox TEXT, versions TEXT, status TEXT, reason TEXT, gradings INTEGER,
        logins TEXT, created_at REAL, resumed_at REAL, ended_at REAL,
        calls INTEGER, open_calls INTEGER, known_cost_usd REAL, tokens TEXT
    );
    CREATE TABLE recipes (run TEXT PRIMARY KEY, recipe TEXT);
    CREATE TABLE trials (
        run TEXT, "row" TEXT, arm TEXT, repetition INTEGER, position INTEGER, status TEXT, error TEXT,
        score TEXT, files TEXT, fields TEXT, also_scores TEXT, notes TEXT, ended_at REAL,
        PRIMARY KEY (run, position)
    );
    CREATE INDEX trials_by_row ON trials (run, "row");
    CREATE TABLE steps (
        run TEXT, id TEXT, "row" TEXT, arm TEXT, repetition INTEGER, phase TEXT, round INTEGER, member INTEGER,
        subject TEXT, stage TEXT, sequence INTEGER, verb TEXT, agent TEXT, seat TEXT, persona TEXT, model TEXT,
        served_model TEXT, status TEXT, failure TEXT, attempts INTEGER, inbox TEXT, files TEXT, fields TEXT,
        version TEXT, changed INTEGER, tokens TEXT, known_cost_usd REAL, open_calls INTEGER, seconds REAL,
        refused_hosts TEXT, searched INTEGER, folder TEXT, scratch TEXT, started_at REAL, activity TEXT,
        superseded INTEGER NOT NULL DEFAULT 0,
        PRIMARY KEY (run, id)
    );
    CREATE INDEX steps_by_row ON steps (run, "row");
    CREATE INDEX steps_by_agent ON steps (agent, started_at);
    CREATE INDEX live_steps ON steps (run) WHERE status IN ('running', 'waiting');
    CREATE TABLE attempts (
        serial INTEGER PRIMARY KEY AUTOINCREMENT, run TEXT, step TEXT, number INTEGER, prompt TEXT, reply TEXT,
        failure TEXT, tokens TEXT, cost_usd REAL, seconds REAL, ended_at REAL
    );
    CREATE INDEX attempts_by_step ON attempts (run, step);
    CREATE TABLE lineups (run TEXT, request TEXT, lineup TEXT, PRIMARY KEY (run, request))
    """,
    """
    CREATE TABLE requests (
        run TEXT, step TEXT, attempt INTEGER, number INTEGER, charge TEXT, ended_at REAL,
        PRIMARY KEY (run, step, attempt, number)
    );
    CREATE INDEX open_requests ON requests (run) WHERE ended_at IS NULL;
    ALTER TABLE runs ADD COLUMN estimated_cost_usd REAL NOT NULL DEFAULT 0;
    ALTER TABLE steps ADD COLUMN estimated_cost_usd REAL NOT NULL DEFAULT 0;
    ALTER TABLE attempts ADD COLUMN estimated_cost_usd REAL NOT NULL DEFAULT 0;
    ALTER TABLE attempts ADD COLUMN continued INTEGER
    """,
    """
    ALTER TABLE runs ADD COLUMN login_cost_usd REAL NOT NULL DEFAULT 0;
    ALTER TABLE steps ADD COLUMN signature TEXT NOT NULL DEFAULT '';
    ALTER TABLE steps ADD COLUMN reused_from TEXT NOT NULL DEFAULT '';
    CREATE INDEX runs_by_age ON runs (created_at, id);
    CREATE TABLE catalog (serial INTEGER PRIMARY KEY, run TEXT UNIQUE NOT NULL, size_bytes INTEGER);
    CREATE VIRTUAL TABLE search USING fts5 (words);
    CREATE TABLE pruned_runs (run TEXT PRIMARY KEY, rows TEXT, answer TEXT);
    CREATE TABLE deleted_runs (
        created_at REAL, known_cost_usd REAL, estimated_cost_usd REAL, open_calls INTEGER, login_cost_usd REAL
    )
    """,
)


def migrate(database: sqlite3.Connection, path: Path) -> None:
    if version(database, path) == len(MIGRATIONS):
        return
    with database:
        database.execute("BEGIN IMMEDIATE")
        # Read the version again under the lock, since another process may have migrated first.
        for script in MIGRATIONS[version(database, path) :]:
            for statement in script.split(";"):
                database.execute(statement)
        database.execute(f"PRAGMA user_version = {len(MIGRATIONS)}")


def version(database: sqlite3.Connection, path: Path) -> int:
    found: int = database.execute("PRAGMA user_version").fetchone()[0]
    if found > len(MIGRATIONS):
        raise UsageError(f"{path} was written by a newer agentteam. Upgrade, or set AGENTTEAM_HOME to another folder.")
    return found
