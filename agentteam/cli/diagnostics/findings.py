"""One result of a check, in words that are fit to pass on."""

import os
import re
from dataclasses import dataclass
from typing import Literal

from agentteam import inputs
from agentteam.config import Config
from agentteam.execution.local import SECRET_NAME

Cause = Literal["auth", "model", "quota", "outage", "network", "sandbox", "other"]
# A key that was pasted where a variable's name belongs, and what stands before the host or after the ? in an address.
_SECRET_FORMS = re.compile(r"\b(sk-|AIza|gsk_|hf_|xai-|ya29\.|eyJ)[\w.-]{8,}|(?<=://)[^/\s]+(?=@)|(?<=[?&])\w+=[^\s&]+")


@dataclass(frozen=True)
class Finding:
    verdict: Literal["ok", "note", "fault"]
    text: str  # of a fault, with its fix
    subject: str = ""
    cause: Cause | None = None  # of a step that failed


def redact(text: str, config: Config | None) -> str:
    """Without the values of secret variables, anything shaped like a key, or the name of the home folder."""
    named = {agent.key_env for agent in config.agents.values()} | {config.image_tool.key_env} if config else set()
    secrets = [value.strip() for name, value in os.environ.items() if name in named or SECRET_NAME.search(name)]
    masked = _SECRET_FORMS.sub("[masked]", inputs.mask(text.encode(errors="replace"), secrets).decode(errors="replace"))
    home = os.path.expanduser("~").rstrip("/")
    return re.sub(rf"(?<![\w./-]){re.escape(home)}(?![\w.-])", "~", masked) if home else masked
