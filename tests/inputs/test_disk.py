import os
import subprocess
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

from agentteam import inputs
from tests.support.checkouts import fill, snapshot

# Root is never stopped by a mode, so this part runs as somebody else.
AS_A_USER = """
import os, pathlib, sys
from agentteam import inputs
from agentteam.core.errors import Rejected
if os.geteuid() == 0:
    os.setuid(65534)
work = pathlib.Path(sys.argv[1], "work")
(work / "shut/read-only").mkdir(parents=True)
for name in ("answer.md", "shut/read-only/file"):
    (work / name).write_text("x")
    (work / name).chmod(0)
(work / "shut/read-only").chmod(0o500)
(work / "shut").chmod(0)
try:
    inputs.read(work, "answer.md", ())
except Rejected as error:
    print(error)
work.chmod(0)
inputs.remove(work)
"""


def test_removing_follows_no_link(tmp_path):
    fill(tmp_path, {"precious/file": "x", "work/sub/file": "y"})
    (tmp_path / "precious").chmod(0o555)
    before = snapshot(tmp_path / "precious"), (tmp_path / "precious").stat().st_mode
    for link in ("link", "work/link", "work/sub/link"):
        (tmp_path / link).symlink_to(tmp_path / "precious")
    os.mkfifo(tmp_path / "work/pipe")
    for name in ("link", "work", "never-there"):
        inputs.remove(tmp_path / name)
    assert os.listdir(tmp_path) == ["precious"]
    assert (snapshot(tmp_path / "precious"), (tmp_path / "precious").stat().st_mode) == before


def test_removing_a_tree_deeper_than_any_path_or_stack(tmp_path):
    with chdir(tmp_path):
        for _ in range(3000):
            os.mkdir("deep")
            os.chdir("deep")
    inputs.remove(tmp_path / "deep")
    assert not os.listdir(tmp_path)


def test_unreadable_files_are_refused_and_removed():
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o777)
        said = subprocess.check_output([sys.executable, "-c", AS_A_USER, folder], text=True)
        assert said == "`answer.md` can't be read: Permission denied.\n"
        assert not os.listdir(folder)


def test_an_inbox_tells_no_order(tmp_path):
    fill(tmp_path, {"stored": "a"})
    inputs.place(Path(tmp_path, "stored"), tmp_path / "work/inbox/explore/B/analysis.md")
    inputs.place("b", tmp_path / "work/inbox/explore/A/analysis.md")
    inputs.settle(tmp_path / "work")
    assert len({time for _, time, _, _ in snapshot(tmp_path / "work").values()}) == 1
