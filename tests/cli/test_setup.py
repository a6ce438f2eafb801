"""`agentteam setup`, with a script in place of npm: the real one downloads about a gigabyte."""

import json
import sys

import pytest

from agentteam.agents import CLIS
from agentteam.core import paths

NPM = f"""#!{sys.executable}
import json, pathlib
with open(pathlib.Path.home() / "npm-calls", "a") as calls:
    print("called", file=calls)
folder = pathlib.Path("node_modules/.bin")
folder.mkdir(parents=True)
for package, version in json.load(open("package.json"))["dependencies"].items():
    program = folder / package.split("/")[1].split("-")[0]
    program.write_text(f"#!/bin/sh\\necho {{version}}")
    program.chmod(0o755)
print("added 3 packages")
"""


@pytest.fixture
def install(project, monkeypatch):
    def install(name, text):
        project.write(f"bin/{name}", text).chmod(0o755)

    install("node", "#!/bin/sh\necho v20.1.0")
    install("npm", NPM)
    monkeypatch.setenv("PATH", str(project.folder / "bin"))
    return install


def test_it_installs_the_tested_versions_once_and_repairs_them(project, install):
    folder, calls = paths.data_folder() / "clis", paths.data_folder().parent / "npm-calls"
    assert project.cli("setup").stdout == f"{folder}/node_modules/.bin\n"
    wanted = json.loads((folder / "package.json").read_text())["dependencies"]
    assert wanted == {cli.package.name: cli.package.tested for cli in CLIS.values()}
    install("codex", "#!/bin/sh\n")
    again = project.cli("setup")
    assert again.stdout == f"{folder}/node_modules/.bin\n"
    assert "Your own Codex CLI" in again.stderr
    assert calls.read_text().count("called") == 1
    (folder / "node_modules/.bin/claude").write_text("#!/bin/sh\nexit 1")
    project.cli("setup")
    assert calls.read_text().count("called") == 2


@pytest.mark.parametrize(
    ("name", "line", "message"),
    [("node", "echo v18.0.0", "Node 20 or newer"), ("npm", "exit 7", "status 7"), ("npm", "true", "won't start")],
)
def test_what_goes_wrong_is_explained(name, line, message, project, install):
    install(name, f"#!/bin/sh\n{line}")
    assert message in project.cli("setup", code=2).stderr
