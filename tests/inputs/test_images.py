import random
import struct
import zlib

import pytest
from PIL import Image, ImageCms, ImageOps

from agentteam.core.errors import Rejected, UsageError
from agentteam.inputs.files import images
from tests.support.pictures import near, opened, picture, saved

pytestmark = pytest.mark.quick


def png(width, height, depth=8, rows=b""):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = struct.pack(">IIBBBBB", width, height, depth, 2, 0, 0, 0)
    body = chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + body


@pytest.mark.parametrize(("format", "suffix"), [("PNG", ".png"), ("JPEG", ".jpg"), ("WEBP", ".webp")])
def test_a_clean_image_keeps_its_bytes(format, suffix):
    data = saved(picture(), format)
    assert images.normalise(data, "x") == (data, suffix)
    assert images.conform(data, suffix.upper()) == data


def test_a_phone_photo_with_a_second_picture_is_a_jpeg():
    data = saved(picture(), "MPO", save_all=True, append_images=[picture((60, 80))])
    assert images.normalise(data, "x") == (data, ".jpg")


@pytest.mark.parametrize("format", ["GIF", "BMP", "TIFF"])
def test_other_formats_become_png_with_the_same_pixels(format):
    data = saved(picture(), format)
    clean, suffix = images.normalise(data, "x")
    assert (suffix, opened(clean).format) == (".png", "PNG")
    assert opened(clean).tobytes() == opened(data).convert("RGB").tobytes()


@pytest.mark.parametrize("format", ["PNG", "GIF", "WEBP"])
def test_an_animation_gives_its_first_frame(format):
    data = saved(picture(), format, save_all=True, append_images=[Image.new("RGB", (240, 320))])
    clean = opened(images.normalise(data, "x")[0])
    assert clean.n_frames == 1
    assert near(clean.getpixel((9, 9)), (255, 0, 0))


@pytest.mark.parametrize("orientation", range(2, 9))
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_exif_rotation_is_applied_once(format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    expected = ImageOps.exif_transpose(opened(saved(picture(), exif=exif)))
    clean = opened(images.normalise(saved(picture(), format, exif=exif), "x")[0])
    assert clean.size == expected.size
    assert 0x0112 not in clean.getexif()
    for corner in [(x, y) for x in (9, -9) for y in (9, -9)]:
        assert near(clean.getpixel(corner), expected.getpixel(corner))


def test_broken_exif_is_no_reason_to_refuse():
    data = saved(picture(), "JPEG", exif=b"Exif\0\0not really")
    assert images.normalise(data, "x") == (data, ".jpg")


@pytest.mark.parametrize("profile", [None, b"no profile"])
def test_cmyk_becomes_rgb(profile):
    clean = opened(images.normalise(saved(picture().convert("CMYK"), "JPEG", icc_profile=profile), "x")[0])
    assert (clean.mode, clean.info.get("icc_profile")) == ("RGB", None)
    assert near(clean.getpixel((9, 9)), (255, 0, 0))


def test_a_screen_profile_survives_conversion():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    assert opened(images.conform(saved(picture(), icc_profile=profile), ".jpg")).info["icc_profile"] == profile


@pytest.mark.parametrize(
    "data", [saved(Image.new("I;16", (1, 1), 0x8080)), png(1, 1, 16, b"\0" + b"\x80" * 6)], ids=["grey", "rgb"]
)
def test_sixteen_bits_are_scaled_to_eight(data):
    clean = images.normalise(data, "x")[0]
    assert clean[24] == 8
    assert opened(clean).getpixel((0, 0)) == (128, 128, 128)


def ramp(mode, low, high, odd=None):
    """Values that rise from left to right, perhaps with an odd one in the top left corner."""
    image = Image.new(mode, (256, 16))
    row = [low + (high - low) * x / 255 for x in range(256)]
    image.putdata([value if mode == "F" else round(value) for value in row] * 16)
    if odd is not None:
        image.putpixel((0, 0), odd)
    return image


def map_with_a_gap():
    image = ramp("F", 120, 900)
    image.paste(-9999, (0, 0, 256, 4))
    return saved(image, "TIFF", tiffinfo={42113: "-9999"})


DEEP = {
    "microscope": saved(ramp("I;16", 291, 694), "TIFF"),
    "big-endian": saved(ramp("I;16B", 291, 694), "TIFF"),
    "hot pixel": saved(ramp("I;16", 291, 694, 65535)),
    "full range": saved(ramp("I;16", 0, 65535)),
    "signed": saved(ramp("I", -(10**6), 10**8), "TIFF"),
    "float": saved(ramp("F", 0, 1), "TIFF"),
    "nan": saved(ramp("F", -3.14, 3.14, float("nan")), "TIFF"),
    "infinite": saved(ramp("F", 1e-9, 2e-9, float("inf")), "TIFF"),
    "no data": map_with_a_gap(),
    "colour": png(256, 16, 16, (b"\0" + b"".join(struct.pack(">3H", *[300 + x] * 3) for x in range(256))) * 16),
}


@pytest.mark.parametrize("kind", DEEP)
def test_a_deep_image_keeps_its_detail(kind):
    shown = opened(images.normalise(DEEP[kind], "x")[0])
    assert all(abs(shown.getpixel((x, 8))[0] - x) <= 2 for x in range(256))


def test_a_deep_image_with_ordinary_contrast_is_not_stretched():
    assert images.decode(saved(ramp("I;16", 50 * 257, 200 * 257))).getextrema()[0] == (50, 200)
    assert images.decode(png(1, 1, 16, b"\0\x90\x90\x80\x80\x70\x70")).getpixel((0, 0)) == (0x90, 0x80, 0x70)


def test_the_clear_value_of_a_deep_image_stays_clear():
    alpha = images.decode(saved(ramp("I;16", 300, 555), transparency=400)).getchannel("A")
    assert [x for x in range(256) if not alpha.getpixel((x, 0))] == [100]


@pytest.mark.parametrize("format", ["PNG", "WEBP", "GIF", "TIFF"])
def test_transparency_is_kept(format):
    image = picture().convert("RGBA")
    image.paste((0, 0, 0, 0), (100, 100, 200, 200))
    clean = opened(images.normalise(saved(image, format), "x")[0]).convert("RGBA")
    assert (clean.getpixel((150, 150))[3], clean.getpixel((9, 9))[3]) == (0, 255)


@pytest.mark.parametrize(("ink", "ground"), [("black", (255, 255, 255)), ("white", (48, 48, 48))])
def test_lettering_on_a_clear_ground_stays_visible_in_a_jpeg(ink, ground):
    image = Image.new("RGBA", (40, 40))
    image.paste(ink, (0, 0, 16, 16))
    assert near(opened(images.conform(saved(image), ".jpg")).getpixel((35, 35)), ground)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "is empty"),
        (b"<svg/>", "is no PNG"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "is no PNG"),
        (saved(picture())[:-200], "cut short"),
        (saved(picture(), "JPEG")[:-200], "cut short"),
        (png(9000, 9000), "64 megapixels"),
        (png(90_000, 90_000), "64 megapixels"),
        (png(17_000, 1), "16,000 pixels"),
        (saved(picture()) + bytes(images.MAX_BYTES), "20 MB"),
    ],
    ids=range(9),
)
def test_what_is_no_usable_image_is_refused_with_its_cause(data, cause):
    with pytest.raises(UsageError, match=f"^the poster .*{cause}"):
        images.normalise(data, "the poster")
    with pytest.raises(Rejected, match=cause):
        images.conform(data, ".png")


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF"])
def test_damage_gives_a_message_or_an_image_and_never_a_crash(format):
    chance, refused = random.Random(1), 0
    for _ in range(60):
        data = bytearray(saved(picture((48, 48)), format))
        for _ in range(3):
            data[chance.randrange(min(200, len(data)))] = chance.randrange(256)
        try:
            opened(images.normalise(bytes(data), "x")[0]).load()
        except UsageError:
            refused += 1
    assert refused


@pytest.mark.parametrize(("suffix", "format"), [(".png", "PNG"), (".jpeg", "JPEG"), (".webp", "WEBP")])
def test_bytes_are_made_to_match_the_suffix(suffix, format):
    for source in ("PNG", "JPEG", "BMP"):
        assert opened(images.conform(saved(picture(), source), suffix)).format == format


def test_a_fingerprint_goes_by_pixels():
    image = picture()
    same = [saved(image, compress_level=1), saved(image.convert("RGBA")), saved(image, "WEBP", lossless=True)]
    assert {images.fingerprint(data) for data in same} == {images.fingerprint(saved(image))}
    image.putpixel((100, 100), (254, 255, 255))
    assert images.fingerprint(saved(image)) != images.fingerprint(same[0])


def test_a_fingerprint_ignores_hidden_colour_but_not_shape():
    def of(size, colour):
        return images.fingerprint(saved(Image.new("RGBA", size, colour)))

    assert of((2, 3), (9, 9, 9, 0)) == of((2, 3), (0, 0, 0, 0)) != of((3, 2), (0, 0, 0, 0))
