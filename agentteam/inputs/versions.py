"""The life of an input: frozen once, staged for each step, kept after an edit, delivered at the end."""

import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from agentteam.core.errors import Rejected, UsageError
from agentteam.core.model import Access, InputKind, InputVersion, WorkingCopy
from agentteam.core.paths import data_folder
from agentteam.core.text import printable, well_formed
from agentteam.inputs.files import credentials, images, trees
from agentteam.inputs.files.disk import place, remove
from agentteam.inputs.files.trees import explained, fetch, mask, read, read_plain
from agentteam.inputs.git import repositories
from agentteam.inputs.git.repositories import PATCH
from agentteam.inputs.git.selection import Selection


def text(name: str, text: str) -> InputVersion:
    text = well_formed(text)
    return InputVersion(name=name, kind="text", entry=f"{name}.txt", text=text, fingerprint=_of_text(text))


def freeze(
    name: str, kind: InputKind, source: Path | bytes | Selection, root: Path, folder: str, *, base: str | None = None
) -> InputVersion:
    """Copy a user's file, image, folder or repository to `root/folder`, out of reach of later changes."""
    what = f"input '{name}'" + (f" ({printable(str(source))})" if isinstance(source, Path) else "")
    try:
        with _all_or_nothing(root / folder) as target:
            if isinstance(source, Selection) and kind == "git":
                entry, fingerprint = name, repositories.freeze(source, target / name)
            elif isinstance(source, Selection) or kind in ("folder", "git"):
                entry, fingerprint = name, _freeze_tree(kind, source, target / name, base)
            else:
                entry, fingerprint = _freeze_file(name, kind, source, target, what)
    except Rejected as error:
        raise UsageError(f"Can't use {what}: {error}") from None
    return InputVersion(name=name, kind=kind, entry=entry, folder=folder, fingerprint=fingerprint)


def _freeze_file(name: str, kind: InputKind, source: Path | bytes, target: Path, what: str) -> tuple[str, str]:
    if isinstance(source, Path):
        with explained(source.name):
            data = read_plain(os.path.realpath(source), None, source.name, trees.FILE_BYTES, trusted=True)
        ending = re.search(r"(\.tar)?\.[\w+-]{1,16}\Z", source.name)
        suffix = ending[0] if ending else ""
    elif len(source) > trees.FILE_BYTES:
        raise Rejected(f"It is larger than the limit of {trees.megabytes(trees.FILE_BYTES)} for a file.")
    else:
        data, suffix = source, ""
    if kind == "image":
        data, suffix = images.normalise(data, what)
    place(data, target / (name + suffix))
    return name + suffix, images.fingerprint(data) if kind == "image" else _of_bytes(data)


def _freeze_tree(kind: InputKind, source: Path | bytes | Selection, target: Path, base: str | None) -> str:
    """A folder leaves out its untracked credentials, but for those that a selection includes."""
    source, include = (source.folder, source.include) if isinstance(source, Selection) else (source, ())
    if not isinstance(source, Path) or not os.path.isdir(source):
        raise Rejected("It is not a folder. Give the path of one.")
    source = source.resolve()
    if kind == "git":
        return repositories.freeze(Selection(source, base), target)
    ours = {os.path.relpath(path.resolve(), source) for path in (data_folder(), target.parent)}
    found = trees.walk(source, lambda path, _: path in ours or trees.is_clutter(path), trusted=True)
    return trees.store(trees.without_outward_links(credentials.filtered(found, source, include), source), target)


def stage(
    version: InputVersion,
    root: Path,
    target: Path,
    inbox: Path,
    seen_as: Path,
    restore: Sequence[str] = (),
    spoil: Sequence[str] = (),
) -> Access:
    """Put a private copy at `target`, which the step knows as `seen_as`."""
    if version.folder is None:
        place(version.text or "", target)
    elif version.kind == "git":
        return repositories.stage(root / version.path, target, inbox, seen_as, restore, spoil)
    elif version.kind == "folder":
        trees.copy(root / version.path, target)
    else:
        place(root / version.path, target)
    return Access()


def keep(copy: WorkingCopy, work: Path, root: Path, folder: str, secrets: Sequence[str]) -> InputVersion:
    """Store the copy that a step has edited in `work` as the next version, in `root/folder`."""
    old = copy.version
    content = None
    with _all_or_nothing(root / folder) as target:
        if old.kind == "text":
            content = read(work, old.entry, secrets)
            place(content, target / old.entry)
            fingerprint = _of_text(content)
        elif old.kind == "image":
            fingerprint = _keep_image(old, work, root, target, secrets)
        elif old.kind == "file":
            fingerprint = _keep_file(old, work, target, secrets)
        else:
            fingerprint = _keep_tree(old, work, root, target, secrets)
        given = (*copy.earlier, old.fingerprint)[0]
        empty = not (target / PATCH).stat().st_size if old.kind == "git" else fingerprint == given
        if fingerprint == old.fingerprint:
            if copy.must_change:
                raise Rejected(f"`{old.entry}` is unchanged. Edit the copy in your working directory.")
        elif old.kind == "git" and copy.must_change and empty:
            raise Rejected(f"All changes to `{old.entry}` are undone, so the patch is empty.")
        elif old.kind == "image" and fingerprint in copy.earlier:
            raise Rejected(f"`{old.entry}` went back to an earlier version. Improve it, or leave it as it is.")
    return old.model_copy(update={"folder": folder, "text": content, "fingerprint": fingerprint, "empty": empty})


def _keep_file(old: InputVersion, work: Path, target: Path, secrets: Sequence[str]) -> str:
    data = fetch(work, old.entry)
    if _of_bytes(data) != old.fingerprint:  # or masking alone could pass for an edit
        data = mask(data, secrets)
    place(data, target / old.entry)
    return _of_bytes(data)


def _keep_image(old: InputVersion, work: Path, root: Path, target: Path, secrets: Sequence[str]) -> str:
    data = mask(fetch(work, old.entry), secrets)
    try:
        # Compared before it is converted, because compressing the same picture again would look like an edit.
        if (fingerprint := images.fingerprint(data)) == old.fingerprint:
            place(root / old.path, target / old.entry)
            return fingerprint
        clean = images.conform(data, os.path.splitext(old.entry)[1])
    except Rejected as error:
        raise Rejected(f"`{old.entry}`: {error}") from None
    place(clean, target / old.entry)
    return fingerprint if clean == data else images.fingerprint(clean)


def _keep_tree(old: InputVersion, work: Path, root: Path, target: Path, secrets: Sequence[str]) -> str:
    edited, previous = work / old.entry, root / old.path
    if os.path.islink(edited) or not os.path.isdir(edited):
        raise Rejected(f"The folder `{old.entry}` is missing, or something else stands in its place.")
    try:
        if old.kind == "git":
            return repositories.keep(edited, target / old.entry, previous, secrets)
        return trees.store_edited(trees.walk(edited, trees.is_clutter), target / old.entry, previous, secrets)
    except Rejected as error:
        raise Rejected(f"In `{old.entry}/`: {error}") from None


def delivered(version: InputVersion) -> dict[str, str]:
    """What the user gets of a version: names, and paths relative to the run's folder."""
    name = PATCH if version.kind == "git" else version.entry
    return {} if version.folder is None else {name: f"{version.folder}/{name}"}


@contextmanager
def _all_or_nothing(folder: Path) -> Iterator[Path]:
    folder.mkdir(parents=True)
    try:
        yield folder
    except BaseException:
        remove(folder)
        raise


def _of_bytes(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _of_text(content: str) -> str:
    return _of_bytes(re.sub(r"\r\n?", "\n", content).encode())
