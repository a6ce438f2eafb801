"""Pictures for tests, and an image model whose answers a test writes."""

import base64
import contextlib
import io
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from PIL import Image, ImageDraw

from agentteam.rehearsal import script


def picture(size=(240, 320), text="Total: 38"):
    """White, with some text, a red top left corner and a blue bottom right one."""
    image = Image.new("RGB", size, "white")
    pen = ImageDraw.Draw(image)
    pen.rectangle((0, 0, 30, 30), "red")
    pen.rectangle((size[0] - 30, size[1] - 30, *size), "blue")
    pen.text((40, 40), text, "black", font_size=14)
    return image


def saved(image, format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def opened(data):
    return Image.open(io.BytesIO(data))


def near(pixel, colour):
    return all(abs(a - b) < 40 for a, b in zip(pixel[:3], colour, strict=True))


def inline(data):
    return {"inlineData": {"mimeType": "image/jpeg", "data": base64.b64encode(data).decode()}}


def answer(*parts, finish="STOP", usage=None):
    usage = usage or {"promptTokenCount": 1000, "candidatesTokenCount": 100}
    candidate = {"content": {"role": "model", "parts": list(parts)}, "finishReason": finish}
    return {"candidates": [candidate], "usageMetadata": usage}


def http_error(code, message, **more):
    return {"error": {"code": code, "message": message, **more}}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append({"path": self.path, "key": self.headers["x-goog-api-key"], **request})
        reply = self.server.script.pop(0) if self.server.script else script.image_reply
        reply = reply(request) if callable(reply) else reply
        if reply is None:
            return
        body = json.dumps(reply).encode()
        self.send_response(reply.get("error", {}).get("code", 200))
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def image_model():
    """Answers from `.script` (a reply, a function of the request, or None to hang up), then as a rehearsal."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.script, server.requests = [], []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
