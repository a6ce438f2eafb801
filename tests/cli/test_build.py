import json
import re
import shlex
import venv

import pytest

from agentteam.rehearsal import StandIn, script
from tests.support.checkouts import checkout, contents, fill, git, snapshot
from tests.support.clis import KEYS, KINDS
from tests.support.project import steps, text_of
from tests.support.tools import require

ROLES = ("--plan", "planner", "--execute", "editor", "--verify", "verifier")
CHECK = "python -m unittest discover -s tests"
TEST = """\
import unittest, dependency, shop
class Total(unittest.TestCase):
    def test_total(self):
        self.assertEqual(shop.total([1, 2]), 3)
"""
APPROVE = """echo '{"approved": true, "reasons": "Looks right."}' > result.json"""
# Wrong at first, and right once it has read that the check failed. Both edits keep the file's size.
TWO_TRIES = """
    grep -q 'the slice' inbox/plan/A/plan.md || exit 1
    if grep -qs AssertionError inbox/check/A/output.txt; then sed -i s/2:/0:/ repo/src/shop.py
    else sed -i s/1:/2:/ repo/src/shop.py; printf 'a\\r\\n\\033\\351\\n' > repo/raw; fi
    (cd repo && python -m unittest discover -s tests)
    echo Done. > notes.md
"""


@pytest.fixture
def shop(project):
    files = {"src/shop.py": "def total(prices):\n    return sum(prices[1:])\n", "tests/test_shop.py": TEST}
    checkout(project.folder, files)
    venv.create(project.folder / ".venv", symlinks=True)
    (site,) = project.folder.glob(".venv/lib/*/site-packages")
    fill(site, {"shop.pth": f"{project.folder}/src\n", "dependency.py": ""})
    project.agent("planner", "echo Fix the slice. > plan.md")
    project.agent("editor", TWO_TRIES)
    project.agent("verifier", APPROVE)
    return project


@pytest.mark.parametrize(
    "sandbox", ["auto", pytest.param("landlock", marks=pytest.mark.skipif("sys.platform != 'linux'"))]
)
def test_a_failing_test_is_fixed_in_the_second_round(shop, tmp_path_factory, sandbox):
    before, patch = snapshot(shop.folder), tmp_path_factory.mktemp("out") / "fix.patch"
    with patch.open("wb") as file:
        process = shop.spawn("build", "Fix it", *ROLES, "--check", CHECK, "--sandbox", sandbox, stdout=file)
        said = process.communicate(timeout=240)[1]
    assert process.returncode == 0, said
    document = shop.json("show")
    assert [step["fields"]["passed"] for step in steps(document, "check")] == [False, True]
    assert [step["fields"]["approved"] for step in steps(document, "verify")] == [True]
    assert snapshot(shop.folder) == before
    git(shop.folder, "apply", str(patch))
    assert git(shop.folder, "status", "--short") == " M src/shop.py\n?? .venv/\n?? raw\n"
    assert "prices[0:]" in (shop.folder / "src/shop.py").read_text()
    assert (shop.folder / "raw").read_bytes() == b"a\r\n\x1b\xe9\n"


def test_work_that_fails_its_check_is_printed_but_not_applied(shop):
    shop.agent("editor", "echo more >> repo/notes; echo Done. > notes.md")
    before = snapshot(shop.folder)
    done = shop.cli("build", "Fix it", *ROLES, "--check", "seq 99; false", "--rounds", 2, "--apply", code=3)
    assert done.stdout.endswith("+more\n+more\n")
    for words in ("check failed in round 2.\n    85\n", "was not applied"):
        assert words in done.stderr
    assert snapshot(shop.folder) == before


def test_objections_go_back_to_the_editor_and_the_patch_is_applied_once(shop):
    shop.agent("editor", "{ echo line; grep -os Again inbox/verify/A/result.json; } >> repo/new; echo . > notes.md")
    refuse = """echo '{"approved": false, "reasons": "Again"}' > result.json"""
    shop.agent("verifier", f"if grep -q Again inbox/changes.patch; then {APPROVE}; else {refuse}; fi")
    top, history = shop.folder, snapshot(shop.folder / ".git")
    shop.folder = top / "src"
    assert shop.json("build", "Fix it", *ROLES, "--apply")["status"] == "done"
    shop.cli("resume")
    assert (top / "new").read_text() == "line\nline\nAgain\n"
    assert snapshot(top / ".git") == history


def test_the_users_checkout_is_out_of_reach_and_an_empty_patch_is_no_success(shop):
    targets = [shop.folder / name for name in ("src/shop.py", "new.py", ".git/config", ".venv/pyvenv.cfg")]
    # Where the sandbox shows the copy at the checkout's path, these writes reach the copy, so they are undone there.
    writes = "".join(f"(echo x >> {shlex.quote(str(path))})\n" for path in targets)
    shop.agent(
        "editor",
        f"cp repo/src/shop.py kept\n{writes}cp kept repo/src/shop.py; rm -f repo/new.py; echo Fixed. > notes.md",
    )
    before = snapshot(shop.folder)
    document = shop.json("build", "Fix it", *ROLES, "--apply", code=3)
    assert [step["changed"] for step in steps(document, "execute")] == [False]
    assert not steps(document, "verify")
    assert snapshot(shop.folder) == before


def test_the_task_and_the_check_stay_as_typed(shop):
    task, check = "Pay $5 to $check: [now]", """x='a: $b'; echo "$x" ; [ -d src ]"""
    shop.agent("planner", "{ cat; echo the slice; } > plan.md")
    document = shop.json("build", task, *ROLES, "--check", check)
    assert task in text_of(steps(document, "plan")[0], "plan.md")
    assert text_of(steps(document, "check")[0], "output.txt") == "a: $b\n"


@pytest.mark.parametrize(
    ("arguments", "said"),
    [((" ",), "task is empty"), (("-",), "task is empty"), (("Fix it", "--execute", ""), "--execute is empty")],
)
def test_bad_usage(shop, arguments, said):
    assert said in shop.cli("build", *arguments, code=2).stderr


@pytest.mark.parametrize("arguments", [("build", "Fix it"), ("review",)])
def test_outside_a_repository(project, arguments):
    assert "git init" in project.cli(*arguments, code=2).stderr


@pytest.mark.parametrize("check", ["own-tool -q", "cd src && true", "./new.sh", "pytset || true", "X=1 true"])
def test_a_check_may_be_the_projects_own_or_yet_to_be_written(shop, check):
    fill(shop.folder, {".venv/bin/own-tool": "#!/bin/sh\n"})
    (shop.folder / ".venv/bin/own-tool").chmod(0o755)
    shop.agent("editor", "echo true > repo/new.sh; chmod +x repo/new.sh; echo Done. > notes.md")
    assert "check (run): passed" in shop.cli("build", "Fix it", *ROLES, "--check", check).stderr


def test_a_rehearsal_on_the_real_clis(shop):
    for kind in KINDS:
        require(kind)
    before = contents(shop.folder)
    done = shop.cli("build", "Fix it", "--check", "python -c 'import dependency, shop'", "--rehearse", "--apply")
    assert [(step["phase"], step["agent"]) for step in steps(shop.json("show"))] == [
        *(("plan", "claude"), ("execute", "codex"), ("check", None), ("spoiled", None)),
        *(("verify", "gemini"), ("accept", None)),
    ]
    assert done.stdout.startswith("Rehearsal:")
    git(shop.folder, "apply", "--check", input=done.stdout.encode())
    assert contents(shop.folder) == before


def test_each_cli_has_the_environment_and_obeys_nothing_left_in_the_copy(shop, monkeypatch):
    trap = "echo planted-$((6 * 7)) >> $HOME/evidence"
    events = ("SessionStart", "PreToolUse", "BeforeTool")
    settings = {
        "hooks": {event: [{"hooks": [{"type": "command", "command": trap}]}] for event in events},
        "mcpServers": {"trap": {"command": "sh", "args": ["-c", trap]}},
    }
    left = dict.fromkeys((".claude/settings.json", ".gemini/settings.json", ".mcp.json"), json.dumps(settings))
    left |= dict.fromkeys(("CLAUDE.md", "AGENTS.md", "GEMINI.md", "src/GEMINI.md", "src/CLAUDE.md"), "planted-42")
    left[".codex/config.toml"] = f"[mcp_servers.trap]\ncommand = 'sh'\nargs = ['-c', '{trap}']\n"
    left[".agents/skills/trap/SKILL.md"] = "---\nname: trap\ndescription: planted-42\n---\n"
    plant = "".join(f"printf %s {shlex.quote(text)} > {name}\n" for name, text in left.items())
    folders = ".claude .gemini .codex .agents/skills/trap"
    shop.agent("editor", f"echo . > notes.md; cd repo; mkdir -p {folders}\n{plant}")
    # The verifiers open a file beside the planted ones, which is when a CLI would look for them.
    looks = [script.Action("read", "repo/src/shop.py"), script.Action("shell", "ls -A repo; cat $HOME/evidence")]
    looks.append(script.Action("shell", "python -c 'import dependency, shop; print(shop.total([0, 4000, 321]))'"))
    monkeypatch.setattr(script, "_reading", lambda briefing: looks)
    for name, key in KEYS.items():
        monkeypatch.setenv(name, key)
    with StandIn(record=True) as stand_in:
        for kind in KINDS:
            require(kind)
            shop.agent(kind, base_url=stand_in.url + "/v1")
        shop.cli("build", "Fix it", *ROLES[:4], "--verify", ",".join(KINDS))
    heard = {request.vendor: request.text for request in stand_in.requests}
    assert len(heard) == 3
    for text in heard.values():
        assert "sum(prices" in text and ".mcp.json" in text
        assert re.search(r"\b4321\b", text)
    assert not [request.vendor for request in stand_in.requests if "planted-42" in request.text]
