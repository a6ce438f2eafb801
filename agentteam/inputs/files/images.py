"""Images as people save them and as agents hand them back, brought into a form that every model reads.

Pillow is imported inside the functions, because it is slow to load and most runs have no image.
"""

from __future__ import annotations

import contextlib
import hashlib
import io
import re
import sys
import warnings
from array import array
from collections.abc import Iterator
from functools import reduce
from typing import TYPE_CHECKING, Any

from agentteam.core.errors import Rejected, UsageError
from agentteam.core.model import READABLE, STANDARD

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_BYTES = 20_000_000
MAX_PIXELS = 64_000_000
MAX_SIDE = 16_000  # This is about the most that WebP can hold.
SUFFIXES = tuple(STANDARD)
_TRUE_SUFFIX = {"PNG": ".png", "JPEG": ".jpg", "MPO": ".jpg", "WEBP": ".webp"}  # phones write MPO as .jpg
_ORIENTATION = 0x0112
_TOO_LARGE = f"has more than {MAX_PIXELS // 10**6} megapixels, or {MAX_SIDE:,} pixels a side. Scale it down."

_SAMPLE_SIDE = 512
_OUTLIERS = 0.001  # the share of pixels at each end that may be faults of the sensor
_LARGEST = 1e30  # beyond this, a float stands for "no data"
_GDAL_NODATA = 42113  # a TIFF tag with a map's own value for that
_SIXTEEN_BIT_COLOUR = re.compile(r"(RGB[AX]?|LA);16[BLN]")


class Unusable(Exception):
    """The bytes can't be used as an image. The message is worded to follow the file's name."""


def normalise(data: bytes, what: str) -> tuple[bytes, str]:
    """Convert a user's image to a standard format if needed. Returns the bytes and the suffix that fits them."""
    try:
        return _clean(data, None)
    except Unusable as error:
        raise UsageError(f"{what} {error}") from None


def conform(data: bytes, suffix: str) -> bytes:
    """Convert an agent's image to the format that `suffix` promises."""
    try:
        return _clean(data, suffix.lower())[0]
    except Unusable as error:
        raise Rejected(f"The image {error}") from None


def fingerprint(data: bytes) -> str:
    """A hash that is equal for images that look exactly the same, whatever their format and metadata."""
    from PIL import Image

    try:
        image = decode(data).convert("RGBA")
    except Unusable as error:
        raise Rejected(f"The image {error}") from None
    # Encoders are free to change the colour of a pixel that can't be seen.
    visible = Image.new("RGBA", image.size)
    visible.paste(image, mask=image.getchannel("A").point(lambda alpha: 255 * bool(alpha)))
    digest = hashlib.sha256(repr(image.size).encode())
    digest.update(visible.tobytes())
    return digest.hexdigest()


def decode(data: bytes) -> Image:
    """The first frame, upright, as RGB or RGBA. Raises Unusable."""
    with _reading():
        return _plain(_load(data), data)


def encode(image: Image, suffix: str) -> bytes:
    options: dict[str, Any] = {"icc_profile": image.info.get("icc_profile")}
    if STANDARD[suffix] == "JPEG":
        image, options = flatten(image), options | {"quality": 95, "subsampling": 0}
    elif STANDARD[suffix] == "WEBP":
        options |= {"lossless": True, "method": 2}
    buffer = io.BytesIO()
    image.save(buffer, STANDARD[suffix], **options)
    return buffer.getvalue()


def flatten(image: Image) -> Image:
    """Remove transparency by drawing the image on white, or on dark grey if it would vanish on white."""
    from PIL import Image, ImageStat

    if image.mode != "RGBA":
        return image
    alpha = image.getchannel("A")
    shown = ImageStat.Stat(image.convert("L"), alpha)
    pale = shown.count[0] and shown.extrema[0][0] > 200
    flat = Image.new("RGB", image.size, "#303030" if pale else "white")
    flat.paste(image, mask=alpha)
    return flat


def _clean(data: bytes, wanted: str | None) -> tuple[bytes, str]:
    with _reading():
        image = _load(data)
        true_suffix = _TRUE_SUFFIX.get(image.format or "")
        suffix = wanted or true_suffix or ".png"
        if true_suffix and STANDARD[suffix] == STANDARD[true_suffix] and _is_clean(image, data):
            return data, suffix
        converted = encode(_plain(image, data), suffix)
    if len(converted) > MAX_BYTES:
        raise Unusable(f"takes more than {MAX_BYTES // 10**6} MB as {STANDARD[suffix]}. Scale it down.")
    return converted, suffix


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    """Turn any error that Pillow raises for bad bytes into Unusable."""
    from PIL import Image, UnidentifiedImageError

    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except Unusable:
        raise
    except Image.DecompressionBombError:
        raise Unusable(_TOO_LARGE) from None
    except UnidentifiedImageError:
        kinds = "PNG, JPEG, WebP, GIF, BMP or TIFF file of a kind that can be read"
        raise Unusable(f"is no {kinds}. Export it as PNG or JPEG.") from None
    except Exception as error:  # Pillow has no one error for a damaged file
        raise Unusable(f"is damaged or cut short ({error}). Export it again.") from None


def _load(data: bytes) -> Image:
    from PIL import Image

    if not data:
        raise Unusable("is empty. Give a PNG, JPEG or WebP file.")
    if len(data) > MAX_BYTES:
        raise Unusable(f"is larger than the limit of {MAX_BYTES // 10**6} MB. Scale it down.")
    image = Image.open(io.BytesIO(data), formats=list(READABLE.values()))
    if image.width * image.height > MAX_PIXELS or max(image.size) > MAX_SIDE:
        raise Unusable(_TOO_LARGE)
    image.load()
    return image


def _is_clean(image: Image, data: bytes) -> bool:
    deep = image.format == "PNG" and data[24] == 16  # Pillow reports 16-bit colour as plain RGB
    animated = image.format != "MPO" and getattr(image, "is_animated", False)
    ordinary = image.mode in ("1", "L", "LA", "P", "RGB", "RGBA")
    return ordinary and not deep and not animated and _turn(image) is None


def _turn(image: Image) -> Any:
    """The transposition that EXIF asks for. Broken EXIF asks for none."""
    from PIL.Image import Transpose

    turns = (
        Transpose.FLIP_LEFT_RIGHT,
        Transpose.ROTATE_180,
        Transpose.FLIP_TOP_BOTTOM,
        Transpose.TRANSPOSE,
        Transpose.ROTATE_270,
        Transpose.TRANSVERSE,
        Transpose.ROTATE_90,
    )
    try:
        return dict(enumerate(turns, 2)).get(image.getexif().get(_ORIENTATION, 1))
    except (OSError, ValueError, SyntaxError, TypeError):
        return None


def _plain(image: Image, data: bytes) -> Image:
    turn, profile = _turn(image), image.info.get("icc_profile")
    in_colour = image.mode in ("RGB", "RGBA", "P")
    image = _from_print(image, profile) if image.mode == "CMYK" else _to_eight_bits(image, data)
    image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    image = image if turn is None else image.transpose(turn)
    image.info = {"icc_profile": profile} if isinstance(profile, bytes) and in_colour else {}
    return image


def _from_print(image: Image, profile: bytes | None) -> Image:
    """Convert a CMYK image to RGB, through its own colour profile if it has one that works."""
    from PIL import ImageCms

    if not profile:
        return image
    try:
        source, screen = ImageCms.ImageCmsProfile(io.BytesIO(profile)), ImageCms.createProfile("sRGB")
        return ImageCms.profileToProfile(image, source, screen, outputMode="RGB") or image
    except (OSError, ImageCms.PyCMSError):
        return image


def _to_eight_bits(image: Image, data: bytes) -> Image:
    """Bring a 16-bit, 32-bit or float image, loaded from `data`, down to 8 bits. Any other is returned as it is.

    Cameras, microscopes and maps often use a sliver of their format's range, which plain scaling turns into one flat
    tone. So the values in use are stretched.
    """
    from PIL import Image, ImageChops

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


def _deep_bands(image: Image, data: bytes) -> list[Image]:
    """Each colour's full values, as floats."""
    from PIL import Image, ImageMath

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


def _no_data(image: Image) -> float | None:
    with contextlib.suppress(AttributeError, LookupError, TypeError, ValueError):
        return array("f", [float(image.tag_v2[_GDAL_NODATA])])[0]  # type: ignore[attr-defined]
    return None


def _sample(bands: list[Image], no_data: float | None) -> list[float]:
    """A sorted sample of the pixel values. It includes the extremes, so that a few stars in a dark sky still count."""
    from PIL.Image import Resampling

    size = min(bands[0].width, _SAMPLE_SIDE), min(bands[0].height, _SAMPLE_SIDE)
    values = array("f")
    for band in bands:
        values.frombytes(band.resize(size, Resampling.NEAREST).tobytes())
        values.extend(band.getextrema())  # type: ignore[arg-type]
    # The comparison also drops NaN.
    return sorted(value for value in values if abs(value) < _LARGEST and value != no_data)


def _window(values: list[float], white: float) -> tuple[float, float]:
    """The values that become black and white. A picture that uses over a quarter of its range isn't stretched."""
    if not values:
        return 0, white
    spare = int(len(values) * _OUTLIERS)
    low, high = values[spare], values[-1 - spare]
    if low == high:
        low, high = values[0], values[-1]
    uses_the_range = low >= 0 and high <= white and high - low > white / 4
    return (0, white) if uses_the_range or low == high else (low, high)


def _differs(band: Image, value: int) -> Image:
    from PIL import ImageMath

    return ImageMath.lambda_eval(lambda it: (it["band"] != value) * 255, band=band).convert("L")  # type: ignore[no-any-return]
