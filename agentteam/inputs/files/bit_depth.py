"""Bringing 16-bit, 32-bit and float images down to 8 bits without losing what they show.

Cameras, microscopes and maps often use a sliver of their format's range, which plain scaling turns into one flat tone.
"""

import contextlib
import io
import re
import sys
from array import array
from functools import reduce
from typing import Any

from PIL import Image, ImageChops, ImageMath

_SAMPLE_SIDE = 512
_OUTLIERS = 0.001  # the share of pixels at each end that may be faults of the sensor
_LARGEST = 1e30  # beyond this, a float stands for "no data"
_GDAL_NODATA = 42113  # a TIFF tag with a map's own value for that
_SIXTEEN_BIT_COLOUR = re.compile(r"(RGB[AX]?|LA);16[BLN]")


def to_eight_bits(image: Image.Image, data: bytes) -> Image.Image:
    """`image` was loaded from `data`. One that has 8 bits a channel or fewer is returned as it is."""
    if not (bands := _deep_bands(image, data)):
        return image
    low, high = _window(_sample(bands, _no_data(image)), 1 if image.mode == "F" else 65535)
    # Stretching shifts hues, so a colour image is stretched only if it would otherwise be black.
    if len(bands) == 3 and high >= 2**12:
        low, high = 0, 65535
    shown = [band.point(lambda value: (value - low) * (255 / (high - low)) + 0.5).convert("L") for band in bands]
    result = Image.merge("RGB" if len(shown) == 3 else "L", shown)
    if image.mode == "RGBA":
        result.putalpha(image.getchannel("A"))
    elif (clear := image.info.get("transparency")) is not None:
        result.putalpha(reduce(ImageChops.lighter, map(_differs, bands, clear if len(bands) == 3 else [clear])))
    return result


def _deep_bands(image: Image.Image, data: bytes) -> list[Image.Image]:
    """Each colour's full values, as floats."""
    if image.mode.startswith(("I", "F")):
        return [image if image.mode == "F" else image.convert("I").convert("F")]
    if image.format not in ("PNG", "TIFF"):
        return []
    # Pillow keeps only the high bytes of 16-bit colour. Given the opposite byte order, it reads the low ones.
    again: Any = Image.open(io.BytesIO(data), formats=[image.format])
    if not any(_SIXTEEN_BIT_COLOUR.search(str(tile.args)) for tile in again.tile):
        return []
    try:
        again.tile = [tile._replace(args=_swapped(tile.args)) for tile in again.tile]
        again.load()
    except ValueError:  # there is no such reader for grey with alpha
        again = image
    return [
        ImageMath.lambda_eval(lambda it: it["high"] * 256 + it["low"], high=high, low=low).convert("F")
        for high, low in zip(image.split()[:3], again.split(), strict=False)
    ]


def _swapped(arguments: Any) -> Any:
    """The decoder's arguments with the byte order reversed. The pixel layout is the argument, or the first of them."""
    if isinstance(arguments, tuple):
        return _swapped(arguments[0]), *arguments[1:]
    is_big_endian = arguments.endswith("B") or (arguments.endswith("N") and sys.byteorder == "big")
    return arguments[:-1] + ("L" if is_big_endian else "B")


def _no_data(image: Image.Image) -> float | None:
    with contextlib.suppress(AttributeError, LookupError, TypeError, ValueError):
        return array("f", [float(image.tag_v2[_GDAL_NODATA])])[0]  # type: ignore[attr-defined]
    return None


def _sample(bands: list[Image.Image], no_data: float | None) -> list[float]:
    """A sorted sample of the pixel values. It includes the extremes, so that a few stars in a dark
    sky aren't missed.
    """
    size = min(bands[0].width, _SAMPLE_SIDE), min(bands[0].height, _SAMPLE_SIDE)
    values = array("f")
    for band in bands:
        values.frombytes(band.resize(size, Image.Resampling.NEAREST).tobytes())
        values.extend(band.getextrema())  # type: ignore[arg-type]
    # The comparison also drops NaN.
    return sorted(value for value in values if abs(value) < _LARGEST and value != no_data)


def _window(values: list[float], white: float) -> tuple[float, float]:
    """The values that become black and white. If the picture uses over a quarter of the format's
    range, that is kept.
    """
    if not values:
        return 0, white
    spare = int(len(values) * _OUTLIERS)
    low, high = values[spare], values[-1 - spare]
    if low == high:
        low, high = values[0], values[-1]
    uses_the_range = low >= 0 and high <= white and high - low > white / 4
    return (0, white) if uses_the_range or low == high else (low, high)


def _differs(band: Image.Image, value: int) -> Image.Image:
    return ImageMath.lambda_eval(lambda it: (it["band"] != value) * 255, band=band).convert("L")  # type: ignore[no-any-return]
