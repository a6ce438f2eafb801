"""Finding the user's toolchains, by the descriptions in toolchains.yaml."""

import fnmatch
import functools
import glob
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from string import Template

from agentteam.core import yamlfile
from agentteam.core.model import Frozen
from agentteam.inputs import installation
from agentteam.inputs.toolchains.caches import Cache, CacheRule

# Every sandbox shows these.
SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib64", "/nix/store", "/opt/homebrew/bin", "/opt/homebrew/opt")
_SHARED = ("/usr", "/usr/local", "/opt/homebrew", "/tmp", "~/bin", "~/.local", "~/.local/bin")
_XDG = {"XDG_CACHE_HOME": "~/.cache", "XDG_CONFIG_HOME": "~/.config", "XDG_DATA_HOME": "~/.local/share"}
_CREDENTIAL = re.compile(
    r"""(token|password|secret|_auth|[_-]key)["']?[ \t]*[=:][ \t]*["']?[\w+/]|https?://[^/\s@]+@|/t/[\w-]{20,}/""",
    re.IGNORECASE,
)


class Description(Frozen):
    """An entry of toolchains.yaml. It applies if one of its programs or installations is on PATH."""

    programs: tuple[str, ...] = ()  # each is shown, with its interpreter or libraries
    prefix: str | None = None  # what marks a folder as an installation, which paths then name as $prefix
    projects: tuple[str, ...] = ()  # the repository must hold such a file; paths name its folder as $project
    saved: tuple[str, ...] = ()  # files of NAME=VALUE lines, which count as variables
    defaults: dict[str, str] = {}  # folders, for variables that aren't set
    read: tuple[str, ...] = ()  # shown read-only
    never: tuple[str, ...] = ()  # left out of those
    settings: tuple[str, ...] = ()  # files that are left out if they seem to hold a credential
    installs: tuple[str, ...] = ()  # folders where a build of the project may be installed, which is left out too
    installed_as: tuple[str, ...] = ()  # regular expressions that find its names, in project files and in paths
    ignored: tuple[str, ...] = ()  # names of files that the copy gets even if git ignores them
    env: tuple[str, ...] = ()  # variables to pass on; one with a default, only if something in its folder is shown
    activation: bool = False  # also pass on every variable that mentions $prefix
    set: dict[str, str] = {}
    offline: dict[str, str] = {}  # set where a step has no network, so that nothing waits for one
    cache: CacheRule | None = None


class Toolchain(Frozen):
    """What was found of one description."""

    name: str
    anchor: str  # on a machine without this path, as on a cluster, the toolchain is left out
    programs: tuple[str, ...] = ()
    prefixes: tuple[str, ...] = ()
    mounts: tuple[str, ...] = ()
    withheld: tuple[str, ...] = ()
    own_programs: tuple[str, ...] = ()  # withheld too
    credentials: tuple[str, ...] = ()  # the files and variables left out for what they hold
    ignored: tuple[str, ...] = ()  # from the top of the repository
    env: dict[str, str] = {}
    offline: dict[str, str] = {}
    caches: tuple[Cache, ...] = ()


@dataclass(frozen=True)
class Workspace:
    top: Path
    files: Sequence[str]  # of the copy
    ignored: Sequence[str]  # by git; a folder ends in a slash


@functools.cache
def descriptions() -> dict[str, Description]:
    document = yamlfile.load(Path(__file__).with_name("toolchains.yaml"))
    return {name: document.validate(Description, entry, (name,)) for name, entry in document.data.items()}


def within(path: str | Path, folders: Iterable[str | Path]) -> bool:
    return any(f"{path}/".startswith(f"{folder}/") for folder in folders)


class Finder:
    """`path` starts as the user's PATH, and gains the real folders behind version managers' shims."""

    def __init__(self, workspace: Workspace, path: Sequence[str], environ: Mapping[str, str]) -> None:
        self._workspace, self._environ = workspace, environ
        self.path = list(path)
        self._by_name = defaultdict(list)
        for file in workspace.files:
            self._by_name[os.path.basename(file)].append(file)
        inside = {folder: os.path.relpath(folder, workspace.top) for folder in path if within(folder, [workspace.top])}
        self._own_folders = {
            folder
            for folder, name in inside.items()
            if name == "." or within(name, workspace.files) or any(within(file, [name]) for file in workspace.files)
        }
        self._program = functools.cache(self._look_up)

    def find(self, more: Mapping[str, Sequence[str]]) -> list[Toolchain]:
        """`more` has the paths of further programs, by toolchain."""
        wanted = {
            name: it.model_copy(update={"programs": (*it.programs, *more.get(name, ()))})
            for name, it in descriptions().items()
            if not it.projects or self._projects(it)
        }
        # All of them first, since a program of one toolchain can lie in an installation of another.
        programs = [found for it in wanted.values() for name in it.programs if (found := self._program(name))]
        files = [
            Path(word) for program in programs for word in (str(program.file), *program.argv) if os.path.isabs(word)
        ]
        folders = [*map(Path, self._searched()), *(name.parent for file in files for name in _names_of(file))]
        prefixes = [str(folder.parent) for folder in dict.fromkeys(folders) if not self._is_shared(folder.parent)]
        return list(filter(None, (self._toolchain(name, it, prefixes) for name, it in wanted.items())))

    def _searched(self) -> list[str]:
        """Without the repository's own folders: they come with the copy, and can't ask for more to be shown."""
        return [folder for folder in self.path if folder not in self._own_folders]

    def _look_up(self, name: str) -> installation.Program | None:
        file = installation.which(name, os.pathsep.join(self._searched()), self._workspace.top)
        if not file:
            return None
        if "/" not in name and str(file.parent) not in self.path:  # a shim led to it
            shims = next(folder for folder in self._searched() if os.path.exists(f"{folder}/{name}"))
            self.path.insert(self.path.index(shims), str(file.parent))
        try:
            program = installation.program(file, os.pathsep.join(self._searched()))
        except installation.Missing:
            return None
        return replace(program, file=file)  # under the name that PATH has for it

    def _is_shared(self, folder: str | Path) -> bool:
        """Whether it holds more than one toolchain's files, whatever a variable or its content says."""
        real = Path(folder).resolve()
        holds_own_files = any(own.is_relative_to(real) for own in (Path.home().resolve(), self._workspace.top))
        return holds_own_files or real in (Path(each).expanduser().resolve() for each in _SHARED)

    def _projects(self, description: Description) -> list[str]:
        return [file for name in description.projects for file in self._by_name.get(name, ())]

    def _own_programs(self, description: Description, folders: Sequence[str]) -> list[str]:
        """Installed builds of this very project, which a check would run in place of the copy's code."""
        texts = [line for file in self._projects(description) for line in lines(self._workspace.top / file)]
        text = "\n".join([*texts, *self._workspace.files])
        names = {name for pattern in description.installed_as for name in re.findall(pattern, text, re.MULTILINE)}
        names -= {name for it in descriptions().values() for name in it.programs}
        found = (f"{folder}/{name}" for folder in folders for name in sorted(names) if name[0] != ".")
        return list(filter(os.path.exists, found))

    def _toolchain(self, name: str, description: Description, candidates: Sequence[str]) -> Toolchain | None:
        programs = [found for each in description.programs if (found := self._program(each))]
        prefixes = [each for each in candidates if description.prefix and glob.glob(description.prefix, root_dir=each)]
        if not (programs or prefixes):
            return None
        variables = _variables(description, self._environ)

        def paths(patterns: Sequence[str]) -> list[str]:
            return _expand(patterns, [variables, *({"prefix": prefix} for prefix in prefixes)])

        unsafe = [file for file in paths(description.settings) if holds_credential(file)]
        read = [path for path in paths(description.read) if path not in unsafe and not self._is_shared(path)]
        env = _passed_on(description, variables, prefixes, read)
        secret = [key for key, value in env.items() if _CREDENTIAL.search(f"{key}={value}")]
        top = self._workspace.top
        ignored = [path for path in self._workspace.ignored if os.path.basename(path) in description.ignored]
        unsafe += [str(top / path) for path in ignored if holds_credential(top / path)]
        needed = [str(path) for program in programs for path in (program.file, *program.access.mounts)]
        version = "".join(lines(programs[0].file.resolve().parent.parent / "VERSION")) if programs else ""
        return Toolchain(
            name=name,
            anchor=str(programs[0].file) if programs else prefixes[0],
            programs=tuple(str(program.file) for program in programs),
            prefixes=tuple(prefixes),
            mounts=tuple(dict.fromkeys([*read, *needed])),
            withheld=(*paths(description.never), *unsafe),
            own_programs=tuple(self._own_programs(description, paths(description.installs))),
            credentials=(*unsafe, *(f"${key}" for key in secret)),
            ignored=tuple(path for path in ignored if str(top / path) not in unsafe),
            env={key: value for program in programs for key, value in program.access.env.items()}
            | {key: value for key, value in env.items() if key not in secret}
            | description.set,
            offline=description.offline,
            caches=tuple(cache.for_version(version) for cache in self._caches(description, variables)),
        )

    def _caches(self, description: Description, variables: Mapping[str, str]) -> Iterator[Cache]:
        """The first of the rule's folders that exists. In the repository, one for each project."""
        if not (rule := description.cache):
            return
        top = self._workspace.top
        for pattern in rule.folders:
            if pattern.startswith("$project/"):
                projects = map(os.path.dirname, self._projects(description))
                wanted = {os.path.join(project, pattern.removeprefix("$project/"), "") for project in projects}
                # Git calls no link a folder, so the repository can't use this to show another place.
                for place in sorted(wanted.intersection(self._workspace.ignored)):
                    yield Cache(source=str(top / place), place=place.rstrip("/"), rule=rule)
            elif (found := _expand([pattern], [variables])) and not self._is_shared(found[0]):
                yield Cache(source=found[0], rule=rule)
                return


def holds_credential(file: str | Path) -> bool:
    try:
        return os.path.isfile(file) and bool(_CREDENTIAL.search(os.fsdecode(Path(file).read_bytes())))
    except OSError:
        return True


def lines(file: str | Path) -> list[str]:
    with suppress(OSError):
        if os.path.isfile(file):  # a repository's link may lead to a device
            return os.fsdecode(Path(file).read_bytes()).splitlines()
    return []


def _names_of(file: Path) -> list[Path]:
    """The file under each name on the way along its links."""
    names = [file]
    while names[-1].is_symlink() and names[-1].exists():
        names.append(Path(os.path.normpath(names[-1].parent.resolve() / names[-1].readlink())))
    return [*names, file.resolve()]


def _variables(description: Description, environ: Mapping[str, str]) -> dict[str, str]:
    variables = {name: os.path.expanduser(folder) for name, folder in _XDG.items()}
    given = {name: value for name, value in environ.items() if value and name not in ("prefix", "project")}
    for file in _expand(description.saved, [variables | given]):
        variables |= dict(line.split("=", 1) for line in lines(file) if "=" in line)
    variables |= given
    for name, folder in description.defaults.items():
        listed = variables.get(name) or os.path.expanduser(Template(folder).substitute(variables))
        variables[name] = listed.split(os.pathsep)[0]
    return variables


def _passed_on(
    description: Description, variables: Mapping[str, str], prefixes: Sequence[str], read: Sequence[str]
) -> dict[str, str]:
    names = [name for pattern in description.env for name in fnmatch.filter(variables, pattern)]
    if description.activation:
        mentioning = (name for name, value in variables.items() if any(prefix in value for prefix in prefixes))
        names += [name for name in mentioning if name not in ("PATH", "_", "PS1", "PWD", "OLDPWD", "SHELL")]
    unused = [name for name in description.defaults if not any(within(path, [variables[name]]) for path in read)]
    return {name: variables[name] for name in names if name not in unused}


def _expand(patterns: Sequence[str], bindings: Sequence[Mapping[str, str]]) -> list[str]:
    """The existing paths that the patterns stand for, under each set of variables."""
    found = []
    for pattern in patterns:
        template = Template(re.sub("^~", "$HOME", pattern))
        for binding in ({**each, "HOME": str(Path.home())} for each in bindings):
            values = {name: glob.escape(binding.get(name, "")) for name in template.get_identifiers()}
            if all(map(os.path.isabs, values.values())):
                found += sorted(map(os.path.normpath, glob.glob(template.substitute(values))))
    return list(dict.fromkeys(found))
