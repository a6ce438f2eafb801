"""Turning a configuration into one that can reach nothing but the stand-in."""

import os

from agentteam.config import AgentConfig, Config

KEY_VARIABLE = "AGENTTEAM_REHEARSAL_KEY"
_CLOSED = {"profile": None, "hosts": (), "env": ()}


def redirect(config: Config, url: str) -> tuple[Config, dict[str, str]]:
    """The configuration and the variables for a rehearsal.

    Logins are found through the variables alone, and these have no HOME, so the user's are out of reach.
    """
    changes = {
        "agents": {name: _agent(agent, url) for name, agent in config.agents.items()},
        "image_tool": config.image_tool.model_copy(update={"base_url": url, "key_env": KEY_VARIABLE}),
        "sandbox": config.sandbox.model_copy(update=_CLOSED),
    }
    environ = {name: os.environ[name] for name in ("PATH", "LANG") if name in os.environ}
    return config.model_copy(update=changes), environ | {KEY_VARIABLE: "made-up-key-for-a-rehearsal"}


def _agent(agent: AgentConfig, url: str) -> AgentConfig:
    if agent.kind == "command":
        return agent.model_copy(update=_CLOSED)
    base_url = f"{url}/v1" if agent.kind in ("codex", "api") else url
    return agent.model_copy(update=_CLOSED | {"auth": "key", "key_env": KEY_VARIABLE, "base_url": base_url})
