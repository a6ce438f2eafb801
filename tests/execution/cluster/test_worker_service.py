"""What a real cluster shows only after a minute, or by chance."""

import asyncio
import os
from collections import defaultdict
from types import SimpleNamespace

from agentteam.agents.base import Readiness
from agentteam.config import Config
from agentteam.core import paths
from agentteam.core.errors import UsageError
from agentteam.core.model import InputVersion, Step, WorkingCopy
from agentteam.execution import unfinished
from agentteam.execution.attempt import Assignment, Attempt
from agentteam.execution.cluster import executor, worker, worker_pool
from agentteam.execution.cluster.worker import open_worker_dir
from agentteam.execution.local import Preflight
from agentteam.store.records import Options
from tests.support.cluster import running


class Tasks(defaultdict):
    get = defaultdict.__getitem__


WORKER = SimpleNamespace(state=SimpleNamespace(tasks=Tasks(lambda: SimpleNamespace(state="executing"))))


async def call(method, *arguments):
    return await worker.answer_agentteam("token", method, *arguments, dask_worker=WORKER)


async def offer(command):
    await call("open", worker.WorkerConfig(Config(), Options(sandbox="none"), False, ()))
    await call("accept", "ticket", Step(member=None, prompt=command), "stored")


def test_a_task_that_dask_repeats_starts_nothing(tmp_path):
    async def scenario():
        await offer(f"echo paid >> {tmp_path}/bill")
        await asyncio.gather(worker.seat("token", "ticket"), worker.seat("token", "ticket"))
        await worker.seat("token", "ticket")
        await call("close")
        await worker.seat("token", "ticket")

    asyncio.run(scenario())
    assert (tmp_path / "bill").read_text() == "paid\n"


def test_a_silent_coordinator_loses_its_lease(monkeypatch):
    monkeypatch.setattr(worker, "LEASE_SECONDS", 0.5)
    nap = f"600.{os.getpid()}"

    async def scenario():
        await offer(f"exec sleep {nap}")
        life = worker._services["token"]._life
        await asyncio.wait_for(asyncio.gather(worker.seat("token", "ticket"), life), 30)
        return await call("updates")

    assert isinstance(asyncio.run(scenario()), ConnectionError)
    assert not running("sleep", nap) and not os.listdir(paths.data_folder() / "cluster")


def test_what_a_power_cut_left_is_swept_and_a_live_folder_is_not():
    dead = paths.data_folder() / "cluster/dead"
    with open_worker_dir() as live:
        dead.mkdir()
        for folder in (dead, live):
            (folder / "lock").touch()
            os.utime(folder / "lock", (0, 0))
        with open_worker_dir():
            assert live.exists() and not dead.exists()


def test_a_worker_that_lacks_a_granted_variable_is_refused():
    async def scenario():
        options = Options(sandbox="none", env=("NOT_EXPORTED",))
        answer = await call("open", worker.WorkerConfig(Config(), options, False, ()))
        await call("close")
        return answer

    answer = asyncio.run(scenario())
    assert isinstance(answer, UsageError) and "--env NOT_EXPORTED" in str(answer)


def test_without_private_networks_a_workers_checks_run_one_at_a_time(monkeypatch):
    order = []

    async def check(self):
        order.append("start")
        await asyncio.sleep(0.05)
        order.append("end")

    async def scenario():
        copy = WorkingCopy(version=InputVersion(name="repo", kind="git", entry="repo"), keep=False)
        await call("open", worker.WorkerConfig(Config(), Options(sandbox="none"), False, ()))
        for ticket in "ab":
            await call("accept", ticket, Step(member=None, prompt="", works_on=copy), "stored")
            worker._services["token"]._jobs[ticket]._root.mkdir()
        await asyncio.gather(worker.seat("token", "a"), worker.seat("token", "b"))
        await call("close")

    monkeypatch.setattr(Attempt, "run", check)
    asyncio.run(scenario())
    assert order == ["start", "end", "start", "end"]


def test_earlier_work_outlasts_an_attempt_that_is_stopped_before_it_starts(tmp_path):
    archive = tmp_path / "scratch" / unfinished.ARCHIVE
    archive.parent.mkdir()
    archive.write_text("paid for")

    async def scenario():
        seated = asyncio.Event()
        client = SimpleNamespace(
            call=lambda *arguments, timeout=None: call(*arguments),
            seat=lambda ticket: seated.set(),
            listeners={},
            lost=asyncio.Future(),
        )
        await call("open", worker.WorkerConfig(Config(), Options(sandbox="none"), False, ()))
        attempt = executor.RemoteAttempt(client, Assignment(Step(member=None, prompt=""), tmp_path))
        task = asyncio.create_task(attempt.run())
        await seated.wait()
        task.cancel()
        await asyncio.wait([task])
        await call("close")

    asyncio.run(scenario())
    assert archive.read_text() == "paid for"


def test_the_plan_for_workers_that_differ_is_true_of_them_all():
    on_login = Readiness("one", "a login", login=True, guarantee="the login is in the sandbox")
    on_key = Readiness("other", "a key", metered=True, by_gateway=True, guarantee="the key stays outside")
    first, second = (Preflight("bubblewrap", (), {"claude": ready}, {}) for ready in (on_login, on_key))
    merged = worker_pool._merged([first, second])
    ready = merged.ready["claude"]
    assert merged == worker_pool._merged([second, first])
    assert (ready.model, ready.login, ready.metered) == ("one or other", False, True)
    assert on_login.guarantee in ready.guarantee and on_key.guarantee in ready.guarantee


def test_a_later_worker_may_not_use_another_model():
    planned, later = (Preflight("bubblewrap", (), {"claude": Readiness(it, "a key")}, {}) for it in ("one", "other"))
    assert worker_pool._terms(later) - worker_pool._terms(planned) == {("claude", "the model other")}
