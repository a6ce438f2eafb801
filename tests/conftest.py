import gc
import os
import signal

import pytest

from tests.support.project import Project
from tests.support.tools import PATH

pytest_plugins = ["tests.support.scripted"]


def pytest_configure():
    """A shell's `&` and `nohup` set signals aside, and the processes under test would inherit that."""
    for number, usual in ((signal.SIGINT, signal.default_int_handler), (signal.SIGHUP, signal.SIG_DFL)):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, usual)


def pytest_collection_finish():
    """The collected tests and their libraries live to the end, so the garbage collector needn't go through them."""
    gc.freeze()


@pytest.fixture(autouse=True)
def clean_environment(tmp_path_factory, monkeypatch):
    """No test sees the developer's variables, logins, configuration or runs."""
    for name in list(os.environ):
        if not name.startswith("PYTEST_"):
            monkeypatch.delenv(name)
    home = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("PATH", PATH)
    monkeypatch.setenv("LANG", "C.UTF-8")
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("AGENTTEAM_HOME", str(home / "data"))
    monkeypatch.setenv("AGENTTEAM_CONFIG", str(home / "config.yaml"))
    monkeypatch.setenv("AGENTTEAM_SYSTEM_ROOT", str(home / "system"))
    # These keep the clouds' libraries from asking this machine's metadata service or developer tools for credentials.
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    monkeypatch.setenv("AZURE_TOKEN_CREDENTIALS", "EnvironmentCredential")


@pytest.fixture
def tmp_path(tmp_path):
    """A failing check's wider run mounts all that lies beside its checkout, which must not be every other test."""
    (tmp_path / "t").mkdir()
    return tmp_path / "t"


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)
