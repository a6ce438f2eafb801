"""The MCP server: how it reads arguments, which files a caller may name, and its tools. A tool's docstring is what the
calling model reads.
"""

import asyncio
import contextlib
import itertools
import json
import os
import signal
import time
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any, NoReturn
from urllib.parse import unquote, urlsplit

from mcp.server.mcpserver import Context, ListRoots, MCPServer, Resolve
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import CallToolResult, InputRequiredResult, ListRootsResult, TextContent, ToolAnnotations
from pydantic import AfterValidator, Field, ValidationError

from agentteam.cli.mcp.runs import ServedRun, ServedRuns, before_start, cut, reply_for
from agentteam.core.errors import Rejected, UsageError, did_you_mean
from agentteam.core.text import one_line
from agentteam.inputs.git import checkouts
from agentteam.inputs.git.checkouts import Checkout
from agentteam.inputs.git.snapshots import is_untracked_credential
from agentteam.runs import build, review
from agentteam.runs.ask import Question, choose_team
from agentteam.runs.request import RunRequest
from agentteam.runs.teams import AskMethod, Team
from agentteam.store import Store

_MOST_FAULTS = 5


class CarefulServer(MCPServer[Any]):
    async def call_tool(
        self, name: str, arguments: dict[str, Any], context: Context[Any, Any] | None = None
    ) -> CallToolResult | InputRequiredResult:
        """Refuse unknown arguments. The library drops them, so a misspelt `paths` would review everything."""
        for tool in (each for each in await self.list_tools() if each.name == name):
            known = tool.input_schema["properties"]
            for unknown in arguments.keys() - known:
                raise ToolError(f"`{name}` has no argument '{one_line(unknown, 40)}'. {did_you_mean(unknown, known)}")
        try:
            return await super().call_tool(name, _without_empty(arguments), context)
        except ToolError as error:
            if type(error) is not ToolError or not isinstance(error.__cause__, ValidationError):
                raise
            faults = (f"`{it['loc'][0]}`: {it['msg']}." for it in error.__cause__.errors()[:_MOST_FAULTS])
            raise ToolError(" ".join(faults).replace("Value error, ", "")) from None


def _without_empty(arguments: dict[str, Any]) -> dict[str, Any]:
    """Some models fill in every argument, with an empty value for those that they don't mean."""
    kept = {}
    for name, value in arguments.items():
        given = [each for each in value if not _is_empty(each)] if isinstance(value, list) else value
        if not _is_empty(given):
            kept[name] = given
    return kept


def _is_empty(value: Any) -> bool:
    return value is None or value == [] or (isinstance(value, str) and not value.strip())


class Project:
    def __init__(self, roots: Iterable[Path]) -> None:
        self._roots = [root for root in dict.fromkeys(path.resolve() for path in roots) if not _holds_home(root)]

    def repository(self) -> Path:
        """Return the first root that lies in a git checkout."""
        for root in self._roots:
            if (top := next(iter(_checkouts(root)), None)) and not _holds_home(top):
                return root
        raise UsageError(f"There is no git repository to work on. {self._where()}")

    def attachment(self, written: str) -> Path:
        """Return the real path of a file or folder that the caller may attach, or raise UsageError."""
        name = f"'{one_line(written)}'"
        places = (Path(os.path.realpath(root / written)) for root in self._roots if written and "\0" not in written)
        path = next((it for it in places if os.path.exists(it) and any(map(it.is_relative_to, self._roots))), None)
        if path is None:
            raise UsageError(f"{name} is no file or folder of the project. {self._where()}")
        tops = [top for top in _checkouts(path) if not _holds_home(top)]
        if not all(_is_listed(inner, top) for inner, top in zip([path, *tops], tops, strict=False)):
            raise UsageError(f"{name} is ignored by git, so it may hold secrets. Attach other files.")
        if path.is_file() and (is_untracked_credential(path) or (tops and _is_overlooked(path, tops[0]))):
            raise UsageError(f"{name} is a credential, or holds local changes that git overlooks. Attach other files.")
        if not tops and path.is_dir() and next(path.rglob(".git"), None):
            raise UsageError(f"{name} holds a repository with its ignored files. Attach that repository itself.")
        return path

    def _where(self) -> str:
        if not self._roots:
            return "The server was started in the home folder or above it. Start the host in a project's folder."
        return f"The project is {', '.join(map(str, self._roots))}."


def _holds_home(folder: Path) -> bool:
    return Path.home().resolve().is_relative_to(folder)


def _checkouts(path: Path) -> list[Path]:
    """Return the top folder of each checkout that contains the path, innermost first."""
    return [folder for folder in (path, *path.parents) if os.path.lexists(folder / ".git")]


def _is_overlooked(file: Path, top: Path) -> bool:
    _, _, overlooked = Checkout(top).index()
    return str(file.relative_to(top)) in overlooked


def _is_listed(path: Path, top: Path) -> bool:
    """Say whether git tracks the path or would offer to. For a folder, one such file in it is enough."""
    literal = checkouts.in_checkout(top).with_env(GIT_LITERAL_PATHSPECS="1")
    try:
        return bool(literal("ls-files", "--cached", "--others", "--exclude-standard", "--", str(path)))
    except Rejected as error:
        raise UsageError(f"Can't tell what git ignores in {top}: {error}") from None


PROGRESS_SECONDS = 2
MAX_ARGUMENT, MAX_ERROR = 20_000, 4_000  # characters; a question or a task may be longer


def _ask_for_roots(context: Context[Any, Any]) -> ListRoots | ListRootsResult:
    offered = context.client_capabilities and context.client_capabilities.roots is not None
    return ListRoots() if offered else ListRootsResult(roots=[])


def _short(text: str) -> str:
    if len(text) > MAX_ARGUMENT or "\0" in text:
        raise ValueError(f"give at most {MAX_ARGUMENT:,} characters, and no zero byte")
    return text


Short = Annotated[str, AfterValidator(_short)]
Roots = Annotated[ListRootsResult, Resolve(_ask_for_roots)]
TeamName = Annotated[Short | None, Field(description="Agents with commas, such as 'claude,codex:2', or a saved team.")]
AgentName = Annotated[Short | None, Field(description="One agent, such as 'codex'.")]


class Tools:
    def __init__(self, runs: ServedRuns, wait_seconds: float) -> None:
        self._runs, self._wait_seconds, self._folder = runs, wait_seconds, Path.cwd()

    async def ask(
        self,
        context: Context[Any, Any],
        roots: Roots,
        question: Annotated[str, Field(description="Complete in itself: the team sees nothing of your conversation.")],
        members: TeamName = None,
        method: AskMethod | None = None,
        files: Annotated[tuple[Short, ...], Field(description="Files or folders of the project to attach.")] = (),
    ) -> CallToolResult:
        """Get a second opinion: several vendors' agents answer independently, and you learn who dissented and why.

        It costs the user money and takes minutes. The method `cascade` is the cheapest for a short, exact answer.
        """

        @contextlib.contextmanager
        def prepare() -> Iterator[RunRequest]:
            attached = [self._project(roots).attachment(name) for name in files]
            team, _ = choose_team(Team(), members, {"method": method}, rehearsal=False)
            with Question(question, team, attached).request() as request:
                yield request

        return await _follow(self._runs.start(prepare), context, self._wait_seconds)

    async def review(
        self,
        context: Context[Any, Any],
        roots: Roots,
        base: Annotated[Short | None, Field(description="Review all that has changed since this branch.")] = None,
        revision: Annotated[Short | None, Field(description="Review one commit, or a range A..B.")] = None,
        staged: bool = False,
        paths: Annotated[tuple[Short, ...], Field(description="Only these files or folders.")] = (),
        focus: Annotated[Short | None, Field(description="What to give particular care.")] = None,
        team: TeamName = None,
        verify: AgentName = None,
    ) -> CallToolResult:
        """Have several vendors' agents review a change in this repository, by default what isn't committed yet.

        Another checks their findings. It changes nothing, costs the user money and takes minutes.
        """

        ways = [name for name, used in (("base", base), ("revision", revision), ("staged", staged)) if used]
        if len(ways) > 1:
            raise ToolError(f"`{ways[0]}` and `{ways[1]}` each say what to review. Give one of them.")

        def prepare() -> nullcontext[RunRequest]:
            what = review.ReviewOptions(
                folder=self._project(roots).repository(),
                base=base,
                revision=revision,
                staged=staged,
                paths=paths,
                focus=focus,
                team=team,
                verify=verify,
            )
            return nullcontext(review.request(what))

        return await _follow(self._runs.start(prepare), context, self._wait_seconds)

    async def build(
        self,
        context: Context[Any, Any],
        roots: Roots,
        task: Annotated[str, Field(description="Complete in itself: the team sees only this and the repository.")],
        check: Annotated[Short | None, Field(description="A command that must pass, such as 'pytest -q'.")] = None,
        plan: AgentName = None,
        execute: TeamName = None,
        verify: AgentName = None,
    ) -> CallToolResult:
        """Have agents plan, make and verify a change in a copy of this repository, and get the patch.

        The user's files stay as they are. It costs the user money, and often takes more than ten minutes.
        """

        def prepare() -> contextlib.AbstractContextManager[RunRequest]:
            folder = self._project(roots).repository()
            what = build.BuildOptions(folder=folder, task=task, check=check, plan=plan, execute=execute, verify=verify)
            return build.request(what)

        return await _follow(self._runs.start(prepare), context, self._wait_seconds)

    async def wait(self, context: Context[Any, Any], run: str) -> CallToolResult:
        """Wait for a run whose status was `running`, for a while more. This costs nothing."""
        with _as_tool_error():
            return await _follow(self._runs.find(run), context, self._wait_seconds)

    async def cancel(self, run: str) -> CallToolResult:
        """Stop a run and its agents. The user can resume it later."""
        with _as_tool_error():
            await (found := self._runs.find(run)).cancel()
            return _reply(found, wanted=("interrupted",))

    def _project(self, roots: ListRootsResult) -> Project:
        addresses = (urlsplit(str(root.uri)) for root in roots.roots)
        return Project([self._folder, *(Path(unquote(it.path)) for it in addresses if it.scheme == "file")])


async def _follow(run: ServedRun, context: Context[Any, Any], seconds: float) -> CallToolResult:
    """Wait until the run ends or `seconds` have passed, and reply. If the call is cancelled, so is the run."""
    deadline, count = time.monotonic() + seconds, itertools.count(1)
    try:
        while not run.task.done() and (left := deadline - time.monotonic()) > 0:
            await context.report_progress(next(count), message=run.news)
            await asyncio.wait([run.task], timeout=min(left, PROGRESS_SECONDS))
    except asyncio.CancelledError:
        run.stop()
        raise
    with _as_tool_error():
        if run.task.done() and not run.task.cancelled():
            run.task.result()
        return _reply(run)


def _reply(run: ServedRun, wanted: tuple[str, ...] = ()) -> CallToolResult:
    if run.handle is None:
        reply = before_start(run.id, stopped=run.task.done())
    else:
        with Store() as store:
            reply = reply_for(store.find(run.id))
    text = TextContent(type="text", text=json.dumps(reply, ensure_ascii=False))
    failed = reply["status"] not in ("done", "unmet", "running", *wanted)
    return CallToolResult(content=[text], structured_content=reply, is_error=failed)


@contextlib.contextmanager
def _as_tool_error() -> Iterator[None]:
    try:
        yield
    except (UsageError, OSError) as error:
        raise ToolError(cut(str(error), MAX_ERROR)) from None


async def serve(budget: float, max_calls: int, wait_seconds: float) -> NoReturn:
    """Serve until the host closes stdin or sends a signal, and end all agents before exiting."""
    runs = ServedRuns(budget, max_calls)
    server = CarefulServer("agentteam", version=version("agentteam"), log_level="WARNING")
    tools = Tools(runs, wait_seconds)
    for tool in (tools.ask, tools.review, tools.build):  # they spend money, so a host should ask its user
        server.add_tool(tool, annotations=ToolAnnotations(read_only_hint=False, destructive_hint=False))
    server.add_tool(tools.wait, annotations=ToolAnnotations(read_only_hint=True))
    server.add_tool(tools.cancel, annotations=ToolAnnotations(destructive_hint=False, open_world_hint=False))
    ended, serving = asyncio.Event(), asyncio.create_task(server.run_stdio_async())
    serving.add_done_callback(lambda _: ended.set())
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, ended.set)
    await ended.wait()
    await runs.close()
    if serving.done() and not serving.cancelled():
        serving.result()
    os._exit(0)  # the library's thread that reads stdin can't be stopped
