"""One real call through each agent, and what its failure points to."""

import os
import re
import urllib.error
import urllib.request
from collections.abc import Iterator, Sequence
from dataclasses import replace
from http.client import HTTPException
from urllib.parse import urlsplit

from agentteam.agents.cli import Cli
from agentteam.cli.diagnostics.checks import try_step
from agentteam.cli.diagnostics.findings import Cause, Finding
from agentteam.config import AgentConfig, Config
from agentteam.core.loopback import is_loopback
from agentteam.core.model import AttemptResult, Failure, Member, Step, Tokens
from agentteam.core.text import dollars, duration
from agentteam.execution.backends import Sandbox
from agentteam.execution.local import LocalExecutor

PROMPT = "This is a check of the connection. Use no tools, and reply with the one word OK."
TIMEOUT_SECONDS = 180
_WITH_TOOLS, _WITHOUT = Tokens(input=20_000, output=500), Tokens(input=200, output=500)  # a CLI adds its own prompt
_ASSUMED_RATE = 10  # dollars for a million tokens
_NO_CONNECTION = r"(?i)certificate|TLS|SSL|EPERM|not permitted|error sending request|fetch failed|connect\b|resolve"
_HEADLINES: dict[Cause, str] = {
    "auth": "The key or login was refused.",
    "model": "The model is not available to this account.",
    "quota": "The account is out of credit or quota.",
    "outage": "The service is down or overloaded, so try again later.",
    "network": "The service can't be reached, even from outside the sandbox. Check your network, proxy and base_url.",
    "sandbox": "The sandbox is in the way.",
    "other": "The call failed.",
}


def costs(config: Config, names: Sequence[str]) -> Iterator[str]:
    """What each call may cost, and who pays."""
    for name in names:
        settings = config.agent(Member(agent=name))
        ready = settings.create().preflight(os.environ)
        agent = settings.model_copy(update={"model": ready.model}).create()
        tokens = _WITH_TOOLS if agent.capabilities.tools else _WITHOUT
        if ready.free or settings.cost_per_call is not None:
            price = dollars(settings.cost_per_call or 0)
        elif (listed := agent.list_price(tokens)) is not None:
            price = f"up to about {dollars(listed)} at list prices"
        else:
            guess = dollars((tokens.input + tokens.output) * _ASSUMED_RATE / 1e6)
            price = f"price unknown ({guess} if a million tokens cost ${_ASSUMED_RATE})"
        yield f"{name}: {price}, paid by {ready.pays}"


def call(config: Config, name: str, sandbox: Sandbox) -> tuple[Finding, float | None]:
    """With what it cost."""
    step = Step(member=Member(agent=name), prompt=PROMPT, effort="low", timeout=TIMEOUT_SECONDS)
    result = try_step(LocalExecutor(config, dict(os.environ), sandbox, None), step)
    finding = _finding(config.agents[name], result, sandbox)
    return replace(finding, subject=f"Live call to {name}"), result.cost_usd


def _finding(agent: AgentConfig, result: AttemptResult, sandbox: Sandbox) -> Finding:
    if result.failure is None:
        cost = dollars(result.cost_usd or 0, complete=result.cost_usd is not None)
        model = result.served_model or result.model or "it"
        return Finding("ok", f"{model} answers in {duration(result.seconds)}, cost {cost}")
    if result.failure.kind == "contract":
        return Finding("note", f"It ended well, but its reply is of no use. {result.failure.message}")
    cause, more = _diagnose(agent, result.failure, result.refused_hosts, sandbox)
    return Finding("fault", f"{_HEADLINES[cause]} {more}{result.failure.message}", cause=cause)


def _diagnose(agent: AgentConfig, failure: Failure, refused: Sequence[str], sandbox: Sandbox) -> tuple[Cause, str]:
    if failure.kind == "auth" or failure.kind == "model" or failure.kind == "quota":
        return failure.kind, ""
    if refused and failure.kind != "overload":
        return "sandbox", f"It refused {', '.join(refused)}: add that to this agent's `hosts`. "
    cli = created if isinstance(created := agent.create(), Cli) else None
    overloaded = failure.kind == "overload"
    unconnected = sandbox.confines and not overloaded and re.search(_NO_CONNECTION, failure.message)
    if not (url := cli.url(cli.credential(os.environ), os.environ) if cli else agent.base_url):
        if unconnected:
            return "sandbox", "It reaches only its `hosts`, by $HTTPS_PROXY. "
        return ("outage" if overloaded else "other"), ""
    if failure.kind not in ("overload", "dropped", "timeout", "silence"):
        return "other", ""
    if not _answers(url):  # to a CLI, the gateway passes that on as a server's error
        return "network", ""
    if cli and unconnected:  # an API agent's calls don't pass through the sandbox
        return "sandbox", f"{urlsplit(url).hostname} answers outside it. Check SSL_CERT_FILE and your proxy variables. "
    return "outage", ""


def _answers(url: str) -> bool:
    """To a request without any key."""
    parts = urlsplit(url)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({} if is_loopback(parts.hostname) else None))
    try:
        opener.open(f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}/", timeout=15).close()
    except urllib.error.HTTPError as error:
        error.close()
    except (OSError, ValueError, HTTPException):
        return False
    return True
