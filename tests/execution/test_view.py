import os
from pathlib import Path

import pytest

from agentteam.core.errors import UsageError
from agentteam.core.model import Access
from agentteam.execution import view
from tests.support.sandboxes import CONFINING, run
from tests.support.tools import linux_only

pytestmark = pytest.mark.quick


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


@pytest.mark.parametrize(
    "mount",
    ["/", "/proc", "/dev/shm", "/tmp", "~", "~/link", "~/data", "~/data/runs/1", "~/data/a.db", "~/config.yaml"],
)
def test_a_mount_of_something_private_is_refused(mount):
    (Path.home() / "link").symlink_to(Path.home())
    with pytest.raises(UsageError, match="Mount only the files"):
        view.build((), [Path(mount).expanduser()])


@pytest.mark.parametrize("name", CONFINING)
def test_a_mount_is_shown_without_what_is_private_in_it(tmp_path, monkeypatch, name):
    for variable, path in {"HOME": "home", "AGENTTEAM_HOME": "a/data", "AGENTTEAM_CONFIG": "config.yaml"}.items():
        monkeypatch.setenv(variable, str(tmp_path / path))
    private = ["home/key", "a/data/agentteam.db", "a/data/runs/1/answer", "config.yaml", "a/rows.csv"]
    public = ["tool", "a/b/library", "a/data/clis/cli", "home/bin/agent"]
    for file in private + public:
        write(tmp_path / file, f"{file} ")
    (tmp_path / "shortcut").symlink_to("home/key")
    access = Access(mounts=(tmp_path, tmp_path / "a/data/clis", tmp_path / "home/bin/agent"))
    script = f"cd {tmp_path} && cat shortcut {' '.join(private + public)}"
    assert run(name, script, access=access, hidden=[tmp_path / "a/rows.csv"]).stdout.split() == public


@pytest.mark.parametrize("name", CONFINING)
def test_a_program_behind_links_runs_by_the_path_as_written(tmp_path, name):
    write(tmp_path / "versions/1 ü/agent", "#!/bin/sh\necho ran").chmod(0o755)
    neighbour = write(tmp_path / "bin/other", "private")
    (tmp_path / "current").symlink_to("versions/1 ü")
    (tmp_path / "bin/agent").symlink_to("../current/agent")
    (tmp_path / "loop").symlink_to("loop")
    access = Access(path=(tmp_path / "bin",), mounts=(tmp_path / "bin/agent", tmp_path / "missing", tmp_path / "loop"))
    assert run(name, f"agent; cat {neighbour}", access=access).stdout == "ran\n"


@linux_only
@pytest.mark.parametrize("name", CONFINING)
def test_only_listed_parts_of_etc_are_shown_and_the_kernel_is_not_writable(name):
    script = (
        "cat /etc/passwd >/dev/null && ! head -c0 /etc/shadow /etc/profile && ! true 3>>/proc/sys/kernel/core_pattern"
    )
    assert run(name, script).exit.code == 0


@pytest.mark.parametrize("name", CONFINING)
def test_a_long_path_to_the_store_does_no_harm(tmp_path, monkeypatch, name):
    monkeypatch.setenv("AGENTTEAM_HOME", str(tmp_path / ("long ü'" * 25)))
    ran = run(name, 'echo "$TMPDIR" >out', access=Access(hosts=("a.test",)))
    assert 0 < len(os.fsencode((ran.dirs.work / "out").read_text())) < 40
