"""The catalog of runs: a full-text index of what each was asked and answered, its size, and what was spent in all.

A run enters itself when it begins and when it ends, so a list or a search opens no run's folder.
"""

import os
import re
import sqlite3
import stat
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from agentteam.core.errors import UsageError
from agentteam.core.text import well_formed
from agentteam.inputs.files import disk
from agentteam.store.reader import RunReader
from agentteam.store.records import Costs

MAX_INDEXED = 1_200_000  # characters, of a run's questions and again of its answers
# Thai, Japanese and Chinese have no spaces between words, so each of their characters is indexed as a word.
_UNSPACED = re.compile("[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]")
_COSTS = ("known_cost_usd", "estimated_cost_usd", "open_calls", "login_cost_usd")
_SUMS = ", ".join(f"total({name} * (NOT rehearsal))" for name in _COSTS)
_COLUMNS = f"""id, created_at, workflow, title, status, rehearsal, {", ".join(_COSTS)},
    json_extract(delivery, '$.repository'), json_extract(delivery, '$.branch'), coalesce(size_bytes, 0),
    id IN (SELECT run FROM pruned_runs)"""


class ListedRun(NamedTuple):
    """A run's line in the list. Loading whole records would take many times as long."""

    id: str
    created_at: float
    workflow: str
    title: str
    status: str
    rehearsal: int
    known_cost_usd: float
    estimated_cost_usd: float
    open_calls: int
    login_cost_usd: float
    repository: str | None  # percent-encoded
    branch: str | None
    size_bytes: int
    pruned: int


@dataclass(frozen=True)
class Listing:
    runs: list[ListedRun]  # the latest first, perhaps only some
    count: int  # This and the totals cover all matching runs, even those that are not listed.
    spent: Costs  # with deleted runs, and without rehearsals
    on_logins_usd: float
    deleted: int  # how many deleted runs the spending includes
    size_bytes: int


def enter(run: RunReader, size_bytes: int | None) -> None:
    """Add or renew the run's entry, in the caller's transaction. A run that is still going has no size yet."""
    words = _words(run)
    remove(run)
    entry = run.database.execute("INSERT INTO catalog (run, size_bytes) VALUES (?, ?)", (run.id, size_bytes))
    run.database.execute("INSERT INTO search (rowid, words) VALUES (?, ?)", (entry.lastrowid, words))


def remove(run: RunReader) -> None:
    for (serial,) in run.database.execute("SELECT serial FROM catalog WHERE run = ?", (run.id,)).fetchall():
        run.database.execute("DELETE FROM search WHERE rowid = ?", (serial,))
        run.database.execute("DELETE FROM catalog WHERE serial = ?", (serial,))


def catch_up(database: sqlite3.Connection, folder: Path) -> None:
    """Enter the runs that an earlier release stored, and those that ended but couldn't renew their entry."""
    query = """SELECT id FROM runs LEFT JOIN catalog ON run = id
               WHERE run IS NULL OR (size_bytes IS NULL AND status != 'running')"""
    for (run_id,) in database.execute(query).fetchall():
        run = RunReader(database, run_id, folder / "runs" / run_id)
        size_bytes = own_size(run.folder)
        with database:
            database.execute("BEGIN IMMEDIATE")  # another process may be entering the same run
            enter(run, size_bytes)


def tidy(database: sqlite3.Connection, folder: Path, removed: Collection[str]) -> None:
    """Bring the catalog up to date after these runs were deleted or pruned."""
    # The files that a run reused from a removed one are now its own, and count towards its size.
    pairs = database.execute("SELECT DISTINCT run, reused_from FROM steps WHERE reused_from != ''").fetchall()
    sizes = [(own_size(folder / "runs" / run), run) for run, source in pairs if source in removed]
    with database:
        database.executemany("UPDATE catalog SET size_bytes = ? WHERE run = ?", sizes)
        # The index keeps the words of a deleted entry until it is merged, and they may include a password.
        database.execute("INSERT INTO search (search) VALUES ('optimize')")


def _words(run: RunReader) -> str:
    names = run.database.execute("SELECT workflow, title FROM runs WHERE id = ?", (run.id,)).fetchone() or ()
    return _spaced("\n".join([*names, _first(_questions(run)), _first(_answers(run))]))


def _questions(run: RunReader) -> Iterator[str]:
    with suppress(UsageError):  # a damaged run can still be found by its title
        yield from (version.text for row in run.rows() for version in row.inputs.values() if version.text)


def _answers(run: RunReader) -> Iterator[str]:
    for trial in run.trials():
        yield from _texts_in(trial.fields)
        yield from (run.text(path, MAX_INDEXED) or "" for path in trial.files.values())


def _texts_in(value: object) -> Iterator[str]:
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(each)
    elif isinstance(value, str):
        yield value


def _first(texts: Iterable[str]) -> str:
    """Join the texts, up to the most characters that are indexed."""
    kept, room = [], MAX_INDEXED
    for text in texts:
        kept.append(text[:room])
        if (room := room - len(text) - 1) <= 0:
            break
    return "\n".join(kept)


def _spaced(text: str) -> str:
    return _UNSPACED.sub(r" \g<0> ", well_formed(text).replace("\0", " "))


def _query(typed: str) -> str:
    """Every word must occur, perhaps as the start of a longer one. Quoting keeps FTS5 from reading its operators."""
    words = (word for word in typed.split() if any(map(str.isalnum, word)))
    phrases = ('"{}"'.format(_spaced(word).replace('"', '""')) + "*" * word[-2:].isalnum() for word in words)
    if not (query := " ".join(phrases)):
        raise UsageError("--search needs a word or a number to look for.")
    return query


def listing(database: sqlite3.Connection, folder: Path, search: str | None, since: float, most: int | None) -> Listing:
    """List the runs that started at `since` or later, and that hold the words of `search` if there is one."""
    values = {"since": since, "words": None if search is None else _query(search), "most": most or -1}
    if search is None:
        fitting = "FROM runs CROSS JOIN catalog ON id = run WHERE created_at >= :since"
    else:
        fitting = """FROM search CROSS JOIN catalog ON serial = search.rowid CROSS JOIN runs ON id = run
                     WHERE search MATCH :words AND created_at >= :since"""

    def read(rest: str) -> list[ListedRun]:
        found = map(ListedRun._make, database.execute(f"SELECT {_COLUMNS} {fitting} {rest}", values).fetchall())
        return [_as_it_is_now(database, folder, it) if it.status == "running" else it for it in found]

    query = f"SELECT count(*), total(size_bytes), {_SUMS} {fitting} AND status != 'running'"
    count, size_bytes, *ended = database.execute(query, values).fetchone()
    # A deleted run leaves its cost behind but not its words, so no search finds it.
    query = f"SELECT count(*), {_SUMS} FROM (SELECT *, 0 AS rehearsal FROM deleted_runs) WHERE created_at >= :since"
    deleted, *gone = database.execute(f"{query} AND :words IS NULL", values).fetchone()
    unended = read("AND status = 'running'")
    going = [[getattr(it, name) for name in _COSTS] for it in unended if not it.rehearsal]
    known, estimated, open_calls, on_logins = map(sum, zip(ended, gone, *going, strict=True))
    size_bytes += sum(it.size_bytes for it in unended) + (0 if search or since else _shared_size(folder))
    return Listing(
        read("ORDER BY created_at DESC LIMIT :most"),
        count + len(unended),
        Costs(known_cost_usd=known, estimated_cost_usd=estimated, open_calls=open_calls),
        on_logins,
        deleted,
        int(size_bytes),
    )


def _as_it_is_now(database: sqlite3.Connection, folder: Path, listed: ListedRun) -> ListedRun:
    """A run that never recorded its end is either still going or was killed."""
    run = RunReader(database, listed.id, folder / "runs" / listed.id)
    record = run.record()
    return listed._replace(
        status=record.status,
        known_cost_usd=record.known_cost_usd,
        estimated_cost_usd=record.estimated_cost_usd,
        size_bytes=own_size(run.folder),
    )


def own_size(folder: Path) -> int:
    """The space that deleting the folder would free. A file that also has a hard link elsewhere frees none."""
    total, links = 0, Counter[int]()
    for status in _files(folder):
        links[status.st_ino] += 1
        total += 512 * status.st_blocks * (links[status.st_ino] == status.st_nlink)
    return total


def _shared_size(data_folder: Path) -> int:
    """The size of the git history that runs share, which counts for none of them alone."""
    return sum(512 * status.st_blocks for status in _files(data_folder / "packs"))


def _files(folder: Path) -> Iterator[os.stat_result]:
    return (status for status in disk.statuses(folder) if not stat.S_ISDIR(status.st_mode))
