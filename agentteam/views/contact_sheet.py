"""Pictures side by side, each with its caption, as one PNG."""

from __future__ import annotations

import contextlib
import functools
import math
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from agentteam.inputs import images
from agentteam.store.records import StepRecord
from agentteam.store.stored_run import StoredRun
from agentteam.text import one_line

if TYPE_CHECKING:
    from PIL import Image, ImageDraw, ImageFont

_WIDTH = 2800  # of all the pictures in a row
_GROUND = "#e4e4e4"
_CAPTION_LINES = 7


@dataclass(frozen=True)
class Tile:
    picture: Path | None  # None where a step failed
    title: str
    maker: str = ""
    notes: str = ""


def versions(run: StoredRun, name: str) -> list[Tile]:
    """In a run of one trial: the image input `name`, then whatever each finished step made of it."""
    original = next(run.rows()).inputs[name]
    steps = [step for step in run.steps(run.trials()[0]) if step.status in ("ok", "failed")]
    first = Tile(run.folder / (original.folder or "") / original.entry, "Original")
    return [first, *(_tile(run.folder, step) for step in steps)]


def _tile(root: Path, step: StepRecord) -> Tile:
    maker = ", ".join(filter(None, [step.agent, step.persona]))
    if step.status == "failed":
        return Tile(None, f"Round {step.round}: failed", maker, step.failure.message if step.failure else "")
    pictures = [root / path for path in step.files.values() if PurePosixPath(path).suffix in images.SUFFIXES]
    notes = (root / step.files["notes.md"]).read_text("utf-8", "replace") if "notes.md" in step.files else ""
    if not step.version:
        return Tile(pictures[0] if pictures else None, f"Round {step.round}: candidate", maker, notes)
    title = f"Round {step.round}: {'edited' if step.changed else 'unchanged'}"
    return Tile(root / (step.version.folder or "") / step.version.entry, title, maker, notes)


def draw(tiles: Sequence[Tile], heading: str) -> bytes:
    """Four to a row, and more once there are many. Every picture is scaled to the same box."""
    from PIL import Image, ImageDraw

    columns = min(len(tiles), max(4, math.ceil(math.sqrt(len(tiles)))))
    width = _WIDTH // max(columns, 3)
    pictures = [_scaled(tile.picture, (width, width * 2)) if tile.picture else None for tile in tiles]
    height = max((picture.height for picture in pictures if picture), default=0)
    line = max(8, width // 24)
    lines = 2 + (_CAPTION_LINES + 2 if any(tile.notes or tile.maker for tile in tiles) else 0)
    across, down, top = width + line, height + (lines + 1) * line, 100
    sheet = Image.new("RGB", (columns * across + line, math.ceil(len(tiles) / columns) * down + top), _GROUND)
    pen = ImageDraw.Draw(sheet)
    pen.text((line, 30), one_line(heading, sheet.width // 20), "#222222", _font(32))
    for index, (tile, picture) in enumerate(zip(tiles, pictures, strict=True)):
        x, y = line + index % columns * across, top + index // columns * down
        pen.text((x, y), tile.title, "black", _font(line * 5 // 4))
        y += 2 * line
        if picture:
            sheet.paste(picture, (x + (width - picture.width) // 2, y))
        else:
            pen.rectangle((x, y, x + width, y + height), outline="#999999", width=2)
        _caption(pen, tile, (x, y + height + line // 2), line)
    return images.encode(sheet, ".png")


def _caption(pen: ImageDraw.ImageDraw, tile: Tile, corner: tuple[int, int], line: int) -> None:
    font, (x, y) = _font(line * 3 // 4), corner
    pen.text((x, y), one_line(tile.maker, 52), "black", font)
    notes = textwrap.wrap(one_line(tile.notes, 600), 54, max_lines=_CAPTION_LINES, placeholder=" ...")
    for number, words in enumerate(notes):
        pen.text((x, y + line * (number + 1.4)), words, "#444444", font)


def _scaled(path: Path, box: tuple[int, int]) -> Image.Image:
    from PIL import Image

    picture = images.flatten(images.decode(path.read_bytes()))
    scale = min(box[0] / picture.width, box[1] / picture.height)
    size = (max(1, round(picture.width * scale)), max(1, round(picture.height * scale)))
    return picture.resize(size, Image.Resampling.LANCZOS)


@functools.cache
def _font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    """Pillow's own font has few letters beyond ASCII, so the system's come first."""
    from PIL import ImageFont

    for name in ("DejaVuSans.ttf", "Arial.ttf", "NotoSans-Regular.ttf"):
        with contextlib.suppress(OSError):
            return ImageFont.truetype(name, size)
    return ImageFont.load_default(size)
