"""Landlock and capabilities, by plain system calls, so that no package is needed."""

import ctypes
import os
import struct

libc = ctypes.CDLL(None, use_errno=True)

CREATE_RULESET, ADD_RULE, RESTRICT_SELF = 444, 445, 446  # the same on every processor
EXECUTE, WRITE_FILE, READ_FILE, READ_FOLDER = 1, 2, 4, 8
MAKE_DEVICES = 1 << 6 | 1 << 11
TRUNCATE, DEVICE_CONTROL = 1 << 14, 1 << 15
FOR_FILES = EXECUTE | WRITE_FILE | READ_FILE | TRUNCATE | DEVICE_CONTROL
RIGHTS_BY_ABI = {1: 13, 2: 14, 3: 15, 4: 15}  # how many rights to files each version knows; later ones have at least 16
CONNECT_TCP = 2
ABSTRACT_SOCKETS_AND_SIGNALS = 3
NO_NEW_PRIVILEGES = 38
DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty")


def call(function: str, *arguments: object) -> int:
    words = [ctypes.c_long(each) if isinstance(each, int) else each for each in arguments]
    result: int = getattr(libc, function)(*words)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def drop_privileges() -> None:
    """Give up all capabilities, so that root is like any other user, and so are the programs that it starts."""
    call("prctl", NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    call("capset", ctypes.create_string_buffer(struct.pack("Ii", 0x20080522, 0)), bytes(24))


def restrict(abi: int, readable: list[str], listable: list[str], writable: list[str], closed: bool) -> None:
    rights = (1 << RIGHTS_BY_ABI.get(abi, 16)) - 1
    network = CONNECT_TCP if closed and abi >= 4 else 0  # the syscall handler connects for the step
    handled = struct.pack("QQQ", rights, network, ABSTRACT_SOCKETS_AND_SIGNALS if abi >= 6 else 0)
    ruleset = call("syscall", CREATE_RULESET, handled, len(handled), 0)
    grants = [
        (readable, EXECUTE | READ_FILE | READ_FOLDER),
        (listable, READ_FOLDER),
        (["/proc"], READ_FILE | READ_FOLDER),  # Landlock itself hides other processes' memory and variables
        ([*DEVICES, *([os.ttyname(1)] if os.isatty(1) else [])], FOR_FILES & ~EXECUTE),
        (writable, ~MAKE_DEVICES),
    ]
    for paths, granted in grants:
        for path in filter(os.path.exists, paths):
            descriptor = os.open(path, os.O_PATH)
            allowed = granted & rights & (rights if os.path.isdir(path) else FOR_FILES)
            call("syscall", ADD_RULE, ruleset, 1, struct.pack("=Qi", allowed, descriptor), 0)
            os.close(descriptor)
    call("syscall", RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)
