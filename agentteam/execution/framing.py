"""Keeping a picture's shape when it goes through an image model, which draws only in a few aspect ratios.

The picture gets a plain margin up to the nearest ratio, and the margin is cut off the answer. If the model has drawn on
the margin, the answer is shrunk to fit instead, so that nothing is lost or visibly stretched.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from PIL import Image, ImageChops, ImageFilter, ImageOps, ImageStat

from agentteam.inputs.files import images

_SLACK = 0.03  # a model's "16:9" is 1376 x 768; stretching by this much doesn't show
_NOISE = 16  # out of 255; JPEG and rescaling change a blurred picture by less than this


@dataclass(frozen=True)
class Frame:
    canvas: Image.Image  # what the model gets
    ratio: tuple[int, int]
    box: tuple[int, int, int, int]  # where on the canvas the picture is

    @property
    def has_margin(self) -> bool:
        return self.box != (0, 0, *self.canvas.size)

    def unframe(self, answer: Image.Image) -> Image.Image:
        """The model's answer in the size of the picture."""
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
        return all(look_alike(each, Image.new("RGB", each.size, _edge_colour(each))) for each in margins)


def frame(picture: Image.Image, ratios: Iterable[tuple[int, int]], longest_side: int) -> Frame:
    picture = images.flatten(picture).copy()
    picture.thumbnail((longest_side, longest_side), Image.Resampling.LANCZOS)
    across, down = ratio = min(ratios, key=lambda ratio: _mismatch(ratio, picture.size))
    width, height = picture.size
    if _mismatch(ratio, picture.size) <= _SLACK:
        return Frame(picture, ratio, (0, 0, width, height))
    size = (max(width, round(height * across / down)), max(height, round(width * down / across)))
    left, top = (size[0] - width) // 2, (size[1] - height) // 2
    canvas = Image.new("RGB", size, _edge_colour(picture))
    canvas.paste(picture, (left, top))
    return Frame(canvas, ratio, (left, top, left + width, top + height))


def look_alike(one: Image.Image, other: Image.Image) -> bool:
    """Whether two pictures differ only as much as saving and rescaling explain. One changed digit is too much."""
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
    return abs(math.log(one[0] * other[1] / (one[1] * other[0])))


def _edge_colour(picture: Image.Image) -> tuple[int, ...]:
    rim = Image.new("L", picture.size, 255)
    rim.paste(0, (1, 1, max(1, picture.width - 1), max(1, picture.height - 1)))
    return tuple(ImageStat.Stat(picture, rim).median)
