"""The gateway's added time to first byte, and its memory for a long stream and for many at once.

Usage: python benchmarks/gateway.py [PAIRS]

The gateways run in a process of their own, with a real budget and store behind them. The vendor and the clients are
in this one. Each request is 100 KB.
"""

import asyncio
import json
import os
import re
import statistics
import sys
import tempfile
import time
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import aiohttp
from aiohttp import web
from harness import argument, verdict

AT_ONCE = 200
BODY = json.dumps({"model": "claude-opus-5-6", "max_tokens": 1000, "messages": ["some words " * 9100]}).encode()
START = {"type": "message_start", "message": {"usage": {"input_tokens": 25_000}}}
DELTA = {"type": "content_block_delta", "delta": {"text": "more words " * 85}}  # 1 KB as an event
END = {"type": "message_delta", "usage": {"output_tokens": 1000}}


def event(record: object) -> bytes:
    return f"data: {json.dumps(record)}\n\n".encode()


async def vendor(request: web.Request) -> web.StreamResponse:
    await request.read()
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    await response.write(event(START))
    for _ in range(int(request.headers["x-kilobytes"]) // 10):
        await response.write(event(DELTA) * 10)
        await asyncio.sleep(0)
    await response.write(event(END))
    return response


async def gateways(url: str, count: int, folder: Path) -> None:
    from agentteam.agents.base import Route
    from agentteam.agents.credentials import Key
    from agentteam.agents.model_request import AnthropicRequest
    from agentteam.agents.prices import PriceList
    from agentteam.agents.providers import Provider
    from agentteam.agents.spending import Spending
    from agentteam.engine.limits import AttemptMeter, Budget, RunLimits
    from agentteam.execution.limits import raise_limit
    from agentteam.execution.network.gateway import serve
    from agentteam.store import Store
    from agentteam.store.records import Options, RunRecord, StepRecord
    from agentteam.store.writer import RunWriter

    raise_limit()
    writer = RunWriter(Store(folder).reserve())
    about = {"workflow": "", "title": "", "seed": 0, "rehearsal": True, "created_at": 0, "resumed_at": 0}
    writer.record = RunRecord(id=writer.run.id, options=Options(budget=1e6), **about)
    budget = Budget(writer, RunLimits(writer))
    place = {"row": "1", "arm": "", "repetition": 1, "member": 0, "subject": "", "sequence": 0}
    async with AsyncExitStack() as stack:
        for number in range(count):
            step = StepRecord(id=str(number), stage="solve", verb="ask", **place)
            spending = Spending(AttemptMeter(budget, step, lambda _: None, on_login=False))
            route = Route(AnthropicRequest, Provider(url=url, key_header="x-api-key"), Key("made-up", ""), ("opus",))
            at = await stack.enter_async_context(serve(route, {}, PriceList(), spending))
            print(at.url, at.placeholder, flush=True)
        await asyncio.to_thread(sys.stdin.read)


@asynccontextmanager
async def started(url: str, count: int):
    """Yields each gateway's address and placeholder, and a function for their process's peak memory in MB."""
    with tempfile.TemporaryDirectory() as folder:
        pipes = {"stdin": asyncio.subprocess.PIPE, "stdout": asyncio.subprocess.PIPE}
        env = {"PYTHONPATH": os.environ.get("PYTHONPATH", "")}
        child = await asyncio.create_subprocess_exec(
            sys.executable, __file__, url, str(count), folder, env=env, **pipes
        )
        status = Path(f"/proc/{child.pid}/status")
        try:
            addresses = [(await child.stdout.readline()).decode().split() for _ in range(count)]
            yield addresses, lambda: int(re.search(r"VmHWM:\s+(\d+)", status.read_text())[1]) / 1000
        finally:
            child.stdin.close()
            await child.wait()


async def first_byte(session: aiohttp.ClientSession, url: str, key: str, kilobytes: int = 50) -> float:
    began = time.perf_counter()
    headers = {"x-api-key": key, "x-kilobytes": str(kilobytes)}
    async with session.post(f"{url}/v1/messages", data=BODY, headers=headers) as reply:
        size = len(await reply.content.readany())
        milliseconds = 1000 * (time.perf_counter() - began)
        async for data in reply.content.iter_any():
            size += len(data)
    assert reply.status == 200 and size > 990 * kilobytes
    return milliseconds


async def measure(pairs: int) -> bool:
    runner = web.ServerRunner(web.Server(vendor))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, backlog=AT_ONCE).start()
    url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        async with started(url, 1) as ((one,), peak):
            times = [(await first_byte(session, url, ""), await first_byte(session, *one)) for _ in range(pairs)]
            direct, relayed = map(statistics.median, zip(*times, strict=True))
            print(f"first byte: {direct:.2f} ms directly, {relayed:.2f} ms through the gateway")
            await first_byte(session, *one, 5_000)
            short = peak()
            await first_byte(session, *one, 500_000)
            long = peak()
            print(f"one stream: {short:.0f} MB of memory for 5 MB, {long:.0f} MB for 500 MB")
        async with started(url, AT_ONCE) as (addresses, peak):
            peaks = []
            for kilobytes in (50, 1000, 10_000):
                await asyncio.gather(*(first_byte(session, *each, kilobytes) for each in addresses))
                peaks.append(peak())
            listed = ", ".join(f"{it:.0f}" for it in peaks)
            print(f"{AT_ONCE} at once: {listed} MB of memory for 50 KB, 1 MB and 10 MB each")
    await runner.cleanup()
    return any(
        [
            verdict("added milliseconds", relayed - direct, 10),
            verdict("memory for a stream 100 times as long", long / short, 1.2),
            verdict(f"memory for {AT_ONCE} streams 10 times as long", peaks[2] / peaks[1], 1.2),
        ]
    )


if __name__ == "__main__":
    if len(sys.argv) > 2:
        asyncio.run(gateways(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3])))
    else:
        sys.exit(asyncio.run(measure(argument(300))))
