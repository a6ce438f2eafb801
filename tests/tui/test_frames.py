"""What the screen shows of stored runs."""

import io
import json
import time

import pytest
from PIL import Image
from rich.cells import cell_len

from agentteam.model import Failure
from agentteam.store.writer import RunWriter
from agentteam.tui.app import App
from agentteam.tui.folders import Scout
from agentteam.tui.tty import parse_keys
from tests.support.project import eventually
from tests.support.recorded import METHOD, published, recording

NASTY = "[red]\x1b[2J\x9b\u202e名前\t\r\n"


def app_for(run, **options):
    return App(run, Scout(), interrupt=None, **options)


def shown(app, *keys, size=(80, 24)):
    for key in keys:
        app.frame(*size)
        app.press([key])
    app.glance.look()
    return "\n".join("".join(segment.text for segment in line) for line in app.frame(*size))


def crowd(count, **record):
    """A run with that many agents at work, for as long as the caller holds its writer."""
    with recording(record={"status": "running", "open_calls": count, "calls": count} | record) as it:
        for number in range(count):
            it.trial(f"q{number}", "team", status="running")
            live = {"status": "running", "open_calls": 1, "started_at": time.time(), "activity": f"task {number}."}
            it.step(f"q{number}", "team", model="model-x", persona="professor", **live)
    return it.run


def test_a_finished_experiment():
    text = shown(app_for(published(record={"known_cost_usd": 63.5, "calls": 350, "options": {"budget": 100}})))
    assert "100% · 100 of 100 trials" in text and "$63.50 · budget $100.00 · 350 calls" in text
    assert "solo     50/50   42% of 50  explore → solve ✓50" in text
    assert "mixture  50/50   52% of 50  explore → solve ✓200" in text
    assert "REHEARSAL" not in text and "left" not in text


def test_a_rehearsal_is_labelled_in_every_view():
    app = app_for(published(record={"rehearsal": True}))
    assert "scores and costs mean nothing" in shown(app) and "mock score" in shown(app)
    assert "REHEARSAL" in shown(app, "enter")


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({}, "cost not known yet"),
        ({"known_cost_usd": 2}, "$2.00 + 3 in flight"),
        ({"open_calls": 4}, "cost unknown + 3 in flight"),
        ({"open_calls": 4, "known_cost_usd": 2}, "$2.00 + unknown + 3 in flight"),
    ],
)
def test_an_unknown_cost_is_never_zero(record, expected):
    with RunWriter(run := crowd(3, **record)):
        text = shown(app_for(run))
    assert expected in text and "$0" not in text


def test_each_of_200_agents_can_be_reached_at_80_by_24():
    with RunWriter(run := crowd(200)):
        app = app_for(run)
        assert "200 at work" in shown(app) and "task 199." not in shown(app)
        row = next(line for line in shown(app, "end", "up").splitlines() if "▌" in line)
        assert all(fact in row for fact in ("solve", "model-x", "professor", "s  task 198."))
        assert "task 150." in shown(app, "/", *"q150", "enter") and "task 198." not in shown(app)


def test_the_cursor_stays_on_a_step_that_ends():
    with RunWriter(run := crowd(3)) as writer:
        app = app_for(run)
        assert "Stop claude" in shown(app, "down", "s")
        step = run.step("s1")
        writer.save_step(step.model_copy(update={"status": "ok", "fields": {"answer": "42"}}), step)
        eventually(lambda: "2 at work · 1 done" in shown(app))
        text = shown(app, "y")
        assert "ended by itself" in text and not writer.stop_requests()
        assert "answer: 42" in next(line for line in text.splitlines() if "▌" in line)
        assert "solve ✓1 ●2" in text


def test_time_left_goes_by_the_pace_since_the_resume():
    now = time.time()
    with recording(("team",), record={"status": "running", "resumed_at": now - 600}) as it:
        for number in range(10):
            it.trial(f"q{number}", "team", status="done" if number < 6 else "pending")
            for _ in range(4 * (number < 6)):
                it.step(f"q{number}", "team", started_at=now - (9000 if number < 5 else 300))
    with RunWriter(it.run):
        assert "60% · 6 of 10 trials · about 40m left" in shown(app_for(it.run))


def test_a_single_trial_shows_its_round():
    rounds = {"phases": [{"repeat": 5, "phases": METHOD["phases"]}], "result": "solve"}
    with recording(("default",), kind=None, experiment=False) as it:
        it.trial("task", "default")
        it.step("task", "default", "explore", round=2)
    it.run.database.execute(
        "UPDATE recipes SET recipe = ?", (json.dumps({"name": "quiz", "arms": {"default": {"method": rounds}}}),)
    )
    it.run.database.commit()
    assert "[explore ✓1 → solve] round 2 of 5" in shown(app_for(it.run))


def test_a_silent_agent_is_pointed_out():
    with RunWriter(run := crowd(1)) as writer:
        step = run.step("s0")
        writer.save_step(step.model_copy(update={"started_at": time.time() - 300}), step)
        assert "quiet 5m" in shown(app_for(run))


@pytest.mark.parametrize("keys", [(), ("enter",), ("f",), ("s",), ("/", "x")])
def test_any_text_fits_any_terminal(keys):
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
        app = app_for(it.run)
        assert r"[red]\x1b[2J" in shown(app, *keys)
        for width in (1, 2, 7, 20, 59, 80, 110, 250):
            for height in (1, 2, 3, 5, 9, 14, 24, 70):
                lines = shown(app, size=(width, height)).split("\n")
                assert len(lines) == height
                assert all(cell_len(line) <= width and line.isprintable() for line in lines)


def test_an_image_is_drawn_only_in_colour():
    Image.new("RGB", (400, 200), "#ff0000").save(picture := io.BytesIO(), "PNG")
    with recording() as it:
        it.trial("q", "solo")
        it.step("q", "solo", files={"a.png": it.file("a.png", picture.getvalue()), "b.png": it.file("b.png", "half")})
    assert "bytes that aren't text" in shown(app_for(it.run), "f")
    app = app_for(it.run, colourful=True)
    assert "400 x 200 pixels" in shown(app, "f")
    assert {it.style.color.name for line in app.frame(80, 24) for it in line if it.text == "▀"} == {"#ff0000"}
    assert "no image that can be shown" in shown(app, "f")


def test_keys():
    typed = "\x1b[A\x1bOB\x1b[6~\x1b[1;5Sé\r\x1b"
    assert parse_keys(typed) == ["up", "down", "pagedown", "unknown", "é", "enter", "escape"]
