"""`pytest --quick`: a test is skipped at the moment that it would start another program, so none needs a mark for that.

A test that is slow without one is marked `slow`.
"""

import multiprocessing.process
import os
import signal
import subprocess

import pytest

REASON = "it starts another program; `make test` runs it"
GRACE_SECONDS = 0.2  # for a skip to reach the test by itself
_STARTERS = (
    (subprocess.Popen, "__init__"),
    (multiprocessing.process.BaseProcess, "start"),
    (os, "fork"),
    (os, "forkpty"),
)
_tried = []


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="skip the tests that start a program or are marked slow")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: takes seconds although it starts no other program")


def _skip(*_):
    pytest.skip(REASON)


@pytest.hookimpl(wrapper=True)
def pytest_runtestloop(session):
    def refuse(*_, **__):
        _tried.append(True)
        if signal.getsignal(signal.SIGALRM) is _skip:
            signal.setitimer(signal.ITIMER_REAL, GRACE_SECONDS, GRACE_SECONDS)
        _skip()

    with pytest.MonkeyPatch.context() as patch:
        for owner, name in _STARTERS if session.config.getoption("quick") else ():
            patch.setattr(owner, name, refuse)
        return (yield)


def pytest_runtest_setup(item):
    _tried.clear()
    if item.config.getoption("quick") and item.get_closest_marker("slow"):
        pytest.skip("it is slow; `make test` runs it")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """A skip in another task or thread may never arrive, so an alarm ends a test that waits for its program."""
    if not item.config.getoption("quick"):
        return (yield)
    signal.signal(signal.SIGALRM, _skip)
    try:
        return (yield)
    finally:
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        signal.setitimer(signal.ITIMER_REAL, 0)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """From inside a thread or a task group, the skip arrives as some other error."""
    report = yield
    if _tried and report.failed:
        report.outcome, report.longrepr = "skipped", (str(item.path), item.location[1], REASON)
    return report
