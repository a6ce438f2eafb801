import subprocess
import sys
from pathlib import Path

TESTS = """
import asyncio, os, subprocess, threading

def test_logic():
    assert sum([1, 2]) == 3

def test_a_program():
    subprocess.run(["touch", "started"])

def test_a_terminal():
    if os.forkpty()[0] == 0:
        os.execvp("touch", ["touch", "started"])

def test_waiting_for_a_task():
    async def wait():
        task = asyncio.create_task(asyncio.create_subprocess_exec("touch", "started"))
        await asyncio.Event().wait()
    asyncio.run(wait())

def test_waiting_for_a_thread():
    threading.Thread(target=subprocess.run, args=(["touch", "started"],)).start()
    threading.Event().wait()
"""


def test_quick_skips_each_test_that_starts_a_program_and_waits_for_none(tmp_path, monkeypatch):
    (tmp_path / "test_kinds.py").write_text(TESTS)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))
    command = [sys.executable, "-m", "pytest", "-p", "tests.support.quick", "--quick", "-q"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert "1 passed, 4 skipped" in done.stdout
    assert not (tmp_path / "started").exists()
