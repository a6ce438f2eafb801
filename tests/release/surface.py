"""What users can rely on, as one line per fact. No line names a class or a module that users don't see.

At a release, `python -m tests.release.surface` adds the new facts to surface.txt. It never takes one out.
"""

import csv
import inspect
import json
import shlex
import typing
from functools import reduce
from pathlib import Path

import typer
import yaml
from pydantic import TypeAdapter

import agentteam
from agentteam import llm_plugin, rehearsal
from agentteam.cli import app
from agentteam.config import Config
from agentteam.consortium import Unfinished
from agentteam.core import paths
from tests.release import cases, stored
from tests.support.project import Project

SNAPSHOT = Path(__file__).with_name("surface.txt")
# The keys of these objects are the user's own names, not ours.
NAMED_BY_USER = {"arms", "by_round", "fields", "files", "inbox", "models_used", "versions"}
RANKED = """
    inputs: {question: text}
    phases: [{name: solve, ask: ann, prompt: $question, writes: [answer.md]}]
    experiment: {dataset: rows.jsonl, arms: {a: {}, b: {}}, score: rank}
"""


def command_facts(command, words):
    yield words
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    for number, argument in enumerate(arguments, 1):
        yield f"{words} argument {number}"
        if not argument.required:
            yield f"{words} argument {number} is optional"
    for option in (each for each in command.params if each.param_type_name == "option"):
        kind = "takes no value" if option.is_flag else "takes a value"
        long = max(option.opts, key=len)
        yield from (f"{words} {flag} {kind}" for flag in (long, *option.secondary_opts))
        yield from (f"{words} {long} is also {flag}" for flag in option.opts if flag != long)
        if option.multiple:
            yield f"{words} {long} may be repeated"
    for name, inner in getattr(command, "commands", {}).items():
        yield from command_facts(inner, f"{words} {name}")


def schema_facts(schema):
    """Paths of keys and their fixed values. References are followed, so the names under `$defs` don't matter."""

    def walk(node, path, followed):
        if not isinstance(node, dict):
            return
        if (reference := node.get("$ref")) and reference not in followed:
            yield from walk(schema["$defs"][reference.rpartition("/")[2]], path, {*followed, reference})
        for form in (*node.get("anyOf", ()), *node.get("oneOf", ()), *node.get("allOf", ())):
            yield from walk(form, path, followed)
        for value in (*node.get("enum", ()), *([node["const"]] if "const" in node else ())):
            yield f"{path} = {value}"
        for key, inner in node.get("properties", {}).items():
            yield f"{path}.{key}"
            yield from walk(inner, f"{path}.{key}", followed)
        yield from walk(node.get("items"), path, followed)  # one item may stand for a list, so they share a path
        yield from walk(node.get("additionalProperties"), f"{path}.*", followed)

    return walk(schema, "", set())


def key_paths(value, path=""):
    if isinstance(value, list):
        for item in value:
            yield from key_paths(item, f"{path}[]")
    elif isinstance(value, dict):
        for key, inner in value.items():
            place = f"{path}.*" if path.rpartition(".")[2] in NAMED_BY_USER else f"{path}.{key}"
            yield place
            if not place.endswith(".fields.*"):  # what is inside a field is data
                yield from key_paths(inner, place)


def signature_facts(name, function):
    yield name
    for number, parameter in enumerate(inspect.signature(function).parameters.values(), 1):
        if parameter.kind is parameter.VAR_KEYWORD:  # as in `**flags: Unpack[Flags]`
            (keywords,) = typing.get_args(typing.get_type_hints(function)[parameter.name])
            for key in typing.get_type_hints(keywords):
                yield from (f"{name}({key})", f"{name}({key}) is optional")
        elif parameter.kind is not parameter.VAR_POSITIONAL:
            yield f"{name}({parameter.name})"
            if parameter.kind is not parameter.KEYWORD_ONLY:
                yield f"{name}({parameter.name}) is argument {number}"
            if parameter.default is not parameter.empty:
                yield f"{name}({parameter.name}) is optional"
    if inspect.iscoroutinefunction(function):
        yield f"{name} is async"


def commands(project):
    return command_facts(typer.main.get_command(app), "agentteam")


def workflow_keys(project):
    return schema_facts(json.loads(project.cli("workflows", "--schema").stdout))


def config_keys(project):
    return schema_facts(TypeAdapter(Config).json_schema())


def built_ins(project):
    for path in paths.shipped("personas").glob("*.md"):
        yield f"persona {path.stem}"
    for path in paths.shipped("workflows").glob("*.yaml"):
        name, workflow = f"workflow {path.stem}", yaml.safe_load(path.read_text())
        yield name
        for key, kind in workflow.get("inputs", {}).items():
            yield f"{name} input {key} is {kind.removeprefix('optional ')}"
            if kind.startswith("optional "):
                yield f"{name} input {key} is optional"
        yield from (f"{name} setting {key}" for key in workflow.get("settings", {}))
        yield from (f"{name} arm {key}" for key in workflow.get("experiment", {}).get("arms", {}))


def python_names(project):
    for name in agentteam.__all__:
        exported = getattr(agentteam, name)
        yield from signature_facts(name, exported) if inspect.isfunction(exported) else [name]
    # The schema has what no stored run shows, such as tokens and the kinds of failure.
    yield from (f"Run{fact}" for fact in schema_facts(TypeAdapter(agentteam.Run).json_schema()))
    consortium = agentteam.create_consortium(["claude"])
    for name in ("orchestrate", "aorchestrate"):
        yield from signature_facts(f"create_consortium().{name}", getattr(consortium, name))
    yield from signature_facts("consortium.Unfinished", Unfinished)
    for name in ("StandIn", "Script", "faults.in_order"):  # those in the manual's example
        yield from signature_facts(f"rehearsal.{name}", reduce(getattr, name.split("."), rehearsal))


def llm_options(project):
    project.cli("teams", "save", "duo", "-m", "claude:2")
    models = []
    llm_plugin.register_models(models.append)
    for model in models:
        yield from (f"option {name}" for name in model.Options.model_fields)
        yield from (f"attachment {kind}" for kind in model.attachment_types)


def saved_teams(project):
    flags = "--arbiter codex --confidence-threshold 0.9 --min-iterations 1 --max-iterations 2 --system Briefly"
    project.cli("teams", "save", "full", "-m", "claude:2", "--method", "consortium", *flags.split())
    folder = paths.data_folder() / "teams"
    yield from (f"file {fact}" for fact in key_paths(yaml.safe_load((folder / "full.yaml").read_text())))
    for method in ("explore", "deliberate"):
        (folder / f"{method}.yaml").write_text(f"members: [claude:2]\nmethod: {method}\n")
    for team in project.json("teams", "list").values():
        yield f"file .method = {team['method']}"
        yield from (f"list --json {fact}" for fact in key_paths(team, ".*"))


def outputs(project):
    saved = stored.restore(stored.RUNS / "6198ba8/run-experiment.finished.json", project.folder)
    with cases.agents(project, price=0):
        for command in ("show", "report", "runs", "agents"):
            yield from (f"{command} --json {fact}" for fact in key_paths(stored.look(command)))
        columns = next(csv.reader(project.cli("report", "--csv", "-").stdout.splitlines()))
        yield from (f"report --csv column {name}" for name in columns)
        cases.write_checkout(project)
        cases.write_inputs(project)
        project.cli("ask", "1+1", "-m", "ann", "--method", "consortium", "-o", "rounds.json")
        rounds = json.loads((project.folder / "rounds.json").read_text())
        yield from (f"ask --output {fact}" for fact in key_paths(rounds))

        project.write("ranked.yaml", RANKED)
        # A run that pauses at once prints the document too, and sooner.
        paused = [cases.CASES[name].command for name in ("ask-explore", "refine", "build", "review")]
        lines = {f"{line} --max-calls 0": cases.PAUSED for line in (f"regrade {saved['show']['run']}", *paused)}
        lines |= {"run ranked.yaml --sample 1": 0, "resume": 0, "rank": 0}
        for line, code in lines.items():
            printed = project.json(*shlex.split(line), code=code)
            if printed == stored.look("show", printed["run"]):
                yield f"{line.split()[0]} --json is the same as show --json"


PARTS = {
    "built-in": built_ins,
    "command": commands,
    "config": config_keys,
    "llm": llm_options,
    "output": outputs,
    "python": python_names,
    "teams": saved_teams,
    "workflow": workflow_keys,
}


def facts(part, project):
    return {f"{part}: {fact}" for fact in PARTS[part](project)}


def released():
    return set(SNAPSHOT.read_text().splitlines())


def main():
    found = released()
    for part in PARTS:
        with stored.new_home() as folder:
            found |= facts(part, Project(folder))
    SNAPSHOT.write_text("".join(f"{fact}\n" for fact in sorted(found)))


if __name__ == "__main__":
    main()
