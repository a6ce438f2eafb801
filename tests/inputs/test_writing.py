"""Every file that a command writes for the user goes through these functions."""

import os
import resource
import stat
from contextlib import contextmanager

import pytest

from agentteam.core.errors import UsageError
from agentteam.inputs.files import writing
from tests.support.checkouts import contents, fill

pytestmark = pytest.mark.quick


@contextmanager
def files_limited_to(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_replaced_file_keeps_its_mode_its_owner_and_the_link_to_it(tmp_path):
    real, link = fill(tmp_path, {"real": "old"}) / "real", tmp_path / "link"
    link.symlink_to("real")
    real.chmod(0o664)
    if os.geteuid() == 0:
        os.chown(real, 1234, 1235)
    before = real.stat()
    writing.write_whole(link, b"new")
    after = real.stat()
    assert link.is_symlink() and real.read_text() == "new" and sorted(os.listdir(tmp_path)) == ["link", "real"]
    assert (after.st_mode, after.st_uid, after.st_gid) == (before.st_mode, before.st_uid, before.st_gid)


def test_a_hard_link_stays_one_and_a_pipe_is_written_to(tmp_path):
    (tmp_path / "twin").hardlink_to(fill(tmp_path, {"file": "longer than the new"}) / "file")
    writing.write_whole(tmp_path / "file", b"new")
    assert (tmp_path / "twin").read_text() == "new"
    os.mkfifo(tmp_path / "pipe")
    with open(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
        writing.write_whole(tmp_path / "pipe", b"piped")
        assert pipe.read() == b"piped" and stat.S_ISFIFO((tmp_path / "pipe").stat().st_mode)


def test_a_write_error_leaves_no_part_of_a_file_or_of_a_copy(tmp_path):
    large = b"x" * 2_000_000
    before = contents(fill(tmp_path, {"old": "mine", "result/a": "a", "result/large": large}))
    with files_limited_to(1_000_000):
        for name in ("old", "new"):
            with pytest.raises(UsageError, match="too large"):
                writing.write_whole(tmp_path / name, large)
        with pytest.raises(OSError, match="too large"):
            writing.overwrite(tmp_path / "old", large)
        for source in ("result", "result/large"):
            with pytest.raises(OSError, match="too large"):
                writing.copy_whole(tmp_path / source, tmp_path / "copy")
    assert contents(tmp_path) == before and sorted(os.listdir(tmp_path)) == ["old", "result"]
