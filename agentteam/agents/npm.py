"""Installing the tested versions of the CLIs into agentteam's own folder."""

import fcntl
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from agentteam.agents import CLIS
from agentteam.agents.cli import Cli, bin_folder, setup_folder
from agentteam.core.errors import UsageError
from agentteam.inputs import installation

OLDEST_NODE = 20


def install(say: Callable[[str], None]) -> None:
    """Install the CLIs, unless all of them are there and start. Raises UsageError."""
    folder = setup_folder()
    _check_node()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / ".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not _unfit():
                return say("The tested versions are already installed.")
            say(f"Installing {', '.join(f'{cli.title} {cli.package.tested}' for cli in CLIS.values())} with npm.")
            _npm_install(folder)
            if unfit := _unfit():
                raise UsageError(
                    f"npm finished, but {' and '.join(cli.title for cli in unfit)} won't start. Check that "
                    "there is a build for this machine and that npm's ignore-scripts is off, "
                    "and run `agentteam setup` again."
                )
    except OSError as error:
        raise UsageError(f"Can't install into {folder}: {error.strerror}. Set AGENTTEAM_HOME.") from None
    return None


def _check_node() -> None:
    found = re.match(r"v(\d+)", _output(["node", "--version"], dict(os.environ)))
    if not found or int(found[1]) < OLDEST_NODE:
        cause = f"this is Node {found[1]}" if found else "there is no `node` on PATH"
        raise UsageError(f"The CLIs need Node {OLDEST_NODE} or newer, and {cause}. See https://nodejs.org.")


def _npm_install(folder: Path) -> None:
    if not shutil.which("npm"):
        raise UsageError("There is no `npm` on PATH. It comes with Node: see https://nodejs.org.")
    # npm trusts whatever an interrupted installation has left behind.
    shutil.rmtree(folder / "node_modules", ignore_errors=True)
    (folder / "package-lock.json").unlink(missing_ok=True)
    wanted = {
        "private": True,
        "dependencies": {cli.package.name: cli.package.tested for cli in CLIS.values()},
        "allowScripts": {name: may for cli in CLIS.values() for name, may in cli.package.install_scripts.items()},
    }
    (folder / "package.json").write_text(json.dumps(wanted, indent=2))
    # The native binaries are optional dependencies, whatever the user's settings say about those.
    flags = ["--include=optional", "--no-global", "--no-audit", "--no-fund", "--no-update-notifier"]
    command = ["npm", "install", "--prefix", str(folder), *flags]
    if status := subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL, stdout=sys.stderr).returncode:
        raise UsageError(
            f"npm failed with status {status}; its own message is above. Check your network and npm's "
            "registry setting, and run `agentteam setup` again."
        )


def _unfit() -> list[type[Cli]]:
    """List the CLIs that don't report the tested version. Each gets a scratch home, because it writes there."""
    with tempfile.TemporaryDirectory() as home:
        env = {"PATH": os.environ.get("PATH", ""), "HOME": home}
        # A version manager's shim for Node finds nothing without the real home.
        if node := installation.which("node", env["PATH"]):
            env["PATH"] = f"{node.parent}{os.pathsep}{env['PATH']}"
        return [
            cli
            for cli in CLIS.values()
            if cli.package.tested not in _output([str(bin_folder() / cli.name), "--version"], env).split()
        ]


def _output(command: Sequence[str], env: dict[str, str]) -> str:
    try:
        done = subprocess.run(command, env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=120)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return done.stdout.decode(errors="replace")
