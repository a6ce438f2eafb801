"""The stored versions of a `git` input: freezing the user's checkout, making a copy for a step, and keeping an edit.

A version's folder holds `changes.patch` and a git repository of our own, in which `BASE` is the state before the
change and `FOUND` is the version's files. Only included files, which git ignores, are stored as ordinary files. Git is
handed every file as bytes and never reads an agent's folder, so no hook, setting or attribute there has any effect.
"""

import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory

from agentteam.core.model import Frozen
from agentteam.inputs import toolchains
from agentteam.inputs.files import trees
from agentteam.inputs.files.disk import NEUTRAL_TIME, place, remove, write
from agentteam.inputs.files.selection import Selection, as_rule
from agentteam.inputs.files.trees import LINK, PLAIN, PROGRAM, Entry
from agentteam.inputs.git import applying, check_files, checkouts, history, patches
from agentteam.inputs.git.checkouts import BASE, FOUND, OWN_FOLDER, Git
from agentteam.inputs.git.snapshots import Snapshot
from agentteam.inputs.toolchains import Environment
from agentteam.inputs.toolchains.project import Workspace

PATCH = "changes.patch"
_ENVIRONMENTS = ".environments.json"
_DETAILS = ".details.json"
_ABRIDGED = ".abridged.patch"  # Steps get this instead if the whole patch holds diffs that they couldn't read.
_CONFIG = """\
[core]
\trepositoryformatversion = {version}
\tbare = false
[user]
\tname = agent
\temail = agent@localhost
[gc]
\tauto = 0
"""


class _Details(Frozen):
    """Facts about a version that its git repository doesn't hold."""

    included: tuple[str, ...] = ()  # ignored files, which no edit changes and no patch holds
    undiffed: dict[str, str] = {}  # changes that no diff can show
    remarks: tuple[str, ...] = ()
    commits: int = 0  # how much of the real history it has
    sealed: bool = False
    has_other_objects: bool = False  # Its packs are shared with other runs, and hold more than it needs.


def freeze(selection: Selection, target: Path) -> str:
    """Store the selected state at `target`. If it holds no change, it is its own base. Returns its fingerprint."""
    snapshot = Snapshot(selection)
    checkout, before, repository = snapshot.checkout, snapshot.before, target.parent / OWN_FOLDER
    trees.store(snapshot.files(), target)
    ignored, worktrees = checkout.ignored(), checkout.worktrees()
    workspace = Workspace(checkout.top, target, snapshot.paths, ignored, snapshot.environments, worktrees)
    found = toolchains.find(workspace, selection)
    place(json.dumps(found.model_dump()), target.parent / _ENVIRONMENTS)
    exact = map(checkouts.exactly, (*found.ignored_paths, *snapshot.included, *snapshot.credentials))
    rules = "".join(f"{rule}\n" for rule in (*checkouts.LITTER, *map(as_rule, selection.exclude), *exact))
    hashing = checkout.git.line("rev-parse", "--show-object-format")
    _create(repository, hashing, checkout.ignore_rules() + os.fsencode(rules))
    own = checkouts.in_own(repository).also_reading(checkout.objects_folder())
    unchanged = _files(target, without={*before, *snapshot.included})
    _commit(own, BASE, "Base", chain(unchanged, filter(None, before.values())))
    start = checkout.commit(snapshot.start or "HEAD")
    most = history.MOST_COMMITS if selection.has_history else 0
    commits = history.attach(own, checkout, start, most) if start else 0
    if selection.patch:
        applying.apply_to_copy(selection.patch, target)
        files, replaced = _files(target, without=set(snapshot.included)), None
    else:
        files, replaced = _files(target, without=set(snapshot.paths).difference(before)), before
    fingerprint = _record(own, files, replaced)
    details = _Details(
        included=tuple(snapshot.included),
        undiffed=snapshot.undiffed,
        remarks=tuple(snapshot.remarks()),
        commits=commits,
        sealed=selection.sealed,
        has_other_objects=history.pack(own, [checkout.objects_folder(), selection.exclude, most]),
    )
    _finish(target, details)
    return fingerprint


def keep(edited: Path, target: Path, previous: Path, secrets: Sequence[str]) -> str:
    """Store an agent's copy at `target`. Only the files of its patch are written out, and its `.git` is never read."""
    repository, details = target.parent / OWN_FOLDER, _details(previous)
    # Git never changes a file in place, so the two versions can share all their files.
    shutil.copytree(previous.parent / OWN_FOLDER, repository, copy_function=trees.share_or_copy)
    found_before = environments_of(previous)
    place(json.dumps(found_before.model_dump()), target.parent / _ENVIRONMENTS)
    not_its_own = {*found_before.ignored_paths, *details.included}
    base, old = _tree(previous, BASE), _tree(previous, FOUND)
    hashing = _own(target).line("rev-parse", "--show-object-format")
    untouched, others = set[str](), set[str]()
    with checkouts.ignored(edited, repository, _with_parents(old)) as ignored:
        found = trees.walk(edited, lambda path, is_folder: path in not_its_own or ignored(path, is_folder))
        for file in trees.limited(it for it in found if it.mode != trees.FOLDER):
            blob = hashlib.new(hashing, b"blob %d\0%b" % (len(file.data), file.data)).hexdigest()
            is_same = (file.mode, blob) == old.get(file.path) == base.get(file.path)
            # Every link is checked again, because an edit elsewhere can make it lead out.
            (untouched if is_same and file.mode != LINK else others).add(file.path)
    with TemporaryDirectory(dir=target.parent) as scratch:
        unedited, wanted = Path(scratch, "files"), _with_parents(others)
        _check_out(previous, unedited, Path(scratch, "index"), only=old.keys() - untouched)
        files = (it for it in trees.walk(edited, lambda path, _: path not in wanted) if it.mode != trees.FOLDER)
        # Included files stay unedited, so that no check passes because of an edit that the patch lacks.
        extra = (it for it in _included_files(previous) if others.isdisjoint(_parents(it.path)))
        trees.store_edited(chain(files, extra), target, unedited, secrets)
    fingerprint = _record(_own(target), _files(target, without=set(details.included)), base.keys() - untouched)
    _finish(target, details, previous)
    return fingerprint


def stage(
    stored: Path,
    target: Path,
    inbox: Path,
    restore: Sequence[str] = (),
    spoil: Sequence[str] = (),
    restore_from: Path | None = None,
) -> None:
    """Make a step's copy at `target`. Files are restored from the base, or from the version `restore_from`."""
    _copy_repository(stored, target / ".git")
    _check_out(stored, target, target / ".git/index")
    if restore:
        _restore(restore_from or stored, FOUND if restore_from else BASE, target, restore)
    for path in spoil:
        _replace(target, Entry(path, PROGRAM if os.access(target / path, os.X_OK) else PLAIN, check_files.SPOILED))
    for folder, folders, files in os.walk(target):  # Times must not tell a reader which agent finished first.
        for name in (*folders, *files):
            os.utime(f"{folder}/{name}", NEUTRAL_TIME, follow_symlinks=False)
    abridged = stored.parent / _ABRIDGED
    place(abridged if abridged.exists() else stored.parent / PATCH, inbox / PATCH)
    os.utime(target, NEUTRAL_TIME)


def _copy_repository(stored: Path, target: Path) -> None:
    """Copy the version's repository. If its packs also hold other runs' objects, pack only its own anew."""
    source = stored.parent / OWN_FOLDER
    if not _details(stored).has_other_objects:
        trees.copy(source, target)
        return
    shutil.copytree(source, target, ignore=lambda folder, _: ["objects"] if folder == str(source) else [])
    (target / "objects/pack").mkdir(parents=True)
    copy = checkouts.in_own(target).also_reading(source / "objects")
    copy("pack-objects", "--quiet", "--all", "--window=0", str(target.absolute() / "objects/pack/pack"))


def _check_out(stored: Path, target: Path, index: Path, only: Iterable[str] | None = None) -> None:
    """Write the version's files, or `only` these, into `target`, and list all in the new git index file `index`."""
    target.mkdir(exist_ok=True)
    own = checkouts.in_own(stored.parent / OWN_FOLDER, target).with_env(GIT_INDEX_FILE=str(index.absolute()))
    index.unlink(missing_ok=True)
    own("read-tree", FOUND)
    feed = (os.fsencode(path) + b"\0" for path in only or ())
    own("checkout-index", "-z", "--all" if only is None else "--stdin", feed=feed)
    for file in _included_files(stored):
        _replace(target, file)


def _restore(stored: Path, ref: str, target: Path, paths: Sequence[str]) -> None:
    """Make these files of the copy what they are in the commit `ref`, and delete those that it lacks."""
    wanted = _tree(stored, ref)
    for path in sorted(paths, key=wanted.__contains__):  # Deletions come first, as a folder may have replaced a file.
        if path not in wanted:
            if os.path.realpath((target / path).parent) == os.path.normpath(target.resolve() / os.path.dirname(path)):
                with suppress(NotADirectoryError):
                    remove(target / path)
            continue
        mode, blob = wanted[path]
        data = _own(stored)("cat-file", "blob", blob)
        if check_files.has_inline_tests(path):
            data = check_files.with_inline_tests_of(data, _read(target, path))
        _replace(target, Entry(path, mode, data))


def _replace(top: Path, file: Entry) -> None:
    """Write a file into a copy without following a link, which an agent may have put in place of a folder."""
    for folder in reversed(list(_parents(file.path))):
        if (top / folder).is_symlink() or not (top / folder).is_dir():
            remove(top / folder)
            (top / folder).mkdir()
    remove(top / file.path)
    if file.mode == LINK:
        os.symlink(file.data, top / file.path)
    else:
        write(top / file.path, file.data, file.mode & 0o777)


def _read(top: Path, path: str) -> bytes:
    return b"" if (top / path).is_symlink() or not (top / path).is_file() else (top / path).read_bytes()


def _own(stored: Path) -> Git:
    return checkouts.in_own(stored.parent / OWN_FOLDER)


def _tree(stored: Path, ref: str) -> dict[str, tuple[int, str]]:
    """The mode and the object id of each file in the commit `ref`."""
    listed = (line.partition("\t") for line in _own(stored).fields("ls-tree", "-r", ref))
    return {path: (int(about.split()[0], 8), about.split()[2]) for about, _, path in listed}


def paths(stored: Path) -> set[str]:
    """The paths of the version's files."""
    return {*_tree(stored, FOUND), *_details(stored).included}


def included(stored: Path) -> Sequence[str]:
    return _details(stored).included


def new_dependencies(stored: Path) -> list[str]:
    """The dependencies that the version's manifests declare and that those of its base don't."""
    own, old, new = _own(stored), _tree(stored, BASE), _tree(stored, FOUND)

    def declared(tree: dict[str, tuple[int, str]], path: str) -> set[str]:
        return patches.dependencies(path, own("cat-file", "blob", tree[path][1])) if path in tree else set()

    manifests = [path for path in new if new[path] != old.get(path) and patches.is_manifest(path)]
    return sorted({name for path in manifests for name in declared(new, path) - declared(old, path)})


def is_sealed(stored: Path) -> bool:
    return _details(stored).sealed


def has_history(stored: Path) -> bool:
    return bool(_details(stored).commits)


def sort_changes(stored: Path, command: str, allowed: str = "") -> check_files.CheckFiles:
    """Sort the version's changed files by what they are to the check that `command` runs."""
    own, old, new = _own(stored), _tree(stored, BASE), _tree(stored, FOUND)
    base = check_files.Base(old, lambda path: own("cat-file", "blob", old[path][1]))
    return check_files.sort_changes(
        changes(stored), command, base, lambda path: own("cat-file", "blob", new[path][1]), allowed
    )


def judges(stored: Path, command: str, other: Path) -> list[str]:
    """The tests, settings and scripts to take from this version, in order to judge the version `other` by them."""
    differing = {path for path, _ in _tree(stored, FOUND).items() ^ _tree(other, FOUND).items()}
    by_name = (path for path in differing if check_files.is_test(path) or check_files.is_setting(path))
    return sorted({*sort_changes(stored, command).judges, *sort_changes(other, command).judges, *by_name})


def changes(stored: Path) -> list[patches.FileChange]:
    """The version's patch, file by file."""
    names = _own(stored).fields("diff-tree", "-r", "--name-status", "--find-renames", BASE, FOUND)
    return patches.split((stored.parent / PATCH).read_bytes(), names)


def describe(stored: Path) -> list[str]:
    """Lines for the plan: the size of the change, and anything that the copy unexpectedly has or lacks."""
    found, details = changes(stored), _details(stored)
    size = [f"change: {patches.size(found, details.undiffed)}"] if found or details.undiffed else []
    return [*size, *details.remarks, *toolchains.describe(environments_of(stored))]


def _included_files(stored: Path) -> Iterator[Entry]:
    present = (path for path in included(stored) if os.path.lexists(stored / path))
    return (trees.load(str(stored / path), None, path, trusted=True) for path in present)


def _with_parents(paths: Iterable[str]) -> set[str]:
    return {each for path in paths for each in (path, *_parents(path))}


def _parents(path: str) -> Iterator[str]:
    while path := os.path.dirname(path):
        yield path


def _details(stored: Path) -> _Details:
    file = stored.parent / _DETAILS
    return _Details(**json.loads(file.read_bytes())) if file.exists() else _Details()


def environments_of(stored: Path) -> Environment:
    return toolchains.load(stored.parent / _ENVIRONMENTS, stored)


def _files(stored: Path, without: set[str]) -> Iterator[Entry]:
    found = trees.walk(stored, lambda path, is_folder: not is_folder and path in without, trusted=True)
    return (entry for entry in found if entry.mode != trees.FOLDER)


def _create(repository: Path, hashing: str, ignore_rules: bytes) -> None:
    """Create an empty repository. It uses the user's hash function, because `git apply` checks binary files by hash."""
    extension = "" if hashing == "sha1" else f"[extensions]\n\tobjectformat = {hashing}\n"
    place(_CONFIG.format(version=int(bool(extension))) + extension, repository / "config")
    place(f"ref: {BASE}\n", repository / "HEAD")
    place("* -text -filter -ident !working-tree-encoding !diff\n", repository / "info/attributes")
    place(ignore_rules, repository / "info/exclude")
    for folder in ("objects/pack", "refs"):
        (repository / folder).mkdir(parents=True)


def _commit(own: Git, ref: str, subject: str, files: Iterable[Entry], first: bytes = b"") -> None:
    def stream() -> Iterator[bytes]:
        yield f"commit {ref}\ncommitter agentteam <> {NEUTRAL_TIME[1]} +0000\n".encode()
        yield f"data {len(subject)}\n{subject}\n".encode() + first
        for file in files:
            yield b"M %o inline %b\ndata %d\n" % (file.mode, checkouts.quote(file.path), len(file.data))
            yield file.data
        yield b"done\n"

    own("fast-import", "--quiet", "--force", "--done", "--depth=0", feed=stream())


def _record(own: Git, files: Iterable[Entry], replaced: Iterable[str] | None) -> str:
    """Commit the base with `files` in place of the paths `replaced`, or of all paths. Returns the commit's id."""
    dropped = [b"deleteall\n"] if replaced is None else [b"D %b\n" % checkouts.quote(path) for path in replaced]
    _commit(own, FOUND, "The files as this step found them", files, f"from {BASE}^0\n".encode() + b"".join(dropped))
    own("read-tree", "--dry-run", FOUND)  # This refuses the paths that git would not check out, such as `git~1`.
    return own.line("rev-parse", FOUND)


def _finish(stored: Path, details: _Details, previous: Path | None = None) -> None:
    """Write the patch and the details, and delete the files that git now holds."""
    place(json.dumps(details.model_dump(exclude_defaults=True)), stored.parent / _DETAILS)
    place(_own(stored)("diff-tree", "-p", "--binary", "--find-renames", BASE, FOUND), stored.parent / PATCH)
    found = changes(stored)
    if details.undiffed or any(change.unreadable for change in found):
        place(patches.abridged(found, stored, details.undiffed), stored.parent / _ABRIDGED)
    remove(stored.parent / OWN_FOLDER / "logs")  # The reflog would tell a reader when each edit was made.
    everything = stored.rename(stored.with_name(".files"))
    stored.mkdir()
    for path in details.included:
        if os.path.lexists(everything / path):
            (stored / path).parent.mkdir(parents=True, exist_ok=True)
            if not (previous and trees.share(previous / path, stored / path)):
                (everything / path).rename(stored / path)
    remove(everything)
