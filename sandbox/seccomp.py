"""A seccomp filter for what Landlock leaves open. It refuses a call, or asks the syscall handler about it."""

import ctypes
import errno
import os
import struct

from kernel import call

# NAME=X86_64/AARCH64; a call that one of them lacks has no number there.
_TABLE = """
add_key=248/217 bind=49/200 chmod=90/ chown=92/ connect=42/203 fanotify_init=300/262 fchmod=91/52
fchmodat=268/53 fchown=93/55 fchownat=260/54 fremovexattr=199/16 fsetxattr=190/7 futimesat=261/
io_uring_setup=425/425 ioctl=16/29 keyctl=250/219 kill=62/129 lchown=94/ lremovexattr=198/15 lsetxattr=189/6
mq_open=240/180 mq_unlink=241/181 msgctl=71/187 msgget=68/186 msgrcv=70/188 msgsnd=69/189 open=2/ openat=257/56
openat2=437/437 pidfd_send_signal=424/424 prctl=157/167 prlimit64=302/261 removexattr=197/14
request_key=249/218 rt_sigqueueinfo=129/138 rt_tgsigqueueinfo=297/240 seccomp=317/277 semctl=66/191
semget=64/190 semop=65/193 semtimedop=220/192 sendmmsg=307/269 sendmsg=46/211 sendto=44/206 setxattr=188/5
shmat=30/196 shmctl=31/195 shmget=29/194 socket=41/198 socketpair=53/199 tgkill=234/131 tkill=200/130
truncate=76/45 utime=132/ utimensat=280/88 utimes=235/
"""
_COLUMN, _ARCHITECTURE = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}[os.uname().machine]
NUMBERS = {
    name: int(number)
    for name, numbers in (entry.split("=") for entry in _TABLE.split())
    if (number := numbers.split("/")[_COLUMN])
}
FIRST_UNKNOWN = 452  # newer calls could bypass the filter, and programs fall back on older ones

ALLOW, ASK, FAIL = 0x7FFF0000, 0x7FC00000, 0x00050000  # FAIL | errno
LOAD, AND, IF_EQUAL, IF_AT_LEAST, RETURN = 0x20, 0x54, 0x15, 0x35, 0x06
NEW_LISTENER, WAIT_KILLABLE = 8, 32
WHOLE = 0xFFFFFFFF
FAST_OPEN = 0x20000000
SIGNALS = ("kill", "tkill", "tgkill", "rt_sigqueueinfo", "rt_tgsigqueueinfo")

Test = tuple[int, int, int]  # argument & mask == value
Rule = tuple[str, int, Test | None]  # a call's name, an action and a test; the first rule that fits decides


def rules(abi: int, closed: bool) -> list[Rule]:
    def each(names: str, action: int) -> list[Rule]:
        return [(name, action, None) for name in names.split()]

    denied, absent = FAIL | errno.EPERM, FAIL | errno.ENOSYS
    found: list[Rule] = [
        *each("socket bind connect", ASK),
        *each("chmod fchmod fchmodat chown fchown lchown fchownat utimensat utime utimes futimesat", ASK),
        *each("setxattr lsetxattr fsetxattr removexattr lremovexattr fremovexattr", FAIL | errno.ENOTSUP),
        # io_uring would bypass this filter, and fanotify would watch files outside the sandbox.
        *each("io_uring_setup fanotify_init", absent),
        *each("add_key request_key keyctl mq_open mq_unlink", absent),  # all shared with the user's programs
        *each("shmget shmat shmctl semget semop semtimedop semctl msgget msgsnd msgrcv msgctl", absent),
        ("socketpair", denied, (1, 0xE, 2)),  # a datagram socket can send to any address without connecting
        ("ioctl", denied, (1, WHOLE, 0x40086602)),  # chattr
        ("ioctl", denied, (1, WHOLE, 0x401C5820)),  # FS_IOC_FSSETXATTR, another way to set those attributes
        # PR_SET_DUMPABLE only seems to succeed, because the supervisor can't read the calls of an undumpable process.
        ("prctl", FAIL, (0, WHOLE, 4)),
        ("prlimit64", ALLOW, (0, WHOLE, 0)),
        ("prlimit64", denied, None),  # of another process
        ("seccomp", denied, (1, NEW_LISTENER, NEW_LISTENER)),  # a second syscall handler
    ]
    if closed:  # With TCP Fast Open, sending would connect without a call of `connect`.
        flags = {"sendto": 3, "sendmsg": 2, "sendmmsg": 3}
        found += [(name, FAIL | errno.ENOTSUP, (at, FAST_OPEN, FAST_OPEN)) for name, at in flags.items()]
    if abi < 3:  # before version 3, Landlock lets a file be truncated without opening it for writing
        found += [("truncate", ASK, None), ("openat2", absent, None)]
        for mode in (os.O_RDONLY, os.O_ACCMODE):
            found += [
                (name, FAIL | errno.EACCES, (at, os.O_ACCMODE | os.O_TRUNC, mode | os.O_TRUNC))
                for name, at in (("open", 1), ("openat", 2))
            ]
    if abi < 6:
        found += [*each(" ".join(SIGNALS), ASK), ("pidfd_send_signal", absent, None)]
    return found


def assemble(chosen: list[Rule]) -> bytes:
    absent = (RETURN, 0, 0, FAIL | errno.ENOSYS)
    program = [(LOAD, 0, 0, 4), (IF_EQUAL, 1, 0, _ARCHITECTURE), absent]
    program += [(LOAD, 0, 0, 0), (IF_AT_LEAST, 0, 1, FIRST_UNKNOWN), absent]
    for name, action, test in chosen:
        if name in NUMBERS:
            check = []
            if test:
                check = [(LOAD, 0, 0, 16 + 8 * test[0]), (AND, 0, 0, test[1]), (IF_EQUAL, 0, 1, test[2])]
            program += [(LOAD, 0, 0, 0), (IF_EQUAL, 0, len(check) + 1, NUMBERS[name]), *check]
            program.append((RETURN, 0, 0, action))
    program.append((RETURN, 0, 0, ALLOW))
    return b"".join(struct.pack("HBBI", *instruction) for instruction in program)


def install(abi: int, closed: bool) -> int:
    """Returns the descriptor on which the syscall handler is asked."""
    code = assemble(rules(abi, closed))
    buffer = ctypes.create_string_buffer(code)
    program = struct.pack("HP", len(code) // 8, ctypes.addressof(buffer))
    try:
        return call("syscall", NUMBERS["seccomp"], 1, NEW_LISTENER | WAIT_KILLABLE, program)
    except OSError:  # before Linux 5.19
        return call("syscall", NUMBERS["seccomp"], 1, NEW_LISTENER, program)


class Call:
    """A system call that waits for its answer."""

    _NAMES = {number: name for name, number in NUMBERS.items()}

    def __init__(self, listener: int) -> None:
        buffer = ctypes.create_string_buffer(80)
        call("ioctl", listener, 0xC0502100, buffer)
        self._listener = listener
        self._id, pid, _, number, _, _, *arguments = struct.unpack("QIIiIQ6q", buffer.raw)
        self.pid: int = pid
        self.name = self._NAMES[number]
        self.arguments: list[int] = arguments

    def number(self, index: int) -> int:
        """Read an argument of the C type `int`. The upper half of its register is undefined."""
        return ctypes.c_int(self.arguments[index]).value

    def read(self, index: int, size: int) -> bytes:
        """Read the memory that an argument points to. The result is shorter if the memory ends."""
        descriptor = os.open(f"/proc/{self.pid}/mem", os.O_RDONLY)
        try:
            return os.pread(descriptor, size, self.arguments[index])
        finally:
            os.close(descriptor)

    def give(self, descriptor: int, flags: int) -> int:
        """Copy one of our descriptors into the caller, and return its number there."""
        return call("ioctl", self._listener, 0x40182103, struct.pack("QIIII", self._id, 0, descriptor, 0, flags))

    def reply(self, value: int | None, error: int = 0) -> None:
        """With no value and no error, the kernel carries the call out as it was made."""
        answer = struct.pack("QqiI", self._id, value or 0, -error, value is None and not error)
        call("ioctl", self._listener, 0xC0182101, answer)
