from pathlib import Path

import pytest

from agentteam.core.errors import UsageError
from agentteam.execution import view

pytestmark = pytest.mark.quick


def own_profile(name, text):
    (Path.home() / "sandbox").mkdir(exist_ok=True)
    (Path.home() / "sandbox" / f"{name}.yaml").write_text(text)


def test_the_shipped_profiles_differ_in_the_network():
    default, wide = view.load("default"), view.load("open")
    assert (default.network, wide.network) == ("closed", "open")
    assert "/usr" in set(default.read) & set(wide.read)


def test_a_users_profile_adds_to_the_default():
    tools = Path.home() / "tools-1"
    tools.mkdir()
    own_profile("mine", "read: [~/tools-*, /no/such]\npath: [~/tools-1]")
    mine = view.load("mine")
    assert mine.read == (*view.load("default").read, str(tools))
    assert (mine.path[0], mine.network) == (str(tools), "closed")


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("\nnetwrok: open", r"mine.yaml:2: unknown key 'netwrok'. Did you mean 'network'"),
        ("read: [tools]", "mine.yaml:1: 'tools' must be an absolute path"),
        ("read: ['~']", "mine.yaml: .* your whole home folder"),
    ],
)
def test_a_mistake_in_a_profile_is_pointed_at(text, problem):
    own_profile("mine", text)
    with pytest.raises(UsageError, match=problem):
        view.load("mine")


@pytest.mark.parametrize(("name", "hint"), [("opne", "Did you mean 'open'"), ("../x", "Choose from: default, open")])
def test_an_unknown_profile(name, hint):
    with pytest.raises(UsageError, match=hint):
        view.load(name)
