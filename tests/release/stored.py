"""A store with one run in it, as one JSON file that names no folder of the machine that made it."""

import base64
import json
import os
import sqlite3
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path
from unittest.mock import patch

from typer.testing import CliRunner

from agentteam.cli import app
from agentteam.core import paths

RUNS = Path(__file__).parent / "runs"


def pack_file(path):
    data = path.read_bytes()
    try:
        if b"\0" not in data:
            return data.decode()
    except UnicodeDecodeError:
        pass
    return {"base64": base64.b64encode(data).decode()}


def unpack_file(content):
    return content.encode() if isinstance(content, str) else base64.b64decode(content["base64"])


def pack_store():
    home = paths.data_folder()
    found = {str(path.relative_to(home)): path for path in sorted((home / "runs").rglob("*"))}
    with closing(sqlite3.connect(home / "agentteam.db")) as database:
        (version,) = database.execute("PRAGMA user_version").fetchone()
        sql = [*database.iterdump(), f"PRAGMA user_version = {version};"]
    return {
        "sql": sql,
        "empty_folders": [name for name, path in found.items() if path.is_dir() and not any(path.iterdir())],
        "files": {name: pack_file(path) for name, path in found.items() if path.is_file()},
    }


def with_placeholders(saved, folder):
    text = json.dumps(saved, indent=1) + "\n"
    return text.replace(str(paths.data_folder()), "@STORE@").replace(str(folder), "@FOLDER@")


def read(path, folder):
    """`folder` is where the user started the run."""
    return json.loads(path.read_text().replace("@STORE@", str(paths.data_folder())).replace("@FOLDER@", str(folder)))


def restore(path, folder):
    """Fills an empty store, and gives the rest of the file: what the release printed and delivered."""
    home, saved = paths.data_folder(), read(path, folder)
    store = saved.pop("store")
    for name in store["empty_folders"]:
        (home / name).mkdir(parents=True)
    for name, content in store["files"].items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_bytes(unpack_file(content))
    with closing(sqlite3.connect(home / "agentteam.db")) as database:
        database.executescript("\n".join(store["sql"]))
    return saved


def look(*arguments):
    """The JSON of a command that only reads the store. It runs in this process, which takes far less time."""
    done = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return json.loads(done.stdout)


@contextmanager
def new_home():
    """An empty store and none of the developer's variables or logins. Yields an empty folder to work in."""
    with tempfile.TemporaryDirectory() as scratch:
        top = Path(scratch).resolve()
        home, folder = top / "home", top / "work"
        home.mkdir()
        folder.mkdir()
        clean = {"PATH": os.environ["PATH"], "LANG": "C.UTF-8", "HOME": str(home)}
        clean |= {"AGENTTEAM_HOME": str(home / "data"), "AGENTTEAM_CONFIG": str(home / "config.yaml")}
        with patch.dict(os.environ, clean, clear=True):
            yield folder
