"""Run one step where there is no PID namespace, and leave nothing of it behind.

The supervisor stays outside the sandbox. Its stdin is a socket: when agentteam closes it, or dies, the step ends.
"""

import contextlib
import ctypes
import marshal
import os
import resource
import select
import signal
import sys
import time

TYPE_CHECKING = False  # `typing` is slow to import, and this runs for every step
if TYPE_CHECKING:
    from typing import Any, NoReturn

    from syscall_handler import SyscallHandler

LINUX = sys.platform == "linux"
SET_PARENT_DEATH_SIGNAL, SET_CHILD_SUBREAPER = 1, 36
ENDINGS = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGQUIT)


def main(plan_fd: int) -> "NoReturn":
    with open(plan_fd, "rb") as file:
        plan = marshal.load(file)
    signals, wakeup = os.pipe()
    os.set_blocking(wakeup, False)
    signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
    for number in (*ENDINGS, signal.SIGCHLD):
        signal.signal(number, lambda *_: None)
    signal.siginterrupt(signal.SIGCHLD, False)
    prctl(SET_CHILD_SUBREAPER, 1)  # orphans become our children, however they detach
    prctl(SET_PARENT_DEATH_SIGNAL, signal.SIGTERM)
    os.mkdir(plan["temporary"], 0o700)
    try:
        handler = None
        if "landlock" in plan:
            from syscall_handler import SyscallHandler

            handler = SyscallHandler(**plan["landlock"])
        child = os.fork()
        if child == 0:
            become(plan, handler)
        code = watch(child, signals, handler)
    finally:
        end_all(plan["home"])
        remove(plan["temporary"])
    os._exit(code)


def prctl(option: int, value: int) -> None:
    if LINUX:
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)


def become(plan: "dict[str, Any]", handler: "SyscallHandler | None") -> "NoReturn":
    """Turn this fork into the step's command."""
    try:
        signal.set_wakeup_fd(-1)
        prctl(SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
        os.setpgid(0, 0)
        if os.isatty(1):
            signal.signal(signal.SIGTTOU, signal.SIG_IGN)
            os.tcsetpgrp(1, os.getpid())
        for number in (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGTTOU):
            signal.signal(number, signal.SIG_DFL)
        os.dup2(os.open(plan["stdin"], os.O_RDONLY), 0)
        os.chdir(plan["work"])
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (plan["open_files"], hard))
        if handler:
            handler.confine()
        os.execve("/bin/sh", ["sh", "-c", 'exec "$@"', "sh", *plan["argv"]], plan["env"])
    except Exception as error:
        os.write(2, f"The step could not start: {error}\n".encode(errors="replace"))
    finally:
        os._exit(126)


def watch(child: int, signals: int, handler: "SyscallHandler | None") -> int:
    """Wait for the child's exit code, or for a reason to end it."""
    calls = handler.attach() if handler else None
    poll = select.poll()
    for descriptor in (0, signals, calls):
        if descriptor is not None:
            poll.register(descriptor, select.POLLIN)
    while True:
        for descriptor, event in poll.poll():
            if handler and descriptor == calls:
                if event & select.POLLIN:
                    handler.answer()
                else:  # No process is left that could make a call.
                    poll.unregister(descriptor)
            elif descriptor == 0 or set(os.read(signals, 4096)) & set(ENDINGS):
                return 128 + signal.SIGKILL
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == child:
                code = os.waitstatus_to_exitcode(ended[1])
                return code if code >= 0 else 128 - code


def end_all(home: str) -> None:
    """Kill the step's processes again and again, until none is left."""
    while True:
        try:
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        except ChildProcessError:
            if LINUX:
                return
        left = children() if LINUX else relatives(process_table(), os.getpid(), home)
        killed = [pid for pid in left if kill(pid)]
        if not killed and (left or not LINUX):
            return  # none is left that this user may signal
        time.sleep(0.001)


def kill(pid: int) -> bool:
    try:
        group = os.getpgid(pid)
        if group != os.getpgrp():
            with contextlib.suppress(OSError):
                os.killpg(group, signal.SIGKILL)  # a group at once, so that forking doesn't outrun us
        os.kill(pid, signal.SIGKILL)
    except OSError:
        return False
    return True


def children() -> list[int]:
    found = []
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as file:
            if int(file.read().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(name))
    return found


def process_table() -> str:
    import subprocess

    command = ["/bin/ps", "-xwwE", "-o", "pid=,ppid=,stat=,command="]
    return subprocess.run(command, capture_output=True, text=True, errors="replace", check=False).stdout


def relatives(table: str, supervisor: int, home: str) -> list[int]:
    """The step's processes on macOS, where a detached one is known only by the private home in its environment."""
    parents, family = {}, set()
    for line in table.splitlines():
        words = line.split(None, 3)
        if len(words) == 4 and words[0].isdigit() and words[1].isdigit() and not words[2].startswith("Z"):
            parents[int(words[0])] = int(words[1])
            if f" HOME={home} " in f"{words[3]} ":
                family.add(int(words[0]))
    family.add(supervisor)
    while more := {pid for pid, parent in parents.items() if parent in family} - family:
        family |= more
    return sorted(family - {supervisor})


def remove(folder: str) -> None:
    try:
        os.rmdir(folder)
    except OSError:
        # Neither program follows a link, and both cope with any depth.
        script = 'rm -rf "$0" 2>/dev/null || { chmod -R u+rwx "$0"; rm -rf "$0"; }'
        os.waitpid(os.posix_spawn("/bin/sh", ["sh", "-c", script, folder], {"PATH": os.defpath}), 0)
