import io
import os
import shutil

import pytest
from PIL import Image

from agentteam import inputs
from agentteam.core.errors import Rejected, UsageError
from agentteam.inputs.files import trees
from tests.support.checkouts import contents, fill, snapshot

pytestmark = pytest.mark.quick

SECRET = "sk-made-up-0123456789"


def picture(colour, form="PNG"):
    buffer = io.BytesIO()
    Image.new("RGB", (8, 8), colour).save(buffer, form)
    return buffer.getvalue()


@pytest.fixture
def folder(tmp_path):
    return fill(tmp_path / "notes", {"a.txt": "a", "sub/b.txt": "b"})


@pytest.mark.parametrize(
    ("name", "entry"),
    [("my résumé.pdf", "data.pdf"), ("x.tar.gz", "data.tar.gz"), ("Makefile", "data"), ("a.b `c`", "data")],
)
def test_a_file_is_frozen_under_the_inputs_name(bench, tmp_path, name, entry):
    fill(tmp_path, {name: "first"})
    (tmp_path / "links").mkdir()
    (tmp_path / "links" / name).symlink_to(tmp_path / name)
    version = bench.freeze("file", tmp_path / "links" / name, name="data")
    fill(tmp_path, {name: "later"})
    copy = bench.stage(version)
    assert (copy.name, copy.read_text()) == (entry, "first")
    copy.write_text("edited")
    assert bench.delivered(bench.keep()).read_text() == "edited"
    assert bench.delivered(version).read_text() == "first"


@pytest.mark.parametrize(
    ("kind", "name", "reason"),
    [
        ("file", "nowhere", "missing"),
        ("file", "sub", "folder"),
        ("file", "pipe", "pipe"),
        ("image", "a.txt", "is no PNG"),
        ("folder", "a.txt", "not a folder"),
        ("folder", ".", "`pipe` is a pipe"),
        ("folder", "sub", "`out` is a link that leads out"),
    ],
)
def test_an_unusable_input_is_a_usage_error(bench, folder, kind, name, reason):
    os.mkfifo(folder / "pipe")
    (folder / "sub/out").symlink_to("../a.txt")
    with pytest.raises(UsageError, match=f"input 'data'.*{reason}"):
        bench.freeze(kind, folder / name, name="data")
    assert not list(bench.root.glob("versions/*"))


def test_text_can_be_edited_and_line_ends_are_no_edit(bench):
    copy = bench.stage(inputs.text("draft", "one\r\n"))
    with pytest.raises(Rejected, match="unchanged"):
        bench.keep(must_change=True)
    copy.write_text(f"two {SECRET}")
    version = bench.keep([SECRET], must_change=True)
    assert version.text == bench.stage(version).read_text() == "two [masked]"


def test_an_image_is_judged_by_its_pixels(bench):
    first = bench.freeze("image", picture("red", "JPEG"), name="image")
    copy = bench.stage(first)
    Image.open(copy).convert("RGB").save(copy, "PNG")
    assert bench.keep(earlier=(first.fingerprint,)).fingerprint == first.fingerprint
    copy.write_bytes(picture("blue"))
    second = bench.keep()
    assert Image.open(bench.delivered(second)).format == "JPEG"
    copy = bench.stage(second)
    copy.write_bytes(picture("red", "JPEG"))
    with pytest.raises(Rejected, match="earlier version"):
        bench.keep(earlier=(first.fingerprint,))
    copy.write_bytes(picture("red")[:40])
    with pytest.raises(Rejected, match=r"image\.jpg"):
        bench.keep()


def test_a_folder_keeps_its_shape_but_not_its_times(bench, folder):
    fill(folder, {".git/config": "x", "__pycache__/a.pyc": "x"})
    (folder / "empty").mkdir()
    (folder / "a.txt").chmod(0o700)
    (folder / "link").symlink_to("sub/b.txt")
    before = snapshot(folder)
    first = bench.freeze("folder", folder)
    copy = bench.stage(first)
    assert sorted(snapshot(copy)) == ["a.txt", "empty", "link", "sub", "sub/b.txt"]
    assert (copy / "a.txt").stat().st_mode == 0o100755
    assert bench.keep().fingerprint == first.fingerprint
    fill(copy, {"sub/b.txt": "c", "sub/deep/new": "n"})
    following = bench.stage(bench.keep())
    assert contents(following) == contents(copy)
    assert len({time for _, time, _, _ in snapshot(following).values()}) == 1
    assert (bench.delivered(first) / "sub/b.txt").read_text() == "b"
    assert snapshot(folder) == before


def test_a_folder_that_holds_the_runs_is_copied_without_them(bench, tmp_path, monkeypatch):
    monkeypatch.setenv("AGENTTEAM_HOME", str(bench.root))
    fill(tmp_path, {"a.txt": "a", "run/answer.md": "42"})
    assert list(contents(bench.delivered(bench.freeze("folder", tmp_path)))) == ["a.txt"]


def test_only_secrets_that_an_agent_added_are_masked(bench, folder):
    fill(folder, {"settings": f"{SECRET}\n"})
    copy = bench.stage(bench.freeze("folder", folder))
    fill(copy, {"settings": f"{SECRET}\nmore\n", "a.txt": SECRET})
    kept = bench.delivered(bench.keep([SECRET]))
    assert (kept / "settings").read_text() == f"{SECRET}\nmore\n"
    assert (kept / "a.txt").read_text() == "[masked]"


@pytest.mark.parametrize(("kind", "encoding"), [("text", "utf-8"), ("file", "utf-8"), ("file", "utf-16")])
def test_a_secret_that_the_users_own_file_holds_survives_an_edit(bench, kind, encoding):
    other = "sk-another-9876543210"
    first = inputs.text("draft", SECRET) if kind == "text" else bench.freeze(kind, SECRET.encode(encoding))
    copy = bench.stage(first)
    assert bench.keep([SECRET]).fingerprint == first.fingerprint
    copy.write_text(f"{SECRET} {other}", encoding)
    assert bench.delivered(bench.keep([SECRET, other])).read_text(encoding) == f"{SECRET} [masked]"


def test_an_image_whose_own_metadata_holds_a_secret_can_be_left_as_it_is(bench):
    buffer = io.BytesIO()
    Image.new("RGB", (8, 8)).save(buffer, "JPEG", comment=SECRET)
    first = bench.freeze("image", buffer.getvalue())
    bench.stage(first)
    assert bench.keep([SECRET]).fingerprint == first.fingerprint


def swap_for_link(copy):
    shutil.rmtree(copy)
    copy.symlink_to(copy.parents[2] / "notes")


def through_another_link(copy):
    (copy / "here").symlink_to(".")
    (copy / "up").symlink_to("here/..")


@pytest.mark.parametrize(
    ("leave", "reason"),
    [
        (shutil.rmtree, "missing"),
        (swap_for_link, "something else"),
        (lambda copy: (copy / "sub/out").symlink_to("../../repo/a.txt"), "leads out"),
        (through_another_link, "`up` is a link that leads out"),
        (lambda copy: (copy / "hard").hardlink_to(copy.parents[2] / "notes/a.txt"), "hard link"),
        (lambda copy: os.mkfifo(copy / "\x1b[2J"), r"`\\x1b\[2J` is a pipe"),
        (lambda copy: os.truncate(copy / "a.txt", 10**12), "limit of 100 MB"),
        (lambda copy: (copy / ("d/" * 65)).mkdir(parents=True), "64 levels"),
        (lambda copy: fill(copy, {SECRET: ""}), "name contains a credential"),
    ],
)
def test_an_edited_folder_is_not_trusted(bench, folder, leave, reason):
    leave(bench.stage(bench.freeze("folder", folder)))
    with pytest.raises(Rejected, match=reason):
        bench.keep([SECRET])
    assert len(list(bench.root.glob("versions/*"))) == 1


@pytest.mark.parametrize("limit", ["TREE_ENTRIES", "TREE_BYTES", "CHANGED_ENTRIES", "CHANGED_BYTES"])
def test_a_flood_is_refused(bench, folder, monkeypatch, limit):
    monkeypatch.setattr(trees, limit, 10)
    copy = bench.stage(bench.freeze("folder", folder))
    fill(copy, dict.fromkeys("12345", "x"))
    bench.keep()
    fill(copy, dict.fromkeys("ABCDEF", "x"))
    with pytest.raises(Rejected, match=r"[Mm]ore"):
        bench.keep()
