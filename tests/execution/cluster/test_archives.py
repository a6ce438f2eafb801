import io
import tarfile

import pytest

from agentteam.core.errors import Rejected
from agentteam.core.model import AttemptResult, InboxFile, InputVersion, Step
from agentteam.execution.cluster import transfer

pytestmark = pytest.mark.quick

STEP = Step(member=None, prompt="")


def archive(folder, *members):
    """Each member is a name, a type and a link's target."""
    with tarfile.open(folder / "parcel.tar", "w") as tar:
        for name, kind, target in members:
            member = tarfile.TarInfo(name.format(folder))
            member.type, member.linkname, member.mode = kind, target.format(folder), 0o6777
            member.size = 3 * (kind == tarfile.REGTYPE)
            tar.addfile(member, io.BytesIO(b"new"))
    return folder / "parcel.tar"


@pytest.mark.parametrize(
    "members",
    [
        [("../outside/new", tarfile.REGTYPE, "")],
        [("{}/outside/new", tarfile.REGTYPE, "")],
        [("tree/link", tarfile.SYMTYPE, "{}/outside"), ("tree/link/new", tarfile.REGTYPE, "")],
        [("tree/link", tarfile.SYMTYPE, "{}/outside"), ("tree/link", tarfile.DIRTYPE, "")],
        [("tree/link", tarfile.SYMTYPE, "{}/outside/old"), ("tree/link", tarfile.REGTYPE, "")],
        [("files/answer.md", tarfile.SYMTYPE, "{}/outside/old")],
        [("tree/hard", tarfile.LNKTYPE, "{}/outside/old")],
        [("tree/pipe", tarfile.FIFOTYPE, "")],
    ],
)
def test_nothing_is_written_or_reached_outside(tmp_path, members):
    (tmp_path / "outside").mkdir()
    (tmp_path / "outside/old").write_text("old")
    with pytest.raises(Rejected):
        transfer.unpack(archive(tmp_path, *members), tmp_path / "target", links_under="tree/")
    assert {path.name: path.read_text() for path in (tmp_path / "outside").iterdir()} == {"old": "old"}


def test_modes_are_tamed_and_size_is_limited(tmp_path, monkeypatch):
    packed = archive(tmp_path, ("program", tarfile.REGTYPE, ""))
    transfer.unpack(packed, tmp_path / "target", links_under=None)
    assert (tmp_path / "target/program").stat().st_mode & 0o7777 == 0o755
    monkeypatch.setattr(transfer, "MAX_BYTES", 2)
    with pytest.raises(Rejected, match="too large"):
        transfer.unpack(packed, tmp_path / "again", links_under=None)


@pytest.mark.parametrize("path", ["rows.jsonl", "stored/../rows.jsonl", "stored/absent", "stored/link", "stored/{}"])
def test_a_result_names_only_its_own_files(tmp_path, path):
    unpacked, rows = tmp_path / "unpacked", tmp_path / "rows.jsonl"
    unpacked.mkdir()
    rows.touch()
    (unpacked / "own").touch()
    (unpacked / "link").symlink_to(rows)
    transfer.check_result(AttemptResult(files={"answer.md": "stored/own"}), STEP, "stored", unpacked)
    with pytest.raises(Rejected):
        transfer.check_result(AttemptResult(files={"answer.md": path.format(rows)}), STEP, "stored", unpacked)


def test_a_file_inside_a_version_travels_once():
    version = InputVersion(name="image", kind="image", entry="image.png", folder="a/version")
    items = [InboxFile(path="x", source=source) for source in ("a/version/image.png", "a/notes.md", "a/notes.md", None)]
    step = Step(member=None, prompt="", inputs=(version,), items=tuple(items))
    assert transfer.needed(step) == ["a/notes.md", "a/version"]
