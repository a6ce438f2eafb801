import os

import pytest
import watchfiles

from agentteam import inputs
from agentteam.views.tui import snapshot
from agentteam.views.tui.snapshot import FileList, FileWatcher, scan
from agentteam.views.tui.step_view import File
from tests.support.project import eventually

pytestmark = pytest.mark.quick


@pytest.fixture
def work(tmp_path):
    inputs.place("a login", tmp_path / "home/auth.json")
    os.utime(tmp_path / "home/auth.json")
    (tmp_path / "work").mkdir()
    return tmp_path / "work"


def read(work, name):
    file = File(work, name, live=True, colourful=False)
    file.update()
    return "\n".join(paragraph.text for paragraph in file.paragraphs)


def test_only_what_the_agent_wrote_is_listed(work):
    for name in ("repo/same.py", "repo/src/edited.py", "repo/.git/index", "inbox/task.txt", "repo/inbox/new.txt"):
        inputs.place("text", work / name)
    for moment, name in enumerate(("repo/src/edited.py", "repo/.git/index", "inbox/task.txt", "repo/inbox/new.txt"), 1):
        os.utime(work / name, (moment, moment))
    assert scan(work) == FileList(("repo/inbox/new.txt", "repo/src/edited.py"))


def test_links_and_pipes_are_neither_listed_nor_read(work):
    (work / "home").symlink_to("../home")
    (work / "login").symlink_to("../home/auth.json")
    os.mkfifo(work / "pipe")
    assert scan(work) == scan(work / "home") == FileList()
    os.link(work / "../home/auth.json", work / "twin")
    assert "leads out" in read(work, "login") and "leads out" in read(work, "home/auth.json")
    assert "a pipe" in read(work, "pipe") and "hard link" in read(work, "twin")


def test_listing_and_reading_are_capped(work, monkeypatch):
    deep = work.joinpath(*"d" * 30)
    deep.mkdir(parents=True)
    (deep / "lost").touch()
    assert scan(work) == FileList((), complete=False)
    monkeypatch.setattr(snapshot, "MAX_ENTRIES", 20)
    for number in range(50):
        (work / str(number)).touch()
    assert len(scan(work).names) in (19, 20) and not scan(work).complete
    os.truncate(work / "0", 10**12)
    assert "larger than the limit" in read(work, "0")


@pytest.mark.parametrize("variable", ["SOME_API_KEY", "SOME_AUTH", "SOME_CREDENTIAL"])
def test_a_key_in_a_live_file_is_masked(work, monkeypatch, variable):
    monkeypatch.setenv(variable, "made-up-key-123")
    (work / "env.txt").write_text("KEY=made-up-key-123\n")
    assert read(work, "env.txt") == "KEY=[masked]"


def test_an_event_brings_a_scan_forward(work, monkeypatch):
    monkeypatch.setattr(snapshot, "RESCAN_SECONDS", 1000)
    (work / "first").touch()
    with FileWatcher() as files:
        files.want([work])
        eventually(lambda: files.written(work).names)
        eventually(lambda: (work / "second").touch() or "second" in files.written(work).names, 20)


def test_files_show_without_inotify(work, monkeypatch):
    def refuse(*_, **__):
        raise OSError("OS file watch limit reached")

    monkeypatch.setattr(watchfiles, "watch", refuse)
    monkeypatch.setattr(snapshot, "RESCAN_SECONDS", 0.1)
    with FileWatcher() as files:
        files.want([work])
        for name in ("first", "second"):
            (work / name).touch()
            eventually(lambda name=name: name in files.written(work).names, 20)
