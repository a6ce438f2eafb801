"""Made-up content that fits a contract."""

import hashlib
import io
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any

from agentteam.core.image_formats import READABLE

NOTICE = "This is a rehearsal: no model wrote this, and it says nothing about the task."


def example(schema: Mapping[str, Any]) -> Any:
    """A value that fits a JSON schema from `contract.fields`."""
    match schema.get("type"):
        case "object":
            return _record(schema.get("properties", {}))
        case "array":
            return [example(schema["items"])]
        case "boolean":
            return True
        case "number" | "integer":
            return 0.9 if schema.get("maximum") == 1 else 1
    return schema["enum"][0] if "enum" in schema else "rehearsal"


def _record(properties: Mapping[str, Any]) -> dict[str, Any]:
    record = {name: example(inner) for name, inner in properties.items()}
    if all(isinstance(vote, dict) and "credits" in vote for vote in record.values()):
        # A ballot. Its credits differ, so that a tally has a winner, and stay within the 100 allowed.
        for place, vote in enumerate(record.values()):
            vote["credits"] = 200 * (len(record) - place) // (len(record) * (len(record) + 1))
    return record


def picture(name: str, seed: str) -> bytes:
    """A small labelled image in the format that `name` promises. The seed picks its colour."""
    from PIL import Image, ImageDraw

    red, green, blue = (128 + byte // 2 for byte in hashlib.sha256(seed.encode(errors="replace")).digest()[:3])
    image = Image.new("RGB", (96, 64), (red, green, blue))
    ImageDraw.Draw(image).text((24, 26), "rehearsal", fill="black")
    data = io.BytesIO()
    image.save(data, READABLE[PurePosixPath(name).suffix.lower()])
    return data.getvalue()
