"""Questions to git about the user's checkout. None of them writes to it."""

import os
import shutil
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import mkdtemp
from typing import NamedTuple

from agentteam.core.errors import Rejected
from agentteam.core.paths import data_folder
from agentteam.core.text import one_line
from agentteam.inputs.git import commands, ignoring
from agentteam.inputs.git.selection import Selection

SUBMODULE = 0o160000
INDEX = ":index"  # stands where a commit would; no revision is spelled like this
_UNSHALLOW = "In a shallow clone, run `git fetch --unshallow`."
_PARTIAL_CLONE = (
    "This partial clone lacks some of the files. Run `git diff` for the same change once, "
    "and check out the commit that it ends at, so that git fetches them."
)


class GitObject(NamedTuple):
    """A file's content, or a submodule's commit."""

    mode: int
    id: str


class Difference(NamedTuple):
    old: GitObject | None
    new: GitObject | None  # its id is all zeros for a file on disk that git hasn't read


class Checkout:
    def __init__(self, top: Path) -> None:
        self.top = top
        self.git = commands.in_checkout(top)
        if self.git.maybe("config", "--bool", "index.sparse") == "true":
            # Git writes tree objects whenever it expands such an index, so it gets another place for them.
            scratch = mkdtemp(prefix="agentteam-")
            weakref.finalize(self, shutil.rmtree, scratch)
            objects = os.fsdecode(commands.quote(str(self._git_path("--git-path", "objects"))))
            self.git = self.git.with_env(GIT_OBJECT_DIRECTORY=scratch, GIT_ALTERNATE_OBJECT_DIRECTORIES=objects)

    @classmethod
    def around(cls, folder: Path) -> "Checkout":
        try:
            return cls(Path(commands.in_checkout(folder).line("rev-parse", "--show-toplevel")))
        except Rejected as error:
            if "not a git repository" in str(error):
                raise Rejected("It is not in a git repository. Go to one, or run `git init`.") from None
            raise

    def use_index_of_hook(self) -> None:
        """`git commit -a` and `git commit PATH` stage into a temporary index, and name it to their hooks."""
        if named := os.environ.get("GIT_INDEX_FILE"):
            index = (self.top / named).resolve()
            if index.parent == self._git_path("--git-dir"):
                self.git = self.git.with_env(GIT_INDEX_FILE=str(index))

    def branch(self) -> str:
        """Or the commit, where HEAD is detached."""
        return self.git.maybe("symbolic-ref", "--short", "--quiet", "HEAD") or (self.commit("HEAD") or "")[:10]

    def commit(self, name: str) -> str | None:
        if name.startswith("-") or "\0" in name:
            return None
        found = self.git.maybe("rev-parse", "--verify", "--quiet", name)
        if not (found and found.isalnum()):
            return None
        return self.git.maybe("rev-parse", "--verify", "--quiet", f"{found}^{{commit}}")

    def endpoints(self, selection: Selection) -> tuple[str | None, str | None]:
        """Where the change starts, if there is one, and where it ends: a commit, INDEX, or None for the files."""
        if selection.revision is None:
            base = selection.base or ("HEAD" if selection.staged else None)
            return base and self.start_of(base), INDEX if selection.staged else None
        first, dots, last = selection.revision.replace("...", "..").partition("..")
        if dots:
            end = self._named(last or "HEAD")
            return self._merge_base(first or "HEAD", last or "HEAD"), end
        end = self._named(first)
        if parent := self.commit(f"{end}^"):
            return parent, end
        if b"\nparent " in self.git("cat-file", "commit", end).partition(b"\n\n")[0]:
            raise Rejected(f"This clone lacks the commit before '{one_line(first)}'. {_UNSHALLOW}")
        return self.empty_tree(), end

    def start_of(self, base: str) -> str:
        """The commit where the checkout left `base`. Before the first commit, an empty tree."""
        return (self.commit("HEAD") or self.empty_tree()) if base == "HEAD" else self._merge_base(base, "HEAD")

    def empty_tree(self) -> str:
        return self.git.line("hash-object", "-t", "tree", "--stdin")

    def _named(self, name: str) -> str:
        if commit := self.commit(name):
            return commit
        shown = one_line(name)
        hint = "See `git branch -a`."
        if self.commit(f"origin/{name}"):
            hint = f"Did you mean 'origin/{shown}'?"
        elif os.path.lexists(name):
            hint = f"For a file or folder, write --path {shown}."
        elif self.git.line("rev-parse", "--is-shallow-repository") == "true":
            hint = f"Fetch it. {_UNSHALLOW}"
        raise Rejected(f"'{shown}' is no branch, tag or commit here. {hint}")

    def _merge_base(self, one: str, other: str) -> str:
        if common := self.git.maybe("merge-base", self._named(one), self._named(other)):
            return common
        raise Rejected(f"'{one_line(other)}' shares no history with '{one_line(one)}'. {_UNSHALLOW}")

    def environments(self) -> list[str]:
        """Virtual environments and `node_modules` folders that git doesn't track."""
        untracked = (path.rstrip("/") for path in self.git.fields("ls-files", "--others", "--directory"))
        return [
            path
            for path in untracked
            if os.path.isfile(self.top / path / "pyvenv.cfg")
            or (os.path.basename(path) == "node_modules" and os.path.isdir(self.top / path))
        ]

    def ignored(self) -> list[str]:
        """A folder that is ignored whole is listed alone, with a slash at the end."""
        return self.git.fields("ls-files", "--others", "--ignored", "--exclude-standard", "--directory")

    def worktrees(self) -> list[Path]:
        listed = self.git.line("worktree", "list", "--porcelain").splitlines()
        return [Path(line.removeprefix("worktree ")) for line in listed if line.startswith("worktree ")]

    def ignore_rules(self) -> bytes:
        """The rules that stand outside the tree: the user's own, then this clone's."""
        config = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
        own = self.git.maybe("config", "--path", "core.excludesFile") or f"{config}/git/ignore"
        files = [self.top / own, self._git_path("--git-path", "info/exclude")]
        return b"".join(file.read_bytes() + b"\n" for file in files if os.path.isfile(file))

    def untracked(self, without: Sequence[str], *, ignored_too: bool = False) -> list[str]:
        """A repository inside this one is listed as its folder, with a slash at the end."""
        runs = os.path.relpath(data_folder().resolve(), self.top)  # holds other steps' work
        rules = [f"-x{ignoring.exactly(path)}" for path in (*without, runs)]
        if not ignored_too:
            rules += ["--exclude-standard", *(f"-x{rule}" for rule in ignoring.LITTER)]
        return self.git.fields("ls-files", "--others", *rules)

    def index(self) -> tuple[dict[str, GitObject], set[str], set[str]]:
        """What is staged, and two sets of paths among it.

        A sparse checkout keeps the first off the disk. The others are marked `skip-worktree` or `assume-unchanged`,
        so that git overlooks what the user has changed in them.
        """
        staged, sparse, overlooked = {}, set(), set()
        for line in self.git.fields("ls-files", "--stage", "-v"):
            about, path = line.split("\t", 1)
            tag, mode, object_id, _ = about.split()
            staged[path] = GitObject(int(mode, 8), object_id)
            if tag in "Ss" and not os.path.lexists(self.top / path):
                sparse.add(path)
            elif tag in "Ssh":
                overlooked.add(path)
        return staged, sparse, overlooked

    def tree(self, commit: str) -> dict[str, GitObject]:
        found = {}
        with self._explaining_absence():
            lines = self.git.fields("ls-tree", "-r", commit)
        for line in lines:
            about, path = line.split("\t", 1)
            mode, _, object_id = about.split()
            found[path] = GitObject(int(mode, 8), object_id)
        return found

    def differences(self, start: str, end: str | None) -> dict[str, Difference]:
        """Against the files on disk, this lists every one that git would have to read to be sure."""
        if end is None:
            command = ["diff-index", "--ignore-submodules=dirty", start]
        elif end == INDEX:
            command = ["diff-index", "--ignore-submodules=none", "--cached", "--ita-invisible-in-index", start]
        else:
            command = ["diff-tree", "--ignore-submodules=none", "-r", start, end]
        with self._explaining_absence():
            raw = self.git.fields(command[0], "--no-renames", *command[1:], "--")
        found = {}
        for about, path in zip(raw[::2], raw[1::2], strict=True):
            old_mode, new_mode, old_id, new_id, status = about[1:].split()
            if status == "U" and end:
                raise Rejected(f"`{one_line(path)}` has an unresolved conflict. Resolve it, and `git add` it.")
            found[path] = Difference(_git_object(old_mode, old_id), _git_object(new_mode, new_id))
        return found

    def sizes(self, objects: dict[str, GitObject]) -> dict[str, int]:
        """In bytes. Raises Rejected if a partial clone lacks one, since fetching it would write to `.git`."""
        feed = (f"{each.id}\n".encode() for each in objects.values())
        try:
            sizes = self.git("cat-file", "--batch-check=%(objectsize)", feed=feed).splitlines() if objects else []
            return {path: int(size) for path, size in zip(objects, sizes, strict=True)}
        except (Rejected, ValueError):
            raise Rejected(_PARTIAL_CLONE) from None

    @contextmanager
    def _explaining_absence(self) -> Iterator[None]:
        """A clone made with `--filter=tree:0` lacks even the listings of older commits."""
        try:
            yield
        except Rejected:
            if self.git.maybe("config", "--get-regexp", r"^(remote\..*\.promisor|extensions\.partialclone)$"):
                raise Rejected(_PARTIAL_CLONE) from None
            raise

    def contents(self, objects: Iterable[GitObject]) -> Iterator[bytes]:
        return self.git.contents(each.id for each in objects)

    def inner(self, folder: str) -> "Checkout | None":
        """The repository that is checked out at `folder`. Another worktree of this one doesn't count."""
        path = self.top / folder
        if os.path.realpath(path) != str(path) or not os.path.exists(path / ".git"):
            return None
        inner = Checkout(path)
        return None if inner._git_path("--git-common-dir") == self._git_path("--git-common-dir") else inner

    def _git_path(self, *question: str) -> Path:
        return (self.top / self.git.line("rev-parse", *question)).resolve()


def _git_object(mode: str, object_id: str) -> GitObject | None:
    return GitObject(int(mode, 8), object_id) if int(mode, 8) else None
