"""The check's first run, on the untouched code. It is free, and tells a failing test from a check that can't work."""

import os
import re
import shlex
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path

from agentteam import inputs
from agentteam.core import paths
from agentteam.core.errors import UsageError
from agentteam.core.model import InboxFile, InputVersion, Step, WorkingCopy
from agentteam.core.text import one_line, printable
from agentteam.execution.attempt import OUTPUT_FILE, Assignment
from agentteam.execution.executor import Executor
from agentteam.inputs.git import checkouts, repositories
from agentteam.inputs.git.checkouts import Checkout
from agentteam.inputs.git.snapshots import listed
from agentteam.inputs.toolchains.finding import holds_credential, lines, within
from agentteam.store.reader import SCRATCH
from agentteam.store.records import Row

# MERGED: Reading a failed check's output for things that the user's machine has and the sandbox lacks.


SCRATCH_NAME = "precheck"
MOST_LINES, MOST_FILES, MOST_BYTES = 200, 5000, 200_000_000
_OWN_FOLDER = re.compile(rf"(?:/agent|.*/{SCRATCH_NAME})/(work|home)/(.*)")
_MISSING = re.compile(
    r"not found|no such file|no module named|no matching files|(does not|doesn't) exist|ENOENT|EACCES|permission denied"
    r"|read-only file system|(cannot|can't|could not|couldn't|failed to|unable to) "
    r"(find|import|open|read|load|resolve|spawn|access)",
    re.IGNORECASE,
)
_DENIED = re.compile(r"permission denied|EACCES|read-only file system|EROFS", re.IGNORECASE)
_UNSET = re.compile(r"KeyError|not set|unset|unbound|undefined|missing|required|NotPresent|not defined", re.IGNORECASE)
_PROGRAM = re.compile(
    r"(?:^|: )\W?(?P<shell>[\w.+-]+)\W?: (?:(?:command )?not found|No such file or directory|Permission denied)"
    r"""|(?:Failed to spawn: `|exec: "|ommand not found: |spawn(?:Sync)? |(?:directory|denied): ')"""
    r"(?P<other>[\w.+-]+)(?![\w/.])"
)
_NAME = re.compile(r"""['"`]([^'"`\n]+)['"`]|([\w@~+.-]*[/.][\w@~+./-]*\w)""")
_NO_NETWORK = re.compile(
    r"failure in name resolution|could not resolve host|name or service not known|nodename nor servname|EAI_AGAIN"
    r"|network is unreachable|ENETUNREACH|dial tcp: lookup|Tunnel connection failed: 403",
    re.IGNORECASE,
)
_NOT_DOWNLOADED = re.compile(
    r"GOPROXY=off|using offline mode|--offline was specified|ENOTCACHED|network (connectivity is|was|access) disabled"
    r"|toolchain .* is not installed|(read-only file system|permission denied).*/\.git/caches/",
    re.IGNORECASE,
)
_PRIVATE = re.compile(r"(^|/)\.|secret|credential|token|\.(env|pem|key|p12|pfx|log)$", re.IGNORECASE)
_BUBBLEWRAP = "Under bubblewrap it would work."
_INSTALL = "If it is spelled right, install it or activate its environment."
_NOT_THE_COPY = (
    "Python didn't find the copy's code, and the installed project is hidden. "
    "Have the check keep $PYTHONPATH, and build whatever the project compiles."
)


@dataclass(frozen=True)
class Suspect:
    advice: str
    test: str = ""  # a command that succeeds in the sandbox if this isn't the cause; empty if it surely is
    file: str = ""  # or an ignored file: it is the cause if, with it, the output no longer names it


class Diagnosis:
    def __init__(self, copy: Path, sandbox: str) -> None:
        self._copy, self._sandbox = copy, sandbox
        self._lent = repositories.environments_of(copy)
        self.top = Path(self._lent.top)

    def risk(self) -> str | None:
        """Why a check could pass on other code than the copy's."""
        own = self._lent.own
        if self._sandbox == "none" and own.installed and not own.roots:
            return (
                f"The project is installed at {own.installed[0]}, which only a sandbox can hide. "
                "Uninstall it there, or leave out --sandbox none."
            )
        return None

    def suspects(self, code: int, output: str) -> list[Suspect]:
        """The likeliest first."""
        every = list(dict.fromkeys(line[:1000] for line in output.splitlines()))
        missing = list(filter(_MISSING.search, every))[-MOST_LINES:]
        found = [
            *(suspect for line in missing for suspect in self._files(line)),
            *(suspect for line in missing for suspect in self._programs(line, code)),
            *(suspect for line in missing for suspect in self._modules(line)),
            *(suspect for line in filter(_UNSET.search, every) for suspect in self._variables(line)),
            *(suspect for line in every for suspect in self._others(line)),
        ]
        return list(dict.fromkeys(found))

    def generated(self, first: Sequence[str]) -> list[str]:
        """The ignored files that a build may have made, as many as are quick to copy."""
        chosen, size = [], 0
        harmless = (path for path in dict.fromkeys([*first, *self._ignored]) if not _PRIVATE.search(path))
        for path in islice(harmless, MOST_FILES):
            file = self.top / path
            if file.is_file() and not file.is_symlink() and size + file.stat().st_size < MOST_BYTES:
                size += file.stat().st_size
                chosen += [] if holds_credential(file) else [path]
        return chosen

    def include(self, files: Sequence[str]) -> str:
        entries = list(dict.fromkeys(self._ignored[file] for file in files))
        flags = " ".join(f"--include {shlex.quote(one_line(entry))}" for entry in entries[:5])
        return (
            f"The copy lacks {listed(entries)}, which git ignores. Have the check build it, or add {flags}, or "
            f"`include: [{listed(entries)}]` in .agentteam.yaml. Agents can read what is included, and can't change it."
        )

    @cached_property
    def _ignored(self) -> dict[str, str]:
        """The user's ignored files that the copy lacks, each with the uppermost ignored path that holds it."""
        found: dict[str, str] = {}
        for entry in sorted(Checkout(self.top).ignored(), key=lambda entry: entry.count("/")):
            if within(entry.rstrip("/"), self._lent.lent) or within(self.top / entry, [paths.data_folder()]):
                continue
            files = islice(_walk(self.top, entry), MOST_FILES) if entry.endswith("/") else [entry]
            found |= {path: entry for path in files if not (checkouts.is_litter(path) or (self._copy / path).exists())}
        return {path: entry for path, entry in found.items() if not within(path, self._lent.lent)}

    @cached_property
    def _by_ending(self) -> dict[str, str]:
        """Each way in which a message may name one of those."""
        found: dict[str, str] = {}
        for path in self._ignored:
            folder, name = os.path.split(path)
            stem = os.path.join(folder, name.partition(".")[0] or name)
            as_module = [stem, *([folder] if name.startswith(("index.", "__init__.")) else [])]
            for form in (path, *([] if _PRIVATE.search(path) else as_module)):
                parts = form.split("/")
                found |= {"/".join(parts[start:]): path for start in range(len(parts))}
        return found

    def _lacks(self, file: str) -> Suspect:
        is_private = _PRIVATE.search(file) or holds_credential(self.top / file)
        return Suspect(self.include([file]), file="" if is_private else file)

    def _files(self, line: str) -> Iterator[Suspect]:
        line = re.sub(r"name '(\w+)' from [^']*'([\w.]+)'", r"'\2.\1'", line)  # Python's `from package import module`
        for name in dict.fromkeys(quoted or bare for quoted, bare in _NAME.findall(line)):
            name = name.removeprefix("file://")
            own = _OWN_FOLDER.fullmatch(name)
            if own and own[1] == "home":
                yield from _in_home(own[2])
            elif own:
                first, _, rest = own[2].partition("/")
                yield from self._in_copy(rest) if first == self._copy.name else self._beside(f"../{own[2]}")
            elif name.startswith("/"):
                yield from self._elsewhere(os.path.normpath(name), denied=bool(_DENIED.search(line)))
            else:
                yield from self._relative(name)

    def _relative(self, name: str) -> Iterator[Suspect]:
        """A module, or a path from a folder that the message doesn't name."""
        ending = re.sub(r"^(\.+/)+", "", name)
        file = self._by_ending.get(ending) or self._by_ending.get(name.replace(".", "/"))
        if file and not os.path.exists(self._copy / ending):
            yield self._lacks(file)
        elif name.startswith("../"):
            yield from self._beside(name)

    def _in_copy(self, path: str) -> Iterator[Suspect]:
        real = os.path.relpath(os.path.realpath(self.top / path), self.top)  # through a workspace's links
        if (file := self._by_ending.get(real)) and file.startswith(real):
            yield self._lacks(file)
        elif os.path.isfile(self.top / real) and not within(real, self._lent.lent):
            yield Suspect(f"The copy lacks {real}. See whether it is excluded, or too large.", _readable(path))

    def _beside(self, path: str) -> Iterator[Suspect]:
        whole = os.path.normpath(self.top / path)
        if os.path.exists(whole) and not (within(whole, [self.top]) or within(self.top, [whole])):
            yield Suspect(f"It needs {whole}, outside the repository. Have it name the whole path. {_mount(whole)}")

    def _elsewhere(self, path: str, *, denied: bool) -> Iterator[Suspect]:
        if within(path, self._lent.own.installed):
            yield Suspect(_NOT_THE_COPY)
        elif any(path in toolchain.credentials for toolchain in self._lent.toolchains):
            yield Suspect(f"{path} is not shown, since it seems to hold a credential. Move that to another file.")
        elif within(path, [self.top]) and os.path.exists(path):
            yield from self._in_copy(os.path.relpath(path, self.top))
            yield Suspect(f"It uses {path}, and not the copy. Have it name a relative path.", _readable(path))
        elif within(path, ["/proc", "/dev", "/sys"]):
            return
        elif os.path.isfile(path) or os.path.isdir(path):
            yield Suspect(f"The sandbox doesn't show {path}. {_mount(path)}", _readable(path))
        elif denied and within(path, [mount for toolchain in self._lent.toolchains for mount in toolchain.mounts]):
            yield Suspect(f"It writes to {path}, which is read-only in a step. Leave any installing out of it.")
        elif denied and within(path, ["/tmp"]):
            yield Suspect(f"Temporary files must go in $TMPDIR. {_BUBBLEWRAP}", _readable("/tmp"))

    def _programs(self, line: str, code: int) -> Iterator[Suspect]:
        for match in _PROGRAM.finditer(line):
            name = match["shell"] or match["other"]
            test, found = f': < "$(command -v {shlex.quote(name)})"', shutil.which(name)
            if any(found in toolchain.own_programs for toolchain in self._lent.toolchains):
                yield Suspect(f"{found} is an older build of this project. Have the check build and run its own.", test)
            elif found:
                profile = paths.config_file().parent / "sandbox/default.yaml"
                fix = f"    path: [{os.path.dirname(found)}]\n    read: [{found}]"
                yield Suspect(f"The sandbox doesn't show {found}. In {profile}, write:\n{fix}", test)
            elif code == 127 or re.search(r"command\.sh: .*not found|^make(\[\d+\])?: \w|Failed to spawn", line):
                yield Suspect(f"There is no program '{name}' on your PATH or in the project. {_INSTALL}", test)

    def _modules(self, line: str) -> Iterator[Suspect]:
        if not (match := re.search(r"No module named ('?)([\w.]+)", line)):
            return
        (first, *rest), own = match[2].split("."), self._lent.own
        if first in own.modules and not rest:
            yield Suspect(_NOT_THE_COPY)
        elif first in own.modules:
            for built in (file for package in own.installed for file in Path(package).glob("/".join(rest) + ".*")):
                yield Suspect(f"{built} was made when the project was installed. Have the check build it in the copy.")
        elif not match[1] and not (self._copy / first).exists():  # `python -m`
            yield Suspect(f"Python has no module '{first}'. {_INSTALL}")

    def _variables(self, line: str) -> Iterator[Suspect]:
        dotenv = "\n".join(lines(self.top / ".env")) if ".env" in self._ignored else ""
        for name in re.findall(r"\b[A-Z][A-Z\d_]{2,}\b", line):
            if os.environ.get(name):
                fix = _configure(f"env: [{name}]")
                yield Suspect(f"A step doesn't get ${name}. Unless it is a secret, {fix}", f'test "${name}"')
            elif re.search(rf"(?m)^(export )?{name} *=", dotenv):
                advice = f"${name} is set in .env, which stays out of the copy. Have the check set a harmless value."
                yield Suspect(advice, f'test "${name}"')

    def _others(self, line: str) -> Iterator[Suspect]:
        if re.search(r"command\.sh: .*(syntax error|unexpected EOF)", line, re.IGNORECASE):
            yield Suspect("The shell can't read it. Mend its quotes and brackets.")
        if _NOT_DOWNLOADED.search(line):
            yield Suspect("It needs a download. Run it once in your own shell, and leave any installing out of it.")
        if _NO_NETWORK.search(line):
            yield Suspect(f"It needs the network. Leave those tests out, or {_configure('hosts: [THE.HOST]')}")
        if "SemLock" in line and self._sandbox == "landlock":
            yield Suspect(f"Under Landlock, Python's multiprocessing can't use /dev/shm. {_BUBBLEWRAP}")
        port = re.search(r"(?:localhost|127\.0\.0\.1|::1)\D{1,12}(\d{2,5})", line)
        if port and "refused" in line.lower() and _is_listening(int(port[1])):
            fix = _configure(f"hosts: ['localhost:{port[1]}']")
            yield Suspect(f"It needs your server on port {port[1]}. To allow that, {fix}")


def _in_home(path: str) -> Iterator[Suspect]:
    if os.path.isfile(Path.home() / path):
        advice = f"A step has a home of its own, without ~/{path}. Have the check name the whole path."
        yield Suspect(f"{advice} {_mount(f'~/{path}')}")


def _readable(path: str) -> str:
    """Under Landlock, `test -r` says yes to what can't be opened."""
    return f": < {shlex.quote(path)}"


def _configure(setting: str) -> str:
    return f"write in {paths.config_file()}:\n    sandbox: {{{setting}}}"


def _mount(path: str) -> str:
    return f"If agents may read it, {_configure(f'mounts: [{path}]')}"


def _walk(top: Path, entry: str) -> Iterator[str]:
    for folder, inner, files in os.walk(top / entry):
        is_environment = "pyvenv.cfg" in files or "conda-meta" in inner or ".git" in (*inner, *files)
        inner[:] = [name for name in inner if not (is_environment or checkouts.is_litter(name))]
        yield from (os.path.relpath(f"{folder}/{name}", top) for name in files if not is_environment)


def _is_listening(port: int) -> bool:
    import psutil

    with suppress(psutil.AccessDenied):  # as on macOS
        return any(it.status == "LISTEN" and it.laddr and it.laddr.port == port for it in psutil.net_connections("tcp"))
    return False


# MERGED: The check's first run, on the untouched code. It is free, and tells a failing test from a check that
# MERGED: can't work.


INPUT = "precheck"
SHOWN_LINES, PLANNER_LINES = 15, 200
_COLOURS = re.compile(r"\x1b\[[\d;]*[A-Za-z]")


async def run(check: str, executor: Executor, sandbox: str, root: Path, row: Row) -> tuple[str, Row]:
    """Gives words for the plan, and the row with the outcome as an input.

    Raises UsageError if no edit could make the check pass, or if its passing would prove nothing.
    """
    repository = next(version for version in row.inputs.values() if version.kind == "git")
    copies, diagnosis = _Copies(executor, root, repository), Diagnosis(root / repository.path, sandbox)
    if risk := diagnosis.risk():
        raise UsageError(f"The check might not run the edited code. {risk}")
    code, output = await copies.execute(check)
    shown = _last_lines(output, SHOWN_LINES, "    ")
    if code and (cause := await _cause(check, code, output, copies, diagnosis)):
        raise UsageError(
            f"The check can't work in the sandbox.{shown}\n{cause}\n"
            "Nothing was spent. `agentteam shell` shows what a check sees, and --no-precheck goes ahead regardless."
        )
    verdict = f"{'passes' if code == 0 else 'fails'} on the untouched code"
    told = f"The check {verdict}.\n{'' if code == 0 else _last_lines(output, PLANNER_LINES)}"
    row = row.model_copy(update={"inputs": {**row.inputs, INPUT: inputs.text(INPUT, told)}})
    return f"check: {verdict}{'' if code == 0 else shown}", row


@dataclass(frozen=True)
class _Copies:
    executor: Executor
    root: Path
    repository: InputVersion

    async def execute(self, command: str, more: Sequence[str] = (), top: Path = Path()) -> tuple[int | None, str]:
        """In a new copy, with `more` of the files under `top`. Gives the exit status, if any, and the output."""
        step = Step(
            member=None,
            prompt=f"cp -R ../inbox/more/. .\n{command}" if more else command,
            items=tuple(InboxFile(path=f"more/{path}", source=str(top / path)) for path in more),
            works_on=WorkingCopy(version=self.repository, keep=False),
        )
        try:
            stored, scratch = f"{SCRATCH}/output", f"{SCRATCH}/{SCRATCH_NAME}"
            result = await self.executor.attempt(Assignment(step, self.root, stored, scratch))
            if result.failure and result.failure.kind in ("timeout", "silence"):  # a hang may be the task
                return None, result.failure.message
            if result.failure:
                raise UsageError(f"The check can't finish. {result.failure.message} Nothing was spent.")
            output = (self.root / result.files[OUTPUT_FILE]).read_text("utf-8", "replace") if result.files else ""
            return 0 if result.fields["passed"] else result.exit_code or 1, _COLOURS.sub("", output)
        finally:
            inputs.remove(self.root / SCRATCH)


async def _cause(check: str, code: int, output: str, copies: _Copies, diagnosis: Diagnosis) -> str | None:
    suspects, lacking = diagnosis.suspects(code, output), []
    if tests := [f"({it.test}) >/dev/null 2>&1 || echo {at}" for at, it in enumerate(suspects) if it.test]:
        lacking = (await copies.execute("\n".join(tests)))[1].split()
    named = [it.file for it in suspects if it.file]
    sure = (it for at, it in enumerate(suspects) if not it.file and (not it.test or str(at) in lacking))
    advice = next((it.advice for it in sure), None)
    if (advice and not named) or not (files := diagnosis.generated(named)):
        return advice
    # A word can match a file's name by chance, and a compiler doesn't name the generated file that it misses.
    again, output = await copies.execute(check, files, diagnosis.top)
    still = {it.file for it in diagnosis.suspects(again, output)} if again else set()
    if helped := [file for file in named if file in files and file not in still]:
        return diagnosis.include(helped)
    return diagnosis.include(files) if again == 0 else advice


def _last_lines(output: str, count: int, indent: str = "") -> str:
    return "".join(f"\n{indent}{printable(line[:300])}" for line in output.rstrip().splitlines()[-count:])
