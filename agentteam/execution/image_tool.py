"""The part of `edit-image` that runs outside the sandbox. It holds the key, and gets bytes but never a path.

Every step imports this module, so Pillow is imported only in the functions that use it.
"""

from __future__ import annotations

import asyncio
import base64
import dataclasses
import json
import math
import shlex
from collections.abc import Iterable
from typing import TYPE_CHECKING

from agentteam.agents import image_model
from agentteam.agents.base import Environ
from agentteam.agents.prices import PriceList
from agentteam.agents.settings import ImageTool
from agentteam.agents.spending import OverBudget, Spending
from agentteam.core import paths
from agentteam.core.errors import Rejected
from agentteam.core.model import Access, Charge, Command, Failure, StepDirs
from agentteam.core.text import plural, well_formed
from agentteam.execution.network import hosts
from agentteam.inputs import installation, mask
from agentteam.inputs.files import images

if TYPE_CHECKING:
    from PIL import Image

MAX_INSTRUCTION = 20_000
_MARGIN = "\n\nThe plain margin at two sides of the picture will be cut off. Leave it as it is, and empty."
_SLACK = 0.03  # a model's "16:9" is 1376 x 768; stretching by this much doesn't show
_NOISE = 16  # out of 255; JPEG and rescaling change a blurred picture by less than this


def equip(command: Command, sandbox_dirs: StepDirs) -> Command:
    """The command with `edit-image` on its PATH."""
    folder = sandbox_dirs.home / "bin"
    start = shlex.join([str(installation.python()), "-I", "-S", str(folder / "edit_image.py")])
    # Agents start login shells, and /etc/profile may set PATH anew.
    profile = f'\nexport PATH={shlex.quote(str(folder))}:"$PATH"\n'.encode()
    files = {
        "bin/edit-image": f'#!/bin/sh\nexec {start} "$@"\n'.encode(),
        "bin/edit_image.py": (paths.shipped("sandbox") / "edit_image.py").read_bytes(),
        **{name: command.home_files.get(name, b"") + profile for name in (".profile", ".zprofile")},
    }
    access = Access(path=(folder,)) | command.access | installation.python_access()
    return dataclasses.replace(command, home_files={**command.home_files, **files}, access=access)


class ImageService:
    """Answers one attempt's calls of `edit-image`, and records their cost."""

    def __init__(
        self, settings: ImageTool, environ: Environ, prices: PriceList | None = None, spending: Spending | None = None
    ) -> None:
        self._prices, self._spending = prices or PriceList(), spending or Spending()
        self._settings = settings
        self._environ = environ
        self._costs: dict[int, float | None] = {}
        self.edits = 0  # calls that gave a new or changed image
        self.last_error: str | None = None
        self.failure: Failure | None = None  # a refused key, model or quota, which no agent can fix
        self.outage: Failure | None = None  # an outage or a rate limit met by the latest call
        self.secrets = tuple(filter(None, [image_model.key(settings, environ)]))

    @property
    def calls(self) -> int:
        return len(self._costs)

    @property
    def cost_usd(self) -> float | None:
        known = [cost for cost in self._costs.values() if cost is not None]
        return sum(known, 0.0) if len(known) == self.calls else None

    async def __call__(self, body: bytes) -> bytes:
        try:
            answer = {"image": base64.b64encode(await self._serve(body)).decode()}
        except (Rejected, OverBudget) as error:
            self.last_error = str(error)
            answer = {"error": self.last_error}
        left = 0 if self.failure else self._settings.max_calls - self.calls
        return json.dumps({**answer, "calls_left": left}).encode()

    async def _serve(self, body: bytes) -> bytes:
        instruction, suffix, frame, source = await asyncio.to_thread(_prepare, body)
        if self.failure:
            raise Rejected(self.failure.message)
        if self.calls >= self._settings.max_calls:
            raise Rejected(f"This step has used up its {plural(self.calls, 'call')}.")
        drawing = await self._draw(instruction, source)
        self.outage = None
        if failure := drawing.failure:
            message = mask(failure.message.encode(errors="replace"), self.secrets).decode()
            failure = failure.model_copy(update={"message": message})
            if failure.kind in ("auth", "model", "quota"):
                self.failure = failure
            elif failure.kind != "refused":
                self.outage = failure
            raise Rejected(failure.message)
        result = await asyncio.to_thread(_finish, drawing.image or b"", frame, suffix)
        self.edits += 1
        return result

    async def _draw(self, instruction: str, source: image_model.SourceImage | None) -> image_model.ImageResult:
        settings, prices, call = self._settings, self._prices, self.calls
        # This estimate is charged if the attempt ends before the model answers, or the answer has no token count.
        charge = Charge(model=settings.model, cost_usd=image_model.likely_usd(settings, prices), estimated=True)
        async with self._spending.request(image_model.worst_usd(settings, prices), lambda: charge):
            self._costs[call] = charge.cost_usd
            trust = hosts.trust(self._environ)
            drawing = await image_model.draw(settings, self._environ, prices, instruction, source, trust)
            if drawing.cost_usd is not None:
                charge = Charge(model=settings.model, cost_usd=drawing.cost_usd)
                self._costs[call] = drawing.cost_usd
        return drawing


def _prepare(body: bytes) -> tuple[str, str, _Frame | None, image_model.SourceImage | None]:
    """Check a call of `edit-image`. Returns its instruction, its result's suffix, and any picture to send, framed."""
    try:
        request = json.loads(body)
        instruction, suffix = well_formed(request["instruction"]).strip(), request["suffix"].lower()
        data = None if request["image"] is None else base64.b64decode(request["image"], validate=True)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise Rejected("That is no request from edit-image.") from None
    if not 0 < len(instruction) <= MAX_INSTRUCTION:
        raise Rejected(f"Give an instruction of 1 to {MAX_INSTRUCTION:,} characters.")
    if suffix not in images.SUFFIXES:
        raise Rejected(f"The name after --to must end in one of {', '.join(images.SUFFIXES)}.")
    if data is None:
        return instruction, suffix, None, None
    try:
        frame = _framed(images.decode(data), image_model.RATIOS, image_model.LONGEST_SIDE)
    except images.Unusable as error:
        raise Rejected(f"The file after --from {error}") from None
    sent = images.encode(frame.canvas, ".png")
    if len(sent) > image_model.INLINE_BYTES:
        sent = _within(image_model.INLINE_BYTES, frame.canvas, ".jpg")
    source = image_model.SourceImage(sent, frame.ratio, max(frame.canvas.size))
    return instruction + (_MARGIN if frame.has_margin else ""), suffix, frame, source


def _finish(answer: bytes, frame: _Frame | None, suffix: str) -> bytes:
    """Give the model's picture the size of the original, and the format that was asked for."""
    try:
        picture = images.decode(answer)
    except images.Unusable:
        raise Rejected("The image model sent an image that can't be read. Try again.") from None
    if frame:
        drawn, picture = picture, frame.unframe(picture)
        if _look_alike(drawn, frame.canvas) or _look_alike(picture, frame.canvas.crop(frame.box)):
            raise Rejected("The image model returned the picture unchanged. Say more exactly what to change.")
    return _within(images.MAX_BYTES, picture, suffix)


def _within(limit: int, picture: Image.Image, suffix: str) -> bytes:
    """Encode the picture, and shrink it until it takes at most `limit` bytes."""
    while len(data := images.encode(picture, suffix)) > limit:
        picture = picture.resize((picture.width * 3 // 4, picture.height * 3 // 4))
    return data


@dataclasses.dataclass(frozen=True)
class _Frame:
    """Keeps a picture's shape when it goes through an image model, which draws only in a few aspect ratios.

    The picture gets a plain margin up to the nearest ratio, and the margin is cut off the answer. If the model has
    drawn on the margin, the answer is shrunk to fit instead, so that nothing is lost or visibly stretched.
    """

    canvas: Image.Image  # what the model gets
    ratio: tuple[int, int]
    box: tuple[int, int, int, int]  # where on the canvas the picture is

    @property
    def has_margin(self) -> bool:
        return self.box != (0, 0, *self.canvas.size)

    def unframe(self, answer: Image.Image) -> Image.Image:
        """The model's answer in the size of the picture."""
        from PIL import Image, ImageOps

        answer = images.flatten(answer)
        size = (self.box[2] - self.box[0], self.box[3] - self.box[1])
        if _mismatch(answer.size, self.canvas.size) <= _SLACK:
            scaled = answer.resize(self.canvas.size, Image.Resampling.LANCZOS)
            if self._margin_is_plain(scaled):
                return scaled.crop(self.box)
        if _mismatch(answer.size, size) <= _SLACK:
            return answer.resize(size, Image.Resampling.LANCZOS)
        return ImageOps.pad(answer, size, Image.Resampling.LANCZOS, color=_edge_colour(answer))

    def _margin_is_plain(self, answer: Image.Image) -> bool:
        from PIL import Image

        width, height = answer.size
        left, top, right, bottom = self.box
        bleed = 4  # rescaling smears the picture's edge into the margin
        strips = (
            (0, 0, left - bleed, height),
            (right + bleed, 0, width, height),
            (0, 0, width, top - bleed),
            (0, bottom + bleed, width, height),
        )
        margins = [answer.crop(box) for box in strips if box[0] < box[2] and box[1] < box[3]]
        return all(_look_alike(each, Image.new("RGB", each.size, _edge_colour(each))) for each in margins)


def _framed(picture: Image.Image, ratios: Iterable[tuple[int, int]], longest_side: int) -> _Frame:
    from PIL import Image

    picture = images.flatten(picture).copy()
    picture.thumbnail((longest_side, longest_side), Image.Resampling.LANCZOS)
    across, down = ratio = min(ratios, key=lambda ratio: _mismatch(ratio, picture.size))
    width, height = picture.size
    if _mismatch(ratio, picture.size) <= _SLACK:
        return _Frame(picture, ratio, (0, 0, width, height))
    size = (max(width, round(height * across / down)), max(height, round(width * down / across)))
    left, top = (size[0] - width) // 2, (size[1] - height) // 2
    canvas = Image.new("RGB", size, _edge_colour(picture))
    canvas.paste(picture, (left, top))
    return _Frame(canvas, ratio, (left, top, left + width, top + height))


def _look_alike(one: Image.Image, other: Image.Image) -> bool:
    """Whether two pictures differ only as much as saving and rescaling explain. One changed digit is too much."""
    from PIL import Image, ImageChops, ImageFilter, ImageStat

    if _mismatch(one.size, other.size) > _SLACK:
        return False
    size = min(one.size, other.size)
    first, second = (
        images.flatten(each).resize(size, Image.Resampling.LANCZOS).convert("YCbCr") for each in (one, other)
    )
    for band, radius in enumerate((1, 3, 3)):  # JPEG keeps colour more coarsely than brightness
        blur = ImageFilter.GaussianBlur(radius)
        gap = ImageChops.difference(first.getchannel(band).filter(blur), second.getchannel(band).filter(blur))
        measured = ImageStat.Stat(gap)
        if measured.extrema[0][1] > _NOISE or measured.mean[0] > 2:  # the mean catches a faint new tint
            return False
    return True


def _mismatch(one: tuple[int, int], other: tuple[int, int]) -> float:
    """How much two aspect ratios differ. 0.03 is about three percent."""
    return abs(math.log(one[0] * other[1] / (one[1] * other[0])))


def _edge_colour(picture: Image.Image) -> tuple[int, ...]:
    from PIL import Image, ImageStat

    rim = Image.new("L", picture.size, 255)
    rim.paste(0, (1, 1, max(1, picture.width - 1), max(1, picture.height - 1)))
    return tuple(ImageStat.Stat(picture, rim).median)
