"""What every output has in common."""

import re
import subprocess
import sys

from agentteam.views import terminal


def test_a_rehearsal_is_labelled_once_wherever_its_output_goes_and_a_member_has_one_name(project):
    arguments = ["run", "solo", "--set", "question=Why?", "--set", "solver=ollama/small", "--rehearse"]
    together = project.spawn(*arguments, stderr=subprocess.STDOUT).communicate()[0]
    apart = project.cli(*arguments)
    shown, report = project.cli("show").stdout, project.cli("report").stdout
    for output in (together, apart.stdout, apart.stderr, shown, report):
        assert output.count("Rehearsal: ") == 1
    for output in (together, shown, report):
        assert set(re.findall(r"ollama[\w/]*", output)) == {"ollama/small"}


def test_a_terminal_gets_messages_broken_between_words_and_paths_whole(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    terminal.say("The image model draws no transparency, so the result is solid.")
    terminal.say("All versions side by side: /Application Support/sheet.png")
    terminal.say(f"  {'=' * 30} ERRORS {'=' * 30}")
    assert capsys.readouterr().err.splitlines() == [
        "The image model draws no transparency,",
        "  so the result is solid.",
        "All versions side by side:",
        "  /Application Support/sheet.png",
        "  === ERRORS ===",
    ]
