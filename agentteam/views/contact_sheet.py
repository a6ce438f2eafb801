"""What `refine` shows when it ends, and the contact sheet: pictures side by side with captions, as one PNG."""

from __future__ import annotations

import contextlib
import functools
import math
import sys
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, groupby
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from agentteam.core.text import one_line
from agentteam.inputs.files import images
from agentteam.inputs.files.writing import write_whole
from agentteam.language.lookup import PLAIN
from agentteam.runs.delivery import Delivery, finished_edits, latest_image
from agentteam.store.reader import RunReader
from agentteam.store.records import StepRecord
from agentteam.views.terminal import REHEARSAL, emit, label_rehearsal, say

if TYPE_CHECKING:
    from PIL import Image, ImageDraw, ImageFont

SHEET_FILE = "contact-sheet.png"
_WIDTH = 2800  # pixels, for all the pictures in a row
_HEIGHT = 16_000  # pictures shrink so that a sheet of many rows stays near this height
_GROUND = "#e4e4e4"
_CAPTION_LINES = 7


@dataclass(frozen=True)
class Tile:
    picture: Path | None  # None where a step failed
    title: str
    maker: str = ""
    notes: str = ""


def present(run: RunReader, delivery: Delivery, quiet: bool) -> int | None:
    """Describe the rounds and draw the contact sheet. However the run ended, the user gets the last good version."""
    if (target := delivery.image) is None:
        return None
    record, made, original = run.record(), rounds(run), next(run.rows()).inputs["image"].path
    edits, result = finished_edits(run), latest_image(run)
    for tile in chain(*made):
        say(f"{tile.title} ({tile.maker}). {one_line(tile.notes, 160)}")
    if _is_see_through(run.folder / original) and not _is_see_through(result):
        say("The image model draws no transparency, so the result has a solid background.", "yellow")
    if record.status != "done":
        state = f"as it was after round {edits[-1].round}" if edits else "which is the original"
        say(f"Not all rounds were finished. {target} is the last good version, {state}.", "yellow")
    elif not any(step.changed for step in edits):
        say(f"No round changed the image, so {target} shows the original.", "yellow")
    else:
        say(f"Refined image: {target}")
    if not quiet:
        if record.rehearsal:
            label_rehearsal(sys.stdout)
        emit(str(target))
    heading = REHEARSAL if record.rehearsal else f"Run {run.id}"
    sheet = draw(arrange(run.folder / original, made), heading)
    write_whole(run.folder / SHEET_FILE, sheet)
    say(f"All versions side by side: {run.folder / SHEET_FILE}")
    return None


def _is_see_through(path: Path) -> bool:
    picture = images.decode(path.read_bytes())
    return picture.mode == "RGBA" and picture.getchannel("A").getextrema() != (255, 255)


def rounds(run: RunReader) -> list[list[Tile]]:
    """Return a tile for each finished step of a single-trial run, grouped by round."""
    steps = [step for step in run.steps(run.trials()[0]) if step.status in ("ok", "failed")]
    return [[_tile(run.folder, step) for step in group] for _, group in groupby(steps, lambda step: step.round)]


def arrange(original: Path, made: Sequence[Sequence[Tile]]) -> list[list[Tile]]:
    """Lay the tiles out in rows. If rounds have several steps, each gets a row that starts with its input."""
    start = Tile(original, "Original")
    if all(len(tiles) == 1 for tiles in made):
        return wrap([start, *(tiles[0] for tiles in made)])
    rows = []
    for number, tiles in enumerate(made, 1):
        rows.append([start, *tiles])
        start = Tile(tiles[-1].picture, f"After round {number}")
    return rows


def wrap(tiles: Sequence[Tile]) -> list[list[Tile]]:
    """Put four tiles in a row, or more if there are many."""
    columns = max(4, math.ceil(math.sqrt(len(tiles))))
    return [list(tiles[start : start + columns]) for start in range(0, len(tiles), columns)]


def _tile(root: Path, step: StepRecord) -> Tile:
    maker = ", ".join(name for name in (step.agent, step.persona) if name and name != PLAIN)
    if step.status == "failed":
        return Tile(None, f"Round {step.round}: failed", maker, step.failure.message if step.failure else "")
    pictures = [root / path for path in step.files.values() if PurePosixPath(path).suffix in images.SUFFIXES]
    notes = (root / step.files["notes.md"]).read_text("utf-8", "replace") if "notes.md" in step.files else ""
    if not step.version:
        return Tile(pictures[0] if pictures else None, f"Round {step.round}: candidate", maker, notes)
    title = f"Round {step.round}: {'edited' if step.changed else 'unchanged'}"
    return Tile(root / step.version.path, title, maker, notes)


def draw(rows: Sequence[Sequence[Tile]], heading: str) -> bytes:
    """Draw the sheet as a PNG, with every picture scaled to fit the same box."""
    from PIL import Image, ImageDraw

    columns, tiles = max(map(len, rows)), [tile for row in rows for tile in row]
    width = max(40, min(_WIDTH // max(columns, 3), _HEIGHT // len(rows) * 2 // 5))
    pictures = {tile.picture: _scaled(tile.picture, (width, width * 2)) for tile in tiles if tile.picture}
    height = max((picture.height for picture in pictures.values()), default=0)
    line = max(8, width // 24)
    lines = 3 + (_CAPTION_LINES + 1 if any(tile.maker for tile in tiles) else 0)
    across, down, top = width + line, height + lines * line, 100
    sheet = Image.new("RGB", (columns * across + line, len(rows) * down + top), _GROUND)
    pen = ImageDraw.Draw(sheet)
    pen.text((line, 30), one_line(heading, sheet.width // 18), "#222222", _font(32))
    for row_number, row in enumerate(rows):
        for column, tile in enumerate(row):
            x, y = line + column * across, top + row_number * down + 2 * line
            pen.text((x, y - 2 * line), tile.title, "black", _font(line * 5 // 4))
            if tile.picture:
                sheet.paste(pictures[tile.picture], (x + (width - pictures[tile.picture].width) // 2, y))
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
