"""The types of input, behind one interface. A new type is a subclass of `InputType` and an entry in `TYPES`.

An input is frozen once when the run starts, staged for each step that uses it, kept as a new version after an edit,
and delivered at the end.
"""

import hashlib
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from agentteam.core.errors import Rejected, UsageError
from agentteam.core.model import InputVersion, WorkingCopy
from agentteam.core.paths import data_folder
from agentteam.core.text import printable, well_formed
from agentteam.inputs.files import images, trees
from agentteam.inputs.files.disk import place, remove
from agentteam.inputs.files.selection import Selection
from agentteam.inputs.files.trees import explained, fetch, mask, not_in, read, read_plain
from agentteam.inputs.git import repositories, snapshots
from agentteam.inputs.git.repositories import PATCH

Source = Path | bytes | Selection


class InputType(ABC):
    """Methods raise `Rejected` with the reason when the user's file or an agent's edit can't be used."""

    is_text = False  # It is given as text, and can stand in a prompt as `$name`.
    is_tree = False  # A step sees it as a folder.
    is_repository = False
    keeps_suffix = False  # A step sees it under the input's name, with the suffix of the user's file.
    editable_without_tools = False  # An API agent can edit it by replying with the new content.

    @abstractmethod
    def freeze(self, name: str, source: Source, target: Path, what: str) -> tuple[str, str]:
        """Store `source` in the folder `target`. Returns its name there and its fingerprint."""

    @abstractmethod
    def keep(self, copy: WorkingCopy, work: Path, stored: Path, target: Path, secrets: Sequence[str]) -> InputVersion:
        """Store the edited copy from `work` in the folder `target`. `stored` is the version before the edit."""

    def stage(self, copy: WorkingCopy, root: Path, target: Path, inbox: Path) -> None:
        """Put a private copy at `target`."""
        place(root / copy.version.path, target)

    def delivered_name(self, version: InputVersion) -> str:
        """The name of the stored file or folder that the user gets as the result."""
        return version.entry

    def describe(self, stored: Path) -> list[str]:
        """Lines for the plan."""
        return []


class File(InputType):
    keeps_suffix = editable_without_tools = True

    def freeze(self, name: str, source: Source, target: Path, what: str) -> tuple[str, str]:
        data, suffix = _read_file(source)
        place(data, target / (name + suffix))
        return name + suffix, _digest(data)

    def keep(self, copy: WorkingCopy, work: Path, stored: Path, target: Path, secrets: Sequence[str]) -> InputVersion:
        data = mask(fetch(work, copy.version.entry), not_in(stored.read_bytes(), secrets))
        place(data, target / copy.version.entry)
        return _next_version(copy, _digest(data))


class Text(File):
    is_text, keeps_suffix = True, False

    def keep(self, copy: WorkingCopy, work: Path, stored: Path, target: Path, secrets: Sequence[str]) -> InputVersion:
        content = read(work, copy.version.entry, not_in((copy.version.text or "").encode(), secrets))
        place(content, target / copy.version.entry)
        return _next_version(copy, _text_digest(content)).model_copy(update={"text": content})


class Image(InputType):
    keeps_suffix = True

    def freeze(self, name: str, source: Source, target: Path, what: str) -> tuple[str, str]:
        data, suffix = images.normalise(_read_file(source)[0], what)
        place(data, target / (name + suffix))
        return name + suffix, images.fingerprint(data)

    def keep(self, copy: WorkingCopy, work: Path, stored: Path, target: Path, secrets: Sequence[str]) -> InputVersion:
        entry = copy.version.entry
        data = mask(fetch(work, entry), not_in(stored.read_bytes(), secrets))
        try:
            # Compare before converting, because compressing the same picture again would look like an edit.
            if (fingerprint := images.fingerprint(data)) == copy.version.fingerprint:
                place(stored, target / entry)
                return _next_version(copy, fingerprint)
            clean = images.conform(data, os.path.splitext(entry)[1])
        except Rejected as error:
            raise Rejected(f"`{entry}`: {error}") from None
        place(clean, target / entry)
        fingerprint = fingerprint if clean == data else images.fingerprint(clean)
        if fingerprint != copy.version.fingerprint and fingerprint in copy.earlier:
            raise Rejected(f"`{entry}` went back to an earlier version. Improve it, or leave it as it is.")
        return _next_version(copy, fingerprint)


class Folder(InputType):
    """Untracked credentials are left out, unless the source is a `Selection` that includes them."""

    is_tree = True

    def freeze(self, name: str, source: Source, target: Path, what: str) -> tuple[str, str]:
        selection = _as_selection(source)
        top = selection.folder.resolve()
        ours = {os.path.relpath(path.resolve(), top) for path in (data_folder(), target)}
        found = trees.walk(top, lambda path, _: path in ours or trees.is_clutter(path), trusted=True)
        files = trees.without_outward_links(snapshots.without_credentials(found, top, selection.include), top)
        return name, trees.store(files, target / name)

    def stage(self, copy: WorkingCopy, root: Path, target: Path, inbox: Path) -> None:
        trees.copy(root / copy.version.path, target)

    def keep(self, copy: WorkingCopy, work: Path, stored: Path, target: Path, secrets: Sequence[str]) -> InputVersion:
        with _edited_folder(work, copy.version.entry) as edited:
            files = trees.walk(edited, trees.is_clutter)
            return _next_version(copy, trees.store_edited(files, target / edited.name, stored, secrets))


class Repository(InputType):
    is_tree = is_repository = True

    def freeze(self, name: str, source: Source, target: Path, what: str) -> tuple[str, str]:
        return name, repositories.freeze(_as_selection(source), target / name)

    def stage(self, copy: WorkingCopy, root: Path, target: Path, inbox: Path) -> None:
        source = root / copy.restore_from.path if copy.restore_from else None
        repositories.stage(root / copy.version.path, target, inbox, copy.restore, copy.spoil, source)

    def keep(self, copy: WorkingCopy, work: Path, stored: Path, target: Path, secrets: Sequence[str]) -> InputVersion:
        with _edited_folder(work, copy.version.entry) as edited:
            fingerprint = repositories.keep(edited, target / edited.name, stored, secrets)
        empty = not (target / PATCH).stat().st_size
        if copy.must_change and empty and fingerprint != copy.version.fingerprint:
            raise Rejected(f"All changes to `{edited.name}` are undone, so the patch is empty.")
        return _next_version(copy, fingerprint).model_copy(update={"empty": empty})

    def delivered_name(self, version: InputVersion) -> str:
        return PATCH

    def describe(self, stored: Path) -> list[str]:
        return repositories.describe(stored)


TYPES: dict[str, InputType] = {
    "text": Text(),
    "file": File(),
    "image": Image(),
    "folder": Folder(),
    "git": Repository(),
}


def listed_name(version: InputVersion) -> str:
    """Its name in a prompt, with a slash at the end if it is a folder."""
    return version.entry + "/" * type_of(version).is_tree


def type_of(version: InputVersion) -> InputType:
    return TYPES[version.kind]


def text(name: str, text: str) -> InputVersion:
    """A text input needs no file until a step edits it."""
    text = well_formed(text)
    return InputVersion(name=name, kind="text", entry=f"{name}.txt", text=text, fingerprint=_text_digest(text))


def freeze(name: str, kind: str, source: Source, root: Path, folder: str) -> InputVersion:
    """Copy the user's input to `root/folder`, so that later changes to the original don't affect the run."""
    path = source.folder if isinstance(source, Selection) else source
    what = f"input '{name}'" + (f" ({printable(str(path))})" if isinstance(path, Path) else "")
    try:
        with _all_or_nothing(root / folder) as target:
            entry, fingerprint = TYPES[kind].freeze(name, source, target, what)
    except Rejected as error:
        raise UsageError(f"Can't use {what}: {error}") from None
    return InputVersion(name=name, kind=kind, entry=entry, folder=folder, fingerprint=fingerprint)


def stage(wanted: WorkingCopy | InputVersion, root: Path, target: Path, inbox: Path) -> None:
    """Put a private copy at `target`."""
    copy = wanted if isinstance(wanted, WorkingCopy) else WorkingCopy(version=wanted, keep=False)
    if copy.version.folder is None:
        place(copy.version.text or "", target)
    else:
        type_of(copy.version).stage(copy, root, target, inbox)


def keep(copy: WorkingCopy, work: Path, root: Path, folder: str, secrets: Sequence[str]) -> InputVersion:
    """Store the copy that a step has edited in `work` as the input's next version, in `root/folder`."""
    old = copy.version
    with _all_or_nothing(root / folder) as target:
        new = type_of(old).keep(copy, work, root / (old.folder or "") / old.entry, target, secrets)
        if copy.must_change and new.fingerprint == old.fingerprint:
            raise Rejected(f"`{old.entry}` is unchanged. Edit the copy in your working directory.")
    return new.model_copy(update={"folder": folder})


def delivered(version: InputVersion) -> dict[str, str]:
    """What the user gets of a version: its name, and its path relative to the run's folder."""
    name = type_of(version).delivered_name(version)
    return {} if version.folder is None else {name: f"{version.folder}/{name}"}


def _next_version(copy: WorkingCopy, fingerprint: str) -> InputVersion:
    first = (*copy.earlier, copy.version.fingerprint)[0]
    return copy.version.model_copy(update={"fingerprint": fingerprint, "empty": fingerprint == first})


def _read_file(source: Source) -> tuple[bytes, str]:
    """The content, and the suffix of the file's name."""
    if isinstance(source, bytes):
        if len(source) > trees.FILE_BYTES:
            raise Rejected(f"It is larger than the limit of {trees.megabytes(trees.FILE_BYTES)} for a file.")
        return source, ""
    path = source.folder if isinstance(source, Selection) else source
    with explained(path.name):
        data = read_plain(os.path.realpath(path), None, path.name, trees.FILE_BYTES, trusted=True)
    suffix = re.search(r"(\.tar)?\.[\w+-]{1,16}\Z", path.name)
    return data, suffix[0] if suffix else ""


def _as_selection(source: Source) -> Selection:
    selection = Selection(source) if isinstance(source, Path) else source
    if not isinstance(selection, Selection) or not os.path.isdir(selection.folder):
        raise Rejected("It is not a folder. Give the path of one.")
    return selection


@contextmanager
def _edited_folder(work: Path, entry: str) -> Iterator[Path]:
    if os.path.islink(work / entry) or not os.path.isdir(work / entry):
        raise Rejected(f"The folder `{entry}` is missing, or something else stands in its place.")
    try:
        yield work / entry
    except Rejected as error:
        raise Rejected(f"In `{entry}/`: {error}") from None


@contextmanager
def _all_or_nothing(folder: Path) -> Iterator[Path]:
    folder.mkdir(parents=True)
    try:
        yield folder
    except BaseException:
        remove(folder)
        raise


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _text_digest(content: str) -> str:
    return _digest(re.sub(r"\r\n?", "\n", content).encode())
