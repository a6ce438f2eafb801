"""Finds what a step needs of the user's machine in order to build and test a repository.

That follows from PATH and from the lists in toolchains.yaml. It is recorded once with the frozen repository, and
`execution.environment` shows it to each step.
"""

import fnmatch
import functools
import glob
import json
import os
import re
import subprocess
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from string import Template
from typing import Literal

from agentteam.core import paths, yamlfile
from agentteam.core.model import Frozen
from agentteam.core.paths import within
from agentteam.inputs import installation
from agentteam.inputs.files import credentials, trees
from agentteam.inputs.files.selection import Selection, matcher
from agentteam.inputs.toolchains import project
from agentteam.inputs.toolchains.project import OwnCode, Workspace

SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib64", "/nix/store", "/opt/homebrew")  # Every sandbox shows these.
_SHARED = ("/tmp", "/opt", "/etc", "~/.local", "~/.local/share", "~/.cache", "~/.config", "~/share")
_SMALL_BYTES = 100_000  # Larger files are not searched for credentials.
# A version is no credential, since lock files have lines such as `path-key: 3.1.1`. Nor are the examples in the
# settings that come with Maven.
_IN_SETTINGS = re.compile(
    r"""(token|password|secret|_auth|[_-]key)["']?[ \t]*[=:][ \t]*["']?(?!\d+\.\d+\.\d)[\w+/]|https?://[^/\s@]+@"""
    r"""|/t/[\w-]{20,}/|BUNDLE_\w+: "[^":]+:[^"/]"""
    r"""|<(password|passphrase|value)>(?!(proxypass|repopwd|dev|optional; leave empty if not used\.)<)""",
    re.IGNORECASE,
)
# Programs mention passwords all the time, so there only a long literal value counts.
_IN_SCRIPTS = re.compile(
    r"""((token|password|secret|key)["']? ?[=:] ?["']?|Bearer )(?=[\w+-]*\d)[\w+-]{16}|://\w+:\w{6,}@""", re.IGNORECASE
)


class _Group(Frozen):
    projects: tuple[str, ...] = ()  # If there are any, the group applies only to a repository with such a file.
    tools: tuple[str, ...] = ()
    packages: tuple[str, ...] = ()  # downloaded dependencies
    caches: tuple[str, ...] = ()  # These are of use only where they can be written to.
    settings: tuple[str, ...] = ()  # files that are shown unless they seem to hold a credential
    installs: tuple[str, ...] = ()  # folders in which a program with the project's name is hidden
    written: dict[str, str] = {}  # files to put in the writable layer of a cache
    variables: tuple[str, ...] = ()  # passed on unless they seem to hold a credential
    set: dict[str, str] = {}
    offline: dict[str, str] = {}  # set in a step that has no network, so that nothing waits for one
    registries: tuple[str, ...] = ()  # commands that print the addresses that a package manager downloads from


class _Lists(Frozen):
    defaults: dict[str, str]  # for the variables in paths
    saved_variables: tuple[str, ...]  # files of NAME=VALUE lines
    managed: tuple[str, ...]  # programs for which a version manager is asked which version the repository gets
    installations: tuple[str, ...]  # Each marks the folder above a `bin` as one that is shown whole.
    installation_settings: tuple[str, ...]
    installation_never: tuple[str, ...]
    never: tuple[str, ...]
    write_to_home: tuple[str, ...]  # patterns for commands that can't work unless the user's caches are writable
    # The ignored paths of the checkout that a step gets, at any depth. A folder ends in a slash.
    dependencies: tuple[str, ...]
    built: tuple[str, ...]
    built_markers: tuple[str, ...]  # A folder of any name that holds one of these is build output.
    files: tuple[str, ...]
    groups: tuple[_Group, ...]


class Shown(Frozen):
    path: str
    kind: Literal["tools", "packages", "caches", "settings"] = "tools"
    usual: str | None = None  # where its tool looks for it by default, relative to the home


class Environment(Frozen):
    """Paths on the user's machine. Those that don't exist, as on another machine, are skipped."""

    top: str
    home: str
    path: tuple[str, ...] = ()  # the folders of the user's PATH that a step can use
    venv: str | None = None  # the virtual environment to activate
    shown: tuple[Shown, ...] = ()
    dependencies: tuple[str, ...] = ()  # These three are ignored paths, relative to `top`.
    built: tuple[str, ...] = ()
    files: tuple[str, ...] = ()
    warm: bool = True  # whether a step may have the user's build output and bytecode
    withheld: tuple[str, ...] = ()  # left out of all those
    credentials: tuple[str, ...] = ()  # the files and variables that are left out for seeming to hold one
    env: dict[str, str] = {}
    locations: dict[str, str] = {}  # the variables by which the user has moved a listed folder
    offline: dict[str, str] = {}
    written: dict[str, str] = {}
    own: OwnCode = OwnCode()
    install: str = ""
    registries: tuple[str, ...] = ()

    @property
    def ignored_paths(self) -> list[str]:
        """All that a copy may get besides the project's own files."""
        return [*self.dependencies, *self.built, *self.files]


@functools.cache
def lists() -> _Lists:
    document = yamlfile.load(Path(__file__).with_name("toolchains.yaml"))
    return document.validate(_Lists, document.data)


def variable_names() -> list[str]:
    """The variables that `find` depends on. A pattern stands for those that are set now."""
    patterns = [*lists().defaults, *(name for group in lists().groups for name in group.variables)]
    return sorted({name for it in patterns for name in (fnmatch.filter(os.environ, it) if "*" in it else [it])})


def find(workspace: Workspace, selection: Selection, first: Sequence[str] = ()) -> Environment:
    """`first` goes in front of the user's PATH."""
    top, known, groups = workspace.top, lists(), _groups(workspace.files)
    own_variables = _own_variables(top)
    variables = _with_defaults(own_variables)

    venvs = [top / path for path in workspace.environments if os.path.basename(path) != "node_modules"]
    venv = _choose(venvs, top, variables)
    path = (*([f"{venv}/bin"] if venv else []), *first, *variables.get("PATH", "").split(os.pathsep))
    # A benchmark freezes one checkout many times, and its tools don't change meanwhile.
    search = _searched_once if selection.sealed else _Tools
    venvs += [Path(it) for it in selection.mounts if _inside(it, "pyvenv.cfg", "conda-meta") and not within(it, top)]
    tools = search(top, tuple(workspace.worktrees), path, tuple(venvs), tuple(_expand(known.never, variables)))
    listed = [it for it in _listed(groups, variables) if tools.may_show(it.path)]
    tools.add_interpreters([it.path for it in listed if it.kind == "packages"])

    dependencies, built, files = _ignored(workspace, selection, tools.path)
    # Build output holds excluded files in another form, and in a sealed copy it holds the later code.
    warm = not (selection.sealed or selection.exclude)
    built = built if warm else []

    secret = _secret_files(tools, listed, [top / it for it in files], [top / it for it in built])
    env = _passed_on(groups, variables, [it for it in tools.installations if os.path.isdir(f"{it}/conda-meta")])
    secret_names = [name for name, value in env.items() if _IN_SETTINGS.search(f"{name}={value}")]
    shown = [*(Shown(path=it) for it in tools.found), *(it for it in listed if it.path not in secret)]
    withheld = [*secret, *tools.never, *tools.in_installations(known.installation_never)]

    # A check must run the copy's code, so the project's other copies are withheld too.
    prefixes = [os.path.dirname(it) for it in tools.path]
    reachable = [*(it.path for it in shown if it.kind != "caches"), *(str(top / it) for it in dependencies)]
    environments = [*map(str, venvs), *prefixes, variables["PYTHONUSERBASE"]]
    own = project.own_code(workspace, environments, reachable, sealed=selection.sealed)
    installs = _expand([it for group in groups for it in group.installs], variables)
    installs += [f"{it}/lib/node_modules" for it in prefixes]
    if selection.sealed:
        withheld += [*(it.path for it in shown if it.kind == "caches"), *project.releases(workspace, reachable)]
        shown = [it for it in shown if it.kind != "caches"]
        installs += [it for it in tools.path if not within(it, top, *tools.installations)]
    withheld += [*own.installed, *project.installed_programs(workspace, installs, known.managed)]

    found = Environment(
        top=str(top),
        home=str(Path.home()),
        path=tuple(it for it in tools.path if within(it, top, *SYSTEM, *tools.found)),
        venv=str(venv) if venv else None,
        shown=tuple(shown),
        dependencies=tuple(dependencies),
        built=tuple(built),
        files=tuple(files),
        warm=warm,
        withheld=tuple(dict.fromkeys(withheld)),
        credentials=(*secret, *(f"${name}" for name in secret_names)),
        env={name: value for name, value in env.items() if name not in secret_names},
        locations={it: variables[it] for it in known.defaults if it in own_variables and not it.startswith("XDG_")},
        offline={name: value for group in groups for name, value in group.offline.items()},
        written={Template(file).substitute(variables): text for it in groups for file, text in it.written.items()},
        own=own,
        install=selection.install,
    )
    is_online = selection.install and not selection.sealed
    return found.model_copy(update={"registries": tuple(registries(found, workspace.files))}) if is_online else found


class _Tools:
    """Collects the folders on PATH, what their links and interpreters lead to, and the libraries beside them."""

    def __init__(
        self, top: Path, worktrees: Sequence[Path], given: Sequence[str], venvs: Sequence[Path], never: Sequence[str]
    ) -> None:
        self._top, self._worktrees, self.never, self._search_path = top, worktrees, never, ""
        self._private = [os.path.realpath(it) for it in (Path.home(), top, paths.config_file())]
        self._shared = {os.path.realpath(os.path.expanduser(it)) for it in (*_SHARED, paths.data_folder())}
        self._seen: set[Path] = set()
        self.found: dict[str, None] = {}
        self.installations: list[str] = []
        self.loose: list[Path] = []  # the folders of PATH into which the user may have put anything
        self.path = self._search(given)
        for venv in venvs:
            self._add_installation(venv)

    def _search(self, given: Iterable[str]) -> list[str]:
        """Search these folders of PATH. Returns them, with the real folders behind any version manager's shims."""
        top = self._top
        path = list(dict.fromkeys(os.path.normpath(top / each) for each in given if each))
        # The repository's own folders come with the copy, and must not be able to ask for more.
        outside = [it for it in path if not within(it, top, *self.never) and os.path.isdir(it)]
        self._search_path = os.pathsep.join(outside)
        for name in lists().managed:
            real = installation.which(name, self._search_path, top)
            if real and str(real.parent) not in path:
                shims = next(it for it in outside if os.path.exists(f"{it}/{name}"))
                path.insert(path.index(shims), str(real.parent))
                outside.append(str(real.parent))
        for folder in map(Path, outside):
            self._add(folder)
            self._add_beside(folder)
            if within(folder, *self.found) and not within(folder, *self.installations):
                self.loose.append(folder)
            packaged = within(folder, *SYSTEM, *self.installations) and folder != Path("/usr/local/bin")
            for file in _inside(folder, "*"):
                if not packaged or self._leads_out(file):
                    self._add_program(Path(file))
        return path

    def _leads_out(self, file: str) -> bool:
        """Whether it is a link that leaves what is shown. Most links only give another name in the same folder."""
        is_far = os.path.islink(file) and "/" in os.readlink(file)
        return is_far and not within(os.path.realpath(file), *SYSTEM, *self.installations)

    def _add_installation(self, prefix: Path) -> None:
        if str(prefix) not in self.installations:
            self.installations.append(str(prefix))
            self._add(prefix)
            self._add_program(prefix / "bin/python")

    def add_interpreters(self, folders: Sequence[str]) -> None:
        """A virtual environment in one of these folders, such as Poetry's, may use a Python that isn't on PATH."""
        links = (link for folder in folders for link in Path(folder).glob("*/bin/python"))
        for python in {next((it for it in _names_of(link) if not within(it, *folders)), None) for link in links}:
            if python:
                self._add_program(python)

    def in_installations(self, patterns: Sequence[str]) -> list[str]:
        return [file for it in self.installations for file in _inside(it, *patterns)]

    def may_show(self, path: str | Path) -> bool:
        """False for a folder that holds more than a tool's files, and for the source files of any checkout."""
        real, top = os.path.realpath(path), self._top
        if real in self._shared or any(within(own, real) for own in self._private):
            return False
        is_source = within(real, *self._worktrees) and "/node_modules/" not in f"{real}/"
        if is_source and not within(real, *map(os.path.realpath, self.installations)):
            return False
        return not within(real, top, "/proc", "/dev", paths.data_folder() / "runs", *self.never)

    def _add(self, path: Path) -> None:
        if not within(path, *SYSTEM, *self.found) and os.path.exists(path) and self.may_show(path):
            self.found[str(path)] = None

    def _add_beside(self, folder: Path) -> None:
        if folder.name not in ("bin", "sbin") or folder in self._seen or within(folder, *SYSTEM, *self.installations):
            return
        self._seen.add(folder)
        prefix = folder.parent
        if not os.path.exists(prefix / ".git") and any(os.path.exists(prefix / it) for it in lists().installations):
            self._add_installation(prefix)
        own = [] if prefix in (Path.home(), Path.home() / ".local") else [folder.name, "pyvenv.cfg"]
        for name in (*own, "lib", "lib64", "libexec", "include", "share"):
            self._add(prefix / name)

    def _add_program(self, file: Path) -> None:
        if not (os.path.isfile(file) and os.access(file, os.X_OK)):
            return
        with suppress(installation.Missing, OSError):
            program = installation.program(file, self._search_path)
            for name in (*_names_of(file), *_names_of(Path(program.argv[0]))):
                self._add_beside(name.parent)
                self._add(name)
            for mount in program.access.mounts:
                self._add(mount)


_searched_once = functools.cache(_Tools)


def _inside(folder: str | Path, *patterns: str) -> list[str]:
    """The paths in a folder that match, hidden ones too. Whatever can't be read is passed over."""
    return [f"{folder}/{name}" for it in patterns for name in glob.glob(it, root_dir=folder, include_hidden=True)]


def _names_of(file: Path) -> list[Path]:
    """The file under each of the names that its links lead through."""
    names = [file]
    while os.path.islink(names[-1]) and os.path.exists(names[-1]):
        names.append(Path(os.path.normpath(names[-1].parent.resolve() / names[-1].readlink())))
    return names


def _groups(files: Iterable[str]) -> list[_Group]:
    names = set(map(os.path.basename, files))
    return [it for it in lists().groups if not it.projects or any(fnmatch.filter(names, p) for p in it.projects)]


def _choose(venvs: list[Path], top: Path, variables: Mapping[str, str]) -> Path | None:
    """Prefer an active environment in the checkout, then one at its top, and then an active one elsewhere."""
    venvs = sorted(venvs, key=lambda venv: (len(venv.parts), venv.name != ".venv"))
    at_top = [venv for venv in venvs if venv.parent == top]
    active = Path(variables.get("VIRTUAL_ENV") or top).absolute()
    if os.path.isfile(active / "pyvenv.cfg") and not top.is_relative_to(active.resolve()):
        return active if active in venvs or not at_top else at_top[0]
    return next(iter(at_top if variables.get("CONDA_DEFAULT_ENV", "base") != "base" else venvs), None)


def _ignored(workspace: Workspace, selection: Selection, path: Sequence[str]) -> list[list[str]]:
    """Pick the ignored paths that are dependencies, those that are build output, and the files that tools need."""
    top, known = workspace.top, lists()
    # A link could lead anywhere, and the repository may have made it.
    ignored = [it for it in workspace.ignored if not os.path.islink(top / it)]
    on_path = [place for place in (os.path.relpath(it, top) for it in path) if within(place, *ignored)]
    environments = [os.path.dirname(it) for it in on_path if os.path.isfile(top / it / "../pyvenv.cfg")]
    marked = [it for it in ignored if it[-1] == "/" and any(os.path.exists(top / it / m) for m in known.built_markers)]
    kinds = (
        [*workspace.environments, *environments, *_named(known.dependencies, ignored)],
        [*_named(known.built, ignored), *marked, *(it for it in on_path if os.path.isdir(top / it))],
        _named(known.files, ignored),
    )
    is_excluded, taken, found = matcher(selection.exclude), set[str](), []
    for kind in kinds:
        found.append(chosen := list[str]())
        for place in sorted(it.rstrip("/") for it in kind if not is_excluded(it)):
            is_new = taken.isdisjoint(map(str, (place, *Path(place).parents)))
            if is_new and not os.path.lexists(workspace.copy / place):
                taken.add(place)
                chosen.append(place)
    return found


def _named(patterns: Sequence[str], ignored: Sequence[str]) -> list[str]:
    """Unlike in .gitignore, a folder's pattern doesn't match what is inside a folder of that name."""
    names = "|".join(re.escape(pattern).replace(r"\*", "[^/]*") for pattern in patterns)
    return list(filter(re.compile(f"(^|/)({names})$").search, ignored))


def _own_variables(top: Path) -> dict[str, str]:
    """The user's variables. A path that leads into the checkout through a link is spelled as the checkout's own."""

    def respelled(part: str) -> str:
        is_detour = os.path.isabs(part) and not within(part, top) and within(os.path.realpath(part), top)
        return os.path.realpath(part) if is_detour else part

    given = {name: ":".join(map(respelled, value.split(":"))) for name, value in os.environ.items() if value}
    saved = _expand(lists().saved_variables, _with_defaults(given))
    return dict(line.split("=", 1) for file in saved for line in project.lines(file) if "=" in line) | given


def _with_defaults(given: Mapping[str, str]) -> dict[str, str]:
    variables = dict(given)
    for name, folder in lists().defaults.items():
        listed = variables.get(name) or os.path.expanduser(Template(folder).substitute(variables))
        variables[name] = listed.split(os.pathsep)[0]
    return variables


def _expand(patterns: Iterable[str], variables: Mapping[str, str]) -> list[str]:
    """The existing paths that the patterns stand for."""
    found = []
    for template in (Template(re.sub("^~", "$HOME", pattern)) for pattern in patterns):
        given = {**variables, "HOME": str(Path.home())}
        values = {name: glob.escape(given.get(name, "")) for name in template.get_identifiers()}
        if all(map(os.path.isabs, values.values())):
            found += sorted(map(os.path.normpath, glob.glob(template.substitute(values))))
    return found


def _listed(groups: Sequence[_Group], variables: Mapping[str, str]) -> Iterator[Shown]:
    defaults, home = _with_defaults({}), Path.home()
    for kind in ("tools", "packages", "caches", "settings"):
        for pattern in (pattern for group in groups for pattern in getattr(group, kind)):
            name = next(iter(Template(pattern).get_identifiers()), "")
            for path in _expand([pattern], variables):
                usual = Path(defaults[name], os.path.relpath(path, variables[name])) if name in defaults else Path(path)
                yield Shown(path=path, kind=kind, usual=str(usual.relative_to(home)) if within(usual, home) else None)


def _passed_on(groups: Sequence[_Group], variables: Mapping[str, str], conda: Sequence[str]) -> dict[str, str]:
    """The listed variables, and any that a conda environment has set to one of its own paths."""
    names = [name for group in groups for pattern in group.variables for name in fnmatch.filter(variables, pattern)]
    names += [name for name, value in os.environ.items() if any(prefix in value for prefix in conda)]
    unwanted = ("PATH", "_", "PS1", "PWD", "OLDPWD", "SHELL", "VIRTUAL_ENV")
    fixed = {name: value for group in groups for name, value in group.set.items()}
    return {name: variables[name] for name in names if name not in unwanted and name in variables} | fixed


def _secret_files(tools: _Tools, listed: Sequence[Shown], needed: Sequence[Path], built: Sequence[Path]) -> list[str]:
    """The files that seem to hold a credential. `needed` and `built` are ignored paths of the checkout."""
    settings = [it.path for it in listed if it.kind == "settings"]
    settings += tools.in_installations(lists().installation_settings)
    settings += [f"{it}/.git/config" for it in tools.found]
    settings += [file for it in needed for file in (str(it), *_inside(it, "*"))]
    scripts = [file for it in tools.loose for file in _small(_inside(it, "*"))]
    # A build may have copied a `.env` into its output.
    others = [file for it in (*tools.loose, *built) for file in _small(_inside(it, "*", "*/*", "*/*/.*"))]
    finder = credentials.Finder()
    secret = [file for file in settings if any(map(_IN_SETTINGS.search, project.lines(file)))]
    secret += [file for file in scripts if any(map(_IN_SCRIPTS.search, project.lines(file)))]
    secret += [file for file in others if finder.is_credential(Path(file))]
    return list(dict.fromkeys(secret))


def _small(files: Iterable[str]) -> Iterator[str]:
    for file in files:
        with suppress(OSError):  # The user may be building or cleaning meanwhile.
            if os.path.isfile(file) and os.path.getsize(file) < _SMALL_BYTES:
                yield file


def registries(found: Environment, files: Iterable[str]) -> list[str]:
    """Ask the package managers for a repository with these files which hosts they download from.

    They are asked in the home folder, so that no setting or program of the repository's can add a host.
    """
    path = [it for it in found.path if not within(it, found.top) or it == f"{found.venv}/bin"]
    quiet = {"npm_config_logs_dir": os.devnull, "npm_config_update_notifier": "false", "COREPACK_ENABLE_NETWORK": "0"}
    env = {**os.environ, **quiet, "PATH": os.pathsep.join(path)}

    def ask(command: str) -> str:
        with suppress(OSError, subprocess.TimeoutExpired):
            done = subprocess.run(
                command, shell=True, cwd=Path.home(), env=env, input=b"", capture_output=True, timeout=30
            )
            return os.fsdecode(done.stdout)
        return ""

    with ThreadPoolExecutor() as threads:
        said = "\n".join(threads.map(ask, [command for group in _groups(files) for command in group.registries]))
    return list(dict.fromkeys(re.findall(r"https?://(?:[^/\s@]*@)?([\w.-]+(?::\d+)?)", said.lower())))


def load(file: Path, copy: Path) -> Environment:
    """Read a stored record. One from an earlier release is made anew, from the version's files in `copy`."""
    data = json.loads(file.read_bytes())
    if "shown" in data:
        return Environment(**data)
    top, python, node = Path(data["top"]), data.get("python"), data.get("node")
    first = data.get("path") or [os.path.dirname(it) for it in (python and f"{python}/bin/", node) if it]
    ignored = [path for toolchain in data.get("toolchains", ()) for path in toolchain["ignored"]]
    return find(Workspace(top, copy, sorted(trees.names(copy)), ignored, data["inside"]), Selection(top), first)


def describe(found: Environment) -> Iterator[str]:
    """Lines for the plan, about what steps get of the user's machine besides the system's folders."""

    def short(path: str) -> str:
        return os.path.relpath(path, found.top) if within(path, found.top) else path.replace(f"{found.home}/", "~/", 1)

    shown = {re.sub("/node_modules/.*", "/node_modules/…", it.path) for it in found.shown}
    shown |= {
        os.path.join(found.top, re.sub(".+/(node_modules|dist)$", r"**/\1", path)) for path in found.ignored_paths
    }
    folders: dict[str, list[str]] = {}
    for path in sorted(it for it in shown if shown.isdisjoint(map(str, Path(it).parents)) and not within(it, *SYSTEM)):
        folders.setdefault(os.path.dirname(short(path)), []).append(os.path.basename(path))
    groups = (
        os.path.join(folder, "{" + ",".join(names) + "}" if folder and names[1:] else ", ".join(names))
        for folder, names in folders.items()
    )
    if folders:
        yield f"shown, but never changed: {', '.join(groups)}"
    if found.credentials:
        yield f"not shown, since it seems to hold a credential: {', '.join(map(short, found.credentials))}"
    if found.install:
        yield f"each step runs the install command, and may reach: {', '.join(found.registries) or 'no registry'}"
