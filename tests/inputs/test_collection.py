import io
import os
import socket
from contextlib import chdir

import pytest
from PIL import Image

from agentteam import inputs
from agentteam.core.errors import Rejected
from agentteam.inputs.files import trees
from tests.support.checkouts import fill

pytestmark = pytest.mark.quick

SECRET = "sk-made-up-0123456789"


@pytest.fixture
def work(tmp_path):
    fill(tmp_path, {"private/answer.md": "the reference answer", "work/out/other": "x"})
    return tmp_path / "work"


def collected(work, name, secrets=()):
    inputs.collect(work, name, work.parent / "kept" / name, secrets)
    return (work.parent / "kept" / name).read_bytes()


def sparse(path):
    with path.open("wb") as file:
        file.truncate(10**12)


def bind(path):
    with chdir(path.parent), socket.socket(socket.AF_UNIX) as listener:
        listener.bind(path.name)


def linked_parent(path):
    inputs.remove(path.parent)
    path.parent.symlink_to("../private")


@pytest.mark.parametrize(
    ("leave", "reason"),
    [
        (lambda path: None, "is missing"),
        (lambda path: path.write_bytes(b"\xef\xbb\xbf \r\n\t"), "is empty"),
        (lambda path: path.symlink_to("../../private/answer.md"), "leads out"),
        (lambda path: path.symlink_to(path.parents[2] / "private/answer.md"), "leads out"),
        (lambda path: path.symlink_to(path.name), "leads to no file"),
        (linked_parent, "leads out"),
        (lambda path: path.hardlink_to(path.parents[2] / "private/answer.md"), "hard link"),
        (os.mkfifo, "pipe"),
        (bind, "socket"),
        (os.mkdir, "folder"),
        (sparse, "limit of 100 MB"),
    ],
)
def test_anything_but_an_ordinary_file_is_refused(work, leave, reason):
    leave(work / "out/answer.md")
    with pytest.raises(Rejected, match=rf"`out/answer\.md`.*{reason}"):
        collected(work, "out/answer.md")
    assert not (work.parent / "kept").exists()


@pytest.mark.skipif(os.geteuid(), reason="only root makes devices")
def test_a_device_is_refused(work):
    os.mknod(work / "answer.md", 0o020600, os.makedev(1, 5))
    with pytest.raises(Rejected, match="device"):
        collected(work, "answer.md")


def test_a_link_within_the_folder_is_followed(work):
    (work / "answer.md").symlink_to("out/other")
    assert collected(work, "answer.md") == b"x"


def test_a_long_chain_of_links_is_refused(work):
    for number in range(1500):
        (work / str(number)).symlink_to(str(number + 1))
    with pytest.raises(Rejected):
        collected(work, "0")


def test_a_collected_file_tells_neither_time_nor_mode(work):
    fill(work, {"a": "a", "b": "b"})
    (work / "a").chmod(0o4777)
    os.utime(work / "b", (5, 5))
    collected(work, "a"), collected(work, "b")
    found = {(path.stat().st_mode, path.stat().st_mtime) for path in (work.parent / "kept").iterdir()}
    assert found == {(0o100644, 946_684_800)}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_secrets_are_masked_in_any_encoding(work, encoding):
    fill(work, {"result.json": f"é none {SECRET}-long {SECRET}\r\n".encode(encoding)})
    secrets = ["", "none", SECRET, f"{SECRET}-long"]
    assert inputs.read(work, "result.json", secrets) == "é none [masked] [masked]\n"
    assert collected(work, "result.json", secrets).decode(encoding) == "é none [masked] [masked]\r\n"


def test_text_has_a_lower_limit_and_must_decode(work):
    fill(work, {"long": b"x" * (trees.TEXT_BYTES + 1), "binary": b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"})
    with pytest.raises(Rejected, match="limit of 5 MB"):
        inputs.read(work, "long", ())
    with pytest.raises(Rejected, match="not text"):
        inputs.read(work, "binary", ())


def test_an_image_must_decode_and_is_made_to_match_its_name(work):
    Image.new("RGB", (8, 8), "red").save(work / "a.PNG", "JPEG")
    assert Image.open(io.BytesIO(collected(work, "a.PNG"))).format == "PNG"
    fill(work, {"b.png": "Here is your image"})
    with pytest.raises(Rejected, match=r"b\.png"):
        collected(work, "b.png")
