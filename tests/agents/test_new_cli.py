"""A fourth CLI, added to a copy of the package as one module and one line."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import agentteam
from agentteam.core import paths
from agentteam.rehearsal.script import NOTICE
from tests.cli.test_setup import NPM
from tests.support.clis import KINDS

MODULE = """
from agentteam.agents.accounts import AccountFinder, host
from agentteam.agents.cli import Cli, Package, Reader
from agentteam.agents.events import Event
from agentteam.core.model import Access, Command, Tokens


class AcmeReader(Reader):
    def take(self, record):
        self.finished |= record["type"] == "acme.end"

    def usage(self):
        return Tokens(input=7), 0.5

    @staticmethod
    def events(record):
        return [Event("message", record["words"])] if record["type"] == "acme.end" else None


class AcmeAccounts(AccountFinder):
    company, subscription, key_variables, log_in = "Acme", "Acme plan", ("ACME_KEY",), "login"


class Acme(Cli):
    name, title, package = "acme", "Acme CLI", Package("@acme/acme-cli", "1.2.3")
    default_model, base_path = "acme-1", "/acme/v9"
    accounts, reader = AcmeAccounts, AcmeReader

    def command(self, request, account, environ):
        program, url = self.program(environ), account.provider.url
        access = Access(env={"KEY": account.credential.value}, hosts=(host(url),), secrets=account.secrets)
        return Command((*program.argv, url, account.model), request.prompt.encode(), access=program.access | access)
"""
PROGRAM = """#!/usr/bin/env python3
import json, pathlib, subprocess, sys, urllib.request
url, model = sys.argv[1:]
assert url.endswith("/acme/v9")
messages = [{"role": "user", "content": sys.stdin.read()}]
while True:
    body = json.dumps({"model": model, "messages": messages}).encode()
    reply = json.load(urllib.request.urlopen(url + "/messages", body))
    if reply["stop_reason"] != "tool_use":
        break
    for call in reply["content"]:
        if call["name"] == "Write":
            pathlib.Path(call["input"]["file_path"]).write_text(call["input"]["content"])
        elif call["name"] == "Bash":
            subprocess.run(call["input"]["command"], shell=True, stdout=sys.stderr)
    messages.append({"role": "user", "content": [{"type": "tool_result"}]})
print(json.dumps({"type": "acme.end", "words": reply["content"][0]["text"]}))
"""


def test_one_module_and_one_line_reach_every_part(project, monkeypatch):
    package = Path(shutil.copytree(Path(agentteam.__file__).parent, project.folder / "agentteam"))
    for name in ("personas", "workflows", "sandbox"):
        shutil.copytree(paths.shipped(name), project.folder / name)
    (package / "agents/acme.py").write_text(MODULE)
    registry = package / "agents/__init__.py"
    registry.write_text(registry.read_text().replace("_REGISTRY = (", '_REGISTRY = ("agentteam.agents.acme:Acme",'))
    for name, text in {"acme": PROGRAM, "npm": NPM, "node": "#!/bin/sh\necho v20.1.0"}.items():
        project.write(f"bin/{name}", text).chmod(0o755)
    others = [folder for folder in os.get_exec_path() if not any(Path(folder, kind).exists() for kind in KINDS)]
    monkeypatch.setenv("PATH", os.pathsep.join([str(project.folder / "bin"), *others]))
    project.agent("second", kind="acme", model="acme-2")

    def python(*arguments):
        done = subprocess.run([sys.executable, *arguments], cwd=project.folder, capture_output=True, text=True)
        assert "Traceback" not in done.stderr, done.stderr
        return done.stdout + done.stderr

    asked = python("-m", "agentteam", "ask", "Why?", "--rehearse", "--yes")
    assert "Asking the CLIs that are ready: acme" in asked
    assert NOTICE in " ".join(asked.split())
    transcripts = [path.read_text().strip() for path in paths.data_folder().glob("runs/**/transcript.txt")]
    events = python("-c", f"from agentteam import agents; print(agents.parse({transcripts[0]!r}))")
    assert "kind='message', text='This was a rehearsal" in events

    examined = python("-m", "agentteam", "doctor")
    assert "Acme CLI has no login and no key. Export ACME_KEY. Or log in with `acme login`" in examined
    assert examined.count("completes a rehearsed step") == 2

    assert "Acme CLI 1.2.3" in python("-m", "agentteam", "setup")
    assert json.loads((paths.data_folder() / "clis/package.json").read_text())["dependencies"]["@acme/acme-cli"]
