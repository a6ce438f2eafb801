import asyncio

import pytest

import agentteam
from agentteam.runs import startup
from agentteam.runs.request import RunRequest
from tests.support.scripted import done, fails

pytestmark = pytest.mark.quick


@pytest.fixture
def wanted(project):
    phases = "{name: a, ask: first, prompt: x}, {name: b, ask: second, prompt: y, writes: [out.md]}"
    return RunRequest(str(project.write("w.yaml", f"phases: [{phases}]")))


def test_a_front_end_follows_a_run_outlasts_a_timeout_and_gets_the_result(project, scripted, wanted):
    async def front_end():
        go_on = asyncio.Event()

        async def slow(call):
            await go_on.wait()
            return done()

        scripted.agent("first", lambda call: fails("crash") if call.number == 1 else done())
        scripted.agent("second", slow)
        async with startup.new(wanted.with_flags(copy_to=project.folder / "got")) as handle:
            assert not scripted.calls
            await handle.start()
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(handle.wait(), 0.05)
            assert agentteam.load(handle.id).status == "running"
            go_on.set()
            events = [(event.step.phase, event.attempt.number) async for event in handle.events()]
            return events, await handle.wait(), handle.deliver().errors

    assert asyncio.run(front_end()) == ([("a", 1), ("a", 2), ("b", 1)], "done", [])
    assert (project.folder / "got/out.md").read_text() == "y"


@pytest.mark.parametrize("cancel", [True, False])
def test_cancelling_at_once_or_leaving_the_block_interrupts_the_run(scripted, wanted, cancel):
    async def front_end():
        async with startup.new(wanted) as handle:
            await handle.start()
            if cancel:
                handle.cancel()
                assert await handle.wait() == "interrupted"

    scripted.agent("first", lambda call: asyncio.Event().wait())
    scripted.agent("second")
    asyncio.run(front_end())
    assert agentteam.load().status == "interrupted"
