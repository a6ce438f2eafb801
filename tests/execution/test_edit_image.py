"""`edit-image` as an agent meets it: in a real sandbox, through the real launcher."""

import asyncio

import pytest

from agentteam.agents.settings import ImageTool
from agentteam.core.model import Command, StepDirs
from agentteam.execution import view
from agentteam.execution.image_tool import ImageService, equip
from agentteam.execution.launcher import launch
from agentteam.execution.selftest import choose
from tests.support.pictures import answer, image_model, opened, picture, saved
from tests.support.tools import require

KEY = "made-up-image-key"


@pytest.fixture
def model():
    with image_model() as server:
        yield server


@pytest.fixture
def work(tmp_path):
    (tmp_path / "work").mkdir()
    (tmp_path / "work/my café.png").write_bytes(saved(picture()))
    return tmp_path / "work"


@pytest.fixture
def shell(work, model):
    require("bwrap")
    dirs = StepDirs(work, work.with_name("home"))
    dirs.home.mkdir()

    def run(line):
        sandbox, output = choose("bubblewrap"), []
        ending = launch(
            sandbox,
            view.load("default"),
            dirs,
            equip(Command(("bash", "-lc", line)), sandbox.sandbox_dirs(dirs)),
            timeout=60,
            silence=60,
            on_output=lambda _, data: bool(output.append(data)),
            service=ImageService(ImageTool(base_url=model.url), {"GEMINI_API_KEY": KEY}),
            environ={},
        )
        return asyncio.run(ending).code, b"".join(output).decode()

    return run


def test_it_edits_and_draws_at_the_paths_named(shell, work, model):
    code, output = shell(
        "edit-image --from 'my café.png' --to out/new.webp 'Add a “title”' && edit-image --to fresh.jpg 'A cat'"
    )
    assert (code, output.splitlines()[-1][-14:]) == (0, "Calls left: 2.")
    assert opened((work / "out/new.webp").read_bytes()).format == "WEBP"
    assert opened((work / "fresh.jpg").read_bytes()).format == "JPEG"
    assert (work / "my café.png").read_bytes() == saved(picture())
    assert model.requests[0]["contents"][0]["parts"][0] == {"text": "Add a “title”"}


def test_a_reply_without_a_picture_fails_and_leaves_the_file(shell, work, model):
    model.script = [answer({"text": "Sorry, no."})]
    code, output = shell("edit-image --from 'my café.png' --to 'my café.png' 'Change it'")
    assert code == 1
    assert 'It said: "Sorry, no."' in output
    assert (work / "my café.png").read_bytes() == saved(picture())


def test_it_reaches_only_what_the_agent_can_and_finds_that_out_before_a_call(shell, work, model):
    outside = work.with_name("outside.png")
    outside.write_bytes(saved(picture()))
    _, output = shell(f"edit-image --from {outside} --to a.png x; edit-image --to /usr/a.png x")
    assert f"Can't read {outside}" in output
    assert "Can't write /usr/a.png" in output
    assert model.requests == []


def test_the_key_stays_outside(shell):
    code, output = shell('edit-image --to a.png x && env && find "$HOME" -type f -exec cat {} +')
    assert (code, "MAX_BYTES" in output, KEY in output) == (0, True, False)
