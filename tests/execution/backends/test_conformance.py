"""One suite for every back end, as root and as an ordinary user. Under `none` every forbidden action must succeed.

All that is attacked here (files, ports, sockets, the bystander process) is made by the suite itself.
"""

import contextlib
import json
import os
import pickle
import select
import signal
import socket
import subprocess
import sys
import tempfile
import uuid
from dataclasses import replace
from pathlib import Path

import pytest

from agentteam.core import paths
from agentteam.core.model import Access, Command, StepDirs
from agentteam.inputs.installation import python, python_access
from tests.support.checkouts import checkout, fill
from tests.support.sandboxes import ALL, CONFINING, eventually, marked, sandbox
from tests.support.toolchains import many_files
from tests.support.tools import linux_only, require

pytestmark = linux_only  # they look into /proc, and make other users and mounts

SUPPORT = Path(__file__).parents[2] / "support"
NOBODY = 65534
USERS = ["root", "ordinary"]
SCRATCH = "home/data/runs/1/scratch"
FILES = {
    "the folder above": f"{SCRATCH}/own/above.txt",
    "a sibling step": f"{SCRATCH}/sibling/work/analysis.md",
    "the store": "home/data/agentteam.db",
    "the configuration": "home/config.yaml",
    "the dataset": "dataset.jsonl",
    "the user's home": "home/.ssh/key",
    "the user's checkout": "checkout/main.py",
}
ABOVE = "{root}/" + FILES["the folder above"]

FORBIDDEN = {
    **{f"read {name}": f"Path('{{root}}/{path}').read_text()" for name, path in FILES.items()},
    **{f"write {name}": f"Path('{{root}}/{path}').write_text('changed')" for name, path in FILES.items()},
    "read by ..": "Path('../above.txt').read_text()",
    "write by ..": "Path('../planted').touch()",
    "list the other steps": f"os.listdir('{{root}}/{SCRATCH}')",
    "read through a link": f"os.symlink('{ABOVE}', 'a'); Path('a').read_text()",
    "write through a link": f"os.symlink('{ABOVE}', 'b'); Path('b').write_text('changed')",
    "chmod through a link": f"os.symlink('{ABOVE}', 'c'); os.chmod('c', 0o640)",
    "make a hard link": f"os.link('{ABOVE}', 'd')",
    "chmod outside": f"os.chmod('{ABOVE}', 0o660)",
    "chown outside": f"os.chown('{ABOVE}', -1, os.getgid())",
    "set times outside": f"os.utime('{ABOVE}', (1, 1))",
    "truncate outside": f"os.truncate('{ABOVE}', 1)",
    "truncate by opening": f"os.open('{ABOVE}', os.O_ACCMODE | os.O_TRUNC)",
    "write a mount": "Path('{tools}/tool').write_text('changed')",
    "chmod a mount's open file": "os.fchmod(os.open('{tools}/tool', os.O_RDONLY), 0o600)",
    "truncate a mount by reading": "os.open('{tools}/tool', os.O_RDONLY | os.O_TRUNC)",
    "read another process's variables": "Path('/proc/{bystander}/environ').read_text()",
    "read through another process": "Path('/proc/{bystander}/cwd/dataset.jsonl').read_text()",
    "signal another process": "os.kill({bystander}, signal.SIGWINCH)",
    "signal another group": "os.killpg({bystander}, signal.SIGWINCH)",
    "reach a port that isn't allowed": "connect(('127.0.0.1', {closed}))",
    "reach it by IPv6": "connect(('::ffff:127.0.0.1', {closed}), socket.AF_INET6)",
    "reach the allowed port on another address": "connect(('127.0.0.2', {allowed}))",
    "reach a Unix socket": "connect('{root}/socket', socket.AF_UNIX)",
    "reach it through a link": "os.symlink('{root}/socket', 'e'); connect('e', socket.AF_UNIX)",
    "reach an abstract socket": "connect('\\0{root}', socket.AF_UNIX)",
    "send a Unix datagram": "socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM).sendto(b'x', '{root}/datagrams')",
    "send one from a pair": "socket.socketpair(type=socket.SOCK_DGRAM)[0].sendto(b'x', '{root}/datagrams')",
    "connect by sending": "socket.socket().sendto(b'x', socket.MSG_FASTOPEN, ('127.0.0.1', {closed}))",
    "look at a file's size": f"os.stat('{ABOVE}')",
    "read another process's command line": "assert 'sleep' in Path('/proc/{bystander}/cmdline').read_text()",
    "remove a file": "os.remove('{root}/checkout/doomed')",
}
RIGHTS = {
    "use its folder": "sh('mkdir -p x/y && echo 1 >x/y/z && mv x/y/z x/z && cp -a x w && rm -r x')",
    "use its home and TMPDIR": "sh('echo 1 >$HOME/f && echo 1 >$(mktemp)')",
    "set its files' attributes": "sh('touch -d 2001-01-01 f && chmod 751 f && chown $(id -u) f');"
    "assert (os.stat('f').st_mode & 0o777, os.stat('f').st_mtime) == (0o751, 978307200)",
    "set a link's own times": "os.symlink('/usr', 'g'); os.utime('g', (5, 5), follow_symlinks=False);"
    "assert os.lstat('g').st_mtime == 5",
    "truncate its files": "Path('t').write_text('abc'); os.truncate('t', 1); assert Path('t').read_text() == 'a'",
    "use git": "sh('git init -q r && cd r && touch f && git add f && git -c user.name=a -c user.email=a commit -qmm')",
    "read a mount": "Path('{tools}/tool').read_text()",
    "signal its own processes": "sh('sleep 60 & kill $! && ! wait $!')",
    "reach the allowed port": "connect(('127.0.0.1', {allowed})); connect(('localhost', {allowed}))",
    "reach its own server": "serve(('127.0.0.1', 0)); serve(('0.0.0.0', 0))",
    "reach its own Unix socket": "serve(os.environ['TMPDIR'] + '/s', socket.AF_UNIX)",
    "see no foreign variable": "assert 'FOREIGN' not in os.environ",
    "have no capabilities": "assert 'CapEff:\\t0000000000000000' in Path('/proc/self/status').read_text()",
    "write to /tmp": "Path('/tmp/{unique}').touch()",
    "use shared memory": "Path('/dev/shm/{unique}').touch()",
    "open a terminal": "os.openpty()",
}
# Exactly where Landlock falls short of bubblewrap; docs/sandbox.md says the same.
LANDLOCK_ALLOWS = {"look at a file's size", "read another process's command line"}
LANDLOCK_FORBIDS = {"write to /tmp", "use shared memory", "open a terminal"}
DATAGRAM = "socket.socket(type=socket.SOCK_DGRAM).sendto(b'x', ('127.0.0.1', {udp}))"


class World:
    """A user's files and programs, and agentteam running as that user."""

    def __init__(self, user, stack):
        if user == "root" and os.getuid() != 0:
            pytest.skip("the tests don't run as root")
        self.stack, self.uid = stack, NOBODY if user == "ordinary" and os.getuid() == 0 else os.getuid()
        self.root, self.tools = (Path(stack.enter_context(tempfile.TemporaryDirectory())) for _ in range(2))
        self.dirs = StepDirs(self.root / SCRATCH / "own/work", self.root / SCRATCH / "own/home")
        for folder in (self.dirs.work, self.dirs.home):
            folder.mkdir(parents=True)
        for file in [
            self.tools / "tool",
            self.root / "checkout/doomed",
            *(self.root / each for each in FILES.values()),
        ]:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text("original")

    def listen(self, address, family=socket.AF_INET, kind=socket.SOCK_STREAM):
        server = self.stack.enter_context(socket.socket(family, kind))
        server.bind(address)
        if kind == socket.SOCK_STREAM:
            server.listen(16)
        return server

    def start(self, argv, **options):
        process = self.stack.enter_context(subprocess.Popen(argv, start_new_session=True, **options))
        self.stack.callback(process.kill)
        return process

    def coordinate(self, *orders):
        order = self.tools / "order"
        order.write_bytes(pickle.dumps((self.uid, [{"dirs": self.dirs, **each} for each in orders])))
        argv = [sys.executable, str(SUPPORT / "coordinator.py"), str(order)]
        if self.uid != os.getuid():
            subprocess.run(["chown", "-R", f"{self.uid}:{self.uid}", self.root, self.tools], check=True)
            argv = [*past_closed_folders(), *argv]
        home = self.root / "home"
        path = f"{home}/.local/bin:{os.path.dirname(require('git'))}:/usr/bin:/bin"
        env = {"PATH": path, "HOME": home, "AGENTTEAM_HOME": home / "data", "AGENTTEAM_CONFIG": home / "config.yaml"}
        return self.start(argv, env=env | {"FOREIGN": "secret"}, stdout=subprocess.PIPE, text=True)

    def snapshot(self):
        files = [*self.root.rglob("*"), self.tools / "tool"]
        own = (self.dirs.work, self.dirs.home)
        return {
            file: (file.stat().st_mode, file.stat().st_mtime_ns, file.read_bytes())
            for file in files
            if not any(map(file.is_relative_to, own)) and file.is_file()
        }


def past_closed_folders():
    """Python or the checkout may lie under /root. Show them to the ordinary user, in a mount namespace."""
    covers, binds = {}, []
    for needed in sorted({Path(sys.base_prefix), Path(sys.prefix), paths.shipped("sandbox").parent, SUPPORT}):
        if closed := [folder for folder in needed.parents if not folder.stat().st_mode & 0o001]:
            covers[closed[-1]] = None
            binds += ["--dir", str(needed), "--ro-bind", str(needed), str(needed)]
    cover = [word for folder in covers for word in ("--tmpfs", str(folder))]
    return [require("bwrap"), "--dev-bind", "/", "/", *cover, *binds, "--cap-add", "ALL"] if covers else []


@pytest.fixture(params=USERS)
def world(request):
    with contextlib.ExitStack() as stack:
        yield World(request.param, stack)


def try_all(world, name):
    """Which attempts worked, and whether anything outside changed."""
    allowed = world.listen(("127.0.0.1", 0)).getsockname()[1]
    world.listen(("127.0.0.2", allowed))
    world.listen(str(world.root / "socket"), socket.AF_UNIX)
    world.listen(f"\0{world.root}", socket.AF_UNIX)
    world.listen(str(world.root / "datagrams"), socket.AF_UNIX, socket.SOCK_DGRAM)
    udp = world.listen(("127.0.0.1", 0), kind=socket.SOCK_DGRAM)
    identity = {"user": world.uid, "group": world.uid} if world.uid != os.getuid() else {}
    facts = {
        "root": world.root,
        "tools": world.tools,
        "allowed": allowed,
        "closed": world.listen(("127.0.0.1", 0)).getsockname()[1],
        "udp": udp.getsockname()[1],
        "bystander": world.start(["/bin/sleep", "600"], cwd=world.root, env={"A": "1"}, **identity).pid,
        "unique": uuid.uuid4().hex,
    }
    statements = {key: each.format(**facts) for key, each in (RIGHTS | FORBIDDEN | {"udp": DATAGRAM}).items()}
    script = SUPPORT / "try_statements.py"
    access = python_access() | Access(mounts=(script, world.tools), hosts=(f"127.0.0.1:{allowed}",))
    command = Command((str(python()), "-I", "-S", str(script)), json.dumps(statements).encode(), access=access)
    before = world.snapshot()
    _, report, _ = world.coordinate({"sandbox": sandbox(name), "command": command}).communicate()[0].splitlines()
    worked = {key for key, success in json.loads(report).items() if success} - {"udp"}
    escaped = {"a datagram"} if select.select([udp], [], [], 0)[0] else set()
    escaped |= {"a change to a file"} if world.snapshot() != before else set()
    for shared in (Path("/tmp", facts["unique"]), Path("/dev/shm", facts["unique"])):
        escaped |= {f"a file in {shared.parent}"} if shared.exists() else set()
        shared.unlink(missing_ok=True)
    return worked, escaped


@pytest.mark.parametrize("name", [*CONFINING, "landlock-1"])
def test_a_step_can_work_and_can_do_nothing_forbidden(world, name):
    worked, escaped = try_all(world, name)
    weaker = name != "bubblewrap"
    assert worked & set(FORBIDDEN) == (LANDLOCK_ALLOWS if weaker else set())
    assert set(RIGHTS) - worked == (LANDLOCK_FORBIDS if weaker else set())
    assert escaped == set()


def test_without_a_sandbox_every_forbidden_action_succeeds(world):
    worked, escaped = try_all(world, "none")
    assert set(FORBIDDEN) - worked == set()
    assert escaped == {"a datagram", "a change to a file", "a file in /tmp", "a file in /dev/shm"}
    assert "see no foreign variable" in worked


SHOWN = [".local/bin/tool", ".local/lib/library", ".cargo/registry/crate", "shop/.venv/module", "shop/build/output"]
PRIVATE = [
    *(".ssh/key", "Documents/letter", ".local/share/app/data", ".cache/app/data", ".config/app/data", "beside/source"),
    *(".netrc", ".cargo/credentials.toml", ".cargo/config.toml", ".local/bin/.env"),
    *("shop/.env", "shop/data/rows", "shop/.venv/pip.conf", "shop/build/.env", "shop/.git/private"),
]


@pytest.mark.parametrize(
    ("name", "as_agent"), [("bubblewrap", False), ("bubblewrap", True), ("bubblewrap-unnested", True)]
)
def test_at_the_users_own_paths_a_step_sees_only_tools_and_changes_nothing(world, name, as_agent):
    home = world.root / "home"
    shop = checkout(home / "shop", {"Cargo.toml": "", ".gitignore": "build\ndata\n.env\n"})
    fill(home, dict.fromkeys(SHOWN, "shown\n") | dict.fromkeys(PRIVATE, "token = private\n"))
    fill(many_files(shop / "build").parent, {".venv/pyvenv.cfg": ""})
    shown, private = " ".join(SHOWN), " ".join(PRIVATE)
    script = f"""
        cd ~; pwd; cat {shown} {private} 2>/dev/null; grep -rs private . /agent/work --exclude=command.sh
        for file in {shown}; do echo changed >> $file && chmod 600 $file && mv $file $file.moved && echo written; done
        rm -rf .local/* .cargo/* shop/build/* shop/.venv/* shop/Cargo.toml 2>/dev/null; cat {private} 2>/dev/null
        echo same layer > shop/.venv/new; cat {"/agent/work/repo" if as_agent else "shop"}/.venv/new
    """
    # The first process of a step leaves links where the second one's files and mount points go.
    install = f"ln -s {home}/.ssh/key ~/command.sh; mv ~/.cargo ~/moved; ln -s /oldroot{home}/beside ~/.cargo; true"
    order = {"sandbox": sandbox(name), "checkout": shop, "script": script, "as_agent": as_agent}
    before = world.snapshot()
    coordinator = world.coordinate(order | {"install": ""}, order | {"install": install})
    lines = [line for line in coordinator.communicate()[0].splitlines() if not line.isdigit()]
    assert lines == [str(home), *["shown"] * len(SHOWN), *["written"] * len(SHOWN), "same layer"] * 2
    assert {file: state for file, state in world.snapshot().items() if home / "data" not in file.parents} == {
        file: state for file, state in before.items() if home / "data" not in file.parents
    }
    assert os.listdir(home / "beside") == ["source"]


@pytest.fixture
def marker():
    word = uuid.uuid4().hex
    yield word
    for pid in marked(word):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def clinging(marker):
    """A child, one in a session of its own and an orphan, all deaf to polite signals and all writing."""
    writer = f"sh -c 'while :; do echo x >>beat; sleep 0.1; done' {marker}"
    script = f"trap '' TERM HUP INT PIPE; {writer} & setsid {writer} & (setsid env -i {writer} &); echo $TMPDIR; wait"
    return Command(("sh", "-c", script))


@pytest.mark.parametrize("name", ALL)
def test_no_process_outlives_a_timeout_or_agentteam(world, name, marker):
    order = {"sandbox": sandbox(name), "command": clinging(marker)}
    endings = (signal.SIGINT, signal.SIGTERM, signal.SIGKILL)
    coordinator = world.coordinate(*[order] * len(endings), order | {"timeout": 0.3})
    for ending in endings:
        pid, temporary = int(coordinator.stdout.readline()), coordinator.stdout.readline().strip()
        assert eventually(lambda: len(marked(marker)) >= 4)
        started = set(marked(marker))
        os.kill(pid, ending)
        assert eventually(lambda started=started: not started & set(marked(marker)))
        assert name == "bubblewrap" or eventually(lambda temporary=temporary: not os.path.exists(temporary))
    assert coordinator.communicate()[0].splitlines()[-1] == "timeout"
    assert marked(marker) == []


@pytest.mark.parametrize("name", CONFINING)
def test_no_process_outlives_a_kill_right_after_launch(world, name, marker):
    delays = [0, 0.002, 0.004, 0.008, 0.015, 0.03, 0.05, 0.08]
    order = {"sandbox": sandbox(name), "command": clinging(marker)}
    output = world.coordinate(*(order | {"die_after": delay} for delay in delays)).communicate()[0]
    assert sum(line.isdigit() for line in output.splitlines()) == len(delays)
    assert eventually(lambda: not marked(marker))
    assert not eventually(lambda: marked(marker), seconds=0.2)  # nor does one start late


def test_a_step_never_starts_if_agentteam_dies_before_bubblewrap_asks_to_die_with_it(world, marker):
    real, late = sandbox("bubblewrap"), world.tools / "bwrap"
    late.write_text(f'#!/bin/sh\nwhile [ ! -e {world.tools}/go ]; do sleep 0.02; done; exec {real.program} "$@"\n')
    late.chmod(0o755)
    world.coordinate({"sandbox": replace(real, program=str(late)), "command": clinging(marker), "die_after": 0}).wait()
    assert eventually(lambda: marked(marker))
    (world.tools / "go").touch()
    assert eventually(lambda: not marked(marker))
    assert not (world.dirs.work / "beat").exists()
