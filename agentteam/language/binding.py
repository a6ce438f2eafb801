"""Filling a workflow file's settings into the keys that use them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from agentteam.core import yamlfile
from agentteam.core.errors import UsageError, did_you_mean
from agentteam.core.yamlfile import Document, Place
from agentteam.language.schema import Workflow
from agentteam.language.template import whole_name

_PHASE_LISTS = ("phases", "prepare", "judge")
_FILLED_LATER = ("name", "prompt", "system", "run", "approve")


@dataclass(frozen=True)
class Setting:
    value: Any
    origin: str
    as_text: Any  # what prompts and commands get: text from the command line stays exactly as typed

    @classmethod
    def typed(cls, name: str, value: Any, default: Any) -> "Setting":
        return cls(_read(value, default) if isinstance(value, str) else value, f"--set {name}", value)


Settings = Mapping[str, Setting]


def _read(typed: str, default: Any) -> Any:
    try:
        value = yamlfile.parse(typed, Path()).data
    except UsageError:
        return typed
    if isinstance(default, list) and isinstance(value, str):
        return [part.strip() for part in value.split(",")]
    return value


def section(document: Document, *place: str) -> dict[str, Any]:
    """A mapping in the file as written. If something else stands there, validation will say so."""
    data = document.data
    for key in place:
        data = data.get(key) if isinstance(data, dict) else None
    return data if isinstance(data, dict) else {}


def defaults(document: Document) -> dict[str, Setting]:
    return {
        name: Setting(value, document.locate(("settings", name)), value)
        for name, value in section(document, "settings").items()
    }


def bind(document: Document, settings: Settings) -> tuple[Workflow, Document]:
    """Also gives a document whose errors name the setting that a bad value came from."""
    if not section(document):
        raise document.error((), "this is no workflow: it needs 'phases'. `agentteam init explore` writes an example.")
    noted = replace(document, notes={})
    return noted.validate(Workflow, _fill(document.data, (), settings, noted)), noted


def _fill(value: Any, place: Place, settings: Settings, document: Document) -> Any:
    in_phase = len(place) >= 3 and place[-3] in _PHASE_LISTS and isinstance(place[-2], int)
    if place in (("settings",), ("description",)) or (in_phase and place[-1] in _FILLED_LATER):
        return value
    if isinstance(value, dict):
        return {key: _fill(each, (*place, key), settings, document) for key, each in value.items()}
    if isinstance(value, list):
        return [_fill(each, (*place, index), settings, document) for index, each in enumerate(value)]

    def setting(name: str) -> Any:
        if name in section(document, "inputs"):
            raise document.error(
                place, f"the input '${name}' can stand only in prompt, system and run. Make it a setting."
            )
        if name not in settings:
            raise document.error(place, f"there is no setting '${name}'. {did_you_mean(name, settings)}")
        document.notes[place] = f"${name} is set by {settings[name].origin}"
        return settings[name].value

    if name := whole_name(value):
        return setting(name)
    if isinstance(value, str) and not {"until", "stop_if", "when", "where"}.isdisjoint(place[-2:]):
        return re.sub(r"(?<=>=)\s*\$(\w+)\s*$", lambda match: f" {setting(match[1])}", value)
    return value
