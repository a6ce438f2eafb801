import subprocess
import sys

import llm
import pytest
from PIL import Image

from agentteam import config
from agentteam.llm_plugin import TeamModel
from agentteam.runs import teams
from tests.support.panel import REFUSAL, panel


def save(**keys):
    teams.save("duo", teams.Team().but(**keys), config.load())


def test_a_saved_team_is_a_model_of_the_llm_tool(project):
    def run(*arguments):
        done = subprocess.run([sys.executable, "-m", "llm", *arguments], input="", capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    Image.new("RGB", (8, 8)).save(picture := project.folder / "shot.png")
    with panel(project) as calls:
        save(members="m/ann:2", arbiter="m/judge", system="Be right.")
        assert run("-m", "duo", "First?", "-s", "Be brief.", "-a", picture) == "Reasons for 42.\n"
        run("-c", "Second?")
    assert [call.system for call in calls] == ["Be right.\n\nBe brief."] * 6
    assert all(words in calls[3].prompt for words in ("Second?", "First?", "Reasons for 42.", "<picture>"))


def test_a_failure_or_a_large_bill_is_an_error(project):
    with panel(project, lambda call: REFUSAL) as calls:
        save(members="m/ann:30")
        with pytest.raises(llm.ModelError, match="-o yes 1"):
            TeamModel("duo").prompt("x?").text()
        assert calls == []
        save(members="m/ann")
        with pytest.raises(llm.ModelError, match="failed"):
            TeamModel("duo").prompt("x?").text()


def test_doubt_is_said_aloud(project, capsys):
    with panel(project, lambda call: call.reply(confidence=0.2)):
        save(members="m/ann", arbiter="m/judge", max_iterations=1)
        assert TeamModel("duo").prompt("x?").text() == "Reasons for 42."
    assert "No consensus after 1 round" in capsys.readouterr().err
