"""A user's folder with a configuration, scripted agents and workflows, driven through the real command line."""

import json
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import yaml

from tests.support import warm_start

AGENTTEAM = [sys.executable, "-m", "agentteam"]


class Project:
    def __init__(self, folder):
        self.folder = folder
        self.config = {"agents": {}}

    def agent(self, name, script=None, **keys):
        """With a script: a `command` agent that runs it in sh, with its prompt on stdin."""
        if script is not None:
            keys = {"kind": "command", "command": ["sh", "-c", textwrap.dedent(script)], **keys}
        self.configure(agents=self.config["agents"] | {name: keys})

    def configure(self, **sections):
        self.config |= sections
        Path(os.environ["AGENTTEAM_CONFIG"]).write_text(yaml.safe_dump(self.config))

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"))
        return path

    def rows(self, rows, name="rows.jsonl"):
        return self.write(name, "".join(json.dumps(row) + "\n" for row in rows))

    def cli(self, *arguments, code=0, stdin=""):
        done = warm_start.run(list(map(str, arguments)), self.folder, stdin, timeout=240)
        assert "Traceback" not in done.stderr, done.stderr
        assert done.returncode == code, f"exit {done.returncode}\n{done.stderr}\n{done.stdout[:2000]}"
        return done

    def json(self, *arguments, code=0):
        return json.loads(self.cli(*arguments, "--json", code=code).stdout)

    def spawn(self, *arguments, **more):
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen([*AGENTTEAM, *map(str, arguments)], cwd=self.folder, **streams | more)


def steps(document, phase=None):
    return [step for trial in document["trials"] for step in trial["steps"] if phase in (None, step["phase"])]


def text_of(holder, name):
    """The text of a file of a step or a result."""
    return Path(holder["files"][name]).read_text()


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return found
