"""Runs git, and asks it about the user's checkout and about ignored files. Nothing here writes to the checkout."""

import os
import re
import select
import shutil
import subprocess
import time
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from fnmatch import translate
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile, gettempdir, mkdtemp
from typing import IO, NamedTuple

from agentteam.core.errors import Rejected, check_disk_space, is_full, no_space
from agentteam.core.paths import data_folder, within
from agentteam.core.text import one_line
from agentteam.inputs.files import disk, trees, writing
from agentteam.inputs.files.selection import Selection

# The repository that is stored beside each version of a `git` input, and its two commits.
OWN_FOLDER = ".repository"  # This can't clash with an input's name, which never starts with a dot.
BASE, FOUND = "refs/heads/main", "refs/found"
# Git sets these for its hooks. If we inherited them, every call would go to that one repository.
_INHERITED = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_PREFIX")
# Some editors set one of these, and `git check-ignore` then refuses every path.
_PATHSPEC_MODES = ("GIT_LITERAL_PATHSPECS", "GIT_GLOB_PATHSPECS", "GIT_NOGLOB_PATHSPECS", "GIT_ICASE_PATHSPECS")


@dataclass(frozen=True)
class Git:
    cwd: Path
    env: Mapping[str, str]
    options: tuple[str, ...] = ()
    umask: int = -1  # -1 keeps this process's umask

    def __call__(self, *args: str, feed: Iterable[bytes] = ()) -> bytes:
        """Run git, and return its output or raise Rejected."""
        # The output goes to files, because with pipes a long `feed` could deadlock.
        with TemporaryFile() as output, TemporaryFile() as errors:
            with self.start(*args, output=output, errors=errors) as process:
                assert process.stdin is not None
                with suppress(BrokenPipeError):
                    for chunk in feed:
                        process.stdin.write(chunk)
                with suppress(BrokenPipeError):
                    process.stdin.close()
            stream = errors if process.returncode else output
            stream.seek(0)
            if not process.returncode:
                return stream.read()
            check_disk_space(said := stream.read().decode(errors="replace"))
            # With a full temporary folder, git could not even write its error.
            if is_full(Path(gettempdir())):
                raise no_space()
            raise Rejected(f"git {args[0]} says: {one_line(said, 500)}")

    def start(self, *args: str, output: IO[bytes] | int, errors: IO[bytes] | int) -> "subprocess.Popen[bytes]":
        argv = ["git", *self.options, *args]
        try:
            return subprocess.Popen(
                argv, cwd=self.cwd, env=self.env, stdin=subprocess.PIPE, stdout=output, stderr=errors, umask=self.umask
            )
        except (FileNotFoundError, NotADirectoryError):
            cause = "git is not on PATH. Install it." if os.path.isdir(self.cwd) else "There is no such folder."
            raise Rejected(cause) from None

    def contents(self, object_ids: Iterable[str]) -> Iterator[bytes]:
        """Yield the content of each object in turn, so that a whole tree is never in memory."""
        with self.start("cat-file", "--batch", output=subprocess.PIPE, errors=subprocess.DEVNULL) as process:
            assert process.stdin is not None and process.stdout is not None
            for object_id in object_ids:
                process.stdin.write(f"{object_id}\n".encode())
                process.stdin.flush()
                size = process.stdout.readline().strip().rpartition(b" ")[2]
                data = process.stdout.read(int(size) + 1) if size.isdigit() else b""
                if not data or len(data) <= int(size):
                    raise Rejected(f"git can't read the object {object_id}. Run `git fsck`.")
                yield data[:-1]

    def with_env(self, **variables: str) -> "Git":
        return replace(self, env={**self.env, **variables})

    def also_reading(self, objects: Path) -> "Git":
        """The same repository, which for now can also read another one's folder of objects."""
        return self.with_env(GIT_ALTERNATE_OBJECT_DIRECTORIES=os.fsdecode(quote(str(objects.absolute()))))

    def line(self, *args: str) -> str:
        return os.fsdecode(self(*args).removesuffix(b"\n"))

    def maybe(self, *args: str) -> str | None:
        try:
            return self.line(*args)
        except Rejected:
            return None

    def fields(self, command: str, *args: str) -> list[str]:
        return os.fsdecode(self(command, "-z", *args)).split("\0")[:-1]


def in_checkout(folder: Path, *, filters: bool = False) -> Git:
    """Git for the user's checkout, with everything turned off that could write to it.

    That is the file monitor, lazy fetches, index refreshes and, by default, filters.
    """
    env = {name: value for name, value in os.environ.items() if name not in _INHERITED + _PATHSPEC_MODES}
    env |= {"GIT_OPTIONAL_LOCKS": "0", "GIT_NO_LAZY_FETCH": "1", "LC_ALL": "C"}
    settings = ["core.fsmonitor=", "core.safecrlf=false"]
    if not filters:
        keys = Git(folder, env).maybe("config", "--name-only", "--get-regexp", r"^filter\.") or ""
        settings += [f"{key}=" for key in keys.splitlines()]
    return Git(folder, env, _options(settings))


def in_own(repository: Path, work_tree: Path | None = None) -> Git:
    """Git for a repository of ours. The user's and the system's settings are ignored, so no filter or hook can run."""
    env = {"PATH": os.environ.get("PATH", os.defpath), "GIT_CONFIG_NOSYSTEM": "1", "LC_ALL": "C"}
    env |= {"GIT_DIR": str(repository.absolute()), "GIT_WORK_TREE": "."}
    settings = ["core.protectHFS=true", "core.quotePath=false", "fastimport.unpackLimit=0", "pack.compression=0"]
    return Git((work_tree or repository).absolute(), env, _options(settings), umask=0o022)


def _options(settings: Iterable[str]) -> tuple[str, ...]:
    return tuple(word for setting in settings for word in ("-c", setting))


def quote(path: str) -> bytes:
    """A path as git reads it on a line of input."""
    return b'"%b"' % re.sub(rb'[\0-\x1f"\\]', lambda match: b"\\%03o" % match[0][0], os.fsencode(path))


SUBMODULE = 0o160000
INDEX = ":index"  # This stands for the staged files where a commit is expected. No revision is spelled like it.
_UNSHALLOW = "In a shallow clone, run `git fetch --unshallow`."
_MOVED = "The repository that it belongs to is gone. If you have moved that, run `git worktree repair` there."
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
        self.git = in_checkout(top)
        if self.git.maybe("config", "--bool", "index.sparse") == "true":
            # Git writes tree objects whenever it expands a sparse index, so give it a scratch folder for them.
            scratch = mkdtemp(prefix="agentteam-")
            weakref.finalize(self, shutil.rmtree, scratch)
            self.git = self.git.with_env(GIT_OBJECT_DIRECTORY=scratch).also_reading(self.objects_folder())

    @classmethod
    def around(cls, folder: Path) -> "Checkout":
        try:
            return cls(Path(in_checkout(folder).line("rev-parse", "--show-toplevel")))
        except Rejected as error:
            if "not a git repository: " in str(error):  # A `.git` file leads to the path after the colon.
                raise Rejected(_MOVED) from None
            if "not a git repository" in str(error):
                raise Rejected("It is not in a git repository. Go to one, or run `git init`.") from None
            raise

    def objects_folder(self) -> Path:
        return self._git_path("--git-common-dir") / "objects"

    def shallow_commits(self) -> set[str]:
        """The commits whose parents a shallow clone lacks."""
        listing = self._git_path("--git-path", "shallow")
        return set(listing.read_text().split()) if listing.exists() else set()

    def use_index_of_hook(self) -> None:
        """Use the temporary index that `git commit -a` and `git commit PATH` pass to their hooks, if there is one."""
        if named := os.environ.get("GIT_INDEX_FILE"):
            index = (self.top / named).resolve()
            if index.parent == self._git_path("--git-dir"):
                self.git = self.git.with_env(GIT_INDEX_FILE=str(index))

    def branch(self) -> str:
        """The name of the current branch, or the short id of the commit if HEAD is detached."""
        return self.git.maybe("symbolic-ref", "--short", "--quiet", "HEAD") or (self.commit("HEAD") or "")[:10]

    def commit(self, name: str) -> str | None:
        """The id of the commit that `name` stands for, if there is one."""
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
        untracked = [path.rstrip("/") for path in self.git.fields("ls-files", "--others", "--directory")]
        # That listing doesn't look inside a new folder, which may hold a virtual environment that nothing ignores.
        markers = self.git.fields("ls-files", "--others", "--exclude-standard", "--", "*/pyvenv.cfg")
        deeper = [folder for folder in map(os.path.dirname, markers) if within(os.path.dirname(folder), *untracked)]
        return [
            path
            for path in (*untracked, *deeper)
            if os.path.isfile(self.top / path / "pyvenv.cfg")
            or (os.path.basename(path) == "node_modules" and os.path.isdir(self.top / path))
        ]

    def ignored(self) -> list[str]:
        """The ignored paths. A folder that is ignored whole is one entry, with a slash at the end."""
        listed = self.git.fields("ls-files", "--others", "--ignored", "--exclude-standard", "--directory")
        # Git also lists a folder that merely holds nothing but ignored files so far, followed by those files.
        # Ask about a made-up path in each folder, to learn whether a new file there would be ignored too.
        made_up = {path: os.fsencode(f"./{path}new/new") for path in listed if path.endswith("/")}
        answers: set[bytes] = set()
        with suppress(Rejected):  # Git fails if it ignores none of them.
            feed = (path + b"\0" for path in made_up.values())
            answers = set(self.git("check-ignore", "--no-index", "--stdin", "-z", feed=feed).split(b"\0"))
        return [path for path in listed if path not in made_up or made_up[path] in answers]

    def worktrees(self) -> list[Path]:
        listed = self.git.line("worktree", "list", "--porcelain").splitlines()
        return [Path(line.removeprefix("worktree ")) for line in listed if line.startswith("worktree ")]

    def ignore_rules(self) -> bytes:
        """The ignore rules from outside the tree: the user's global file, then this clone's `info/exclude`."""
        config = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
        own = self.git.maybe("config", "--path", "core.excludesFile") or f"{config}/git/ignore"
        files = [self.top / own, self._git_path("--git-path", "info/exclude")]
        return b"".join(file.read_bytes() + b"\n" for file in files if os.path.isfile(file))

    def untracked(self, without: Sequence[str], *, ignored_too: bool = False) -> list[str]:
        """The untracked files. A repository inside this one is listed as its folder, with a slash at the end."""
        # The data folder may be inside the repository, and holds other steps' work.
        runs = os.path.relpath(data_folder().resolve(), self.top)
        rules = [f"-x{exactly(path)}" for path in (*without, runs)]
        if not ignored_too:
            rules += ["--exclude-standard", *(f"-x{rule}" for rule in LITTER)]
        return self.git.fields("ls-files", "--others", *rules)

    def index(self) -> tuple[dict[str, GitObject], set[str], set[str]]:
        """The staged files, the paths that a sparse checkout keeps off the disk, and the overlooked paths.

        Git overlooks the user's changes to a file that is marked `skip-worktree` or `assume-unchanged`.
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
        """The files that differ between two states. Against the working tree, some may have only a new time."""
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
        """The size of each object in bytes. Raises Rejected if a partial clone lacks one, since we never fetch."""
        feed = (f"{each.id}\n".encode() for each in objects.values())
        try:
            sizes = self.git("cat-file", "--batch-check=%(objectsize)", feed=feed).splitlines() if objects else []
            return {path: int(size) for path, size in zip(objects, sizes, strict=True)}
        except (Rejected, ValueError):
            raise Rejected(_PARTIAL_CLONE) from None

    @contextmanager
    def _explaining_absence(self) -> Iterator[None]:
        """Explain a failure in a clone made with `--filter=tree:0`, which lacks even older commits' file listings."""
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


# Files that tests and tools leave behind. They stay out of patches even if the project doesn't ignore them.
LITTER = (
    "__pycache__",
    "*.pyc",
    "*.egg-info",
    ".coverage",
    ".DS_Store",
    ".eslintcache",
    ".hypothesis",
    ".mypy_cache",
    ".nox",
    ".nyc_output",
    ".pytest_cache",
    ".ruff_cache",
    ".tox",
    ".venv",
    "node_modules",
    writing.DRAFTS,
)
_POLL_SECONDS = 0.1
_IS_LITTER = re.compile("|".join(map(translate, LITTER)))


def is_litter(path: str) -> bool:
    return any(map(_IS_LITTER.match, path.split("/")))


def exactly(path: str) -> str:
    """An ignore rule that matches only this path."""
    return "/" + re.sub(r"[\\*?\[ ]", r"\\\g<0>", path).replace("\n", "?")


@contextmanager
def ignored(edited: Path, repository: Path, tracked: set[str]) -> Iterator[trees.Skip]:
    """Yield a test of whether git ignores a path in an agent's folder `edited`.

    Git never looks into that folder. It is shown a mirror that has only the new folders and the `.gitignore` files.
    """
    with TemporaryDirectory() as scratch:
        mirror = Path(scratch)
        command = ("check-ignore", "--no-index", "--stdin", "-z", "--verbose", "--non-matching")
        process = in_own(repository, mirror).start(*command, output=subprocess.PIPE, errors=subprocess.DEVNULL)
        checker = _IgnoreChecker(process)

        def enter(folder: str) -> None:
            rules = os.path.join(folder, ".gitignore")
            with suppress(Rejected):
                disk.place(trees.fetch(edited, rules, trees.TEXT_BYTES), mirror / rules)

        def skip(path: str, is_folder: bool) -> bool:
            if trees.is_clutter(path) or (path not in tracked and _IS_LITTER.match(os.path.basename(path))):
                return True
            if is_folder and path not in tracked:
                trees.check_depth(path)
                (mirror / path).mkdir(parents=True)
            is_venv = is_folder and os.path.lexists(edited / path / "pyvenv.cfg")
            if path not in tracked and (is_venv or checker.ignores(path)):
                return True
            if is_folder:
                enter(path)
            return False

        with suppress(BrokenPipeError), process:
            try:
                enter("")
                yield skip
            finally:
                process.kill()


class _IgnoreChecker:
    """Asks a running `git check-ignore` about one path at a time, with a time limit, as some patterns never finish."""

    def __init__(self, process: "subprocess.Popen[bytes]") -> None:
        assert process.stdin is not None and process.stdout is not None
        self._questions, self._answers = process.stdin.fileno(), process.stdout.fileno()
        self._seconds = trees.IGNORE_SECONDS

    def ignores(self, path: str) -> bool:
        with suppress(BrokenPipeError):
            os.write(self._questions, b"./%b\0" % os.fsencode(path))
        answers = select.poll()
        answers.register(self._answers, select.POLLIN)
        answer = b""
        while answer.count(b"\0") < 4:  # The fields are the rule's file, its line number, the rule and the path.
            started = time.monotonic()
            more = os.read(self._answers, 65536) if answers.poll(_POLL_SECONDS * 1000) else None
            # A longer wait means that this process was suspended, which must not count.
            self._seconds -= min(time.monotonic() - started, _POLL_SECONDS)
            if more == b"" or self._seconds <= 0:
                raise Rejected("git can't work through the rules in `.gitignore`. Make them simpler.")
            answer += more or b""
        rule = answer.split(b"\0")[2]
        return bool(rule) and not rule.startswith(b"!")
