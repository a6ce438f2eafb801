import subprocess
import sys

import pytest

from agentteam.core.errors import UsageError
from agentteam.store import locking

# Its child stands for one that has been forked, and has not yet started its program.
HOLDER = """
import os, pathlib, sys
from agentteam.store import locking
held = locking.acquire(pathlib.Path(sys.argv[1]))
if os.fork():
    print("held", flush=True)
sys.stdin.read()
"""


def test_a_killed_holders_lock_is_free_at_once_though_its_child_lives(tmp_path):
    with subprocess.Popen([sys.executable, "-c", HOLDER, tmp_path], stdin=-1, stdout=-1) as holder:
        assert holder.stdout.readline() and locking.is_held(tmp_path)
        holder.kill()
        holder.wait()
        assert not locking.is_held(tmp_path)


def test_asking_in_the_holders_own_process_neither_misses_the_lock_nor_drops_it(tmp_path):
    with locking.acquire(tmp_path):
        assert locking.is_held(tmp_path)
        with pytest.raises(UsageError, match="already going"):
            locking.acquire(tmp_path)
        other = subprocess.run([sys.executable, "-c", HOLDER, tmp_path], input=b"", capture_output=True)
        assert b"already going" in other.stderr
    assert not locking.is_held(tmp_path)
