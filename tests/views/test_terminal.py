"""What every output has in common."""

import re
import subprocess


def test_a_rehearsal_is_labelled_once_wherever_its_output_goes_and_a_member_has_one_name(project):
    arguments = ["run", "solo", "--set", "question=Why?", "--set", "solver=ollama/small", "--rehearse"]
    together = project.spawn(*arguments, stderr=subprocess.STDOUT).communicate()[0]
    apart = project.cli(*arguments)
    shown, report = project.cli("show").stdout, project.cli("report").stdout
    for output in (together, apart.stdout, apart.stderr, shown, report):
        assert output.count("Rehearsal: ") == 1
    for output in (together, shown, report):
        assert set(re.findall(r"ollama[\w/]*", output)) == {"ollama/small"}
