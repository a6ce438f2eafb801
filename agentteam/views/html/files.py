"""A run's files as the page holds them. The larger the run, the less of each, so that the page stays light."""

import base64
import io
import math
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path, PurePosixPath

from agentteam.core.model import InputVersion
from agentteam.inputs.files import images

_TEXT_BUDGET = 100_000_000  # characters in the whole page, before compression
_PIXEL_BUDGET = 250_000_000


@dataclass(frozen=True)
class Shown:
    name: str
    text: str | None = None
    image: str | None = None  # a data URI
    note: str = ""


class Files:
    def __init__(self, root: Path, texts: int, pictures: int) -> None:
        self._root = root
        self._characters = min(200_000, max(1000, _TEXT_BUDGET // max(1, texts)))
        self._side = min(1400, max(200, math.isqrt(_PIXEL_BUDGET // max(1, pictures))))
        self._thumbnail = lru_cache(maxsize=32)(self._shrink)  # a row shows each image in several places

    def text(self, name: str, text: str, kept: str = "in the run's folder") -> Shown:
        if len(text) <= self._characters:
            return Shown(name, text)
        return Shown(name, text[: self._characters], note=f"Cut short here. All of it is {kept}.")

    def version(self, version: InputVersion) -> Shown:
        if version.folder is None:
            return self.text(version.name, version.text or "")
        return self.file(version.name, version.path)

    def file(self, name: str, path: str) -> Shown:
        source, kept = self._root / path, f"in the run's folder, at {path}"
        try:
            if source.is_symlink() or not source.is_file():
                return Shown(name, note=f"It is {kept}." if source.exists() else "It is no longer in the run's folder.")
            if is_image(path):
                return Shown(name, image=self._thumbnail(source))
            with source.open("rb") as stream:
                data = stream.read(4 * self._characters + 4)
        except (OSError, images.Unusable):
            return Shown(name, note=f"It can't be shown. It is {kept}.")
        if b"\0" in data[:1000]:
            return Shown(name, note=f"It is not text. It is {kept}.")
        return self.text(name, data.decode("utf-8", "replace"), kept)

    def _shrink(self, source: Path) -> str:
        image = images.decode(source.read_bytes())
        image.thumbnail((self._side, self._side))
        buffer = io.BytesIO()
        images.flatten(image).save(buffer, "JPEG", quality=82)
        return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def is_image(path: str) -> bool:
    return PurePosixPath(path).suffix.lower() in images.SUFFIXES
