"""What passes in the user's shell passes in the sandbox, and on the copy's code."""

import os
import re
import shutil
from pathlib import Path

import pytest

from agentteam import inputs
from agentteam.config import Config
from agentteam.core.paths import within
from agentteam.inputs.git import repositories
from agentteam.inputs.git.patches import dependencies, is_manifest
from agentteam.inputs.toolchains.project import OwnCode
from tests.support import toolchains
from tests.support.checkouts import checkout, commit, fill, git, snapshot
from tests.support.sandboxes import CONFINING
from tests.support.toolchains import SITE, found_in, put_on_path, run_check, shell

each_sandbox = pytest.mark.parametrize("sandbox", CONFINING)


def outside_the_store():
    return {name: state for name, state in snapshot(Path.home()).items() if not name.startswith("data")}


@pytest.mark.parametrize("kind", toolchains.KINDS)
def test_a_check_passes_warm_fails_on_a_bad_edit_and_changes_nothing(kind, monkeypatch):
    folder = Path.home() / "code/my shop"
    sample = kind(folder, monkeypatch)
    shell(folder, sample.check)
    before = outside_the_store()
    # Both runs share a step, and the edit keeps the file's size.
    edit = f"perl -pi -e 's/\\b1\\b/2/' {sample.source}"
    frozen = toolchains.freeze(folder)
    for sandbox in CONFINING:
        command = f"{sample.check} && {edit} && perl -e 'utime 2e9, 2e9, @ARGV' {sample.source} && ! ({sample.check})"
        if kind is toolchains.go and sandbox != "bubblewrap":  # One cold build takes long enough.
            command = f"{edit} && {sample.check} 2>&1 | grep panic"
        result, output = toolchains.attempt(frozen, command, sandbox)
        assert result.fields["passed"] and (sample.slow not in output or sandbox != "bubblewrap"), output
    assert outside_the_store() == before


def test_under_bubblewrap_go_reuses_the_projects_own_packages_but_no_test_result(monkeypatch):
    folder = Path.home() / "shop"
    toolchains.go(folder, monkeypatch)
    test = 'package part\nimport ("os/exec"; "testing")\n'
    test += 'func TestIt(t *testing.T) { if exec.Command("sh", "it").Run() != nil { t.Fail() } }\n'
    commit(folder, {"part/part.go": "package part\n", "part/part_test.go": test, "part/it": "true"})
    shell(folder, "go build ./... && go test -vet=off ./part")
    check = "echo false > part/it; go build -v ./part; go build -o ../built . && ls ..; go test -vet=off ./part"
    before = snapshot(folder)
    passed, output = run_check(folder, check, "bubblewrap")
    assert not passed and "FAIL: TestIt" in output
    assert output.startswith("built\n")
    assert snapshot(folder) == before


def test_a_mount_in_the_checkout_never_stands_in_for_the_copy(monkeypatch):
    folder = Path.home() / "shop"
    sample = toolchains.rust(folder, monkeypatch)
    shell(folder, sample.check)
    config = Config(sandbox={"mounts": [str(folder / "src")]})
    passed, output = run_check(folder, f"echo broken > {sample.source}; {sample.check}", "bubblewrap", config)
    assert not passed and "broken" in output and sample.slow not in output


@each_sandbox
@pytest.mark.parametrize("escape", ["python -I", "PYTHONPATH=tests python", "rm -r src/shop; python"])
def test_the_installed_copy_is_out_of_reach(tmp_path, monkeypatch, sandbox, escape):
    toolchains.installed_copy(tmp_path, monkeypatch)
    passed, output = run_check(tmp_path, f"{escape} -c 'import dependency; print(6 * 7); import shop'", sandbox)
    assert not passed and "42" in output.splitlines()


def test_a_fixture_with_a_dependencys_name_hides_nothing(tmp_path):
    project = checkout(tmp_path / "project", {"tests/data/setup.py": "setup(name='shop')"})
    toolchains.install(fill(project / ".venv", {"pyvenv.cfg": ""}) / SITE, {"shop/__init__.py": ""})
    assert found_in(project).own == OwnCode()


@each_sandbox
def test_no_credential_comes_along(monkeypatch, sandbox):
    home, secret = Path.home(), "made-up-secret"
    address = f"https://me:{secret}@example.com"
    files = {
        ".cargo/credentials.toml": f"token = '{secret}'",
        ".cargo/config.toml": f"[registry]\ntoken = '{secret}'",
        ".npmrc": f"//example.com/:_authToken={secret}",
        ".netrc": f"password {secret}",
        ".config/go/env": f"GOPROXY={address}\nGOFLAGS=-tags=shown",
        "go/pkg/mod/cache/vcs/1/config": address,
        ".local/bin/deploy": f"#!/bin/sh\nAPI_TOKEN={secret}-1234",
        ".local/bin/.env": secret,
        "conda/.condarc": address,
        "conda/conda-meta/state": secret,
        "conda/pkgs/urls.txt": address,
        "conda/etc/conda/activate.d/keys.sh": f"export MY_TOKEN={secret}",
        "shop/.env": secret,
        "shop/.venv/pip.conf": f"index-url = {address}",
        "shop/.venv/bin/activate": f"export OPENAI_API_KEY={secret}",
        "shop/uv.lock": address,
    }
    shown = [".cargo/registry/a", "go/pkg/mod/a", "conda/lib/a", "shop/.venv/pyvenv.cfg"]
    programs = [".cargo/bin/cargo", "sdk/go/bin/go", ".local/bin/uv", "conda/bin/conda"]
    checkout(
        home / "shop", {"Cargo.toml": "", "go.mod": "", "pyproject.toml": "", ".gitignore": ".env\n.venv\nuv.lock"}
    )
    fill(home, files | dict.fromkeys([*shown, "sdk/go/pkg/tool/a"], "shown\n") | dict.fromkeys(programs, "echo shown"))
    for program in programs:
        (home / program).chmod(0o755)
        put_on_path(monkeypatch, (home / program).parent)
    monkeypatch.setenv("UV_INDEX_URL", address)
    monkeypatch.setenv("DATABASE_PASSWORD", f"{home}/conda {secret}")
    reads = "".join(f"cat {home / name}; " for name in (*files, *shown))
    output = run_check(home / "shop", f"{reads} grep -rs {secret} . ~; env; cargo; go; uv; conda", sandbox)[1]
    assert secret not in output.replace(f"grep -rs {secret}", "")
    assert len(re.findall("shown$", output, re.MULTILINE)) == len(shown) + len(programs) + 1
    version = inputs.freeze("repo", "git", home / "shop", home / "data", "first")
    shown_line, kept_line = repositories.describe(home / "data" / version.path)
    assert all(name in shown_line for name in (".venv", "~/.cargo/{bin,registry}", "~/sdk/go", "~/.local/bin"))
    assert all(name in kept_line for name in ("~/.cargo/config.toml", ".venv/pip.conf", "uv.lock", "$UV_INDEX_URL"))
    assert "~/.local/bin/deploy" in kept_line
    assert secret not in (home / "data/first/.environments.json").read_text()


@each_sandbox
def test_an_installed_build_of_the_project_is_no_program_in_the_sandbox(monkeypatch, sandbox):
    home, names = Path.home(), ("cargo", "shop", "other")
    fill(home / ".cargo/bin", {name: f"echo {name} ran" for name in names})
    for name in names:
        (home / ".cargo/bin" / name).chmod(0o755)
    put_on_path(monkeypatch, home / ".cargo/bin")
    output = run_check(checkout(home / "shop", {"Cargo.toml": '[package]\nname = "shop"\n'}), "shop; other", sandbox)[1]
    assert "other ran" in output and "shop ran" not in output


def test_micromamba_is_told_where_its_environments_are(monkeypatch):
    monkeypatch.setenv("MAMBA_ROOT_PREFIX", root := f"{Path.home()}/tools/mamba")
    assert (
        run_check(checkout(Path.home() / "shop", {"a": ""}), "echo $MAMBA_ROOT_PREFIX", CONFINING[0])[1] == f"{root}\n"
    )


def test_path_keeps_its_order_and_leads_into_the_copy(monkeypatch):
    home = Path.home()
    fill(home, {"conda/conda-meta/history": "", "conda/bin/cat": "echo wrong", "conda/bin/late": "echo late"})
    project = fill(home / "shop", {"bin/own": "echo own"})
    for program in (*(home / "conda/bin").iterdir(), project / "bin/own"):
        program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{project}/bin:{os.environ['PATH']}:{home}/conda/bin")
    assert run_check(checkout(project, {}), "echo echo new > bin/own; own | cat; late", CONFINING[0]) == (
        True,
        "new\nlate\n",
    )


@each_sandbox
def test_a_program_comes_with_what_its_links_and_its_interpreter_lead_to(monkeypatch, sandbox):
    home = Path.home()
    programs = {
        "tools/frob/bin/frob": f"#!{home}/tools/language/bin/language\n{home}/tools/frob/share/data",
        ".local/lib/node_modules/pretty/cli.js": f"#!/bin/sh\ncat {home}/.local/lib/node_modules/pretty/data",
    }
    data = ("tools/frob/share/data", ".local/lib/node_modules/pretty/data")
    private = ("tools/frob/notes", "tools/other", ".local/share/private", ".local/state")
    fill(home, programs | dict.fromkeys(data, "shown\n") | dict.fromkeys(private, "private\n"))
    (home / "tools/language/bin").mkdir(parents=True)
    shutil.copy("/bin/cat", home / "tools/language/bin/language")
    (home / ".local/bin").mkdir()
    for name, program in zip(("frob", "pretty"), programs, strict=True):
        (home / program).chmod(0o755)
        (home / ".local/bin" / name).symlink_to(home / program)
    put_on_path(monkeypatch, home / ".local/bin")
    check = f"cat $(frob | tail -1); pretty; cd {home}; cat {' '.join(private)} 2>/dev/null"
    assert run_check(checkout(home / "shop", {"a": ""}), check, sandbox)[1] == "shown\nshown\n"


def test_a_repositorys_own_folder_on_path_shows_nothing(tmp_path, monkeypatch):
    fill(tmp_path, {"private/tool": "", "project/bin/uv": f"#!{tmp_path}/private/tool\n"})
    for name in ("private/tool", "project/bin/uv"):
        (tmp_path / name).chmod(0o755)
    (tmp_path / "project/pyproject.toml").symlink_to("/dev/zero")
    put_on_path(monkeypatch, "bin")
    assert not any(within(it.path, tmp_path) for it in found_in(checkout(tmp_path / "project", {})).shown)


def test_a_repository_cannot_pass_another_folder_off_as_its_cache(tmp_path):
    fill(tmp_path, {"private/debug/build/a": "", "private/lock": ""})
    project = checkout(tmp_path / "project", {"Cargo.toml": "", ".gitignore": "target\nCargo.lock\n"})
    (project / "target").symlink_to(tmp_path / "private")
    (project / "Cargo.lock").symlink_to(tmp_path / "private/lock")
    assert found_in(project).ignored_paths == []


def test_a_tracked_environment_cannot_widen_the_sandbox(tmp_path):
    fill(tmp_path, {"private/bin/python": "", "private/pyvenv.cfg": "", "project/venv/pyvenv.cfg": ""})
    (tmp_path / "project/venv/bin").symlink_to(tmp_path / "private/bin")
    for name in (".venv", "node_modules"):
        (tmp_path / "project" / name).symlink_to(tmp_path / "private")
    found = found_in(fill(checkout(tmp_path / "project", {}), {"venv/untracked": ""}))
    assert found.ignored_paths == [] and not any(within(it.path, tmp_path) for it in found.shown)


def test_only_dependencies_and_build_output_come_along_of_all_that_is_ignored(tmp_path):
    project = checkout(tmp_path, {".gitignore": "out\ndata\n*.csv\nvendor\ndist\n*.so\n", "build/make.py": ""})
    fill(project, dict.fromkeys(("out/CMakeCache.txt", "data/a", "build/a.csv", "vendor/a", "a/dist/a", "a.so"), ""))
    assert sorted(found_in(project).ignored_paths) == ["a.so", "a/dist", "out", "vendor"]
    assert found_in(inputs.Selection(project, exclude=("*.py",))).ignored_paths == ["vendor"]


def test_an_interpreter_in_the_home_folder_comes_without_its_neighbours(tmp_path):
    files = {"bin/python3": "", "bin/private": "", "lib/python3.9/os.py": "", "share/a": ""}
    local = fill(Path.home() / ".local", files)
    (local / "bin/python3").chmod(0o755)
    project = fill(checkout(tmp_path / "project", {"a": ""}), {".venv/pyvenv.cfg": "", ".venv/bin/activate": ""})
    (project / ".venv/bin/python").symlink_to(local / "bin/python3")
    found = found_in(project)
    assert found.dependencies == (".venv",)
    shown = {it.path for it in found.shown if within(it.path, local) and not within(it.path, local / "lib/python3.9")}
    assert shown == {f"{local}/lib", f"{local}/bin/python3"}


def test_an_import_hook_is_overtaken_too(tmp_path):
    project = checkout(tmp_path / "project", {"python/shop/__init__.py": ""})
    hook = f"MAPPING: dict[str, str] = {{'shop': '{project}/python/shop'}}\n"
    fill(project / ".venv", {"pyvenv.cfg": "", f"{SITE}/__editable___shop_1_finder.py": hook})
    assert found_in(project).own == OwnCode(editable=("python",))


def test_a_tool_keeps_the_release_of_the_project_that_it_depends_on(monkeypatch):
    tool = fill(Path.home() / "tool", {"pyvenv.cfg": "", "bin/tool": "#!/bin/sh"})
    toolchains.install(tool / SITE, {"shop/__init__.py": ""})
    (tool / "bin/tool").chmod(0o755)
    (links := Path.home() / "bin").mkdir()
    (links / "tool").symlink_to(tool / "bin/tool")
    put_on_path(monkeypatch, links)
    project = checkout(Path.home() / "shop", {"pyproject.toml": toolchains.PYPROJECT, "shop/__init__.py": ""})
    assert found_in(project).own == OwnCode()
    assert found_in(inputs.Selection(project, sealed=True)).own.installed == (f"{tool}/{SITE}/shop",)


@pytest.mark.parametrize(
    ("manifest", "text", "names"),
    [
        (
            "pyproject.toml",
            '[project]\nrequires-python = "3"\ndependencies = ["a[x]>=1"]\n[dependency-groups]\nx = ["b"]',
            "a b",
        ),
        ("pyproject.toml", '[tool.poetry.group.dev.dependencies]\na = {version = "1"}', "a"),
        ("pyproject.toml", "not TOML", ""),
        ("package.json", '\ufeff{"name": "x", "dependencies": {"@s/a": "1"}, "devDependencies": {"b": "1"}}', "@s/a b"),
        ("Cargo.toml", "[target.'cfg(unix)'.dev-dependencies]\na = '1'", "a"),
        ("go.mod", "module x\nrequire x.org/a v1\nrequire (\n\tx.org/b v2\n)", "x.org/a x.org/b"),
        ("dev-requirements.txt", "# note\r\n-r other.txt\r\na==1\r\n", "a"),
        ("requirements/base.txt", "a[x]>=1\ngit+https://example.com/b\nc @ https://example.com/c", "a c"),
        ("Gemfile", "gem 'a', '~> 1'", "a"),
    ],
)
def test_the_dependencies_that_a_manifest_declares(manifest, text, names):
    assert is_manifest(manifest) and dependencies(manifest, text.encode()) == set(names.split())


@pytest.mark.parametrize("history", ["a", "l", "a..", "a.l", "l.a.", "a.l.."])
def test_git_describes_the_copy_as_it_does_the_checkout(bench, tmp_path, history):
    """a is an annotated tag, l a light one, and a dot a commit."""
    project = checkout(tmp_path / "project", {"file": ""})
    for number, event in enumerate(history):
        if event == ".":
            commit(project, {"file": str(number)})
        else:
            git(project, "tag", *(["-am", "Private words"] if event == "a" else []), f"v1.{number}")
    copy = bench.stage(bench.freeze("git", project))
    for flags in (["--tags"], ["--tags", "--dirty", "--abbrev=0"], *([[]] if "a" in history else [])):
        assert git(copy, "describe", *flags) == git(project, "describe", *flags)
    assert git(copy, "log") == git(project, "log")
    fill(copy, {"file": "edited"})
    git(copy, "stash")
    git(copy, "stash", "pop")
    assert b"+edited" in bench.delivered(bench.keep()).read_bytes()


def test_a_broken_link_on_path_does_not_end_the_search(monkeypatch):
    scripts = {f"deploy{number}": "API_TOKEN=made-up-secret-1234" for number in range(8)}
    put_on_path(monkeypatch, folder := fill(Path.home() / "bin", scripts))
    for name in "abcxyz":
        (folder / name).symlink_to(name)
    assert sorted(found_in(checkout(Path.home() / "shop", {"a": ""})).credentials) == [
        f"{folder}/{it}" for it in scripts
    ]


def test_another_project_on_path_comes_without_its_credentials(monkeypatch):
    secrets = {".git/config": "url = https://me:made-up@example.com/tool", "settings/.env": "made-up"}
    put_on_path(monkeypatch, tool := fill(Path.home() / "tool", secrets | {"settings/plain": ""}))
    assert sorted(found_in(checkout(Path.home() / "shop", {"a": ""})).credentials) == [f"{tool}/{it}" for it in secrets]


def test_a_version_in_a_lock_file_is_no_credential(tmp_path):
    locks = {"pnpm-lock.yaml": "  path-key: 3.1.1", "package-lock.json": '"jsonwebtoken": "9.0.2"'}
    assert found_in(fill(checkout(tmp_path, {".gitignore": "*lock*"}), locks)).credentials == ()


@each_sandbox
def test_variables_that_name_the_checkout_through_a_link_lead_into_the_copy(monkeypatch, sandbox):
    shop = fill(Path.home() / "disk/shop", {"bin/own": "echo old", "src/a": "old\n"})
    (shop / "bin/own").chmod(0o755)
    (link := Path.home() / "code").symlink_to("disk")
    put_on_path(monkeypatch, link / "shop/bin")
    monkeypatch.setenv("PYTHONPATH", f"{link}/shop/src")
    check = "echo echo new > bin/own; echo new > src/a; own; cat $PYTHONPATH/a"
    assert run_check(checkout(shop, {}), check, sandbox) == (True, "new\nnew\n")


@pytest.mark.parametrize(("password", "is_withheld"), [("proxypass", False), ("proxypass2", True)])
def test_the_examples_in_mavens_settings_are_no_credential(password, is_withheld):
    settings = fill(Path.home() / ".m2", {"settings.xml": f"<password>{password}</password>"}) / "settings.xml"
    assert (str(settings) in found_in(checkout(Path.home() / "shop", {"pom.xml": ""})).credentials) == is_withheld
