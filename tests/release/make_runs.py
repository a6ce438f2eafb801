"""Stores each case, finished and paused, as a release makes it.

python -m tests.release.make_runs PATH/TO/bin/agentteam RELEASE
"""

import contextlib
import json
import shlex
import subprocess
import sys
import tempfile
import zlib
from pathlib import Path

from tests.release import cases, stored
from tests.support.project import Project


def make(executable, case, paused):
    with stored.new_home() as folder, cases.agents(project := Project(folder), price=0.25):

        def agentteam(*arguments, code=0):
            done = subprocess.run([executable, *arguments], cwd=folder, input="", capture_output=True, text=True)
            assert done.returncode == code, done.stderr
            return done.stdout

        cases.write_checkout(project)
        cases.write_inputs(project)
        # One job at a time, so that the pause falls in the same place each time.
        flags = ["--seed", "1", "--jobs", "1", "--yes", *(["--max-calls", str(case.pause_after)] if paused else [])]
        printed = agentteam(*shlex.split(case.command), *flags, code=cases.PAUSED if paused else case.exit_code)
        delivered = [case.delivers] if case.delivers and (folder / case.delivers).exists() else []
        saved = {
            "printed": printed,
            "delivered": {name: stored.pack_file(folder / name) for name in delivered},
            "show": json.loads(agentteam("show", "--json")),
            "report": json.loads(agentteam("report", "--json")),
            "store": stored.pack_store(),
        }
        text = stored.with_placeholders(saved, folder)
        refuse_paths(text, [tempfile.gettempdir() + "/", str(executable.parents[2]), str(Path.cwd())])
        return text


def refuse_paths(text, folders):
    """Placeholders don't reach into binary files, or git's compressed objects."""
    saved = json.loads(text)
    contents = [text.encode(), *map(stored.unpack_file, (saved["store"]["files"] | saved["delivered"]).values())]
    for data in contents:
        with contextlib.suppress(zlib.error):
            data = zlib.decompress(data)
        for folder in folders:
            assert folder.encode() not in data, f"The run names {folder}."


def main(executable, release):
    (stored.RUNS / release).mkdir(parents=True, exist_ok=True)
    for name, case in cases.CASES.items():
        for state in ("finished", "paused"):
            target = stored.RUNS / release / f"{name}.{state}.json"
            if not target.exists():  # what is released is never made again
                target.write_text(make(Path(executable).absolute(), case, state == "paused"))
                print(target)


if __name__ == "__main__":
    main(*sys.argv[1:])
