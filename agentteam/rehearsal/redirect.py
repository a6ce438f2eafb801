"""Turning a configuration into one that can reach nothing but the stand-in."""

import os

from agentteam.config import Config

KEY_VARIABLE = "AGENTTEAM_REHEARSAL_KEY"
_CLOSED = {"profile": None, "hosts": (), "env": ()}


def redirect(config: Config, url: str) -> tuple[Config, dict[str, str]]:
    """The configuration and the variables for a rehearsal.

    Logins are found through the variables alone, and these have no HOME, so the user's are out of reach.
    """
    closed = {name: agent.model_copy(update=_CLOSED) for name, agent in config.agents.items()}
    changes = {
        "agents": {name: agent.redirected(url, KEY_VARIABLE) for name, agent in closed.items()},
        "image_tool": config.image_tool.model_copy(update={"base_url": url, "key_env": KEY_VARIABLE}),
        "sandbox": config.sandbox.model_copy(update=_CLOSED),
    }
    environ = {name: os.environ[name] for name in ("PATH", "LANG") if name in os.environ}
    return config.model_copy(update=changes), environ | {KEY_VARIABLE: "made-up-key-for-a-rehearsal"}
