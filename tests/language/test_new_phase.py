"""A sixth kind of phase, added to a copy of the package as one module and its entry in the registry."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import agentteam
from agentteam.core import paths
from tests.support.project import steps

MODULE = """
from agentteam.language.pipeline import Phase
from agentteam.language.state import Decision


class CountPhase(Phase):
    verb = "count"
    own_fields = {"steps": "number"}

    count: str

    def check(self, scope):
        if self.count not in scope.before:
            yield "count", f"'{self.count}' is no earlier phase."

    async def plan(self, context):
        counted = [output.id for output in context.state.current(self.count)]
        return Decision(basis=counted, fields={"steps": len(counted)})
"""
WORKFLOW = """
phases:
  - {name: work, ask: "mine:2", prompt: x}
  - {name: size, count: work}
  - {name: more, when: size.steps >= 2, ask: mine, reads: [size], prompt: y}
"""


def test_one_module_and_its_entry_reach_every_part(project):
    package = Path(shutil.copytree(Path(agentteam.__file__).parent, project.folder / "agentteam"))
    for name in ("personas", "workflows", "sandbox"):
        shutil.copytree(paths.shipped(name), project.folder / name)
    (package / "language/phases/count.py").write_text(MODULE)
    registry = package / "language/phases/__init__.py"
    entered = registry.read_text().replace("for kind in (", "for kind in (CountPhase,")
    registry.write_text(f"from agentteam.language.phases.count import CountPhase\n{entered}")
    project.agent("mine", "cat inbox/size/A/result.json || echo Nothing.")
    project.write("w.yaml", WORKFLOW)
    project.write("bad.yaml", WORKFLOW.replace("count: work", "count: play"))

    def command(*arguments, code=0):
        argv = [sys.executable, "-m", "agentteam", *arguments]
        done = subprocess.run(argv, cwd=project.folder, capture_output=True, text=True)
        assert done.returncode == code, done.stderr
        return done.stderr if code else done.stdout

    assert "bad.yaml:3: 'play' is no earlier phase" in command("check", "bad.yaml", code=2)
    assert "CountPhase" in json.loads(command("workflows", "--schema"))["$defs"]
    command("run", "w.yaml", "--max-calls", "2", code=4)
    assert json.loads(command("resume", "--max-calls", "3")) == {"steps": 2}
    assert [step["phase"] for step in steps(json.loads(command("show", "--json")))] == ["work", "work", "size", "more"]
    command("report", "--html", "report.html")
    assert "size" in (project.folder / "report.html").read_text()
