"""What a real cluster shows only after a minute, or by chance."""

import asyncio
import os
from collections import defaultdict
from types import SimpleNamespace

from agentteam.config import Config
from agentteam.core import paths
from agentteam.core.model import Step
from agentteam.execution.cluster import worker
from agentteam.execution.cluster.worker import open_worker_dir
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
