"""Programs installed in a home folder start in the sandbox, and bring nothing else of that home along."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from agentteam.agents import CLIS, cli
from agentteam.agents.base import NotReady
from agentteam.config import AgentConfig
from agentteam.inputs import installation
from tests.support.clis import KEYS, attempt
from tests.support.tools import require


@pytest.fixture
def home():
    return Path.home()


def put(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)
    return path


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(target)
    return path


def package(folder, version="1.0.0", **dependencies):
    put(folder / "package.json", json.dumps({"version": version, "dependencies": dependencies}))
    return folder


def output(tmp_path, command, first_on_path):
    environ = {"PATH": f"{first_on_path}:{os.environ['PATH']}"}
    done = attempt(tmp_path, AgentConfig(kind="command", command=command), environ=environ)
    assert done.report.failure is None
    return done.report.reply


def test_a_node_program_under_nvm(home, tmp_path):
    prefix = home / ".nvm/versions/node/v20.0.0"
    link(prefix / "bin/node", require("node"))
    modules = prefix / "lib/node_modules"
    put(package(modules / "helper") / "index.js", "module.exports = 'helped'")
    private = [put(package(modules / "unrelated") / "index.js", ""), put(home / ".nvm/notes", "")]
    code = f"console.log(require('helper'), {[str(path) for path in private]}.some(require('fs').existsSync))"
    put(package(modules / "@acme/tool", helper="1") / "cli.js", f"#!/usr/bin/env node\n{code}")
    link(prefix / "bin/tool", "../lib/node_modules/@acme/tool/cli.js")
    assert output(tmp_path, ["tool"], prefix / "bin").startswith("helped")
    mounts = installation.program(prefix / "bin/tool", str(prefix / "bin")).access.mounts
    assert not any(path.is_relative_to(mount) for path in private for mount in mounts)


def test_a_node_program_from_pnpm(home, tmp_path):
    store = home / "pnpm/global/node_modules/.pnpm"
    put(package(store / "helper@1/node_modules/helper") / "index.js", "module.exports = 'helped'")
    link(store / "tool@1/node_modules/helper", "../../helper@1/node_modules/helper")
    tool = package(store / "tool@1/node_modules/tool", helper="1")
    put(tool / "cli.js", "#!/usr/bin/env node\nconsole.log(require('helper'))")
    target = "$basedir/global/node_modules/.pnpm/tool@1/node_modules/tool/cli.js"
    put(home / "pnpm/tool", f'#!/bin/sh\nbasedir=$(dirname "$0")\n  exec node  "{target}" "$@"\n')
    require("node")
    assert output(tmp_path, ["tool"], home / "pnpm") == "helped"


def test_a_script_in_a_virtual_environment(home, tmp_path):
    venv = home / "my project"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    put(next(venv.glob("lib/python*/site-packages")) / "helper.py", "WORD = 'helped'")
    private = put(venv / "notes.txt", "private")
    relay = f"#!/bin/sh\n'''exec' \"{venv}/bin/python\" \"$0\" \"$@\"\n' '''\n"
    code = f"import helper\ntry: open({str(private)!r})\nexcept OSError: print(helper.WORD)"
    link(home / ".local/bin/tool", put(venv / "bin/tool", relay + code))
    assert output(tmp_path, ["tool"], home / ".local/bin") == "helped"


def test_a_pyenv_shim_is_seen_through(home, tmp_path):
    root = home / ".pyenv"
    real = put(root / "versions/3.12.0/bin/tool", "#!/bin/sh\necho real")
    put(root / "bin/pyenv", f'#!/bin/sh\n[ "$*" = "which tool" ] && echo {real}')
    put(root / "shims/tool", f'#!/bin/sh\nexec {root}/libexec/pyenv exec tool "$@"')
    assert output(tmp_path, ["tool"], root / "shims") == "real"


def test_a_binary_in_a_home_brings_its_libraries_but_not_the_home(home):
    put(home / ".local/lib/libtool.so.1", "")
    put(home / ".local/share/private", "")
    binary = Path(shutil.copy(require("true"), put(home / ".local/bin/tool", "")))
    assert installation.program(binary, "").access.mounts == (binary, home / ".local/lib")


def test_a_cli_is_found_on_path_and_else_where_setup_put_it(home):
    from_setup = put(package(cli.setup_folder() / "node_modules/@openai/codex", "0.177.3") / "bin/codex", "")
    link(cli.bin_folder() / "codex", from_setup)
    link(home / "bin/claude", put(home / ".local/share/claude/versions/2.0.1", ""))
    link(cli.bin_folder() / "claude", from_setup)
    environ = KEYS | {"PATH": str(home / "bin")}
    codex, claude = (
        agent.create().preflight(environ) for agent in (AgentConfig(kind="codex"), AgentConfig(kind="claude"))
    )
    assert (codex.version, codex.warnings) == ("0.177.3", ())
    assert claude.version == "2.0.1"
    assert CLIS["claude"].package.tested in claude.warnings[0]
    with pytest.raises(NotReady) as caught:
        AgentConfig(kind="codex").create().preflight({"PATH": ""})
    assert f"`{cli.bin_folder()}/codex login`" in str(caught.value)


def test_a_missing_cli_or_interpreter_is_named(home):
    agent = AgentConfig(kind="gemini")
    with pytest.raises(NotReady, match="agentteam setup"):
        agent.create().preflight(KEYS | {"PATH": str(home / "bin")})
    put(home / "bin/gemini", "#!/usr/bin/env node\n")
    with pytest.raises(NotReady, match="needs `node`"):
        agent.create().preflight(KEYS | {"PATH": str(home / "bin")})
