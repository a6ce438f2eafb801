"""The three vendors' CLIs: the facts that their adapters, `setup` and `doctor` share."""

import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from agentteam import paths
from agentteam.agents import installation
from agentteam.agents.adapter import Environ, NotReady
from agentteam.model import Failure

# How long a CLI lets one shell command run or stay silent. Their own limits would cut off an image edit.
SHELL_SECONDS = 900


@dataclass(frozen=True)
class Cli:
    name: str  # of the command, and of the kind of agent
    title: str
    package: str
    tested: str
    model: str  # asked for unless the user names another, since a CLI's own default changes without notice
    key_variables: tuple[str, ...]
    api: str
    subscription: str
    log_in: str

    def path(self, environ: Environ) -> Path:
        """Raises NotReady."""
        found = installation.which(self.name, environ.get("PATH", ""))
        found = found or installation.which(self.name, str(bin_folder()))
        if not found:
            message = f"{self.title} is not installed: there is no `{self.name}` on PATH. Run `agentteam setup`."
            raise NotReady(Failure(kind="startup", message=message))
        return found

    def program(self, environ: Environ) -> installation.Program:
        """Raises NotReady."""
        try:
            return installation.program(self.path(environ), environ.get("PATH", ""))
        except installation.Missing as error:
            message = f"{self.title} needs `{error}`, which is not on PATH. Install it, and try again."
            raise NotReady(Failure(kind="startup", message=message)) from None


CLAUDE = Cli(
    name="claude",
    title="Claude Code",
    package="@anthropic-ai/claude-code",
    tested="2.1.358",
    model="opus",
    key_variables=("ANTHROPIC_API_KEY",),
    api="Anthropic",
    subscription="Claude subscription",
    log_in="claude auth login",
)
CODEX = Cli(
    name="codex",
    title="Codex CLI",
    package="@openai/codex",
    tested="0.177.3",
    model="gpt-6.3-astra",
    key_variables=("CODEX_API_KEY", "OPENAI_API_KEY"),
    api="OpenAI",
    subscription="ChatGPT subscription",
    log_in="codex login",
)
GEMINI = Cli(
    name="gemini",
    title="Gemini CLI",
    package="@google/gemini-cli",
    tested="0.72.0",
    model="gemini-3.1-pro-preview",
    key_variables=("GEMINI_API_KEY",),
    api="Gemini",
    subscription="Google account",
    log_in="gemini",
)
CLIS = {cli.name: cli for cli in (CLAUDE, CODEX, GEMINI)}


def setup_folder() -> Path:
    return paths.data_folder() / "clis"


def bin_folder() -> Path:
    return setup_folder() / "node_modules" / ".bin"


def version(file: Path) -> str | None:
    """From the package, else from the folder that an installer named after it. Asking the CLI is slow."""
    if package := installation.package_of(file):
        written = installation.manifest(package).get("version", "")
    else:
        written = "".join(re.findall(r"/(?:versions|releases|Caskroom/[^/]+|Cellar/[^/]+)/(\d[^/]*)", str(file)))
    found = re.match(r"\d+\.\d+\.\d+", str(written))
    return found[0] if found else None


def host(url: str) -> str:
    """An address as an entry of the allow-list."""
    parts = urlsplit(url)
    name = f"[{parts.hostname}]" if ":" in (parts.hostname or "") else parts.hostname
    return f"{name}:{parts.port or (443 if parts.scheme == 'https' else 80)}"
