"""One end of an HTTP/1.1 connection: h11 on asyncio's streams."""

import asyncio
from collections.abc import AsyncIterator
from http import HTTPStatus

import h11

READ_BYTES = 65_536


class Connection:
    """`role` is ours: `h11.SERVER` towards a step, `h11.CLIENT` towards a host."""

    def __init__(
        self, role: type[h11.CLIENT | h11.SERVER], reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self.http = h11.Connection(role, max_incomplete_event_size=READ_BYTES)
        self.reader, self.writer = reader, writer

    async def __aenter__(self) -> "Connection":
        return self

    async def __aexit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type:
            self.writer.transport.abort()
            return
        try:
            self.writer.close()
            await self.writer.wait_closed()  # sends what is still buffered
        except BaseException:
            self.writer.transport.abort()
            raise

    async def receive(self) -> h11.Event:
        """Raises h11.RemoteProtocolError for what is not HTTP, and EOFError if no further message comes."""
        while (event := self.http.next_event()) is h11.NEED_DATA:
            self.http.receive_data(await self.reader.read(READ_BYTES))
        if not isinstance(event, h11.Event) or isinstance(event, h11.ConnectionClosed):
            raise EOFError
        return event

    async def body(self) -> AsyncIterator[bytes]:
        while isinstance(event := await self.receive(), h11.Data):
            yield event.data

    async def send(self, *events: h11.Event) -> None:
        self.writer.write(b"".join(self.http.send(event) or b"" for event in events))
        await self.writer.drain()

    async def send_body(self, pieces: AsyncIterator[bytes]) -> None:
        async for piece in pieces:
            await self.send(h11.Data(piece))
        await self.send(h11.EndOfMessage())

    async def respond(self, status: int, body: bytes) -> None:
        """Give a whole response, the last on this connection, whatever state the request has left it in."""
        self.http = h11.Connection(h11.SERVER)
        headers = [("Content-Length", str(len(body))), ("Connection", "close")]
        head = h11.Response(status_code=status, reason=HTTPStatus(status).phrase, headers=headers)
        await self.send(head, h11.Data(body), h11.EndOfMessage())


def header(message: h11.Request, name: bytes) -> bytes | None:
    return dict(message.headers).get(name)
