"""Writes an editable copy of a built-in workflow, with its personas, its files and a JSON Schema for editors."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from agentteam.core import paths, yamlfile
from agentteam.core.errors import UsageError, did_you_mean
from agentteam.inputs.files import writing
from agentteam.language import lookup
from agentteam.language.schema import Workflow

_SETTING = {"type": "string", "pattern": r"^\$[A-Za-z_][A-Za-z0-9_]*$"}
_SHORT_FORMS = {"Rounds": {"type": "integer", "minimum": 0}, "Dataset": {"type": "string"}}


def editor_schema() -> dict[str, Any]:
    """The models describe a workflow with its settings filled in. This schema also allows what a file may hold."""
    schema: dict[str, Any] = _widen(Workflow.model_json_schema())
    for name, short in _SHORT_FORMS.items():
        schema["$defs"][name] = {"anyOf": [schema["$defs"][name], short]}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}


def _widen(node: Any) -> Any:
    if isinstance(node, list):
        return [_widen(each) for each in node]
    if not isinstance(node, dict):
        return node
    node = {"anyOf" if key == "oneOf" else key: _widen(value) for key, value in node.items()}
    if node.get("type") == "object" and "properties" in node:
        node["properties"] = {name: _alternatives(value) for name, value in node["properties"].items()}
    return node


def _alternatives(value: dict[str, Any]) -> dict[str, Any]:
    """Let a key also hold a `$setting` or nothing, and let one item stand for a list."""
    forms = [value, _SETTING, {"type": "null"}]
    if value.get("type") == "array" and "items" in value:
        forms += [value["items"], {"type": "array", "items": {"anyOf": [value["items"], _SETTING]}}]
    return {"anyOf": forms}


SCHEMA_FILE = "agentteam.schema.json"


def write(name: str, folder: Path) -> list[Path]:
    """Return the files written, the workflow first. Nothing is written if any would replace a different file."""
    built_in = lookup.built_in_workflows()
    if not (source := built_in.get(name.removesuffix(".yaml"))):
        raise UsageError(f"There is no built-in workflow '{name}'. {did_you_mean(name, built_in)}")
    files = {
        folder / source.name: f"# yaml-language-server: $schema={SCHEMA_FILE}\n".encode() + source.read_bytes(),
        folder / SCHEMA_FILE: json.dumps(editor_schema(), indent=1).encode(),
        **{folder / target: path.read_bytes() for target, path in _companions(yamlfile.load(source).data)},
    }
    try:
        for path, data in files.items():
            if os.path.lexists(path) and not (path.is_file() and path.read_bytes() == data):
                raise UsageError(f"{path} exists already, and differs. Move it, or name another folder.")
        for path, data in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            if not path.exists():
                writing.write_whole(path, data)
    except OSError as error:
        raise UsageError(f"Can't write to {folder}: {error.strerror}. Name another folder.") from None
    return list(files)


def _companions(data: Any) -> Iterator[tuple[str, Path]]:
    """Yield each shipped persona and file that a value names, with its path in the copy. Datasets are searched too."""
    if isinstance(data, dict | list):
        for each in data.values() if isinstance(data, dict) else data:
            yield from _companions(each)
    elif isinstance(data, str) and 0 < len(data) < 100 and len(data.split()) == 1:
        data = data.partition("@")[0]  # A repository is named with a revision.
        if (persona := paths.shipped("personas") / f"{data}.md").is_file():
            yield f"personas/{persona.name}", persona
        elif (path := paths.shipped("workflows") / data).is_file() and not Path(data).is_absolute():
            yield data, path
            if path.suffix == ".jsonl":
                yield from _companions([json.loads(line) for line in path.read_text("utf-8").splitlines()])
