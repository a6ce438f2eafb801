import asyncio
import os
import secrets
import signal
import socket
import socketserver
import sys
import threading
from collections import Counter
from pathlib import Path

import dask
import pytest

from agentteam import config
from agentteam.core.errors import UsageError
from agentteam.core.model import Member
from agentteam.execution.cluster import executor, worker_pool
from agentteam.execution.cluster.worker_pool import check_version
from agentteam.execution.executor import open_executor
from agentteam.store import Store
from agentteam.store.records import Options
from tests.support.checkouts import checkout, snapshot
from tests.support.cluster import Cluster, certificates, running
from tests.support.project import eventually, steps, text_of
from tests.support.tools import require

KEY = "made-up-key-of-a-worker"
ONE_STEP = "phases: [{name: work, ask: mine, prompt: Work., writes: [out.txt]}]\nresult: work\n"
TEAM = """
    inputs: {question: text}
    phases:
      - {name: explore, ask: ["mine:2"], personas: [plain, contrarian], prompt: $question, writes: [out.txt]}
      - {name: solve, ask: mine, reads: [explore], prompt: $question, writes: [out.txt]}
    result: solve
"""


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    tls = certificates(folder)
    with Cluster(folder, tmp_path_factory.getbasetemp(), MY_KEY=KEY, **tls) as cluster:
        cluster.add("first")
        yield cluster, tls


@pytest.fixture
def cluster(shared, monkeypatch):
    for name, value in shared[1].items():
        monkeypatch.setenv(name, value)
    return shared[0]


@pytest.fixture
def nap():
    """A number of seconds by which this test's sleeping agents are known."""
    return f"600.{secrets.randbelow(10**9)}"


def live_step():
    with Store() as store:
        run = store.find(None)
        return run, next((step for step in run.live_steps() if step.activity == "napping"), None)


@pytest.fixture
def till():
    """A port that counts its callers, as a vendor would."""
    with socketserver.TCPServer(("127.0.0.1", 0), lambda *_: server.calls.append(1), bind_and_activate=False) as server:
        server.calls, server.request_queue_size = [], 64
        server.server_bind()
        server.server_activate()
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        yield server
        server.shutdown()


def test_a_killed_worker_costs_only_its_steps_in_flight(project, cluster, nap, till):
    project.write("team.yaml", TEAM)
    project.rows([{"question": f"question {number}"} for number in range(4)])
    port = till.server_address[1]
    script = f"""
        bash -c 'cat < /dev/tcp/127.0.0.1/{port}'
        [ "$PLACE" = doomed ] && [ -d inbox/explore ] && exec sleep {nap}
        cat - $(find inbox -type f | sort) | cksum > out.txt
    """
    project.agent("mine", script, env=["PLACE"], hosts=[f"127.0.0.1:{port}"])
    arguments = ["run", "team.yaml", "--dataset", "rows.jsonl", "--seed", 7, "--yes"]
    local = project.json(*arguments)
    till.calls.clear()
    cluster.add("doomed", slots=8)
    coordinator = project.spawn(*arguments, "--scheduler", cluster.address)
    try:
        eventually(lambda: running("sleep", nap))
        assert cluster.leftovers("doomed")
    finally:
        cluster.workers["doomed"].kill()
    assert coordinator.wait(120) == 0, coordinator.stderr.read()
    remote = project.json("show")

    def results(document):
        return [(step["phase"], step["persona"], text_of(step, "out.txt")) for step in steps(document)]

    assert results(remote) == results(local)
    with Store() as store:
        attempts = [attempt for _, attempt in store.find(remote["run"]).attempts_after(0)]
    assert {(attempt.failure.kind, attempt.cost_usd) for attempt in attempts if attempt.failure} == {("dropped", None)}
    assert Counter(attempt.step for attempt in attempts if not attempt.failure) == {s["id"]: 1 for s in steps(remote)}
    assert len(steps(remote)) < len(till.calls) <= len(attempts) <= len(steps(remote)) + 8
    eventually(lambda: not running("sleep", nap) and not cluster.leftovers("doomed"), 10)
    assert not cluster.leftovers("first")


def test_trees_come_back_as_from_a_local_step_and_keys_stay_on_the_worker(project, cluster, monkeypatch):
    project.write(
        "edit.yaml",
        """
        inputs: {repo: git}
        phases:
          - {name: edit, ask: mine, edits: repo, prompt: Edit., writes: [out.txt]}
          - {name: test, run: "./link && git status --short && stat -c %Y tool .git/HEAD", in: repo}
        result: repo
        """,
    )
    repo = checkout(project.folder / "repo", {"kept.txt": "kept", "large": os.urandom(4_500_000)})
    script = """
        echo "$PLACE $MY_KEY" > out.txt; cd repo
        printf '#!/bin/sh\\necho ran\\n' > tool; chmod +x tool; ln -s tool link; touch "$(printf 'odd\\377')"
    """
    project.agent("mine", script, env=["PLACE", "MY_KEY"])
    monkeypatch.setenv("PLACE", "here")
    arguments = ["run", "edit.yaml", "--set", f"repo={repo}"]
    local, remote = project.json(*arguments), project.json(*arguments, "--scheduler", cluster.address)

    def version(document):
        folder = Path(document["trials"][0]["result"]["files"]["changes.patch"]).parent
        kept = {name: it for name, it in snapshot(folder).items() if (folder / name).is_file() and "/" not in name}
        return {name: (mode, time, data) for name, (mode, time, _, data) in kept.items()}

    assert version(remote) == version(local) and b"new file mode 120000" in version(remote)["changes.patch"][2]
    assert text_of(steps(remote)[1], "output.txt") == text_of(steps(local)[1], "output.txt")
    assert steps(remote)[1]["fields"] == {"passed": True}
    written = text_of(steps(remote)[0], "out.txt").split()
    assert written[0] == "first" and len(written) > 1 and KEY not in written


def test_stop_interrupt_and_kill_end_the_remote_agent_and_resume_goes_on(project, cluster, nap):
    project.write("one.yaml", ONE_STEP)
    project.agent("mine", f"echo draft > out.txt; echo napping; exec sleep {nap}")
    arguments = ["run", "one.yaml", "--scheduler", cluster.address]
    for ending, code in (("stop", 1), (signal.SIGINT, 130), (signal.SIGKILL, -9)):
        coordinator = project.spawn(*arguments)
        eventually(lambda: running("sleep", nap))
        eventually(lambda: live_step()[1])
        run, step = live_step()
        eventually((run.folder / step.folder / "transcript.txt").exists)
        assert "on a worker" in (run.folder / step.scratch / "work/out.txt").read_text()
        run.request_stop(step.id) if ending == "stop" else coordinator.send_signal(ending)
        assert coordinator.wait(30) == code
        eventually(lambda: not running("sleep", nap), 5 if ending == signal.SIGKILL else 0)
        assert (run.folder / step.folder / "transcript.txt").read_text() == "napping\n"
        assert "Traceback" not in coordinator.stderr.read()
        arguments = ["resume", "--retry-failed"]
    eventually(lambda: not list(cluster.folder.glob("first/data/cluster/*/*/run/scratch")), 5)
    project.agent("mine", "echo $PLACE > out.txt", env=["PLACE"])
    (step,) = steps(project.json("resume"))
    assert (step["attempts"], text_of(step, "out.txt")) == (4, "first\n")
    assert "Traceback" not in cluster.log("first") and cluster.log("first").count("answer_agentteam") < 3


def test_a_rehearsal_uses_the_workers_stand_in(project, cluster):
    require("codex")
    project.write("one.yaml", ONE_STEP.replace("mine", "codex"))
    document = project.json("run", "one.yaml", "--rehearse", "--scheduler", cluster.address)
    assert document["rehearsal"] and steps(document)[0]["tokens"]["output"] > 0


def preflight(address, *agents):
    async def ask():
        async with open_executor(config.load(), Options(scheduler=address), rehearsal=False, hidden=()) as executor:
            return await executor.preflight([Member(agent=name) for name in agents], images=False)

    dask.config.refresh()  # it reads the variables only once
    return asyncio.run(ask())


def test_it_is_the_worker_that_must_be_ready(project, cluster, monkeypatch):
    monkeypatch.setenv("OUR_KEY", "made-up")
    program = project.write("only-here", "#!/bin/sh\n")
    program.chmod(0o755)
    project.agent("mine", kind="command", command=[str(program)])
    project.agent("keyed", kind="api", base_url="http://127.0.0.1:9/v1", model="any", key_env="OUR_KEY")
    assert not preflight(None, "mine", "keyed").missing
    with pytest.raises(UsageError, match=r"(?s)On the worker at tls://127.0.0.1.*was not found.*OUR_KEY"):
        preflight(cluster.address, "mine", "keyed")


def test_without_a_certificate_there_is_no_way_in(shared):
    with pytest.raises(UsageError, match="certificates"):
        preflight(shared[0].address)


def test_no_cluster(monkeypatch):
    monkeypatch.setattr(executor, "CONNECT_SECONDS", 0.2)
    with pytest.raises(UsageError, match="tls://HOST:8786"):
        preflight("somewhere")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        with pytest.raises(UsageError, match="Check that `dask scheduler` runs"):
            preflight(address)
        monkeypatch.setitem(sys.modules, "distributed", None)
        with pytest.raises(UsageError, match=r"pip install .\.\[dask\]"):
            preflight(address)


def test_a_newcomer_takes_over_and_the_run_pauses_when_the_scheduler_dies(project, tmp_path_factory, nap, monkeypatch):
    monkeypatch.setattr(worker_pool, "FIRST_WORKER_SECONDS", 0)
    project.write("one.yaml", ONE_STEP)
    project.agent("mine", f'[ "$PLACE" ] && exec sleep {nap}$PLACE; echo home > out.txt', env=["PLACE"])
    with Cluster(tmp_path_factory.mktemp("cluster"), project.folder) as cluster:
        with pytest.raises(UsageError, match="has no workers"):
            preflight(cluster.address)
        cluster.add("1")
        coordinator = project.spawn("run", "one.yaml", "--scheduler", cluster.address)
        eventually(lambda: running("sleep", f"{nap}1"))
        cluster.workers["1"].kill()
        cluster.add("2")
        eventually(lambda: running("sleep", f"{nap}2"))
        cluster.scheduler.kill()
        said = " ".join(coordinator.communicate(timeout=90)[1].split())
        assert coordinator.returncode == 4 and "is out of reach" in said and "Traceback" not in said
        eventually(lambda: not running("sleep", f"{nap}2"), 10)
    document = project.json("resume", "--scheduler", "")
    assert text_of(steps(document)[0], "out.txt") == "home\n"
    assert document["cost_usd"] is None


@pytest.mark.parametrize(("theirs", "said"), [("0.0.1", "has agentteam 0.0.1"), (ImportError(), "lacks agentteam")])
def test_another_version_is_refused(theirs, said):
    with pytest.raises(UsageError, match=f"{said}.*Install"):
        check_version(theirs)
