"""The image formats that agentteam knows, under Pillow's names."""

# Steps get and hand back these as they are, and every model reads them.
STANDARD = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP"}
# The others are converted on the way in. There are no more, since Pillow would hand some to outside programs.
READABLE = STANDARD | {".gif": "GIF", ".bmp": "BMP", ".tif": "TIFF", ".tiff": "TIFF"}


def is_image(name: str) -> bool:
    """Whether a file's name promises a format that can be read."""
    return name.lower().endswith(tuple(READABLE))
