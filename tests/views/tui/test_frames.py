"""What the screen shows of stored runs."""

import asyncio
import contextlib
import io
import json
import re
import time

import pytest
from PIL import Image
from rich.cells import cell_len

from agentteam.core.model import Failure
from agentteam.store.writer import RunWriter
from agentteam.views.tui import step_view
from agentteam.views.tui.app import RunApp
from agentteam.views.tui.snapshot import FileWatcher
from tests.support.project import eventually
from tests.support.recorded import METHOD, published, recording

pytestmark = pytest.mark.quick

NASTY = "[red]\x1b[2J\x9b\u202e名前\t\r\n"


@pytest.fixture
def screen_of():
    """Starts the screen without a terminal. What it returns presses keys, and then gives the text in view."""
    with asyncio.Runner() as loop, contextlib.ExitStack() as stack:

        def start(run, *, colourful=False):
            app = RunApp(run, FileWatcher(), interrupt=None)
            app.colourful = colourful
            pilot = loop.run((running := app.run_test()).__aenter__())
            stack.callback(lambda: loop.run(running.__aexit__(None, None, None)))

            async def shown(keys, size):
                if app.size != size:
                    await pilot.resize_terminal(*size)
                await pilot.press(*keys)
                app.draw()
                await pilot.pause()
                return app.screen._compositor.render_strips()

            def text(*keys, size=(80, 24)):
                text.strips = loop.run(shown(keys, size))
                return "\n".join(strip.text for strip in text.strips)

            return text

        yield start


def crowd(count, **record):
    """A run with that many agents at work, for as long as the caller holds its writer."""
    with recording(record={"status": "running", "open_calls": count, "calls": count} | record) as it:
        for number in range(count):
            it.trial(f"q{number}", "team", status="running")
            live = {"status": "running", "open_calls": 1, "started_at": time.time(), "activity": f"task {number}."}
            it.step(f"q{number}", "team", model="model-x", persona="professor", **live)
    return it.run


def test_a_finished_experiment(screen_of):
    text = screen_of(published(record={"known_cost_usd": 63.5, "calls": 350, "options": {"budget": 100}}))()
    assert "100% · 100 of 100 trials" in text and "$63.50 · budget $100.00 · 350 calls" in text
    assert "solo     50/50   42% of 50  explore → solve ✓50" in text
    assert "mixture  50/50   52% of 50  explore → solve ✓200" in text
    assert "REHEARSAL" not in text and "left" not in text


def test_a_rehearsal_is_labelled_in_every_view(screen_of):
    shown = screen_of(published(record={"rehearsal": True}))
    assert shown().lower().count("rehearsal") == 1 and "mock score" in shown() and "mock cost" in shown()
    assert "REHEARSAL" in shown("enter")


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({}, "cost not known yet"),
        ({"known_cost_usd": 2}, "$2.00 + 3 in flight"),
        ({"open_calls": 4}, "cost unknown + 3 in flight"),
        ({"open_calls": 4, "known_cost_usd": 2}, "$2.00 + unknown + 3 in flight"),
    ],
)
def test_an_unknown_cost_is_never_zero(screen_of, record, expected):
    with RunWriter(run := crowd(3, **record)):
        text = screen_of(run)()
    assert expected in text and "$0" not in text


def test_each_of_200_agents_can_be_reached_at_80_by_24(screen_of):
    with RunWriter(run := crowd(200)):
        shown = screen_of(run)
        assert "200 at work" in shown() and "task 199." not in shown()
        row = next(line for line in shown("end", "up").splitlines() if "▌" in line)
        assert all(fact in row for fact in ("solve", "claude", "professor", "s  task 198."))
        assert "claude as professor · model-x" in shown()
        assert "task 150." in shown("/", *"q150", "enter") and "task 198." not in shown()


def test_at_80_columns_the_arm_and_the_persona_are_whole_and_markdown_is_laid_out(screen_of):
    row = "66b827b9b64deaedfbb997a2"
    with recording(("solo", "single-model")) as it:
        it.trial(row, "single-model")
        files = {"notes.md": it.file("notes.md", "# Title\n\n- **one**\n\n| a | b |\n|---|---|\n| 1 | 2 |")}
        it.step(row, "single-model", "explore", persona="information-architect", model="model-x", files=files)
    shown = screen_of(it.run)
    assert "single-model explore claude information-architect" in shown()
    lines = [line.strip() for line in shown("f").splitlines()]
    assert all(line in lines for line in ("Title", "• one", "a  b", "1  2"))


def test_the_cursor_stays_on_a_step_that_ends(screen_of):
    with RunWriter(run := crowd(3)) as writer:
        shown = screen_of(run)
        assert "Stop claude" in shown("down", "s")
        step = run.step("s1")
        writer.save_step(step.model_copy(update={"status": "ok", "fields": {"answer": "42"}}), step)
        eventually(lambda: "2 at work · 1 done" in shown())
        time.sleep(0.1)  # an answer that comes at once is taken for pasted text
        text = shown("y")
        assert "ended by itself" in text and not writer.stop_requests()
        assert "answer: 42" in next(line for line in text.splitlines() if "▌" in line)
        assert "solve ✓1 ●2" in text


def test_time_left_goes_by_the_pace_since_the_resume(screen_of):
    now = time.time()
    with recording(("team",), record={"status": "running", "resumed_at": now - 600}) as it:
        for number in range(10):
            it.trial(f"q{number}", "team", status="done" if number < 6 else "pending")
            for _ in range(4 * (number < 6)):
                it.step(f"q{number}", "team", started_at=now - (9000 if number < 5 else 300))
    with RunWriter(it.run):
        assert "60% · 6 of 10 trials · about 40m left" in screen_of(it.run)()


def test_a_single_trial_shows_its_round(screen_of):
    rounds = {"phases": [{"repeat": 5, "phases": METHOD["phases"]}], "result": "solve"}
    with recording(("default",), kind=None, experiment=False) as it:
        it.trial("task", "default")
        it.step("task", "default", "explore", round=2)
    it.run.database.execute(
        "UPDATE recipes SET recipe = ?", (json.dumps({"name": "quiz", "arms": {"default": {"method": rounds}}}),)
    )
    it.run.database.commit()
    assert "[explore ✓1 → solve] round 2 of 5" in screen_of(it.run)()


def test_a_silent_agent_is_pointed_out(screen_of):
    with RunWriter(run := crowd(1)) as writer:
        step = run.step("s0")
        writer.save_step(step.model_copy(update={"started_at": time.time() - 300}), step)
        assert "quiet 5m" in screen_of(run)()


@pytest.mark.parametrize("keys", [(), ("enter",), ("f",), ("s",), ("/", "x")])
def test_any_text_fits_any_terminal(screen_of, keys):
    arms = [f"arm{number}" for number in range(11)] + [NASTY]
    record = {"status": "running", "title": NASTY, "reason": NASTY * 30, "rehearsal": True, "sandbox": "none"}
    with recording(arms, record=record) as it:
        path = it.file("transcript.txt", NASTY * 50)
        for arm in reversed(arms):
            it.trial(NASTY, arm, True)
            for status in ("running", "waiting", "failed", "ok", "pending"):
                texts = {"activity": NASTY, "persona": NASTY, "model": NASTY, "fields": {"answer": NASTY}}
                failure = Failure(kind="crash", message=NASTY * 30)
                folder = path.rpartition("/")[0]
                it.step(NASTY, arm, status=status, failure=failure, files={NASTY: path}, folder=folder, **texts)
    with RunWriter(it.run):
        shown = screen_of(it.run)
        assert r"[red]\x1b[2J" in shown(*keys)
        widths, heights = (1, 2, 7, 20, 59, 80, 110, 250), (1, 2, 3, 5, 9, 14, 24, 70)
        for width, height in [*zip(widths, heights, strict=True), *zip(widths, reversed(heights), strict=True)]:
            lines = shown(size=(width, height)).split("\n")
            assert len(lines) == height
            assert all(cell_len(line) <= width and line.isprintable() for line in lines)


def test_an_image_is_drawn_only_in_colour(screen_of):
    Image.new("RGB", (400, 200), "#ff0000").save(picture := io.BytesIO(), "PNG")
    with recording() as it:
        it.trial("q", "solo")
        it.step("q", "solo", files={"a.png": it.file("a.png", picture.getvalue()), "b.png": it.file("b.png", "half")})
    assert "bytes that aren't text" in screen_of(it.run)("f")
    shown = screen_of(it.run, colourful=True)
    assert "400 x 200 pixels" in shown("f")
    assert {it.style.color.name for line in shown.strips for it in line if it.text == "▀"} == {"#ff0000"}
    assert "no image that can be shown" in shown("f")


def transcript_of(text):
    with recording() as it:
        path = it.file("transcript.txt", text)
        it.trial("q", "solo")
        it.step("q", "solo", folder=path.rpartition("/")[0])
    return it.run, it.run.folder / path


def test_a_growing_transcript_is_followed_until_the_reader_scrolls_up(screen_of, monkeypatch):
    monkeypatch.setattr(step_view, "MAX_PARAGRAPHS", 50)
    run, path = transcript_of("".join(f"#{number}\n" for number in range(50)))
    shown = screen_of(run)
    assert "#49" in shown("enter")
    with path.open("a") as file:
        print("#50", file=file, flush=True)
        eventually(lambda: "#50" in shown())
        before = re.findall(r"#\d+", shown("up"))
        assert before[-1] == "#49"
        print("#51\n#52", file=file, flush=True)  # which push out the first lines
    time.sleep(0.3)
    assert re.findall(r"#\d+", shown()) == before
    assert "#52" in shown("space") and "Some is left out" in shown("g")


def test_scrolling_passes_every_wrapped_line_once(screen_of):
    shown = screen_of(transcript_of("one two three\n\n" + "x" * 20 + "\n漢字漢字漢字\n")[0])
    expected = ["one two", "three", "", "xxxxxxxx", "xxxxxxxx", "xxxx", "漢字漢字", "漢字"]
    shown("enter", size=(8, 4))
    pages = [shown(key, size=(8, 4)) for key in "g" + "j" * 7 + "k" * 7]
    assert [page.split("\n")[2].rstrip() for page in pages] == expected + expected[-2::-1]
