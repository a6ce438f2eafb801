"""Small git repositories, and a way to tell that nothing in a folder has changed."""

import os
import stat
import subprocess
from pathlib import Path

from tests.support.tools import require


def git(folder, *args, **options):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@localhost", "-c", "protocol.file.allow=always"]
    done = subprocess.run([require("git"), *identity, *args], cwd=folder, capture_output=True, **options)
    assert done.returncode == 0, done.stderr.decode()
    return os.fsdecode(done.stdout)


def fill(folder, files):
    for name, content in files.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def commit(folder, files=None):
    fill(folder, files or {})
    git(folder, "add", "-A")
    git(folder, "commit", "-qm", "Change")
    return folder


def checkout(folder, files, *init_options):
    folder.mkdir(parents=True, exist_ok=True)
    git(folder, "init", "-qb", "main", *init_options)
    return commit(folder, files)


def contents(folder):
    """What git would record of each file, outside any `.git`."""
    return {
        name: (stat.S_IFMT(mode), bool(mode & 0o100), data)
        for name, (mode, _, _, data) in snapshot(folder).items()
        if ".git" not in name.split("/") and not stat.S_ISDIR(mode)
    }


def snapshot(folder):
    """Every name, mode, time, link count and byte."""
    found = {}
    for parent, folders, files in os.walk(folder):
        for path in (Path(parent, name) for name in folders + files):
            status = path.lstat()
            data = os.readlink(path) if path.is_symlink() else path.is_file() and path.read_bytes()
            found[str(path.relative_to(folder))] = (status.st_mode, status.st_mtime_ns, status.st_nlink, data)
    return found
