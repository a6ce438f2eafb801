import os

import pytest

from tests.support.project import Project
from tests.support.tools import PATH

pytest_plugins = ["tests.support.quick", "tests.support.scripted"]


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


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)
