import io
import signal
import subprocess
import sys

import pytest

from tests.support.checkouts import checkout, fill, snapshot
from tests.support.project import AGENTTEAM, eventually
from tests.support.sandboxes import CONFINING, marked
from tests.support.terminal import Terminal


@pytest.fixture
def shop(project):
    files = {".gitignore": "*.gen\n.env\n", "src/a": "a\n", "big": "", ".agentteam.yaml": "exclude: big\ninclude: .env"}
    fill(checkout(project.folder, files), {"x.gen": "", ".env": ""})
    return project


def test_a_command_runs_at_the_top_of_a_copy_with_the_repositorys_defaults(shop):
    top, before = shop.folder, snapshot(shop.folder)
    shop.folder = top / "src"
    done = shop.cli(
        "shell", "ls -d * .env 2>/dev/null; echo b > src/a; echo said >&2; exit 7", "--include", "*.gen", code=7
    )
    assert done.stdout == "src\nx.gen\nsaid\n"
    assert "sets exclude: big" in done.stderr
    assert "NOT done" in shop.cli("shell", "test ! -e .env").stderr
    assert snapshot(top) == before
    assert shop.json("runs") == []


def test_a_command_may_be_words_or_come_from_stdin(shop):
    assert shop.cli("shell", "grep", "-r", "-e", "a b; c", "-e", "a", "src").stdout == "src/a:a\n"
    assert shop.cli("shell", stdin="cat src/a\n").stdout == "a\n"
    assert "There is no command" in shop.cli("shell", code=2).stderr


def test_what_follows_a_program_is_its_own(shop, command):
    printed = command("shell", "--exclude", "src", "echo", "--include", "x", "--env", "--help")
    assert printed.out == "--include x --env --help\n" and "--env goes to echo" in printed.err


def test_stdin_that_is_not_text_is_no_command(command, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"\x89PNG\r\n\x1a\n" + bytes(range(256)))))
    assert "is not text" in command("shell", code=2).err


def test_a_signal_ends_the_command_and_leaves_nothing(shop):
    process = shop.spawn("shell", "echo ready; sleep 876.543")
    assert process.stdout.readline() == "ready\n"
    process.send_signal(signal.SIGTERM)
    process.communicate(timeout=60)
    assert process.returncode == 130
    assert not marked("876.543")
    assert not subprocess.check_output("ls $AGENTTEAM_HOME/runs", shell=True)


@pytest.mark.parametrize("sandbox", CONFINING)
def test_an_interactive_shell(shop, sandbox):
    with Terminal([*AGENTTEAM, "shell", "--sandbox", sandbox, "--include", "x.gen"], shop.folder) as terminal:
        terminal.see("(sandbox) ")
        terminal.send("echo started; sleep 765.432\r")
        eventually(lambda: terminal.read() and marked("765.432"))
        terminal.send("\x03")
        terminal.resize(100, 30)
        eventually(lambda: not marked("765.432"))
        terminal.send("echo size $(stty size); exit 3\r")
        assert terminal.exit_code() == 3
        assert "size 30 100" in terminal.text
        assert "job control" not in terminal.text
        assert terminal.has_usual_modes
