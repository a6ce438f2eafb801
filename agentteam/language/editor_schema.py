"""The language as a JSON Schema for editors: the models' own, widened by the short forms and `$name`."""

from typing import Any

from agentteam.language.schema import Workflow

_SETTING = {"type": "string", "pattern": r"^\$[A-Za-z_][A-Za-z0-9_]*$"}
_SHORT_FORMS = {"Rounds": {"type": "integer", "minimum": 0}, "Dataset": {"type": "string"}}


def build() -> dict[str, Any]:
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
    forms = [value, _SETTING, {"type": "null"}]
    if value.get("type") == "array" and "items" in value:
        forms += [value["items"], {"type": "array", "items": {"anyOf": [value["items"], _SETTING]}}]
    return {"anyOf": forms}
