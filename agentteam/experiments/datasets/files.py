"""What the readers of all formats share: finding and opening a dataset's file, and reading its names and cells."""

import gzip
import io
import json
import re
import unicodedata
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import chain
from pathlib import Path, PurePath
from typing import IO, Any, Self, TextIO, cast

from agentteam.core import paths
from agentteam.core.errors import UsageError
from agentteam.core.text import guess_encoding, one_line, well_formed

MAX_ROWS = 1_000_000
MAX_ROW_CHARACTERS = 250_000_000  # LiveCodeBench keeps all of a problem's tests in one line
_CHUNK = 1 << 20
_SAVE_AS_UTF8 = 'Save it as UTF-8 (in Excel, "CSV UTF-8").'
_GZIP = b"\x1f\x8b"
_OTHER_FORMATS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", _GZIP, b"PAR1", b"%PDF", b"\x89PNG", b"\xff\xd8\xff")
_SIGN_IN = "sign in with `hf auth login`, or set HF_TOKEN to a token of that account"


@dataclass(frozen=True)
class DatasetFile:
    path: Path
    name: str  # as the user wrote it
    wanted: frozenset[str]  # the keys of the columns that will be used
    warn: Callable[[str], None]  # for the plan

    @property
    def suffix(self) -> str:
        return PurePath(self.name.lower().removesuffix(".gz")).suffix

    def error(self, line: int, message: str) -> UsageError:
        return UsageError(f"{self.name}:{line}: {message}")

    def limit_rows(self, count: int) -> None:
        if count > MAX_ROWS:
            raise UsageError(f"{self.name} has more rows than the limit of {MAX_ROWS:,}. Use a part of it.")

    @contextmanager
    def open_bytes(self) -> Iterator[IO[bytes]]:
        """Unpack the file if its content is gzip. Browsers can unpack a download and leave .gz in its name."""
        try:
            with self.path.open("rb") as stream:
                yield cast(IO[bytes], gzip.GzipFile(fileobj=stream)) if stream.peek().startswith(_GZIP) else stream
        except (OSError, EOFError, zlib.error) as error:
            raise UsageError(f"Can't read {self.name}: {one_line(str(error))}. Download or save it again.") from None

    @contextmanager
    def open_text(self) -> Iterator[TextIO]:
        """Open the file as text, with every kind of line end read as a newline."""
        try:
            with self.open_bytes() as stream, io.TextIOWrapper(stream, self.encoding) as text:
                yield text
        except UnicodeError:
            with self.open_bytes() as stream, io.TextIOWrapper(stream, self.encoding, "replace") as text:
                bad_line = next((number for number, line in enumerate(text, 1) if "\ufffd" in line), 1)
            problem = f"this line is not in the file's encoding, {self.encoding}. {_SAVE_AS_UTF8}"
            raise self.error(bad_line, problem) from None

    @cached_property
    def encoding(self) -> str:
        return guess_encoding(self._sample)

    def encoding_note(self) -> str | None:
        """Name an encoding other than UTF-8, which is a guess, with a piece of text by which the user can check it."""
        if self.encoding.lower() in ("ascii", "utf-8", "utf-8-sig"):
            return None
        note = f"{PurePath(self.name).name} is read as {self.encoding}"
        text = self._sample.decode(self.encoding, "replace")
        if not (found := re.search(r"[^\r\n]{0,20}?[^\0-\x7f][^\r\n]{0,20}", text)):
            return f"{note}."
        return f"{note}. If '{one_line(found[0])}' looks wrong, save the file as UTF-8."

    @cached_property
    def _sample(self) -> bytes:
        """The first piece of the file that isn't plain ASCII. The whole file may be too large to hold."""
        with self.open_bytes() as stream:
            head = stream.read(_CHUNK)
            if head.startswith(_OTHER_FORMATS):
                raise self.error(1, f"this is not a text file, whatever its name says. {_SAVE_AS_UTF8}")
            if head.startswith(b"version https://git-lfs"):
                raise self.error(1, "this is a Git LFS pointer, not the data. Run `git lfs pull`.")
            chunks = chain([head], iter(lambda: stream.read(_CHUNK), b""))
            return next((chunk for chunk in chunks if not chunk.isascii()), head)


def locate(source: str) -> Path:
    if re.match(r"[a-z][a-z0-9]+://", source):
        return _download(source)
    path = paths.expand(source)
    try:
        if path.exists() and not path.is_file():
            raise UsageError(f"{source} is a folder or a pipe. A dataset must be an ordinary file.")
        path.open("rb").close()
    except OSError as error:
        raise UsageError(f"Can't read the dataset {source}: {error.strerror}. Check the path.") from None
    return path


def _download(source: str) -> Path:
    from huggingface_hub import errors, hf_hub_download, parse_hf_uri

    try:
        address = parse_hf_uri(source)
    except ValueError:
        address = None
    if not address or address.type != "dataset" or not address.path_in_repo:
        raise UsageError(f"{source} is no dataset address. Write hf://datasets/OWNER/NAME/PATH, or download the file.")
    repo, path, revision = address.id, address.path_in_repo, address.revision
    page = f"https://huggingface.co/datasets/{repo}"
    try:
        return Path(hf_hub_download(repo, path, repo_type="dataset", revision=revision))
    except errors.GatedRepoError:
        problem = f"The dataset {repo} is gated. Accept its terms at {page}, then {_SIGN_IN}."
    except errors.RepositoryNotFoundError:
        problem = f"Hugging Face shows no dataset {repo}. Check the name. If it is private, {_SIGN_IN}."
    except errors.RevisionNotFoundError:
        problem = f"The dataset {repo} has no revision '{revision}'. See {page}."
    except errors.LocalEntryNotFoundError as error:
        problem = (
            f"Can't get {source}, and no copy is in the cache: {one_line(str(error.__cause__ or error))} "
            "Check the connection and your token, or give a local file with --dataset."
        )
    except errors.EntryNotFoundError:
        problem = f"The dataset {repo} has no file {path}. Its files are listed at {page}/tree/main."
    except Exception as error:  # the hub lets through the errors of whichever HTTP library it uses
        problem = f"Can't get {source}: {one_line(str(error))} Try again, or give a local file with --dataset."
    raise UsageError(problem)


@dataclass(frozen=True)
class FileRecord:
    """A row as its file has it."""

    where: str
    cells: Mapping[str, Any]  # by the file's own column names
    header: str = ""  # where those names stand, if not in the row itself


UNREAD = object()  # stands for a cell that was too large to read, and that nothing uses


class Bare(str):
    """A number or boolean, spelled as in its file."""


class Shown(str):
    """A cell as a spreadsheet shows it, which may be rounded, with the value that it holds."""

    stored: str

    def __new__(cls, shown: str, stored: str) -> Self:
        cell = super().__new__(cls, shown)
        cell.stored = stored
        return cell


@lru_cache(maxsize=1024)
def key(column: str) -> str:
    """Normalise a column's name, so that `Expected Answer` and `expected_answer` are the same column."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFC", column).strip("\ufeff").strip().casefold())


def is_empty(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip(" \t\r\n\xa0\0")) or cell == b""


def value_of(cell: Any) -> str | bytes:
    """A cell as an agent gets it. A list or an object becomes JSON, and text loses the blanks around it."""
    if isinstance(cell, bytes):
        return cell
    if not isinstance(cell, str):
        return well_formed(_json(cell))
    text = str(cell)
    if not text.isascii():
        text = unicodedata.normalize("NFC", well_formed(text)).replace("\xa0", " ")
    text = text.rstrip(" \t\r\n\0")
    is_indented_block = "\n" in text and text.startswith(("  ", "\t"))
    return text if is_indented_block else text.lstrip()


def _json(cell: Any) -> str:
    """Like `json.dumps`, but numbers stay as the file spells them."""
    if isinstance(cell, Bare):
        return str(cell)
    if isinstance(cell, dict):
        return "{" + ", ".join(f"{_json(str(name))}: {_json(each)}" for name, each in cell.items()) + "}"
    if isinstance(cell, list | tuple):
        return "[" + ", ".join(map(_json, cell)) + "]"
    return json.dumps(cell, ensure_ascii=False, default=str)
