"""What can be checked without a Mac: the text of the policy, and how a step's processes are told apart."""

import runpy
from pathlib import Path

from agentteam import paths
from agentteam.model import StepDirs
from agentteam.sandboxes import seatbelt
from agentteam.sandboxes.backend import Job
from agentteam.sandboxes.view import View


def policy(endpoints):
    job = Job(("true",), {}, b"", False, StepDirs(Path("/w"), Path("/h")), View(('/a/b"c',), ()), endpoints, 256)
    return seatbelt.policy(job, ("/runs/w",)).splitlines()


def test_the_policy_denies_all_but_what_the_job_names():
    lines = policy((("127.0.0.1", 8099),))
    assert lines[:2] == ["(version 1)", "(deny default)"]
    assert r'(allow file-read* file-map-executable (subpath "/a/b\"c"))' in lines
    assert [line for line in lines if "file-write*" in line] == [
        '(allow file-read* file-write* file-map-executable (subpath "/runs/w"))'
    ]
    assert [line for line in lines if "(remote" in line] == ['(allow network-outbound (remote tcp "localhost:8099"))']
    assert "".join(lines).count("(") == "".join(lines).count(")")


def test_only_an_open_network_has_name_lookups():
    assert "mDNSResponder" in "".join(policy(None))
    assert "mDNSResponder" not in "".join(policy(()))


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
