"""Seatbelt, on macOS. It has not been run on a Mac: the self-test decides whether it is used."""

import os
import sys
from dataclasses import dataclass, replace
from pathlib import PurePath

from agentteam.sandboxes import supervisor
from agentteam.sandboxes.backend import Attach, Job, Sandbox, Unavailable, Wrapped

NATIVE = sys.platform == "darwin"
PROGRAM = "/usr/bin/sandbox-exec"
REMEDY = "Start agentteam from an ordinary terminal, not from inside another sandbox, or use a Linux machine."
LACKS = (
    "The Seatbelt back end has never been tested on a Mac. It passed a check of files and ports just now.",
    "Under Seatbelt a process that detaches itself and clears its variables can outlive its step.",
    "Under Seatbelt programs can't use /tmp (only $TMPDIR), new terminals, or a server of their own.",
)
SYSTEM = (
    "/System/Library",
    "/System/Cryptexes",
    "/System/Volumes/Preboot/Cryptexes",
    "/Library/Apple",
    "/Library/Developer/CommandLineTools",
    "/Applications/Xcode.app",
    "/opt/homebrew/etc/openssl@3",
    "/opt/homebrew/etc/ca-certificates",
    "/private/var/db/dyld",
    "/private/var/db/timezone",
    "/private/var/select",
)
# No keychain, pasteboard or Launch Services, and no name lookups, which would be a way out.
_BASE = r"""(version 1)
(deny default)
(allow process-exec process-fork)
(allow signal process-info* (target same-sandbox))
(allow sysctl-read)
(deny sysctl-read (sysctl-name-prefix "kern.procargs"))
(allow ipc-posix-sem)
(allow mach-lookup
  (global-name "com.apple.system.opendirectoryd.libinfo")
  (global-name "com.apple.system.notification_center")
  (global-name "com.apple.trustd.agent"))
(allow file-read* (literal "/") (literal "/dev/random") (literal "/dev/urandom"))
(allow file-read-metadata (literal "/etc") (literal "/tmp") (literal "/var") (literal "/dev") (vnode-type SYMLINK))
(allow file-read* file-write-data file-ioctl
  (literal "/dev/null") (literal "/dev/zero") (literal "/dev/tty") (subpath "/dev/fd"))
(allow file-ioctl (regex #"^/dev/ttys[0-9]+$"))
(allow system-socket (socket-domain AF_UNIX))"""
_OPEN = """(allow network* (local ip "*:*") (remote ip "*:*"))
(allow network-outbound (literal "/private/var/run/mDNSResponder"))
(allow system-socket)
(allow mach-lookup
  (global-name "com.apple.dnssd.service")
  (global-name "com.apple.SystemConfiguration.configd")
  (global-name "com.apple.SystemConfiguration.DNSConfiguration"))"""


@dataclass(frozen=True)
class Seatbelt(Sandbox):
    name = "seatbelt"

    def wrap(self, job: Job, attach: Attach) -> Wrapped:
        temporary, own = supervisor.temporary_folder(), self.sandbox_dirs(job.dirs)
        rules = policy(job, (str(own.work), str(own.home), temporary))
        return supervisor.wrap(replace(job, argv=(PROGRAM, "-p", rules, *job.argv)), attach, temporary)


def policy(job: Job, writable: tuple[str, ...]) -> str:
    readable = (*SYSTEM, *job.view.paths)
    # Programs look at every folder on the way to a file when they resolve its path.
    ways = [*readable, *writable, *(link for link, _ in job.view.links)]
    above = sorted({str(parent) for path in ways for parent in PurePath(path).parents})
    lines = [_BASE]
    lines += [f"(allow file-read-metadata (literal {_quoted(path)}))" for path in above]
    lines += [f"(allow file-read* file-map-executable (subpath {_quoted(path)}))" for path in readable]
    for path in map(_quoted, writable):
        lines.append(f"(allow file-read* file-write* file-map-executable (subpath {path}))")
        lines.append(f"(allow network-bind network-inbound network-outbound (subpath {path}))")
    if job.endpoints is None:
        lines.append(_OPEN)
    for port in sorted({port for _, port in job.endpoints or ()}):
        lines.append(f'(allow network-outbound (remote tcp "localhost:{port}"))')
    return "\n".join(lines)


def _quoted(path: str) -> str:
    return '"' + path.replace("\\", "\\\\").replace('"', '\\"') + '"'


def find() -> Seatbelt:
    if not NATIVE or not os.path.exists(PROGRAM):
        raise Unavailable(f"it needs macOS with {PROGRAM}", "Use another back end.")
    return Seatbelt(LACKS)
