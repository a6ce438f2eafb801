"""Files, folders and images, gathered into the one folder that a question's workflow takes."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from agentteam import inputs
from agentteam.core import paths
from agentteam.core.errors import Rejected, UsageError
from agentteam.core.model import InputKind
from agentteam.inputs.files import credentials, images, trees
from agentteam.inputs.git import repository_settings
from agentteam.inputs.git.checkouts import Checkout
from agentteam.inputs.git.snapshots import Snapshot


@contextmanager
def gathered(sources: Sequence[Path]) -> Iterator[inputs.Selection | None]:
    """Each keeps its name; of two with one name, the later gets a number."""
    if not sources:
        yield None
        return
    with tempfile.TemporaryDirectory(prefix="agentteam-") as scratch:
        folder = Path(scratch, "attachments")
        folder.mkdir()
        for number, source in enumerate(dict.fromkeys(Path(os.path.abspath(paths.expand(it))) for it in sources)):
            try:
                copy, wanted = _copy(source, Path(scratch), str(number)), folder / (source.name or "root")
            except (Rejected, OSError) as error:
                raise UsageError(f"Can't attach {source}: {error}") from None
            if copy.suffix in images.SUFFIXES and copy.suffix != source.suffix.lower().replace(".jpeg", ".jpg"):
                wanted = wanted.with_suffix(copy.suffix)  # its true format
            copy.rename(next(name for name in paths.numbered(wanted) if not name.exists()))
        yield inputs.Selection(folder, include=("*",))  # any credential among them was named, or is tracked


def _copy(source: Path, scratch: Path, slot: str) -> Path:
    if not source.exists():
        raise Rejected("There is no such file or folder. Check the path.")
    if source.is_dir() and (entries := _unignored(source.resolve())) is not None:
        trees.store(trees.without_outward_links(entries, source.resolve()), scratch / slot)
        return scratch / slot
    kind: InputKind = "folder" if source.is_dir() else "image" if source.suffix.lower() in images.SUFFIXES else "file"
    return scratch / slot / inputs.freeze("attachment", kind, source, scratch, slot).entry


def _unignored(folder: Path) -> Iterator[trees.Entry] | None:
    """In a checkout, the files that `review` would copy. Environments, build output and credentials stay behind."""
    try:
        top = Checkout.around(folder).top
    except Rejected:
        return None
    selection, _ = repository_settings.with_patterns(inputs.Selection(top), repository_settings.load(top), None)
    snapshot = Snapshot(selection)
    prefix = "" if folder == top else f"{os.path.relpath(folder, top)}/"
    if not any(path.startswith(prefix) for path in (*snapshot.paths, *snapshot.excluded, *snapshot.credentials)):
        return None  # the folder itself is ignored, and the user has named it all the same
    credentials.announce((it.removeprefix(prefix) for it in snapshot.credentials if it.startswith(prefix)), folder)
    inside = snapshot.files(lambda path: path.startswith(prefix))
    return (entry._replace(path=entry.path.removeprefix(prefix)) for entry in inside)
