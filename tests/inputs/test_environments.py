import json
import os
import shutil
import subprocess
import venv
from pathlib import Path

import pytest

from tests.support.checkouts import checkout, fill, snapshot
from tests.support.toolchains import SITE
from tests.support.tools import require


def run(bench, command):
    """With the step's variables, and from outside the copy, so that the current folder can't help."""
    path = os.pathsep.join([*map(str, bench.access.path), os.environ["PATH"]])
    env = {**bench.access.env, "PATH": path, "PYTHONDONTWRITEBYTECODE": "1"}
    return subprocess.check_output(command, shell=True, cwd=bench.work, env=env, text=True).strip()


@pytest.mark.parametrize("place", ["project/.venv", "project/env", "elsewhere"])
def test_an_editable_install_imports_the_copy(bench, tmp_path, monkeypatch, place):
    project = checkout(tmp_path / "project", {"src/shop/__init__.py": "price = 1\n"})
    venv.create(tmp_path / place, symlinks=True)
    fill(tmp_path / place / SITE, {"shop.pth": f"{project}/src\n", "dependency.py": ""})
    if place == "elsewhere":
        monkeypatch.setenv("VIRTUAL_ENV", str(tmp_path / place))
    first = bench.freeze("git", project)
    copy = bench.stage(first)
    assert bench.keep().fingerprint == first.fingerprint
    fill(copy, {"src/shop/__init__.py": "price = 2\n"})
    assert run(bench, "python -c 'import dependency, shop; print(shop.price)'") == "2"
    assert tmp_path / place in bench.access.mounts
    assert not any(project.is_relative_to(mount) for mount in bench.access.mounts)


def test_an_import_hook_is_overtaken_too(bench, tmp_path):
    project = checkout(tmp_path / "project", {"python/shop/__init__.py": ""})
    hook = f"MAPPING: dict[str, str] = {{'shop': '{project}/python/shop'}}\n"
    fill(project / ".venv", {"pyvenv.cfg": "", f"{SITE}/__editable___shop_1_finder.py": hook})
    copy = bench.stage(bench.freeze("git", project))
    assert bench.access.env["PYTHONPATH"] == str(copy / "python")


def test_an_interpreter_in_the_home_folder_comes_without_its_neighbours(bench, tmp_path):
    local = fill(
        Path.home() / ".local", {"bin/python3": "", "bin/private": "", "lib/python3.9/os.py": "", "share/a": ""}
    )
    (local / "bin/python3").chmod(0o755)
    project = checkout(tmp_path / "project", {"a": ""})
    fill(project / ".venv", {"pyvenv.cfg": "", "bin/activate": ""})
    (project / ".venv/bin/python").symlink_to(local / "bin/python3")
    bench.stage(bench.freeze("git", project))
    assert {project / ".venv", project / ".venv/bin/python"} < set(bench.access.mounts)
    assert {mount for mount in bench.access.mounts if mount.is_relative_to(local)} == {local / "lib"}


def test_a_tracked_environment_cannot_widen_the_sandbox(bench, tmp_path):
    fill(tmp_path, {"private/bin/python": "", "private/pyvenv.cfg": "", "project/venv/pyvenv.cfg": ""})
    (tmp_path / "project/venv/bin").symlink_to(tmp_path / "private/bin")
    for name in (".venv", "node_modules"):
        (tmp_path / "project" / name).symlink_to(tmp_path / "private")
    project = checkout(tmp_path / "project", {})
    fill(project, {"venv/untracked": ""})
    bench.stage(bench.freeze("git", project))
    assert not any(mount.resolve().is_relative_to(tmp_path) for mount in bench.access.mounts)


def test_a_node_workspace_resolves_to_the_copy(bench, tmp_path):
    require("node")
    project = checkout(tmp_path / "project", {"packages/shop/index.js": "exports.price = 1"})
    tool = "#!/usr/bin/env node\nconsole.log('tool')"
    modules = fill(project / "node_modules", {"tool/index.js": tool, ".cache/old": "", ".bin/.keep": ""})
    (modules / "tool/index.js").chmod(0o755)
    (modules / ".bin/tool").symlink_to("../tool/index.js")
    (modules / "@acme").mkdir()
    (modules / "@acme/shop").symlink_to("../../packages/shop")
    before = snapshot(project)
    copy = bench.stage(bench.freeze("git", project))
    fill(copy, {"packages/shop/index.js": "exports.price = 2", "node_modules/.cache/new": ""})
    assert run(bench, """cd repo && tool && node -p 'require("@acme/shop").price'""") == "tool\n2"
    assert b"node_modules" not in bench.delivered(bench.keep()).read_bytes()
    assert snapshot(project) == before


def test_an_environment_that_is_gone_is_left_out(bench, tmp_path):
    project = checkout(tmp_path / "project", {"a": ""})
    fill(project, {".venv/pyvenv.cfg": ""})
    version = bench.freeze("git", project)
    shutil.rmtree(project)
    assert not os.path.lexists(bench.stage(version) / ".venv")
    assert not any(mount.resolve().is_relative_to(tmp_path) for mount in bench.access.mounts)


def test_a_run_of_format_1_still_gets_its_environment(bench, tmp_path):
    project = checkout(tmp_path / "project", {"src/shop.py": "price = 1\n"})
    venv.create(tmp_path / "elsewhere", symlinks=True)
    fill(tmp_path / "elsewhere" / SITE, {"shop.pth": f"{project}/src\n"})
    version = bench.freeze("git", project)
    noted = {"top": str(project), "inside": [], "python": str(tmp_path / "elsewhere"), "node": None}
    fill(bench.root / version.folder, {".environments.json": json.dumps(noted)})
    fill(bench.stage(version), {"src/shop.py": "price = 2\n"})
    assert run(bench, "python -c 'import sys, shop; print(shop.price, sys.prefix)'") == f"2 {tmp_path}/elsewhere"
