"""Finding the JSON records in a reply as it passes, however its bytes are divided."""

from collections.abc import Callable

LONGEST_RECORD = 64 * 2**20  # bytes; a longer one passes unread


class RecordSplitter:
    """Gives `on_record` each server-sent event's data, or else the whole body. It holds one record at most."""

    def __init__(self, on_record: Callable[[bytes], None]) -> None:
        self._on_record = on_record
        self._pending = bytearray()
        self._is_stream: bool | None = None

    def feed(self, data: bytes) -> None:
        if self._is_stream is None and (start := data.lstrip()):  # not every server labels its streams
            self._is_stream = not start.startswith(b"{")
        *lines, rest = data.split(b"\n") if self._is_stream else [data]
        for line in lines:
            self._pending += line
            self.flush()
        self._pending += rest
        if len(self._pending) > LONGEST_RECORD:
            self._pending.clear()

    def flush(self) -> None:
        record = bytes(self._pending)
        self._pending.clear()
        if not self._is_stream or record.startswith(b"data:"):
            self._on_record(record.removeprefix(b"data:"))
