"""`$name`, the only templating. What it inserts is never expanded again."""

import json
import re
from collections.abc import Mapping
from typing import Any

_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_MENTION = re.compile(rf"\$(?:\$|({_NAME}))")


def names(template: str) -> list[str]:
    return [name for name in _MENTION.findall(template) if name]


def braced_names(template: str) -> list[str]:
    """Those written `${name}`, as in a shell. They are no mentions."""
    return re.findall(rf"\$\{{({_NAME})\}}", template.replace("$$", ""))


def whole_name(value: Any) -> str | None:
    """The name, if the value is one `$name` and nothing else."""
    match = re.fullmatch(rf"\$({_NAME})", value.strip()) if isinstance(value, str) else None
    return match[1] if match else None


def render(template: str, values: Mapping[str, Any]) -> str:
    return _MENTION.sub(lambda match: _as_text(values[match[1]]) if match[1] else "$", template)


def is_blank(template: str, values: Mapping[str, Any]) -> bool:
    """Whether it is empty, or one `$name` whose value is known to be."""
    name = whole_name(template)
    return not (_as_text(values[name]) if name and name in values else template).strip()


def _as_text(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(_as_text, value))
    return "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
