import pytest

from agentteam import config
from agentteam.core import paths
from agentteam.core.errors import UsageError
from agentteam.core.model import Member

pytestmark = pytest.mark.quick


def load(text):
    paths.config_file().write_text(text)
    return config.load()


def test_an_entry_for_a_built_in_changes_only_its_keys():
    loaded = load("agents:\n  ollama: {model: small}\n  claude:\n")
    assert loaded.agents["ollama"].base_url == config.BUILT_IN["ollama"]["base_url"]
    assert loaded.agent(Member(agent="ollama", model="large")).model == "large"
    assert loaded.agents.keys() == config.BUILT_IN.keys()


@pytest.mark.parametrize(
    ("entry", "said"),
    [
        ("claude: {modle: opus}", "Did you mean 'model'"),
        ("mine: {command: [x]}", "'kind' is missing"),
        ("mine: {kind: command}", "needs a command"),
        ("claude: {temperature: 0.2}", "for agents of kind 'api'"),
        ("codex: {base_url: localhost}", "not a web address"),
        ("codex: {base_url: 'http://localhost:port'}", "not a web address"),
        ("codex: {base_url: 'me:made-up-password@example.com'}", "'example.com' is not a web address"),
        ("mine: {kind: command, command: say it's}", "'command' has a quote that is never closed"),
        ("codex: {mounts: [relative]}", "absolute path"),
        ("codex: {max_parallel: 0}", "greater than or equal to 1"),
    ],
)
def test_a_mistake_is_named_with_its_line(entry, said):
    with pytest.raises(UsageError, match=f"config.yaml:2: .*{said}"):
        load(f"agents:\n  {entry}\n")


def test_a_key_pasted_for_a_variable_name_is_not_echoed():
    with pytest.raises(UsageError, match="not its value") as caught:
        load("agents:\n  codex: {key_env: sk-made-up-123}\n")
    assert "made-up" not in str(caught.value)
