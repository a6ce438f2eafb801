"""Gives a step's copy of a repository the user's tools, dependencies and build output.

With overlays, all of them and the copy appear at their own paths, under a writable layer that is thrown away. Without,
the copy stays at another path, tools and dependencies are read-only, and builds start cold.
"""

import glob
import os
import shlex
import shutil
import stat
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path

from agentteam import inputs
from agentteam.core.model import Access, OwnPaths, Step, StepDirs
from agentteam.core.paths import within
from agentteam.execution import view
from agentteam.execution.backends import Sandbox
from agentteam.execution.network import hosts
from agentteam.execution.workdir import INBOX
from agentteam.inputs import installation
from agentteam.inputs.files.disk import statuses
from agentteam.inputs.git import repositories

# A smaller folder is copied instead of mounted, because a program can't delete a mount point.
MOST_COPIED_FILES, MOST_COPIED_BYTES = 400, 20_000_000
_PROFILE_PATH = ("/usr/local/bin", "/opt/homebrew/bin")  # Every profile has these, in front of /usr/bin.


class Environment:
    """Prepares the copy when it is made. Call `remove` before the copy is collected."""

    def __init__(self, step: Step, root: Path, dirs: StepDirs, sandbox: Sandbox, unmountable: Collection[str]) -> None:
        """The `unmountable` folders of the checkout are copied whatever their size."""
        version = [it for it in step.versions if inputs.type_of(it).is_repository][-1]
        self._stored, self._dirs, self._unmountable = root / version.path, dirs, unmountable
        self.found = found = repositories.environments_of(self._stored)
        self.is_sealed = repositories.is_sealed(self._stored)
        is_own = step.works_on is not None and step.works_on.version == version
        self._entry = version.entry if is_own else f"{INBOX}/{version.entry}"
        self._copy, self._top = view.clear_way(dirs.work.resolve(), self._entry), Path(found.top)
        self._inside = sandbox.sandbox_dirs(dirs)
        self.overlays = is_own and _has_own_paths(found.top, found.home) and sandbox.has_overlays(dirs.work.parent)
        # An agent works beside its inbox, and so does a command that names it or that must hand files back.
        self._in_work = bool(step.member or step.contract.writes or step.contract.returns or "../inbox" in step.prompt)
        self._seen_as = self._top if self.overlays else self._inside.work / self._entry
        self.folder = self._inside.work / self._entry if self._in_work else self._seen_as  # where commands start
        self._withheld = {os.path.realpath(path) for path in found.withheld}
        self._brought: list[Path] = []
        self._mounted: list[str] = []  # the places in the copy that are, or that link to, mounts
        self._outside: list[Path] = []  # what links among the dependencies lead to
        self._started = time.time_ns()
        self.rebuilt: list[str] = []  # the user's build output of which the step had its own at the end
        self._prepare()

    def _prepare(self) -> None:
        found = self.found
        self._copy.mkdir(exist_ok=True)
        for place in found.ignored_paths:  # Unfinished work may still hold them.
            if _leads_nowhere_else(self._copy / place):
                inputs.remove(self._copy / place)
        has_dependencies = self.overlays or not found.install  # An install can't write to read-only folders.
        for place in (*found.files, *found.dependencies * has_dependencies, *found.built * self.overlays):
            self._bring(place)
        kinds = ["tools", "settings", *["packages"] * has_dependencies, *["caches"] * self.overlays]
        self._shown = [it for it in found.shown if it.kind in kinds and os.path.exists(it.path)]
        for it in self._shown:
            if it.usual and not (self.overlays and it.path == f"{found.home}/{it.usual}"):
                self._link_in_home(it.usual, it.path)
            for file, text in found.written.items() if it.kind == "caches" else ():
                if os.path.dirname(file) == it.path:
                    inputs.place(text, view.layer(self._dirs, it.path) / os.path.basename(file))
        if self.overlays and found.warm:
            self._set_times()

    def _bring(self, place: str) -> None:
        """Give the copy one of the checkout's ignored files or folders."""
        source, target = self._top / place, self._copy / place
        is_free = not os.path.lexists(target) and _leads_nowhere_else(target)
        if not (is_free and os.path.exists(source)) or os.path.realpath(source) in self._withheld:
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        self._brought.append(target)
        # A virtual environment names its own path, and a mount can show again what is withheld from it.
        is_venv = (source / "pyvenv.cfg").is_file()
        # Composer's loader finds the project's code from its own real path, so a link would lead it to the checkout.
        must_be_inside = not self.overlays and (source / "composer/ClassLoader.php").is_file()
        if source.is_symlink():
            if within(end := os.path.realpath(source), self._top):  # It must lead to the copy's files.
                target.symlink_to(os.path.relpath(end, source.parent))
            else:
                target.symlink_to(end)
                self._outside.append(source)
        elif place in self._unmountable or must_be_inside or (not is_venv and _is_small(source)):
            with suppress(OSError):  # The user may be building or cleaning meanwhile.
                self._copy_with_times(source, target)
        else:
            self._mounted.append(place)
            if self.overlays:
                target.mkdir() if source.is_dir() else target.touch()
            elif source.name == "node_modules":
                _link_packages(source, target, self._top, self._copy)
            else:
                target.symlink_to(source)
        if source.name == "node_modules" and not source.is_symlink():
            layered = self.overlays and place in self._mounted
            self._link_own_packages(place, view.layer(self._dirs, str(source)) if layered else target)

    def _copy_with_times(self, source: Path, target: Path) -> None:
        def left_out(folder: str, names: list[str]) -> list[str]:
            return [name for name in names if f"{folder}/{name}" in self._withheld]

        shutil.copytree(source, target, True, left_out) if source.is_dir() else shutil.copy2(source, target)

    def _link_own_packages(self, place: str, modules: Path) -> None:
        """Package managers install a `file:` dependency as a copy, which no edit would reach. Link to it instead."""
        package = (self._copy / place).parent
        listed = installation.manifest(package) if not (package / "package.json").is_symlink() else {}
        groups = (group for kind, group in listed.items() if kind.endswith("ependencies") and isinstance(group, dict))
        for name, origin in (each for group in groups for each in group.items()):
            folder = os.path.normpath(package / str(origin).removeprefix("file:"))
            is_own = str(origin).startswith("file:") and within(folder, self._copy) and os.path.isdir(folder)
            if is_own and name == os.path.normpath(name) and not name.startswith((".", "/")):
                link = view.clear_way(modules, name)
                link.parent.mkdir(parents=True, exist_ok=True)
                inputs.remove(link)
                link.symlink_to(os.path.relpath(folder, (self._copy / place / name).parent))

    def _link_in_home(self, name: str, target: str | Path) -> None:
        link = self._dirs.home.resolve() / name
        if _leads_nowhere_else(link) and not os.path.lexists(link):
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(target)

    def _set_times(self) -> None:
        """Give each file that equals the user's the time of the user's, and each other file the present time.

        Tools that go by file times then rebuild just what differs. Bytecode comes along for unchanged modules only.
        """
        skipped = {*map(str, self._brought), f"{self._copy}/.git"}
        included, everything = set(repositories.included(self._stored)), bool(self.found.built)
        for folder, inner, files in os.walk(self._copy):
            inner[:] = [name for name in inner if f"{folder}/{name}" not in skipped and name != "__pycache__"]
            relative, unchanged = os.path.relpath(folder, self._copy), set()
            for name in (it for it in files if everything or it.endswith(".py")):
                ours, theirs = f"{folder}/{name}", f"{self._top}/{relative}/{name}"
                if ours in skipped:
                    continue
                if status := _status_if_equal(ours, theirs):
                    os.utime(ours, ns=(status.st_mtime_ns, status.st_mtime_ns))
                    unchanged.add(name)
                elif os.path.normpath(f"{relative}/{name}") not in included:  # That may be output, which must be old.
                    os.utime(ours, follow_symlinks=False)
            cache = f"{self._top}/{relative}/__pycache__"
            compiled = glob.glob("*.pyc", root_dir=cache) if unchanged else []
            with suppress(OSError):
                if compiled := [name for name in compiled if f"{name.partition('.')[0]}.py" in unchanged]:
                    os.mkdir(f"{folder}/__pycache__")
                for name in compiled:
                    shutil.copyfile(f"{cache}/{name}", f"{folder}/__pycache__/{name}", follow_symlinks=False)
            os.utime(folder)

    def allowed(self, granted: Access) -> Access:
        """For a sealed copy, take away the hosts and mounts through which a step could get the later code."""
        if not self.is_sealed:
            return granted
        local = filter(hosts.is_local, granted.hosts)
        apart = [it for it in granted.mounts if not within(self._top, it.resolve())]
        return replace(granted, hosts=tuple(local), mounts=tuple(it for it in apart if not within(it, self._top)))

    def access(self, granted: Access, own: Access) -> Access:
        """Add the environment to what the user has `granted` to a process. `own` is what its program needs."""
        found, given = self.found, {os.path.realpath(mount) for mount in granted.mounts}
        self._withheld -= given
        for mount in (*granted.mounts, *own.mounts * self.overlays):
            if within(os.path.dirname(mount), self._top):
                self._bring(os.path.relpath(mount, self._top))
            elif not self.overlays and within(os.path.dirname(mount), found.home):
                self._link_in_home(os.path.relpath(mount, found.home), mount)
        inside = [self._top / place for place in self._mounted]
        mounts = (*(Path(it.path) for it in self._shown), *self._outside, *inside)
        access = granted | self._variables() | Access(mounts=mounts, withheld=tuple(map(Path, self._withheld)))
        access |= Access(hosts=found.registries)
        if not self.overlays:
            return access
        # A step may write much to these, and an install must outlast its process. Other layers are kept in memory.
        on_disk = mounts if found.install else [self._top / place for place in found.built]
        layered = [*mounts, *(mount for mount in granted.mounts if within(mount, found.home))]
        paths = (frozenset(map(os.path.realpath, each)) for each in (inside, layered, on_disk))
        return replace(access, own_paths=OwnPaths(found.home, found.top, self._entry, self._in_work, *paths))

    def _variables(self) -> Access:
        found = self.found
        env = {name: ":".join(map(self._as_seen, value.split(":"))) for name, value in found.env.items()}
        if self.overlays:
            env |= found.locations
        own_code = found.own.roots if self.overlays else (*found.own.roots, *found.own.editable)
        if imports := [*filter(None, [env.get("PYTHONPATH")]), *(str(self._seen_as / it) for it in own_code)]:
            env["PYTHONPATH"] = ":".join(imports)

        first: list[str | Path] = []  # what goes in front of the user's PATH
        if found.install or "node_modules" in found.dependencies:
            first.append(self._seen_as / "node_modules/.bin")
        if venv := self._new_venv() or self._venv():
            env["VIRTUAL_ENV"] = self._as_seen(str(venv))
            first.append(f"{env['VIRTUAL_ENV']}/bin")
            if not found.install:
                env["UV_NO_SYNC"] = "1"
        if found.install:
            first.append(self._seen_as / ".venv/bin")
            if not self.overlays:
                first.append(self._inside.home / ".local/bin")
        # The profile's folders take the place of the system's in the user's PATH.
        path = [Path(self._as_seen(it)) for it in found.path]
        system = next((at for at, it in enumerate(found.path) if it in ("/usr/bin", "/bin")), len(path))
        first += [it for it in path[:system] if str(it) not in _PROFILE_PATH]
        return Access(env, tuple(map(Path, first)), later_path=tuple(path[system:]))

    def _as_seen(self, path: str) -> str:
        """Where the step finds a path of the checkout, or one that starts with `~/`. Any other text stays as it is."""
        if path.startswith("~/"):
            return f"{self.found.home if self.overlays else self._inside.home}{path[1:]}"
        if within(path, self._top) and not within(path, *(self._top / it for it in self._mounted)):
            return str(self._seen_as / Path(path).relative_to(self._top))
        return path

    def _venv(self) -> str | None:
        """Poetry and its like find their environment by the checkout's path, so at another path it is activated."""
        venv = self.found.venv or (None if self.overlays else self.found.own.venv)
        return venv if venv and os.path.isdir(venv) else None

    def _new_venv(self) -> Path | None:
        """Without overlays the user's virtual environment is read-only, so an install gets an empty one instead."""
        if self.overlays or not self.found.install or not (venv := self._venv()):
            return None
        return (
            self._seen_as / os.path.relpath(venv, self._top) if within(venv, self._top) else self._inside.home / "venv"
        )

    def install_script(self) -> str:
        lines = [f"exec 2>&1; cd {shlex.quote(str(self._seen_as))} || exit"]
        if new := self._new_venv():
            old = Path(self._venv() or "", "bin")
            flags = [] if (old / "pip").exists() else ["--without-pip"]
            lines.append(shlex.join([os.path.realpath(old / "python"), "-m", "venv", *flags, str(new)]))
        return "\n".join([*lines, self.found.install])

    def password_hint(self, granted: Access) -> str:
        """For a failed install: without a withheld setting, a package manager may turn to the wrong registry."""
        flags = [("--env", it[1:]) if it.startswith("$") else ("--mount", it) for it in self.found.credentials]
        lacking = [shlex.join(it) for it in flags if it[1] not in (*granted.env, *map(str, granted.mounts))]
        question = " If your registry needs a password that agents may have too, start again with the flag that has it"
        return f"{question}: {', '.join(lacking)}." if lacking else ""

    def disturbed(self, failed: bool) -> list[str]:
        """The mounted folders that make a command's result doubtful, so that it must run again with copies of them.

        The user may have built meanwhile, and old output then looks newer than the step's files. Or the command
        failed after deleting from a folder, perhaps because it could not delete the mount point itself.
        """
        mounted = [(it, str(self._top / it)) for it in self._mounted if self.overlays]
        changed = [it for it, path in mounted if it in self.found.built and self._has_changed(path)]
        return changed + [it for it, path in mounted if failed and self._has_deletions(path)]

    def _has_changed(self, folder: str) -> bool:
        return any(status.st_ctime_ns >= self._started for status in statuses(folder))

    def _has_deletions(self, folder: str) -> bool:
        layer = view.layer(self._dirs, folder)
        deleted = (it.name for it in layer.glob("*") if stat.S_ISCHR(it.lstat().st_mode))
        return any(f"{folder}/{name}" not in self._withheld for name in deleted)

    def remove(self) -> None:
        """Take out of the copy what was brought into it, and throw away the writable layers."""
        self.rebuilt = [it for it in self.found.built if os.path.lexists(self._copy / it)]
        while self._brought:
            if _leads_nowhere_else(path := self._brought.pop()):
                with suppress(NotADirectoryError):
                    inputs.remove(path)
        inputs.remove(self._dirs.layers)

    def briefing(self, reachable: Sequence[str] | None, install_output: str | None) -> str:
        """A section for the agent's prompt. `reachable` is None if the network is open."""
        found, entry = self.found, f"`{self._entry}/`"
        lines = [f"The user's tools are on PATH, and {entry} has the project's installed dependencies."]
        if self.overlays:
            lines.append(
                f"The same files are also at `{self._top}`, the path that the project's tools know. "
                "Run builds and tests there."
            )
            lines += [f"`{it}` is a mount point, which you can empty but not delete." for it in self._mounted[:5]]
        hosts_told = [*found.registries, *(reachable or ())]
        if found.install:
            lines.append(
                f"This command installs them. It was run just now, and is run again on the files of every later step, "
                f"the check included: {found.install}\n"
                "You may add a dependency. Nothing that you install is kept, so it counts only if you declare it in "
                "the project's files, where that command finds it."
            )
        elif reachable is None or reachable:
            lines.append("Nothing that you install is kept, so later steps won't have any dependency that you add.")
        else:
            lines.append("You can't download or install anything. If the task needs a new dependency, say so.")
        if install_output is not None:
            lines.append(f"This time it failed. Its output ended with:\n<output>\n{install_output}\n</output>")
        if reachable is not None:
            lines.append(f"You can reach no host{' but these: ' * bool(hosts_told)}{', '.join(hosts_told)}.")
        lines.append("The user's other files, variables and credentials are out of reach. Ignored files are not kept.")
        if not repositories.has_history(self._stored):
            lines.append("The copy has no git history, so `git log` and `git blame` tell nothing about the project.")
        return "\n".join(["## Your environment", *lines])


def _has_own_paths(top: str, home: str) -> bool:
    """Whether the checkout and the home exist, and can be mounted over without hiding anything that a step needs."""
    is_usable = os.path.isdir(top) and os.path.isdir(home) and os.path.realpath(home) not in ("/", "/tmp")
    return is_usable and top != "/tmp" and not within(os.path.realpath(home), top) and not within(top, "/agent")


def _leads_nowhere_else(path: Path) -> bool:
    """Whether the path's folders are no links and no files. An earlier step may have put one in their place."""
    existing = next(folder for folder in path.parents if os.path.lexists(folder))
    return os.path.realpath(existing) == str(existing) and existing.is_dir()


def _is_small(path: Path) -> bool:
    sizes = [status.st_size for status in islice(statuses(path), MOST_COPIED_FILES + 1)]
    return len(sizes) <= MOST_COPIED_FILES and sum(sizes) <= MOST_COPIED_BYTES


def _status_if_equal(ours: str, theirs: str) -> os.stat_result | None:
    with suppress(OSError):
        status = os.lstat(theirs)
        alike = all(stat.S_ISREG(it.st_mode) and it.st_size == status.st_size for it in (status, os.lstat(ours)))
        if alike and Path(ours).read_bytes() == Path(theirs).read_bytes():
            return status
    return None


def _link_packages(source: Path, target: Path, top: Path, copy: Path) -> None:
    """Link `node_modules` package by package, so that a workspace's own links lead into the copy."""
    target.mkdir()
    for entry in source.iterdir():
        if entry.is_symlink():
            end = entry.readlink()
            inside = end.is_relative_to(top)
            (target / entry.name).symlink_to(os.path.relpath(copy / end.relative_to(top), target) if inside else end)
        elif entry.is_dir() and (entry.name == ".bin" or entry.name.startswith("@")):
            _link_packages(entry, target / entry.name, top, copy)
        elif not entry.name.startswith((".cache", ".tmp", ".vite")):  # Tools make these anew, and write to them.
            (target / entry.name).symlink_to(entry)
