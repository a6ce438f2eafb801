"""A process's output on disk: masked, capped, and readable while it grows."""

import asyncio
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from agentteam import inputs

HEAD_BYTES = 20_000_000
TAIL_BYTES = 200_000
FLUSH_SECONDS = 0.25


class Transcript:
    """Keeps the start and the end of the output. It holds no file open, since hundreds may be live."""

    def __init__(self, path: Path, secrets: Sequence[str], head: int = HEAD_BYTES) -> None:
        self._path, self._secrets, self._room = path, secrets, head
        self._pending, self._tail = bytearray(), bytearray()
        self._past_head = 0
        self.has_gaps = False
        self._timer: asyncio.TimerHandle | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._timer:
            self._timer.cancel()
        kept = min(self._past_head, TAIL_BYTES)
        if left_out := self._past_head - kept:
            self._pending += f"\n[agentteam: the transcript is capped; {left_out:,} bytes are left out here]\n".encode()
        self._pending += self._tail[len(self._tail) - kept :]
        self._flush()

    def write(self, line: bytes) -> None:
        line = inputs.mask(line, self._secrets)
        self._tail += line[-TAIL_BYTES:]
        if len(self._tail) > 2 * TAIL_BYTES:
            del self._tail[:-TAIL_BYTES]
        fits = line[: self._room]
        self._room -= len(fits)
        self._past_head += len(line) - len(fits)
        self._pending += fits
        if len(self._pending) > TAIL_BYTES:
            self._flush()
        elif fits and not self._timer:
            self._timer = asyncio.get_running_loop().call_later(FLUSH_SECONDS, self._flush_for_watchers)

    def tail(self, size: int = 8000) -> str:
        return self._tail[-size:].decode(errors="replace")

    def _flush_for_watchers(self) -> None:
        self._timer = None
        self._flush()

    def _flush(self) -> None:
        try:
            if self._pending:
                with self._path.open("ab") as file:
                    file.write(self._pending)
        except OSError:  # no reason to end an agent that is being paid for
            self.has_gaps = True
        self._pending.clear()
