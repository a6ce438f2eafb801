"""`doctor`: first the checks that are free, and then, with `--live`, one real call to each agent."""

import asyncio
import os
import platform
import re
import sys
import tempfile
import urllib.error
import urllib.request
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from http.client import HTTPException
from importlib import metadata
from pathlib import Path
from typing import Literal
from urllib.parse import urlsplit

from agentteam import inputs
from agentteam.agents import CLIS, image_model
from agentteam.agents.base import NotReady
from agentteam.agents.cli import Cli, bin_folder, version
from agentteam.agents.spending import NoBudget
from agentteam.config import BUILT_IN, AgentConfig, Config, load
from agentteam.core import paths
from agentteam.core.errors import UsageError
from agentteam.core.model import AttemptResult, Charge, Contract, Failure, Member, Step, Tokens
from agentteam.core.text import dollars, duration, plural, printable
from agentteam.execution import selftest
from agentteam.execution.attempt import Assignment
from agentteam.execution.backends import Sandbox, supervised
from agentteam.execution.local import SECRET_NAME, LocalExecutor
from agentteam.rehearsal import StandIn, redirect
from agentteam.store import Store
from agentteam.views import listing
from agentteam.views.terminal import emit_json, wrapped

Cause = Literal["auth", "model", "quota", "outage", "network", "sandbox", "other"]
# These match a key that was pasted in place of a variable's name, and a URL's user, password and query.
_SECRET_FORMS = re.compile(r"\b(sk-|AIza|gsk_|hf_|xai-|ya29\.|eyJ)[\w.-]{8,}|(?<=://)[^/\s]+(?=@)|(?<=[?&])\w+=[^\s&]+")


@dataclass(frozen=True)
class Finding:
    verdict: Literal["ok", "note", "fault"]
    text: str  # for a fault, this includes the fix
    subject: str = ""
    cause: Cause | None = None  # set when a step failed


def doctor(back_end: str, *, live: bool, as_json: bool) -> int:
    """Make the checks, print what they find, and return the exit code."""
    report, config = _Report(as_json), None
    report.say(f"Configuration: {paths.config_file()}{'' if paths.config_file().exists() else ' (none)'}")
    report.say(f"Data: {paths.data_folder()}")
    report.add("Store", _store_size())
    try:
        config = load()
    except UsageError as error:
        if not as_json:
            raise
        report.add("Configuration", Finding("fault", str(error)))
    else:
        sandbox = _sandbox(report, back_end)
        ready = _agents(report, config, sandbox)
        report.add("Image tool", _image_tool(config))
        if live:
            _call_each(report, config, ready, sandbox)
    report.finish(config)
    return 2 if report.faults else 0


class _Report:
    """Prints findings as they come, or all at the end as JSON."""

    def __init__(self, as_json: bool) -> None:
        self.costs: list[float | None] = []  # one for each live call
        self._as_json = as_json
        self._findings: list[Finding] = []

    @property
    def faults(self) -> int:
        return sum(finding.verdict == "fault" for finding in self._findings)

    def say(self, text: str, *, always: bool = False) -> None:
        if always or not self._as_json:
            stream = sys.stderr if self._as_json else sys.stdout
            print(wrapped(printable(text), stream, hang=7), file=stream, flush=True)

    def add(self, subject: str, *findings: Finding) -> None:
        if not self._findings or self._findings[-1].subject != subject:
            self.say(f"\n{subject}")
        for finding in findings:
            self._findings.append(replace(finding, subject=subject))
            self.say(f"  {finding.verdict:<6} {finding.text}".replace("\n", "\n" + " " * 9))

    def finish(self, config: Config | None) -> None:
        """Print the totals, or the whole JSON document."""
        known, complete = sum(filter(None, self.costs), 0.0), None not in self.costs
        calls = f"{plural(len(self.costs), 'call')}, cost {dollars(known, complete=complete)}."
        spent = calls if self.costs else "Nothing was spent."
        self.say(f"\n{plural(self.faults, 'fault') if self.faults else 'No faults'}. {spent}")
        if self._as_json:
            document = {
                "version": metadata.version("agentteam"),
                "python": platform.python_version(),
                "platform": platform.platform(),
                "faults": self.faults,
                "calls": len(self.costs),
                "cost_usd": known if complete else None,
                "findings": [asdict(each) | {"text": redact(each.text, config)} for each in self._findings],
            }
            emit_json(document)


def redact(text: str, config: Config | None) -> str:
    """Mask the values of secret variables and anything shaped like a key, and write the home folder as `~`."""
    named = {agent.key_env for agent in config.agents.values()} | {config.image_tool.key_env} if config else set()
    secrets = [value.strip() for name, value in os.environ.items() if name in named or SECRET_NAME.search(name)]
    masked = _SECRET_FORMS.sub("[masked]", inputs.mask(text.encode(errors="replace"), secrets).decode(errors="replace"))
    home = os.path.expanduser("~").rstrip("/")
    return re.sub(rf"(?<![\w./-]){re.escape(home)}(?![\w.-])", "~", masked) if home else masked


def _store_size() -> Finding:
    try:
        with Store(only_reading=True) as store:
            count, space = store.listing(most=1).count, store.size_bytes()
    except UsageError as error:
        return Finding("fault", str(error))
    hint = " `agentteam runs --prune 30d` deletes the files of older runs." * bool(count)
    return Finding("ok", f"{plural(count, 'run')}, {listing.size(space)}.{hint}")


def _sandbox(report: _Report, back_end: str) -> Sandbox | None:
    """Check the sandbox, and return it if it can be used."""
    try:
        sandbox = selftest.choose(back_end)
    except UsageError as error:
        report.add("Sandbox", Finding("fault", str(error)))
        return None
    found = Finding("ok", f"{sandbox.name} passes its check") if sandbox.confines else Finding("note", sandbox.name)
    report.add("Sandbox", found, *(Finding("note", lack) for lack in sandbox.lacks))
    return sandbox


def _agents(report: _Report, config: Config, sandbox: Sandbox | None) -> list[str]:
    """Check each agent, and return the names of those that are ready for a live call."""
    ready = []
    for name, agent in config.agents.items():
        if agent.kind not in CLIS and name in BUILT_IN and agent == AgentConfig(**BUILT_IN[name]):
            continue  # most people don't run this built-in server, so its absence is no fault
        earlier_faults = report.faults
        for finding in _agent(config, name, sandbox):
            report.add(f"Agent {name}", finding)
        # An agent without tools and without a model leaves us no model to call.
        if report.faults == earlier_faults and (agent.model or agent.create().capabilities.tools):
            ready.append(name)
    return ready


def _image_tool(config: Config) -> Finding:
    try:
        ready = image_model.ready(config.image_tool, os.environ)
    except NotReady as error:
        return Finding("note", str(error))
    return Finding("ok", f"{ready.model}, paid by {ready.pays}")


def _agent(config: Config, name: str, sandbox: Sandbox | None) -> Iterator[Finding]:
    agent = config.agents[name]
    if cli := CLIS.get(agent.kind):
        try:
            cli.program(os.environ)
        except NotReady as error:
            yield Finding("fault", str(error))
            return
        path = cli.path(os.environ)
        found = version(path.resolve()) or "of unknown version"
        verdict: Literal["ok", "note"] = "ok" if found == cli.package.tested else "note"
        yield Finding(verdict, f"{cli.title} {found} (tested: {cli.package.tested}) at {path}")
    yield from paying(agent, config)
    if cli and sandbox:
        yield _rehearse(config, name, sandbox)


def paying(agent: AgentConfig, config: Config) -> Iterator[Finding]:
    """Say who pays for the agent, and what stands in its way."""
    needs_model = not (agent.model or agent.kind in CLIS)  # a team may supply one, and a CLI has its own
    with_model = agent.model_copy(update={"model": "any"}) if needs_model else agent
    try:
        ready = with_model.create(config.price_list).preflight(os.environ)
    except NotReady as error:
        yield Finding("fault", str(error))
    else:
        yield Finding("ok", f"paid by {ready.pays}")
        yield from (Finding("note", text) for text in (*ready.warnings, *ready.notes))
    if unset := [variable for variable in agent.env if variable not in os.environ]:
        yield Finding("fault", f"Its `env` lists {', '.join(unset)}, which is not set. Export it.")
    if absent := [mount for mount in agent.mounts if not os.path.exists(mount)]:
        yield Finding("fault", f"Its `mounts` lists {', '.join(absent)}, which doesn't exist. Correct the path.")


def _rehearse(config: Config, name: str, sandbox: Sandbox) -> Finding:
    """Run a whole step against the mock server, since a CLI that answers --version may still be unable to work."""
    # The mock server makes the CLI write the image through its shell, and the text through its own file tool.
    step = Step(
        member=Member(agent=name),
        prompt="This is a check-up.",
        contract=Contract(writes=("check.md", "check.png")),
        timeout=90,
    )
    with StandIn() as stand_in:
        executor = LocalExecutor(*redirect(config, stand_in.url), sandbox, None)
        if not (failure := try_step(executor, step).failure):
            return Finding("ok", f"starts in the sandbox ({sandbox.name}), and completes a rehearsed step")
        # This is safe without a sandbox: no real model is involved, and the mock server asks only for two files.
        if sandbox.confines and not try_step(replace(executor, sandbox=supervised.unconfined()), step).failure:
            cause = f"It works outside the sandbox ({sandbox.name}), and fails inside it. {failure.message}"
            fix = "Add what it lacks to its `mounts`, try another --sandbox, or report it with `doctor --json`."
            return Finding("fault", f"{cause} {fix}", cause="sandbox")
    fix = f"Run `agentteam setup`, and put {bin_folder()} first on PATH to use the tested version."
    return Finding("fault", f"It fails a rehearsed step. {failure.message} {fix}", cause="other")


class _Bill(NoBudget):
    """Collects each request's cost from the gateway, because a CLI doesn't know what a cloud charges."""

    def __init__(self) -> None:
        self.costs: list[float | None] = []

    def settle(self, number: int, charge: Charge | None) -> None:
        self.costs += [charge.cost_usd] if charge else []


def try_step(executor: LocalExecutor, step: Step) -> AttemptResult:
    """Make one attempt at the step, and store nothing."""
    bill = _Bill()
    with tempfile.TemporaryDirectory() as folder:
        try:
            result = asyncio.run(executor.attempt(Assignment(step, Path(folder).resolve(), meter=bill)))
        except UsageError as error:
            return AttemptResult(failure=Failure(kind="startup", message=str(error)), cost_usd=0)
    if result.unmetered or not bill.costs or None in bill.costs:
        return result
    return result.model_copy(update={"cost_usd": sum(filter(None, bill.costs))})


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


def _costs(config: Config, names: Sequence[str]) -> Iterator[str]:
    """Describe what the live call to each agent may cost, and who pays for it."""
    for name in names:
        settings = config.agent(Member(agent=name))
        ready = settings.create().preflight(os.environ)
        agent = settings.model_copy(update={"model": ready.model}).create(config.price_list)
        tokens = _WITH_TOOLS if agent.capabilities.tools else _WITHOUT
        if ready.free or settings.cost_per_call is not None:
            price = dollars(settings.cost_per_call or 0)
        elif (listed := agent.list_price(tokens)) is not None:
            price = f"up to about {dollars(listed)} at list prices"
        else:
            guess = dollars((tokens.input + tokens.output) * _ASSUMED_RATE / 1e6)
            price = f"price unknown ({guess} if a million tokens cost ${_ASSUMED_RATE})"
        yield f"{name}: {price}, paid by {ready.pays}"


def _call_each(report: _Report, config: Config, ready: Sequence[str], sandbox: Sandbox | None) -> None:
    """Say what it will cost, and then make one real call to each agent."""
    if not (ready and sandbox):
        report.say("\nNo agent is ready for a live call.", always=True)
        return
    report.say("\n  ".join(("\nMaking one call to each of these:", *_costs(config, ready))), always=True)
    for name in ready:
        finding, cost = call(config, name, sandbox)
        report.add(f"Live call to {name}", finding)
        report.costs.append(cost)


def call(config: Config, name: str, sandbox: Sandbox) -> tuple[Finding, float | None]:
    """Make one real call to the agent. Return the finding and the call's cost."""
    step = Step(member=Member(agent=name), prompt=PROMPT, effort="low", timeout=TIMEOUT_SECONDS)
    result = try_step(LocalExecutor(config, dict(os.environ), sandbox, None), step)
    return _finding(config.agents[name], result, sandbox), result.cost_usd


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
    """Return why a live call failed, and any words to put before the failure's own message."""
    if failure.kind == "auth" or failure.kind == "model" or failure.kind == "quota":
        return failure.kind, ""
    if refused and failure.kind != "overload":
        return "sandbox", f"It refused {', '.join(refused)}: add that to this agent's `hosts`. "
    cli = created if isinstance(created := agent.create(), Cli) else None
    overloaded = failure.kind == "overload"
    unconnected = sandbox.confines and not overloaded and re.search(_NO_CONNECTION, failure.message)
    if not (url := cli.account(os.environ).provider.root if cli else agent.base_url):
        if unconnected:
            return "sandbox", "It reaches only its `hosts`, by $HTTPS_PROXY. "
        return ("outage" if overloaded else "other"), ""
    if failure.kind not in ("overload", "dropped", "timeout", "silence"):
        return "other", ""
    if not _answers(url):  # the gateway reports an unreachable server to a CLI as a server error
        return "network", ""
    if cli and unconnected:  # an API agent's calls don't pass through the sandbox
        return "sandbox", f"{urlsplit(url).hostname} answers outside it. Check SSL_CERT_FILE and your proxy variables. "
    return "outage", ""


def _answers(url: str) -> bool:
    """Say whether the server answers a request that carries no key."""
    parts = urlsplit(url)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({} if paths.is_loopback(parts.hostname) else None))
    try:
        opener.open(f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}/", timeout=15).close()
    except urllib.error.HTTPError as error:
        error.close()
    except (OSError, ValueError, HTTPException):
        return False
    return True
