"""The stand-in's image model. It improves nothing: it stamps a picture, so that each edit shows."""

import base64
import hashlib
import textwrap
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from agentteam.inputs.files import images

if TYPE_CHECKING:
    from PIL.Image import Image

_IMAGE_TOKENS = 1120


def source(request: Mapping[str, Any]) -> bytes | None:
    """The picture that a request wants edited."""
    sent = [part["inlineData"]["data"] for part in request["contents"][-1]["parts"] if "inlineData" in part]
    return base64.urlsafe_b64decode(sent[-1] + "==") if sent else None


def reply(request: Mapping[str, Any]) -> dict[str, Any]:
    """The answer to a generateContent request. The picture is a JPEG, as the real model's mostly are."""
    instruction = " ".join(part.get("text", "") for part in request["contents"][-1]["parts"])
    before = source(request)
    picture = images.flatten(images.decode(before)) if before else _blank(instruction)
    _stamp(picture, hashlib.sha256((before or b"") + instruction.encode()).digest())
    data = base64.b64encode(images.encode(picture, ".jpg")).decode()
    parts = [{"inlineData": {"mimeType": "image/jpeg", "data": data}}]
    read = len(instruction) // 4 + (560 if before else 0)
    return {
        "candidates": [{"content": {"role": "model", "parts": parts}, "finishReason": "STOP"}],
        "usageMetadata": {
            "promptTokenCount": read,
            "candidatesTokenCount": _IMAGE_TOKENS,
            "candidatesTokensDetails": [{"modality": "IMAGE", "tokenCount": _IMAGE_TOKENS}],
            "totalTokenCount": read + _IMAGE_TOKENS,
        },
    }


def _blank(instruction: str) -> "Image":
    from PIL import Image, ImageDraw

    picture = Image.new("RGB", (768, 1024), "#f4f1ea")
    words = textwrap.fill(f"A rehearsal draws nothing. It was asked: {instruction[:600]}", 44)
    ImageDraw.Draw(picture).multiline_text((48, 48), words, "#333333", font_size=30, spacing=12)
    return picture


def _stamp(picture: "Image", chance: bytes) -> None:
    """Near the middle, clear of any margin; in a place and colour of its own, so that stamps add up."""
    from PIL import ImageDraw

    size = max(6, min(picture.size) // 16)
    centre = (picture.width * (0.4 + chance[0] / 1275), picture.height * (0.3 + chance[1] / 638))
    label = f"REHEARSAL {chance[5:7].hex()}"
    pen = ImageDraw.Draw(picture)
    left, top, right, bottom = pen.textbbox(centre, label, anchor="mm", font_size=size)
    colour = tuple(value * 2 // 3 for value in chance[2:5])
    pen.rectangle((left - size / 3, top - size / 3, right + size / 3, bottom + size / 3), colour)
    pen.text(centre, label, "white", anchor="mm", font_size=size)
