"""The server as a process, with the official client."""

import asyncio
import json
import os
import signal
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
from mcp import Client, StdioServerParameters
from mcp.types import ListRootsResult, Root

import agentteam
from agentteam.cli.mcp.server import Project
from agentteam.core.errors import UsageError
from tests.support.checkouts import checkout, fill, git, snapshot
from tests.support.cluster import running
from tests.support.project import eventually
from tests.support.reviews import answering, finding

ANSWER = f"cat inbox/attachments/* > answer.md; echo Because. >> answer.md; {answering(answer='42')}"
SOLO = {"question": "Why?", "members": "ann", "method": "solo"}


@asynccontextmanager
async def connected(folder, *flags, hasty=False, **options):
    arguments = ["-m", "agentteam", "mcp", *flags, *(["--wait", "0"] if hasty else [])]
    server = StdioServerParameters(command=sys.executable, args=arguments, cwd=folder, env=os.environ)
    async with Client(server, **options) as client:
        yield client


async def until(condition):
    await asyncio.to_thread(eventually, condition)


def test_ask_review_and_build_give_short_results_and_change_nothing(project):
    fill(checkout(project.folder, {"shop.py": "a = 1\n", "notes.txt": "A note.\n"}), {"shop.py": "a = 2\n"})
    many = [finding("low", "shop.py", line, "Wordy", "x" * 2000) for line in range(1, 31)]
    project.agent("ann", ANSWER)
    project.agent("rev", answering(summary="Fix it.", findings=[*many, finding("high", "shop.py", 1, "Worst")]))
    project.agent("maker", "echo Plan. > plan.md; echo Done. > notes.md; echo 'b = 3' >> repo/shop.py")
    project.agent("yes", answering(approved=True, reasons="Fine."))
    before, news = snapshot(project.folder), []

    async def note(progress, total, message):
        news.append(message)

    async def session():
        async with connected(project.folder) as client:
            tools = {tool.name: list(tool.input_schema["properties"]) for tool in (await client.list_tools()).tools}
            team = {"plan": "maker", "execute": "maker", "verify": "yes"}
            return tools, await asyncio.gather(
                client.call_tool("ask", SOLO | {"files": ["notes.txt"]}, progress_callback=note),
                client.call_tool("review", {"team": "rev", "verify": "rev"}),
                client.call_tool("build", {"task": "Add b.", "check": "grep -qx 'b = 3' shop.py", **team}),
                client.call_tool("build", {"task": "Add b.", "check": "test -e notes.txt", **team}),
            )

    tools, replies = asyncio.run(session())
    assert tools == {
        "ask": ["question", "members", "method", "files"],
        "review": ["base", "revision", "staged", "paths", "focus", "team", "verify"],
        "build": ["task", "check", "plan", "execute", "verify"],
        "wait": ["run"],
        "cancel": ["run"],
    }
    assert [reply.is_error for reply in replies] == [False] * 4, replies
    asked, reviewed, built, unseen = (reply.structured_content for reply in replies)
    assert asked["result"]["answer"] == "A note.\nBecause." and news
    assert (reviewed["result"]["findings"][0]["title"], reviewed["result"]["more_findings"]) == ("Worst", 11)
    assert len(json.dumps(reviewed)) < 25_000
    assert built["result"]["accepted"] and "+b = 3" in built["result"]["patch"]
    assert [each["result"]["edits"][0]["check_passed"] for each in (built, unseen)] == [True, None]
    assert snapshot(project.folder) == before
    project.cli("apply", built["run"])
    assert (project.folder / "shop.py").read_text() == "a = 2\nb = 3\n"


@pytest.mark.parametrize("flags", [("--budget", "3"), ("--max-calls", "3")])
def test_the_limits_hold_for_all_runs_together(project, flags):
    project.agent("ann", f"echo Because. | tee answer.md > analysis.md; {answering(answer='1')}", cost_per_call=1)
    team = {"question": "Why?", "members": "ann:5"}

    async def session():
        async with connected(project.folder, *flags) as client:
            both = await asyncio.gather(client.call_tool("ask", team), client.call_tool("ask", team))
            return both, [await client.call_tool("ask", SOLO) for _ in range(2)]

    both, (_, last) = asyncio.run(session())
    assert sum(run["cost_usd"] for run in project.json("runs")) == 3
    assert last.is_error and "reached its limit" in last.content[0].text
    paused = next(reply for reply in both if reply.structured_content)
    assert paused.is_error and "agentteam resume" in paused.structured_content["message"]


def test_a_long_run_is_waited_for_or_cancelled(project):
    project.agent("ann", f"sleep 3; {ANSWER}")
    project.agent("slow", "sleep 61.5")

    async def session():
        async with connected(project.folder, hasty=True) as client:
            reply = (await client.call_tool("ask", SOLO)).structured_content
            assert (reply["status"], "result" in reply) == ("running", False)
            while reply["status"] == "running":
                await asyncio.sleep(0.3)
                reply = (await client.call_tool("wait", {"run": reply["run"]})).structured_content
            assert reply["result"]["answer"] == "Because."
            run = (await client.call_tool("ask", SOLO | {"members": "slow"})).structured_content["run"]
            await until(lambda: running("sleep", "61.5"))
            stopped = await client.call_tool("cancel", {"run": run})
            assert (stopped.structured_content["status"], running("sleep", "61.5")) == ("interrupted", 0)
            assert "started no run" in (await client.call_tool("wait", {"run": "0"})).content[0].text

    asyncio.run(session())


@pytest.mark.parametrize("how", ["cancelled", "closed", signal.SIGTERM, signal.SIGKILL], ids=str)
def test_no_agent_outlives_its_call_or_its_host_and_the_run_resumes(project, how):
    seconds = f"62.{os.getpid()}"
    project.agent("ann", f"sleep {seconds}")
    with project.spawn("mcp", stdin=subprocess.PIPE) as server:

        def send(**message):
            print(json.dumps({"jsonrpc": "2.0", **message}), file=server.stdin, flush=True)

        client = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "a", "version": "1"}}
        send(id=1, method="initialize", params=client)
        assert json.loads(server.stdout.readline())["id"] == 1
        send(method="notifications/initialized")
        send(id=2, method="tools/call", params={"name": "ask", "arguments": SOLO})
        eventually(lambda: running("sleep", seconds))
        if how == "cancelled":
            send(method="notifications/cancelled", params={"requestId": 2})
        elif how == "closed":
            server.stdin.close()
        else:
            server.send_signal(how)
        eventually(lambda: not running("sleep", seconds) and agentteam.load().status == "interrupted", 20)
        assert how == "cancelled" or server.wait(20) == (-9 if how == signal.SIGKILL else 0)
    project.agent("ann", ANSWER)
    assert project.cli("resume").stdout == "Because.\n"


@pytest.mark.parametrize("mode", ["legacy", "auto"])
def test_a_server_in_the_home_folder_works_only_in_the_clients_roots(project, mode):
    fill(Path.home(), {"private.txt": "Private."})
    project.write("a b/notes.txt", "A note.\n")
    project.agent("ann", ANSWER)

    async def roots(_):
        return ListRootsResult(roots=[Root(uri=it.as_uri()) for it in (Path("/"), project.folder / "a b")])

    async def session():
        async with connected(Path.home(), list_roots_callback=roots, mode=mode) as client:
            return [await client.call_tool("ask", SOLO | {"files": [name]}) for name in ("private.txt", "notes.txt")]

    refused, allowed = asyncio.run(session())
    assert refused.is_error and "no file or folder of the project" in refused.content[0].text
    assert allowed.structured_content["result"]["answer"] == "A note.\nBecause."


@pytest.fixture
def work(tmp_path):
    fill(tmp_path, {"outside.txt": "x"})
    work = checkout(
        tmp_path / "work", {".gitignore": ".env\n*.key\nvendor/\n", "src/a.py": "x", "*": "x", "db.ini": ""}
    )
    fill(work, {".env": "x", "keys/a.key": "x", "new.txt": "x", ".env.local": "x", "db.ini": "secret"})
    git(work, "update-index", "--skip-worktree", "db.ini")
    checkout(work / "vendor/lib", {"b.py": "x"})
    for link, target in {"out": "../outside.txt", "up": "..", "env.txt": ".env", "inner": "src/a.py"}.items():
        (work / link).symlink_to(target)
    return work


@pytest.mark.parametrize(
    "name",
    ["../outside.txt", "out", "up/outside.txt", "/", "", "a\0b", ".env", "env.txt", "keys", ".git/config", ".git",
     "vendor/lib/b.py", "src/../.env", "gone.txt", ".env.local", "db.ini"],
)  # fmt: skip
def test_what_is_outside_or_ignored_is_not_attached(work, name):
    with pytest.raises(UsageError):
        Project([work]).attachment(name)


def test_what_git_would_track_is_attached(work):
    found = [Project([work]).attachment(name) for name in ("new.txt", "inner", "src", ".", str(work / "*"))]
    assert found == [work / "new.txt", work / "src/a.py", work / "src", work, work / "*"]
    with pytest.raises(UsageError, match="holds a repository"):
        Project([work.parent]).attachment(".")


def test_a_repository_of_the_home_folder_is_no_project():
    checkout(Path.home(), {"notes/a.txt": "x"})
    with pytest.raises(UsageError, match="no git repository"):
        Project([Path.home() / "notes"]).repository()


def test_unfit_arguments_and_a_fifth_run_get_a_short_reason_and_cost_nothing(project):
    fill(checkout(project.folder, {"shop.py": "a = 1\n"}), {"shop.py": "a = 2\n"})
    project.agent("ann", "sleep 60")
    team = {"team": "ann", "verify": "ann"}
    unfit = [
        ({"revision": "x" * 300_000}, "at most 20,000 characters"),
        ({"focus": "x" * 300_000}, "at most 20,000 characters"),
        ({"team": "ann/a\0b"}, "no zero byte"),
        ({"team": "x" * 19_000}, "There is no agent"),
        ({"base": "--output=written"}, "is no branch"),
        ({"path": ["shop.py"]}, "no argument 'path'. Did you mean 'paths'?"),
        ({"budget": 100}, "no argument 'budget'"),
        ({"paths": 3}, "`paths`: Input should be"),
        ({"base": "main", "staged": True}, "`base` and `staged` each say"),
    ]

    async def session():
        async with connected(project.folder, "--wait", "3") as client:
            for arguments, reason in unfit:
                reply = await client.call_tool("review", team | arguments)
                assert reply.is_error and reason in reply.content[0].text and len(reply.content[0].text) < 5000
                assert "pydantic" not in reply.content[0].text
            return await asyncio.gather(*(client.call_tool("ask", SOLO) for _ in range(5)))

    [refused] = [reply for reply in asyncio.run(session()) if reply.is_error]
    assert "4 runs are at work" in refused.content[0].text and len(project.json("runs")) == 4


def test_runs_draw_on_one_pool_and_empty_arguments_count_as_absent(project):
    fill(checkout(project.folder, {"shop.py": "a = 1\n"}), {"shop.py": "a = 2\n"})
    reply = answering(summary="Fix it.", findings=[finding("high", "shop.py", 1, "Wrong")])
    project.agent("quick", reply, cost_per_call=1)
    project.agent("slow", f"sleep 1; {reply}", cost_per_call=1)
    empty = {"base": "main", "revision": "", "paths": None, "staged": None, "focus": " ", "verify": "quick"}

    async def session():
        async with connected(project.folder, "--max-calls", "10", "--budget", "10") as client:
            teams = ("slow", "slow", "slow", "quick:3")
            return await asyncio.gather(*(client.call_tool("review", empty | {"team": team}) for team in teams))

    replies = [reply.structured_content for reply in asyncio.run(session())]
    assert [(reply["status"], reply["calls"]) for reply in replies] == [("done", 2)] * 3 + [("done", 4)]


def test_a_call_returns_in_time_while_the_check_first_runs(project):
    checkout(project.folder, {"shop.py": "a = 1\n"})
    project.agent("maker", "echo Plan. > plan.md; echo Done. > notes.md; echo 'b = 3' >> repo/shop.py")
    project.agent("yes", answering(approved=True, reasons="Fine."))
    task = {"task": "Add b.", "plan": "maker", "execute": "maker", "verify": "yes"}

    async def session():
        async with connected(project.folder, "--wait", "1") as client:
            reply = (await client.call_tool("build", task | {"check": "sleep 63.5"})).structured_content
            assert (reply["status"], reply["calls"]) == ("running", 0)
            await until(lambda: running("sleep", "63.5"))
            stopped = (await client.call_tool("cancel", {"run": reply["run"]})).structured_content
            assert (stopped["status"], running("sleep", "63.5")) == ("interrupted", 0)
            check = "grep -q b shop.py || { sleep 1.5; false; }"
            first = reply = (await client.call_tool("build", task | {"check": check})).structured_content
            while reply["status"] == "running":
                reply = (await client.call_tool("wait", {"run": first["run"]})).structured_content
            return first, reply

    first, last = asyncio.run(session())
    assert (first["folder"], last["status"]) == (None, "done")
    assert [run["run"] for run in project.json("runs")] == [first["run"]]
