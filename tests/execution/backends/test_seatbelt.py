"""What can be checked without a Mac: the text of the policy, and how a step's processes are told apart."""

import marshal
import re
import runpy
from pathlib import Path

import pytest

from agentteam.core import paths
from agentteam.core.model import StepDirs
from agentteam.execution.backends import Job, seatbelt
from agentteam.execution.view import View
from tests.support.sandboxes import CONFINING, new_dirs, run

pytestmark = pytest.mark.quick


def policy(endpoints):
    job = Job(("true",), {}, b"", False, StepDirs(Path("/w"), Path("/h")), View(('/a/b"c',), ()), endpoints, 256)
    return seatbelt.policy(job, ("/runs/w",)).splitlines()


def test_the_policy_denies_all_but_what_the_job_names():
    lines = policy((("127.0.0.1", 8099),))
    assert lines[:2] == ["(version 1)", "(deny default)"]
    assert r'(allow file-read* file-map-executable (subpath "/a/b\"c"))' in lines
    assert [line for line in lines if "file-write*" in line] == [
        '(allow file-read* file-write* (require-all (regex #"^/dev/ttys[0-9]+$") (extension "com.apple.sandbox.pty")))',
        '(allow file-read* file-write* file-map-executable (subpath "/runs/w"))',
    ]
    assert [line for line in lines if "(remote" in line] == ['(allow network-outbound (remote tcp "localhost:8099"))']
    assert "".join(lines).count("(") == "".join(lines).count(")")


def test_only_an_open_network_has_name_lookups():
    assert "mDNSResponder" in "".join(policy(None))
    assert "mDNSResponder" not in "".join(policy(()))


@pytest.mark.parametrize("endpoints", [(), None])
def test_preferences_can_be_asked_for_but_no_service_leads_to_a_secret(endpoints):
    text = " ".join(line for line in policy(endpoints) if not line.startswith(";"))
    assert all(name in text for name in ("cfprefsd.agent", "cfprefsd.daemon", '"apple.cfprefs."'))
    assert re.findall(r"user-preference-\w+\s*(\S+)", text) == ["(preference-domain"]
    assert not re.search("SecurityServer|securityd|pasteboard|launchservices|appleevent", text)


def test_the_chosen_xcode_is_shown_whole_under_any_name(tmp_path, monkeypatch):
    (tmp_path / "Xcode_26.6.app/Contents/Developer").mkdir(parents=True)
    (tmp_path / "link").symlink_to("Xcode_26.6.app/Contents/Developer")
    monkeypatch.setattr(seatbelt, "DEVELOPER_LINKS", (str(tmp_path / "link"), str(tmp_path / "unset")))
    assert f'(allow file-read* file-map-executable (subpath "{tmp_path}/Xcode_26.6.app"))' in policy(())


@pytest.mark.parametrize("authorities", [{}, {"SSL_CERT_FILE": "/company.pem"}])
def test_temporary_files_go_to_the_steps_own_folder_and_authorities_come_from_a_file(authorities):
    attached = []
    job = Job(("true",), authorities, b"", False, new_dirs(), View((), ()), (), 256)
    seatbelt.Seatbelt().wrap(job, attached.append)
    env = marshal.loads(attached[0])["env"]
    assert {str(Path(env[name]).parent) for name in ("TMPPREFIX", "xcrun_db")} == {env["TMPDIR"]}
    assert env["CLAUDE_CODE_TMPDIR"] == env["TMPDIR"]
    assert env["SSL_CERT_FILE"] == authorities.get("SSL_CERT_FILE", "/private/etc/ssl/cert.pem")


def test_stdin_is_a_read_only_file_in_the_steps_home():
    """Landlock shares the supervisor with Seatbelt."""
    ran = run(CONFINING[-1], "cat; echo x >&0 || cat ~/.agentteam-stdin", stdin=b"prompt ")
    assert ran.stdout == "prompt prompt "


def test_the_supervisor_finds_children_and_detached_processes_in_the_process_table():
    table = """
       10     1 Ss  python -c supervisor
       11    10 S   agent HOME=/runs/a/home
       12    11 S   child
       13     1 S   detached A=1 HOME=/runs/a/home B=2
       14    13 S   its child
       15    10 Z   (dead)
       20     1 S   sibling HOME=/runs/a/home2
       21     1 S   editor /runs/a/home HOME=/Users/me
    """
    relatives = runpy.run_path(str(paths.shipped("sandbox") / "supervisor.py"))["relatives"]
    assert relatives(table, 10, "/runs/a/home") == [11, 12, 13, 14]


def test_the_users_own_home_never_marks_a_process_as_the_steps():
    """With `--env HOME`, the supervisor would otherwise end every program of the user's."""
    attached, dirs = [], new_dirs()
    job = Job(("true",), {"HOME": "/Users/me"}, b"", False, dirs, View((), ()), (), 256)
    seatbelt.Seatbelt().wrap(job, attached.append)
    assert marshal.loads(attached[0])["home"] == str(dirs.home.resolve())


def test_the_only_shared_memory_that_may_be_written_is_openmps():
    lines = policy(())
    (at,) = (number for number, line in enumerate(lines) if "ipc-posix-shm-write" in line)
    assert "ipc-posix-shm-write-create" in lines[at]
    assert lines[at + 1].strip() == '(ipc-posix-name-prefix "/__KMP_REGISTERED_LIB_"))'
