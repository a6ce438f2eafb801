"""The real command line in a real terminal."""

import json
import os
import re
import shlex
import signal
import termios
from pathlib import Path

import pytest

from agentteam.core import paths
from agentteam.store import Store
from tests.support.project import AGENTTEAM, eventually
from tests.support.terminal import DOWN, END, ENTER, HOME, Terminal
from tests.support.tools import require

RUN = [*AGENTTEAM, "run", "flow.yaml"]
WORKER = r"""
    seq -f 'line %g' 60
    printf '[bold]loud[/] \033]0;owned\007\033[2J\n'
    echo 'first thoughts' > notes.md
    while [ ! -e go ]; do sleep 0.1; done
    echo 'the result' > out.md
"""


@pytest.fixture(autouse=True)
def flow(project):
    require("bwrap")
    project.agent("worker", WORKER)
    project.agent("stuck", "echo hanging; sleep 600")
    project.write(
        "flow.yaml",
        """
        settings: {team: [worker]}
        phases:
          - {name: draft, ask: $team, need: 1, prompt: Write., writes: [out.md]}
        """,
    )


def record():
    with Store() as store:
        return store.find().record()


def screen_process(terminal):
    listings = Path(f"/proc/{terminal.child.pid}/task").glob("*/children")
    children = [pid for listing in listings for pid in listing.read_text().split()]
    [pid] = [pid for pid in children if b"agentteam.views.tui" in Path(f"/proc/{pid}/cmdline").read_bytes()]
    return int(pid)


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except OSError:
        return True


def let_agents_finish():
    with Store() as store:
        for work in store.find().folder.glob("scratch/*/work"):
            (work / "go").touch()


def test_reading_a_live_agent_with_stdin_and_stdout_redirected(project):
    project.write("textual.py", "raise SystemExit('a file of the user was run')")
    line = f"echo | {shlex.join(RUN)} --json > result.json"
    with Terminal(["sh", "-c", line], project.folder) as terminal:
        terminal.see("1 at work", "worker", r"[bold]loud[/] \x1b]0;owned\x07\x1b[2J", "notes.md", "cost not known yet")
        terminal.send("\r")
        terminal.see("following", "line 50")
        terminal.send(HOME)
        terminal.see("line 1 ", "top")
        terminal.send(END + "f")
        terminal.see("first thoughts")
        terminal.send("\x1b")
        terminal.see("1 at work")
        terminal.resize(9, 2)
        terminal.until(lambda: terminal.text.count("…") == 2)
        terminal.resize(130, 40)
        terminal.until(lambda: "q interrupt" in terminal.screen.display[39])
        let_agents_finish()

        assert terminal.exit_code() == 0
        assert terminal.restored and "done: 1 call, cost unknown" in terminal.afterwards
        assert b"\x1b]0;" not in terminal.raw
    assert json.loads((project.folder / "result.json").read_text())["status"] == "done"


def test_watch_stops_one_step_and_leaves_the_run_alone(project):
    with project.spawn("run", "flow.yaml", "--set", "team=worker,stuck") as run:
        try:
            eventually(lambda: list(paths.data_folder().glob("runs/*/scratch/*")))
            with Terminal([*AGENTTEAM, "watch"], project.folder, NO_COLOR="1") as terminal:
                terminal.see("2 at work", "hanging", "loud")
                terminal.send("/stuck\r")
                terminal.until(lambda: "worker" not in terminal.text)
                terminal.send("sy")  # as if pasted
                terminal.see("Stop stuck in draft?")
                terminal.send("n")
                terminal.see("q leave", "2 at work")
                terminal.send("s")
                terminal.see("Stop stuck in draft?")
                terminal.send("y")
                terminal.see("1 at work", "1 failed", "stopped from the screen")
                terminal.send("q")
                assert terminal.exit_code() == 0
                assert terminal.restored and "goes on" in terminal.afterwards
                styles = {code for codes in re.findall(rb"\x1b\[([\d;]*)m", terminal.raw) for code in codes.split(b";")}
                assert b"1" in styles and all(int(code) < 10 or code in (b"39", b"49") for code in styles)
            with project.spawn("watch") as plain:
                assert "draft (stuck): attempt 1 failed (stopped" in plain.stderr.readline()
                let_agents_finish()
                rest = plain.stderr.read()
                assert "draft (worker): ok" in rest and "done: 2 calls" in rest and "\x1b" not in rest
            assert (run.wait(60), plain.returncode) == (0, 0)
            assert run.stdout.read() == "the result\n"
        finally:
            run.kill()


@pytest.mark.parametrize("how", ["q", "ctrl-c", "sigterm"])
def test_interrupting_restores_the_terminal(project, how):
    with Terminal(RUN, project.folder) as terminal:
        terminal.see("loud")
        if how == "q":
            terminal.send("q")
            terminal.see("Interrupt the run, as Ctrl-C does?")
            assert record().status == "running"
            terminal.send("y")
        elif how == "ctrl-c":
            terminal.send("\x13\x1c\x03")  # Ctrl-S and Ctrl-\ do nothing
        else:
            terminal.child.kill(signal.SIGTERM)
        assert terminal.exit_code() == 130
        assert terminal.restored and "agentteam resume" in terminal.afterwards


def test_watching_a_dead_run(project):
    with Terminal(RUN, project.folder) as terminal:
        terminal.see("loud")
        with Terminal([*AGENTTEAM, "watch"], project.folder) as watcher:
            watcher.see("running", "1 at work")
            screen = screen_process(terminal)
            terminal.child.kill(signal.SIGKILL)
            eventually(lambda: has_ended(screen))
            terminal.until(lambda: terminal.restored)
            watcher.see("interrupted", "1 cut short", "cost unknown", "agentteam resume", "notes.md")
            watcher.send(DOWN + "f")
            watcher.see("first thoughts")
            watcher.child.kill(signal.SIGTERM)
            assert watcher.exit_code() == 143 and watcher.restored


def test_suspending_and_going_on_in_the_background(project):
    with Terminal([require("dash"), "-i"], project.folder, PS1="$ ") as terminal:  # bash would restore the modes itself
        terminal.send(shlex.join(["sh", "-c", f"{shlex.join(RUN)}; exit"]) + "\n")  # behind a wrapper
        terminal.see("loud")
        terminal.send("\x1a")
        terminal.until(lambda: "Stopped" in terminal.afterwards)
        assert terminal.restored
        terminal.send("fg\n")
        terminal.until(lambda: terminal.raw.count(ENTER) > 1 and "q interrupt" in terminal.screen.display[23])
        terminal.send("\r")
        terminal.see("following")
        terminal.send("\x1a")
        terminal.until(lambda: terminal.restored and "Stopped" in terminal.afterwards)
        terminal.send("bg\n")
        let_agents_finish()
        terminal.until(lambda: "done: 1 call" in terminal.afterwards)
        assert terminal.restored and "the result" in terminal.afterwards


def test_a_background_job_and_a_dumb_terminal_get_plain_lines(project):
    project.agent("worker", "echo done > out.md")
    line = f"set -m; {shlex.join(RUN)} & TERM=dumb {shlex.join(RUN)}; wait"
    with Terminal(["bash", "-c", line], project.folder) as terminal:
        assert terminal.exit_code() == 0
        assert terminal.raw.count(b"draft (worker): ok") == 2 and ENTER not in terminal.raw


def test_a_bug_in_the_view_leaves_the_run_going(project):
    bug = """
        import sys
        if "agentteam.views.tui.app" in sys.orig_argv:
            from agentteam.views.tui import step_view
            def broken(key, page, everything):
                secret = "made-up-" + "key"
                print("a library's warning", file=sys.stderr)
                raise ZeroDivisionError
            step_view.distance = broken
    """
    project.write("patch/sitecustomize.py", bug)
    with Terminal(RUN, project.folder, PYTHONPATH=str(project.folder / "patch")) as terminal:
        terminal.see("loud")
        terminal.send("x")
        terminal.until(lambda: "goes on without it" in terminal.afterwards)
        assert terminal.restored and "ZeroDivisionError" in terminal.afterwards
        assert "a library's warning" in terminal.afterwards and "made-up-key" not in terminal.afterwards
        let_agents_finish()
        assert terminal.exit_code() == 0
        assert "draft (worker): ok" in terminal.afterwards


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_killed_screen_leaves_the_terminal_and_the_run_intact(project, number):
    with Terminal(RUN, project.folder) as terminal:
        terminal.see("loud")
        os.kill(screen_process(terminal), number)
        terminal.until(lambda: terminal.restored)
        assert record().status == "running"
        if number == signal.SIGKILL:
            terminal.until(lambda: "The screen was killed. The run goes on" in terminal.afterwards)
        let_agents_finish()
        assert terminal.exit_code() == 0 and "the result" in terminal.afterwards
        switched_on = set(re.findall(rb"\x1b\[\?(\d+)h", terminal.raw)) - {b"7", b"25"}  # on is usual for these
        assert all(terminal.raw.rfind(b"[?%bl" % mode) > terminal.raw.rfind(b"[?%bh" % mode) for mode in switched_on)


def test_ctrl_c_needs_no_help_from_the_screen(project):
    with Terminal(RUN, project.folder, LC_ALL="C", PYTHONUTF8="0") as terminal:
        terminal.see("loud", "^v pick")  # in a terminal that has only ASCII
        os.kill(screen := screen_process(terminal), signal.SIGSTOP)
        terminal.send("\x03")
        assert terminal.exit_code() == 130 and terminal.restored and has_ended(screen)


def test_a_terminal_that_takes_no_output_holds_nothing_up(project):
    with Terminal(RUN, project.folder) as terminal:
        terminal.see("loud")
        device = os.open(os.readlink(f"/proc/{terminal.child.pid}/fd/2"), os.O_RDWR | os.O_NOCTTY)
        termios.tcflow(device, termios.TCOOFF)
        os.close(device)
        let_agents_finish()
        eventually(lambda: record().status == "done")
        assert terminal.exit_code() == 0 and terminal.restored


def test_a_run_that_ignores_hang_ups_outlives_its_terminal(project):
    line = f"trap '' HUP; exec {shlex.join(RUN)} > result.txt"
    with Terminal(["sh", "-c", line], project.folder) as terminal:
        terminal.see("loud")
        screen = screen_process(terminal)
        terminal.child.ptyproc.fileobj.close()
        eventually(lambda: has_ended(screen))
        let_agents_finish()
        assert terminal.child.wait() == 0
    assert (project.folder / "result.txt").read_text() == "the result\n"
