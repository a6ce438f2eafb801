"""The mock server for the vendors' APIs, and the configuration that points every agent at it."""

import json
import os
import re
import socket
import sys
import threading
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any, Self

from agentteam.config import Config
from agentteam.rehearsal import script
from agentteam.rehearsal.faults import Fault, Faults, refusal
from agentteam.rehearsal.script import Request, Response, Route, Script, example

__all__ = ["Fault", "Request", "Response", "Script", "StandIn", "example", "redirect"]

KEY_VARIABLE = "AGENTTEAM_REHEARSAL_KEY"
_CLOSED = {"profile": None, "hosts": (), "env": ()}
# Matched against the end of a request's path.
ROUTES: dict[str, Route] = {
    r"/messages": script.messages,
    r"/responses": script.responses,
    r"/chat/completions": script.chat_completions,
    r"/models/[^/]+:streamGenerateContent": script.generate_content,
    r"/models/[^/]+:generateContent": lambda request, _: Response(script.image_reply(request.body)),
}


class StandIn(ThreadingTCPServer):
    """Serves on loopback while its `with` block lasts. A test may swap `script` and `faults` at any time."""

    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 512

    def __init__(
        self,
        script: Script | None = None,
        faults: Faults | None = None,
        *,
        record: bool = False,
        on_request: Callable[[Request], None] | None = None,
        port: int = 0,
    ) -> None:
        self.script = script or Script()
        self.faults = faults
        self.requests: list[Request] = []  # stays empty without `record`, as a long run would fill the memory
        self.closing = threading.Event()
        self._record = record
        self._on_request = on_request
        super().__init__(("127.0.0.1", port), _Handler)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=(0.05,), name="mock server", daemon=True).start()
        return self

    def __exit__(self, *details: object) -> None:
        self.closing.set()
        self.shutdown()
        self.server_close()

    def note(self, request: Request) -> None:
        if self._record:
            self.requests.append(request)
        if self._on_request:
            self._on_request(request)

    def answer(self, request: Request) -> Response:
        for pattern, route in ROUTES.items():
            if re.search(f"{pattern}$", request.path):
                try:
                    return route(request, self.script)
                except (LookupError, TypeError, ValueError, AttributeError) as error:
                    return _error(400, f"The mock server can't read this request: {error!r}")
        return _error(404, f"The mock server has no route for {request.path}.")

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), OSError):  # an agent that is stopped just hangs up
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: StandIn

    def do_GET(self) -> None:
        self._send(_error(404, "This is agentteam's mock server. It only answers POST requests."))

    def do_POST(self) -> None:
        try:
            body = dict(json.loads(self._read()))
        except (ValueError, TypeError):
            return self._send(_error(400, "The mock server expects a JSON object."))
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = Request(self.path.partition("?")[0], headers, body)
        self.server.note(request)
        fault = self.server.faults(request) if self.server.faults else None
        if isinstance(fault, Response):
            return self._send(fault)
        if fault in ("cut", "stall"):
            return self._break_off(self.server.answer(request), stall=fault == "stall")
        return self._send(refusal(fault, request) if fault else self.server.answer(request))

    def _read(self) -> bytes:
        if self.headers.get("Transfer-Encoding", "").lower() != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        data = bytearray()
        while size := int(self.rfile.readline().partition(b";")[0], 16):
            data += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return bytes(data)

    def _send(self, response: Response, only: int | None = None) -> None:
        data = b"".join(response.chunks())
        self.send_response(response.status)
        self.send_header("Content-Type", "text/event-stream" if response.events else "application/json")
        self.send_header("Content-Length", str(len(data)))
        for name, value in response.headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data[:only])

    def _break_off(self, response: Response, stall: bool) -> None:
        """Send the first event, or the first byte of a plain body, and no more."""
        self._send(response, only=len(response.chunks()[0]) if len(response.events) > 1 else 1)
        if stall:
            self.server.closing.wait()
        self.close_connection = True
        self.connection.shutdown(socket.SHUT_RDWR)

    def log_message(self, format: str, *args: Any) -> None:
        pass


def _error(status: int, message: str) -> Response:
    return Response({"error": {"code": status, "message": message}}, status=status)


def redirect(config: Config, url: str) -> tuple[Config, dict[str, str]]:
    """Return a configuration and variables with which agents can reach only the mock server at `url`.

    Logins, settings and cloud credentials are all found through the variables. These have no HOME, so none is read.
    """
    closed = {name: agent.model_copy(update=_CLOSED) for name, agent in config.agents.items()}
    changes = {
        "agents": {name: agent.redirected(url, KEY_VARIABLE) for name, agent in closed.items()},
        "image_tool": config.image_tool.model_copy(update={"base_url": url, "key_env": KEY_VARIABLE, "provider": None}),
        "sandbox": config.sandbox.model_copy(update=_CLOSED),
    }
    environ = {name: os.environ[name] for name in ("PATH", "LANG") if name in os.environ}
    return config.model_copy(update=changes), environ | {KEY_VARIABLE: "made-up-key-for-a-rehearsal"}
