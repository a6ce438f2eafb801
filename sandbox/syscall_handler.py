"""Decide the system calls that Landlock can't: connections, file attributes, and on older kernels signals.

The handler runs in the supervisor, outside the sandbox. It carries an allowed call out itself, on its own copy of
the arguments, so that the step can't swap them after the check.
"""

import contextlib
import errno
import os
import signal
import socket
import stat
import struct
import sys

import kernel
import seccomp
from seccomp import Call

TYPE_CHECKING = False  # `typing` is slow to import, and this runs for every step
if TYPE_CHECKING:
    from collections.abc import Iterator

CURRENT_FOLDER, NO_FOLLOW, EMPTY_PATH = -100, 0x100, 0x1000
MAX_HELD, MAX_KNOWN, MAX_REFUSED = 128, 100_000, 50
# Which arguments hold the descriptor, the path, the first value and the flags.
ATTRIBUTE_CALLS = {
    "chmod": (None, 0, 1, None),
    "fchmod": (0, None, 1, None),
    "fchmodat": (0, 1, 2, None),
    "chown": (None, 0, 1, None),
    "lchown": (None, 0, 1, None),
    "fchown": (0, None, 1, None),
    "fchownat": (0, 1, 2, 4),
    "utime": (None, 0, 1, None),
    "utimes": (None, 0, 1, None),
    "futimesat": (0, 1, 2, None),
    "utimensat": (0, 1, 2, 3),
    "truncate": (None, 0, 1, None),
}


class SyscallHandler:
    def __init__(
        self,
        abi: int,
        readable: list[str],
        listable: list[str],
        writable: list[str],
        endpoints: list[tuple[str, int]] | None,
    ) -> None:
        self._abi, self._endpoints = abi, endpoints
        self._readable, self._listable, self._writable = readable, listable, writable
        self._held: dict[int, socket.socket] = {}  # by inode: our side of sockets that may yet connect
        self._known: dict[int, str] = {}  # by inode: "bound" or "connected"
        self._ours, self._theirs = socket.socketpair()
        self._listener = -1
        self._refused: set[int] = set()
        signal.signal(signal.SIGALRM, lambda *_: None)
        kernel.drop_privileges()  # the supervisor drops them too, because it makes calls for the step

    def confine(self) -> None:
        """Apply the restrictions. This runs in the step's first process."""
        closed = self._endpoints is not None
        kernel.restrict(self._abi, self._readable, self._listable, self._writable, closed)
        listener = seccomp.install(self._abi, closed)
        # `socket.send_fds` may import a module, and Python's own files are out of reach by now.
        self._theirs.sendmsg([b"+"], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", listener))])
        os.close(listener)

    def attach(self) -> int | None:
        """Return the descriptor that becomes readable when a call is waiting. This runs in the supervisor."""
        self._theirs.close()
        received = socket.recv_fds(self._ours, 1, 1)[1]
        if not received:  # the step could not be confined, and has said so
            return None
        self._listener = received[0]
        return self._listener

    def answer(self) -> None:
        with contextlib.suppress(OSError):  # the caller has died meanwhile
            call = Call(self._listener)
            try:
                value = self._decide(call)
            except OSError as error:
                call.reply(None, error.errno or errno.EPERM)
            except (ValueError, OverflowError, struct.error):
                call.reply(None, errno.EINVAL)
            else:
                call.reply(value)

    def _decide(self, call: Call) -> int | None:
        if call.name in ATTRIBUTE_CALLS:
            return self._set_attribute(call)
        if call.name in seccomp.SIGNALS:
            check_signal(call)
        elif call.name == "socket":
            return self._socket(call)
        elif call.name == "connect":
            return self._connect(call)
        elif (inode := inode_of(call)) in self._held:
            self._let_go(inode, "bound")  # This is `bind`. Our copy of the socket would keep the port taken.
        return None

    def _socket(self, call: Call) -> int | None:
        family, kind, protocol = call.number(0), call.number(1), call.number(2)
        internet = family in (socket.AF_INET, socket.AF_INET6)
        if (internet and self._endpoints is None) or (family, protocol) == (socket.AF_NETLINK, 0):
            return None
        tcp = internet and kind & 0xF == socket.SOCK_STREAM and protocol in (0, socket.IPPROTO_TCP)
        local = family == socket.AF_UNIX and kind & 0xF in (socket.SOCK_STREAM, socket.SOCK_SEQPACKET)
        if not (tcp or local):
            raise OSError(errno.EACCES, "")
        made = socket.socket(family, kind, protocol)
        if tcp:  # so that nobody else on the network can reach a server of the step's
            made.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
        self._held[os.fstat(made.fileno()).st_ino] = made
        if len(self._held) > MAX_HELD:
            self._held.pop(next(iter(self._held))).close()
        return call.give(made.fileno(), kind & os.O_CLOEXEC)

    def _connect(self, call: Call) -> int | None:
        address, inode = call.read(1, min(max(call.number(2), 0), 128)), inode_of(call)
        family = int.from_bytes(address[:2], sys.byteorder)
        if family != socket.AF_UNIX and self._endpoints is None:
            return None
        if inode not in self._held:
            raise OSError(errno.EISCONN if self._known.get(inode) == "connected" else errno.EACCES, "")
        if family != socket.AF_UNIX:
            self._check_destination(family, address)
            return self._join(inode, address)
        path = os.fsdecode(address[2:].partition(b"\0")[0])
        if not path:  # abstract names belong to the whole machine
            raise OSError(errno.ECONNREFUSED, "")
        with self._own_file(call, CURRENT_FOLDER, path, follow=True) as pinned:
            return self._join(inode, address[:2] + pinned.encode())

    def _check_destination(self, family: int, address: bytes) -> None:
        """Raise OSError unless the address is an allowed one, or that of a server that the step has started."""
        packed = address[4:8] if family == socket.AF_INET else address[8:24]
        host = socket.inet_ntop(family, packed).removeprefix("::ffff:")
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        port = int.from_bytes(address[2:4], "big")
        if host != "::1" and not host.startswith("127."):
            raise OSError(errno.ENETUNREACH, "")
        if (host, port) not in (self._endpoints or ()):
            servers = listeners(port)
            if not servers or any(self._known.get(inode) != "bound" for inode in servers):
                if servers and port not in self._refused and len(self._refused) < MAX_REFUSED:
                    self._refused.add(port)
                    os.write(0, b"%d\n" % port)  # This is the socket to agentteam.
                raise OSError(errno.ECONNREFUSED, "")

    def _join(self, inode: int, address: bytes) -> int:
        # a server that never accepts must not stop the supervisor from noticing that agentteam has ended
        signal.alarm(2)
        try:
            kernel.call("connect", self._held[inode].fileno(), address, len(address))
        except OSError as error:
            if error.errno in (errno.EINPROGRESS, errno.EINTR):
                self._let_go(inode, "connected")
            raise OSError(errno.ETIMEDOUT if error.errno == errno.EINTR else error.errno, "") from None
        finally:
            signal.alarm(0)
        self._let_go(inode, "connected")
        return 0

    def _let_go(self, inode: int, state: str) -> None:
        self._held.pop(inode).close()
        self._known[inode] = state
        if len(self._known) > MAX_KNOWN:
            del self._known[next(iter(self._known))]

    def _set_attribute(self, call: Call) -> int:
        descriptor_at, path_at, at, flags_at = ATTRIBUTE_CALLS[call.name]
        descriptor = CURRENT_FOLDER if descriptor_at is None else call.number(descriptor_at)
        flags = 0 if flags_at is None else call.number(flags_at)
        path = ""
        if path_at is not None and call.arguments[path_at]:
            path = os.fsdecode(call.read(path_at, 4096).partition(b"\0")[0])
            if not path and not flags & EMPTY_PATH:
                raise OSError(errno.ENOENT, "")
        follow = call.name != "lchown" and not flags & NO_FOLLOW
        with self._own_file(call, descriptor, path, follow) as pinned:
            if "chmod" in call.name:
                os.chmod(pinned, stat.S_IMODE(call.number(at) & 0xFFFF))
            elif "chown" in call.name:
                os.chown(pinned, call.number(at), call.number(at + 1))
            elif call.name == "truncate":
                os.truncate(pinned, call.arguments[at])
            else:
                kernel.call("utimensat", CURRENT_FOLDER, pinned.encode(), times(call, at), 0)
        return 0

    @contextlib.contextmanager
    def _own_file(self, call: Call, descriptor: int, path: str, follow: bool) -> "Iterator[str]":
        """Open the file that the caller means, and yield a path to it that can't be redirected.

        Raises EACCES unless the file is in the step's own folders.
        """
        process = f"/proc/{call.pid}"
        start = f"{process}/cwd" if descriptor == CURRENT_FOLDER else f"{process}/fd/{descriptor}"
        if path.startswith("/proc/self/"):
            path = process + path.removeprefix("/proc/self")
        flags = os.O_PATH | (os.O_NOFOLLOW if path and not follow else 0)
        opened = os.open(os.path.join(start, path) if path else start, flags)
        try:
            pinned = f"/proc/self/fd/{opened}"
            if not f"{os.readlink(pinned)}/".startswith(tuple(f"{each}/" for each in self._writable)):
                raise OSError(errno.EACCES, "")
            yield pinned
        finally:
            os.close(opened)


def inode_of(call: Call) -> int:
    found = os.stat(f"/proc/{call.pid}/fd/{call.number(0)}")
    return found.st_ino if stat.S_ISSOCK(found.st_mode) else -1


def times(call: Call, at: int) -> bytes | None:
    """Access and change time in the form that `utimensat` takes."""
    if not call.arguments[at]:
        return None
    if call.name == "utime":
        accessed, changed = struct.unpack("2q", call.read(at, 16))
        return struct.pack("4q", accessed, 0, changed, 0)
    given, scale = struct.unpack("4q", call.read(at, 32)), 1 if call.name == "utimensat" else 1000
    return struct.pack("4q", given[0], given[1] * scale, given[2], given[3] * scale)


def listeners(port: int) -> list[int]:
    """The inodes of all sockets that listen on a port."""
    found = []
    for table in filter(os.path.exists, ("/proc/net/tcp", "/proc/net/tcp6")):
        with open(table) as file:
            rows = (line.split() for line in file)
            found += [int(row[9]) for row in rows if row[3] == "0A" and row[1].endswith(f":{port:04X}")]
    return found


def check_signal(call: Call) -> None:
    """Raise OSError unless the signal reaches only the step's own processes."""
    target = call.number(0)
    if call.name != "kill" or target > 0:
        pids = [target]
    else:
        group = -target or os.getpgid(call.pid)
        everyone = map(int, filter(str.isdigit, os.listdir("/proc")))
        pids = [pid for pid in everyone if target == -1 or family_of(pid)[1] == group]
    alive = [pid for pid in pids if family_of(pid)[0] >= 0]
    if not alive:
        raise OSError(errno.ESRCH, "")
    for pid in alive:
        while (pid := family_of(pid)[0]) != os.getpid():
            if pid <= 0:
                raise OSError(errno.EPERM, "")


def family_of(pid: int) -> tuple[int, int]:
    """Parent and process group; -1 if the process is gone."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].split()
        return int(fields[1]), int(fields[2])
    except (OSError, IndexError):
        return -1, -1
