"""A scripted OpenAI-compatible server on loopback."""

import json
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

USAGE = {"prompt_tokens": 90, "completion_tokens": 10, "prompt_tokens_details": {"cached_tokens": 40}}


@dataclass
class Raw:
    body: str
    status: int = 200
    headers: dict = field(default_factory=lambda: {"Content-Type": "application/json"})
    hang: bool = False


def events(*chunks, **more):
    body = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks)
    return Raw(body, headers={"Content-Type": "text/event-stream"}, **more)


def delta(text, finish=None):
    return {"choices": [{"delta": {"content": text}, "finish_reason": finish}]}


def says(text, finish="stop", usage=USAGE, **more):
    half = len(text) // 2
    return events(delta(text[:half]), delta(text[half:], finish), {"choices": [], "usage": usage, **more})


def error(status, message, headers=None, **more):
    body = json.dumps({"error": {"message": message, **more}})
    return Raw(body, status, {"Content-Type": "application/json", **(headers or {})})


@contextmanager
def serve(script):
    """`script` maps a request's body to a Raw, to a text, or to a dict to say as JSON."""
    done = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.requests.append(body)
            server.headers.append({name.lower(): value for name, value in self.headers.items()})
            reply = script(body)
            if not isinstance(reply, Raw):
                reply = says(reply if isinstance(reply, str) else json.dumps(reply))
            with suppress(ConnectionError):
                self.send_response(reply.status)
                for name, value in reply.headers.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(reply.body.encode())
            if reply.hang:
                done.wait(30)

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.requests, server.headers = [], []
    server.url = f"http://127.0.0.1:{server.server_port}/v1"
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield server
    finally:
        done.set()
        server.shutdown()
        server.server_close()
