"""The check's first run stops a build that no edit could finish, and no other."""

import json
import select
import shlex
import socket
import socketserver
import threading
import venv
from dataclasses import replace
from pathlib import Path

import pytest

from agentteam.runs import precheck
from agentteam.runs.build import BuildOptions, request
from tests.support import toolchains
from tests.support.checkouts import checkout, commit, fill, snapshot
from tests.support.project import steps, text_of
from tests.support.sandboxes import CONFINING
from tests.support.toolchains import SITE
from tests.support.tools import linux_only, require

ROLES = ("--plan", "planner", "--execute", "editor", "--verify", "verifier")
each_sandbox = pytest.mark.parametrize("sandbox", CONFINING)


@pytest.fixture
def shop(project, monkeypatch):
    toolchains.shorten_path(monkeypatch)
    project.folder /= "shop"
    checkout(
        project.folder, {".gitignore": ".env\n.venv\nversion.py\ndist/\nnode_modules\n*.h\n", "shop/__init__.py": ""}
    )
    venv.create(project.folder / ".venv", symlinks=True)
    project.agent("planner", "cat inbox/precheck.txt > plan.md || echo Nothing. > plan.md")
    project.agent("editor", "echo true > repo/new.sh; chmod +x repo/new.sh; echo Done. > notes.md")
    project.agent("verifier", """echo '{"approved": true, "reasons": "Fine."}' > result.json""")
    return project


@pytest.fixture
def refusal(shop, command, monkeypatch):
    """What a build says that may make no call. It exits with 4 if it would have gone on."""
    monkeypatch.chdir(shop.folder)

    def attempt(check, *flags, code=2):
        return command("build", "Fix it", *ROLES, "--check", check, "--max-calls", 0, *flags, code=code).err

    return attempt


def test_a_failing_check_is_shown_and_goes_to_the_planner(shop):
    before = snapshot(shop.folder)
    done = shop.cli("build", "Fix it", *ROLES, "--check", "echo Error: the cause; seq 500; ./new.sh", "--json")
    assert "check: fails on the untouched code\n    Error: the cause\n    …\n    492\n" in done.stderr
    whole = done.stderr.partition("The whole output is in ")[2].splitlines()[0]
    assert "\n250\n" in Path(whole).read_text() and Path(whole).parent.stat().st_mode & 0o077 == 0
    assert "500\n" in text_of(steps(json.loads(done.stdout), "plan")[0], "plan.md")
    assert snapshot(shop.folder) == before


def test_thousands_of_folders_beside_the_checkout_do_not_hide_the_cause(shop, refusal):
    for number in range(3500):
        (shop.folder.parent / str(number)).mkdir()
    fill(shop.folder.parent, {"library/needed": ""})
    assert f"add:\n    --mount {shop.folder.parent}/library/needed\n" in refusal(
        "cat ../library/needed; exit $(($? * 2))"
    )


def test_many_generated_files_are_named_by_one_pattern(shop, refusal):
    fill(shop.folder, {f"shop/{number}.h": "" for number in range(25)})
    assert advice(refusal("cat shop/{0..24}.h")) == ["--include", "/shop/*.h"]
    assert "check: passes" in refusal("cat shop/{0..24}.h", "--include", "/shop/*.h", code=4)


def test_a_slow_check_gets_no_flags_that_were_not_narrowed_down(refusal, monkeypatch):
    monkeypatch.setattr(precheck, "NARROWING_SECONDS", 0)
    for number in range(25):
        monkeypatch.setenv(f"SHOP_{number}", "made-up")
    said = refusal("test $SHOP_9")
    assert "no time to find out which" in said and "--env SHOP_" not in said


def test_an_ignored_link_is_named(shop, refusal):
    (shop.folder / ".env").symlink_to(fill(Path.home(), {"settings/shop": "true"}) / "settings/shop")
    (shop.folder / "home.h").symlink_to(Path.home())
    flags = advice(said := refusal(". ./.env"))
    assert flags == ["--mount", f"{shop.folder}/.env"] and f"a link to {Path.home()}/settings/shop." in said
    assert "check: passes" in refusal(". ./.env", *flags, code=4)


@pytest.mark.parametrize(
    ("check", "code"),
    [("dist/bin/tests", 2), ("cd shop && ./old.sh", 2), ("../tools/test.sh", 2), ("echo building && dist/new", 4)],
)
def test_a_missing_program_is_the_task_only_if_a_patch_could_supply_it(shop, refusal, check, code):
    commit(shop.folder, {"shop/old.sh": "pytset"})
    assert ("can't be started" in refusal(check, "--sandbox", "none", code=code)) == (code == 2)


def test_no_precheck_skips_it(refusal):
    assert "untouched" not in refusal("pytset", "--no-precheck", code=4)


def test_nothing_stays_of_a_build_that_was_stopped(refusal, command):
    assert "can't be started" in refusal("cd . && pytset -q tests/new.py")
    assert json.loads(command("runs", "--json").out) == []
    assert not list((Path.home() / "data/runs").iterdir())


@pytest.mark.parametrize("sandbox", CONFINING)
@pytest.mark.parametrize(
    "check",
    [
        "sh scripts/new.sh",
        "echo 'missing role USER; frob: command not found; Could not resolve host'; python -m shop.new",
    ],
)
def test_what_fails_alike_in_the_users_shell_is_the_task(shop, refusal, monkeypatch, check, sandbox):
    fill(shop.folder, {"dist/unrelated.js": "", ".env": "OTHER=1"})
    monkeypatch.setenv("USER", "me")
    assert "fails on the untouched code" in refusal(check, "--sandbox", sandbox, code=4)


@linux_only
def test_a_check_that_passes_once_by_chance_is_not_stopped(shop, refusal, monkeypatch):
    endings = iter([1, 0, 1, 1])  # The wider run passes, but not when it is repeated.
    run = precheck._Trial.run

    async def flaky(*arguments, **keys):
        return replace(await run(*arguments, **keys), code=next(endings))

    monkeypatch.setattr(precheck._Trial, "run", flaky)
    assert "fails on the untouched code" in refusal("false", "--sandbox", "bubblewrap", code=4)
    assert not list(endings)


def test_a_command_that_the_shell_cannot_read(refusal):
    assert "Fix its quotes" in refusal("echo 'unclosed")


def advice(said):
    return shlex.split(said.partition("add:\n")[2].splitlines()[0])


@each_sandbox
def test_all_that_a_check_lacks_is_named_at_once_and_the_flags_work(shop, refusal, monkeypatch, sandbox):
    home = fill(Path.home(), {".config/shop/data": "made-up", ".config/other": "", "unrelated": ""})
    fill(shop.folder, {"shop/version.py": "", "unrelated.h": ""})
    monkeypatch.setenv("SHOP_TOKEN", "made-up")
    check = """cat ~/.config/shop/data && python -c 'import os, shop.version; print(os.environ["SHOP_TOKEN"])'"""
    check = f"({check}) 2>/dev/null && {{ echo changed >> ~/.config/shop/data || true; }}"
    before = snapshot(home / ".config")
    said = refusal(check, "--sandbox", sandbox)
    flags = ["--env", "SHOP_TOKEN", "--include", "shop/version.py", "--mount", f"{home}/.config/shop/data"]
    assert advice(said) == flags and "made-up" not in said
    assert "check: passes" in refusal(check, "--sandbox", sandbox, *flags, code=4)
    assert snapshot(home / ".config") == before


@linux_only
def test_the_wider_run_reaches_no_socket(shop, refusal):
    folder = fill(shop.folder.parent / "a b", {"c/data": ""}) / "c"
    connect = f"import socket; socket.socket(socket.AF_UNIX).connect({str(folder / 's')!r})"
    with socket.create_server(str(folder / "s"), family=socket.AF_UNIX) as server:
        check = f"python -c {shlex.quote(connect)}; cat '{folder}/data'"
        assert advice(refusal(check, "--sandbox", "bubblewrap")) == ["--mount", f"{folder}/data"]
        assert not select.select([server], [], [], 0)[0]


def test_a_check_that_the_user_did_not_type_never_gets_the_whole_home(shop, refusal, command, monkeypatch):
    commit(shop.folder, {".agentteam.yaml": "build: {check: 'test $SHOP_MODE'}"})
    monkeypatch.setenv("SHOP_MODE", "test")
    assert "fails on the untouched code" in command("build", "Fix it", *ROLES, "--max-calls", 0, code=4).err
    with request(BuildOptions(folder=shop.folder, task="Fix it", check="true")) as over_mcp:
        assert not over_mcp.may_widen()


def test_a_check_that_passes_a_limit(shop, refusal):
    shop.configure(sandbox={"limits": {"disk": "1M"}})
    assert "past its limit of 1.0 MB" in refusal("head -c 1500000 /dev/zero > big")


def test_a_refused_host_is_named(refusal):
    assert advice(refusal("curl -sf http://packages.test/a")) == ["--host", "packages.test"]


@each_sandbox
@linux_only
def test_a_server_whose_port_is_in_a_variable(shop, refusal, monkeypatch, sandbox):
    check = "read -r _ < /dev/tcp/127.0.0.1/$SHOP_PORT"
    with socketserver.TCPServer(("127.0.0.1", 0), lambda client, *_: client.send(b"hello\n")) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            monkeypatch.setenv("SHOP_PORT", port := str(server.server_address[1]))
            flags = advice(refusal(check, "--sandbox", sandbox))
            assert flags == ["--env", "SHOP_PORT", "--host", f"localhost:{port}"]
            assert "fails on the" in refusal(f"{check} && exit 5", "--sandbox", sandbox, *flags, code=4)
            assert "check: passes" in refusal(check, "--sandbox", sandbox, *flags, code=4)
        finally:
            server.shutdown()
    assert "fails on the untouched code" in refusal(check, "--sandbox", sandbox, code=4)


@linux_only
def test_without_overlays_a_check_that_needs_the_checkouts_path_is_stopped(shop, refusal):
    check = f'test "$(pwd -P)" = {shop.folder}'
    assert "checkout's own path" in refusal(check, "--sandbox", "landlock")
    assert "check: passes" in refusal(check, code=4)


@linux_only
def test_an_ignored_build_of_a_workspaces_package(shop, refusal):
    require("node")
    commit(shop.folder, {"packages/lib/package.json": '{"main": "dist/index.js"}'})
    fill(shop.folder, {"packages/lib/dist/index.js": "", "node_modules/.keep": ""})
    (shop.folder / "node_modules/lib").symlink_to("../packages/lib")
    assert "check: passes" in refusal("node -r lib -e 0", code=4)
    assert "build output in packages/lib/dist/" in refusal("node -r lib -e 0", "--sandbox", "landlock")
    install = (
        "mkdir node_modules packages/lib/dist; ln -s ../packages/lib node_modules; touch packages/lib/dist/index.js"
    )
    assert "check: passes" in refusal("node -r lib -e 0", "--sandbox", "landlock", "--install", install, code=4)


@each_sandbox
def test_an_edit_that_breaks_the_installed_project_is_not_applied(shop, sandbox):
    commit(shop.folder, {"pyproject.toml": toolchains.PYPROJECT})
    toolchains.install(shop.folder / ".venv" / SITE, {"shop/__init__.py": ""})
    shop.agent("editor", "echo 'raise SystemExit(1)' > repo/shop/__init__.py; echo Done. > notes.md")
    before, check = snapshot(shop.folder), "cd / && python -c 'import shop'"
    done = shop.cli("build", "Fix it", *ROLES, "--check", check, "--rounds", 1, "--apply", "--sandbox", sandbox, code=3)
    assert "check: passes on the untouched code" in done.stderr
    assert snapshot(shop.folder) == before


@each_sandbox
def test_a_check_that_can_only_run_the_installed_project_is_stopped(shop, refusal, sandbox):
    commit(shop.folder, {"pyproject.toml": toolchains.PYPROJECT})
    toolchains.install(shop.folder / ".venv" / SITE, {"shop/__init__.py": "", "shop/_fast.so": ""})
    assert "keep $PYTHONPATH" in refusal("python -I -c 'import shop'", "--sandbox", sandbox)
    assert "build whatever the project compiles" in refusal("cat .venv/lib/*/*/shop/_fast.so", "--sandbox", sandbox)


def test_without_a_sandbox_an_installed_project_that_nothing_overtakes_is_stopped(shop, refusal):
    commit(shop.folder, {"pyproject.toml": toolchains.PYPROJECT})
    toolchains.install(shop.folder / ".venv" / SITE, {"compiled.so": ""})
    assert "might not run the edited code" in refusal("true", "--sandbox", "none")


def test_the_project_is_hidden_in_a_mounted_environment_too(shop, refusal):
    commit(shop.folder, {"pyproject.toml": toolchains.PYPROJECT})
    other = fill(Path.home() / "envs/other", {"conda-meta/shop.json": "a token", f"{SITE}/dependency.py": ""})
    toolchains.install(other / SITE, {"shop/__init__.py": ""})
    check = f"cd {other} && test -f {SITE}/dependency.py && ! cat {SITE}/shop/__init__.py && ! cat conda-meta/shop.json"
    assert "check: passes" in refusal(check, "--mount", other, code=4)


@linux_only
def test_without_overlays_a_read_only_cache_does_not_hide_the_cause(refusal):
    home = fill(Path.home(), {".cache/tool/lock": "", "needed": ""})
    check = "mkdir -p ~/.cache/tool && touch ~/.cache/tool/new && cat ~/needed"
    assert advice(refusal(check, "--sandbox", "landlock")) == ["--mount", f"{home}/needed"]


@linux_only
def test_without_overlays_gradle_is_stopped(shop, refusal):
    commit(shop.folder, {"gradlew": "exit 1"})
    assert "must write to your own caches" in refusal("sh gradlew test", "--sandbox", "landlock")
    assert "fails on the untouched code" in refusal("sh gradlew test", "--sandbox", "bubblewrap", code=4)
