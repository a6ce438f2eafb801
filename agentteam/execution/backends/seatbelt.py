"""Seatbelt, on macOS. It is not yet tested on a Mac, so the self-test decides whether it is used."""

import os
import sys
from dataclasses import dataclass, replace
from pathlib import PurePath

from agentteam.execution.backends import Attach, Job, Sandbox, Unavailable, Wrapped, supervised

NATIVE = sys.platform == "darwin"
PROGRAM = "/usr/bin/sandbox-exec"
REMEDY = "Start agentteam from an ordinary terminal, not from inside another sandbox, or use a Linux machine."
LACKS = (
    "The Seatbelt back end is not yet tested on a Mac. It passed a check of files and ports just now.",
    "Under Seatbelt a process that detaches itself and clears its variables can outlive its step.",
    "Under Seatbelt programs can't use /tmp (only $TMPDIR), the Keychain, or a server of their own.",
)
SYSTEM = (
    "/System/Library",
    "/System/Cryptexes",
    "/System/Volumes/Preboot/Cryptexes",
    "/Library/Apple",
    "/Library/Developer/CommandLineTools",
    "/Library/Preferences/com.apple.dt.Xcode.plist",  # says that Xcode's licence was accepted
    "/opt/homebrew/etc/openssl@3",
    "/opt/homebrew/etc/ca-certificates",
    "/private/etc/protocols",
    "/private/etc/services",
    "/private/var/db/DarwinDirectory",
    "/private/var/db/dyld",
    "/private/var/db/timezone",
    "/private/var/select",
)
# Where `xcode-select` keeps its choice. /usr/bin/git, cc and python3 only start the program of that name in there.
DEVELOPER_LINKS = ("/private/var/select/developer_dir", "/private/var/db/xcode_select_link")
DEFAULT_XCODE = "/Applications/Xcode.app"
AUTHORITIES = "/private/etc/ssl/cert.pem"
# Left out, since each is a way out: the Keychain, the pasteboard, Launch Services and name lookups.
_BASE = r"""(version 1)
(deny default)
(allow process-exec process-fork)
(allow signal process-info* (target same-sandbox))
(allow sysctl-read)
(deny sysctl-read (sysctl-name-prefix "kern.procargs"))
; Java and V8 ask about the processor in a way that counts as a write.
(allow sysctl-write (sysctl-name "kern.grade_cputype") (sysctl-name "kern.tcsm_enable"))
(allow ipc-posix-sem)
; OpenMP's runtime, which PyTorch loads, registers itself in shared memory under its process id, or it aborts.
(allow ipc-posix-shm-read-data ipc-posix-shm-write-create ipc-posix-shm-write-data ipc-posix-shm-write-unlink
  (ipc-posix-name-prefix "/__KMP_REGISTERED_LIB_"))
(allow iokit-open (iokit-registry-entry-class "RootDomainUserClient"))
(allow mach-lookup
  (global-name "com.apple.bsd.dirhelper")
  (global-name "com.apple.PowerManagement.control")
  (global-name "com.apple.SystemConfiguration.configd")
  (global-name "com.apple.system.notification_center")
  (global-name "com.apple.system.opendirectoryd.libinfo")
  (global-name "com.apple.system.opendirectoryd.membership")
  (global-name "com.apple.trustd.agent"))
; Codex won't start unless it can ask for managed preferences. Those of other applications can hold secrets.
(allow mach-lookup
  (global-name "com.apple.cfprefsd.agent")
  (global-name "com.apple.cfprefsd.daemon")
  (local-name "com.apple.cfprefsd.agent"))
(allow ipc-posix-shm-read* (ipc-posix-name-prefix "apple.cfprefs."))
(allow user-preference-read
  (preference-domain "com.apple.dt.Xcode")
  (preference-domain "com.openai.codex")
  (preference-domain "kCFPreferencesAnyApplication"))
(allow file-read* (literal "/") (literal "/dev/random") (literal "/dev/urandom"))
(allow file-read-metadata (literal "/etc") (literal "/tmp") (literal "/var") (subpath "/dev") (vnode-type SYMLINK))
(allow file-read* file-write-data file-ioctl
  (literal "/dev/null") (literal "/dev/zero") (literal "/dev/tty") (subpath "/dev/fd"))
; New terminals. Only those that the step itself has made carry the extension.
(allow pseudo-tty)
(allow file-read* file-write-data file-ioctl (literal "/dev/ptmx"))
(allow file-read* file-write* (require-all (regex #"^/dev/ttys[0-9]+$") (extension "com.apple.sandbox.pty")))
(allow file-ioctl (regex #"^/dev/ttys[0-9]+$"))
(allow system-socket (socket-domain AF_UNIX) (require-all (socket-domain AF_SYSTEM) (socket-protocol 2)))"""
_OPEN = """(allow network* (local ip "*:*") (remote ip "*:*"))
(allow network-outbound (literal "/private/var/run/mDNSResponder"))
(allow system-socket)
(allow mach-lookup
  (global-name "com.apple.dnssd.service")
  (global-name "com.apple.networkd")
  (global-name "com.apple.SystemConfiguration.DNSConfiguration"))"""


@dataclass(frozen=True)
class Seatbelt(Sandbox):
    name = "seatbelt"

    def wrap(self, job: Job, attach: Attach) -> Wrapped:
        temporary, own = job.temporary, self.sandbox_dirs(job.dirs)
        rules = policy(job, (str(own.work), str(own.home), temporary))
        env = {
            **supervised.NO_SYSTEM_GIT_SETTINGS,
            "SSL_CERT_FILE": AUTHORITIES,  # the service that lists the system's authorities also opens the Keychain
            "xcrun_db": f"{temporary}/xcrun_db",  # its cache is otherwise under /var/folders, whatever TMPDIR says
            "CLAUDE_CODE_TMPDIR": temporary,  # and on macOS that CLI's files are otherwise under /tmp
            **job.env,
        }
        return supervised.wrap(replace(job, argv=(PROGRAM, "-p", rules, *job.argv), env=env), attach)


def policy(job: Job, writable: tuple[str, ...]) -> str:
    readable = (*SYSTEM, *_developer_tools(), *job.view.paths)
    # Programs look at every folder on the way to a file when they resolve its path.
    shown = [*readable, *writable, *(link for link, _ in job.view.links)]
    above = sorted({str(parent) for path in shown for parent in PurePath(path).parents})
    lines = [_BASE]
    lines += [f"(allow file-read-metadata (literal {_quoted(path)}))" for path in above]
    lines += [f"(allow file-read* file-map-executable (subpath {_quoted(path)}))" for path in readable]
    for path in map(_quoted, job.view.listed):
        lines.append(f"(allow file-read* (require-all (subpath {path}) (vnode-type DIRECTORY)))")
    for path in map(_quoted, writable):
        lines.append(f"(allow file-read* file-write* file-map-executable (subpath {path}))")
        lines.append(f"(allow network-bind network-inbound network-outbound (subpath {path}))")
    if job.endpoints is None:
        lines.append(_OPEN)
    for port in sorted({port for _, port in job.endpoints or ()}):
        lines.append(f'(allow network-outbound (remote tcp "localhost:{port}"))')
    return "\n".join(lines)


def _developer_tools() -> list[str]:
    """The whole application, since its tools load frameworks from beside their own folder."""
    chosen = [os.path.realpath(link) for link in DEVELOPER_LINKS if os.path.isdir(link)]
    return [folder.removesuffix("/Contents/Developer") for folder in chosen] or [DEFAULT_XCODE]


def _quoted(path: str) -> str:
    return '"' + path.replace("\\", "\\\\").replace('"', '\\"') + '"'


def find() -> Seatbelt:
    if not NATIVE or not os.path.exists(PROGRAM):
        raise Unavailable(f"it needs macOS with {PROGRAM}", "Use another back end.")
    return Seatbelt(LACKS)
