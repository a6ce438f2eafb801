"""The vendors' own HTTPS hosts, sign-in included, behind a loopback proxy with a certificate of its own."""

import base64
import json
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from agentteam.rehearsal import Request, Response, StandIn
from agentteam.rehearsal.faults import refusal
from tests.support.proxies import certificate

HOSTS = (
    *("api.anthropic.com", "platform.claude.com", "api.openai.com", "auth.openai.com", "chatgpt.com"),
    *("generativelanguage.googleapis.com", "cloudcode-pa.googleapis.com", "oauth2.googleapis.com"),
)
SINGLE_USE = "made-up-refresh-token-that-works-once"
CLAUDE_TOKEN = "sk-ant-oat01-made-up-access-token"
LASTING = "made-up-lasting-google-token"
GOOGLE_TOKEN = "made-up-renewed-google-token"


def jwt(**claims):
    parts = (json.dumps(part).encode() for part in ({"alg": "none"}, claims, "signature"))
    return ".".join(base64.urlsafe_b64encode(part).decode().rstrip("=") for part in parts)


def log_in(home, seconds_left=7200):
    """Save the three logins as their CLIs do. Google's access token has always run out, as it mostly has."""
    expiry = int(time.time() + seconds_left)
    account = {"https://api.openai.com/auth": {"chatgpt_plan_type": "plus", "chatgpt_account_id": "account-1"}}
    files = {
        ".claude/.credentials.json": {
            "claudeAiOauth": {"accessToken": CLAUDE_TOKEN, "refreshToken": SINGLE_USE, "expiresAt": expiry * 1000}
        },
        ".codex/auth.json": {
            "OPENAI_API_KEY": None,
            "tokens": {
                "id_token": jwt(email="user@example.com", **account),
                "access_token": jwt(exp=expiry, **account),
                "refresh_token": SINGLE_USE,
                "account_id": "account-1",
            },
            "last_refresh": "2020-01-01T00:00:00Z",
        },
        ".gemini/oauth_creds.json": {
            "access_token": "made-up-stale-google-token",
            "refresh_token": LASTING,
            "expiry_date": 1000,
        },
    }
    for name, content in files.items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(json.dumps(content))


@contextmanager
def serve(folder, handler=None, hosts=HOSTS):
    """Yields the proxy: `.environ` leads to it, `.seen` has each request, and `.fault` fails the model calls."""
    with StandIn() as stand_in, ThreadingHTTPServer(("127.0.0.1", 0), handler or Handler) as proxy:
        proxy.stand_in, proxy.seen, proxy.fault, proxy.ineligible = stand_in, [], None, False
        proxy.renewal = Response({"access_token": GOOGLE_TOKEN, "expires_in": 3600, "scope": "all"})
        proxy.handle_error = lambda *details: None  # the CLIs hang up without warning
        authority, proxy.tls = certificate(folder, hosts)
        proxy.environ = {
            "HTTPS_PROXY": f"http://127.0.0.1:{proxy.server_port}",
            "SSL_CERT_FILE": str(authority),
            "NODE_EXTRA_CA_CERTS": str(authority),
        }
        threading.Thread(target=proxy.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_CONNECT(self):
        self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
        with self.server.tls.wrap_socket(self.connection, server_side=True) as inside:
            type(self)(inside, self.client_address, self.server)
        self.close_connection = True

    def do_POST(self):
        self.raw = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        raw = self.raw.decode()
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = Request(self.path.partition("?")[0], headers, json.loads(raw) if raw[:1] == "{" else {"": raw})
        self.server.seen.append(request)
        response = self.answer(request)
        data = response.body if isinstance(response.body, bytes) else b"".join(response.chunks())
        self.send_response(response.status)
        kind = "text/event-stream" if response.events else "application/json"
        for name, value in {"Content-Type": kind, "Content-Length": len(data), **response.headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST

    def answer(self, request):
        if request.headers["host"] == "oauth2.googleapis.com":
            return self.server.renewal
        if request.path.endswith(":loadCodeAssist"):
            if self.server.ineligible:
                tier = {
                    "reasonCode": "UNSUPPORTED_CLIENT",
                    "reasonMessage": "Please migrate to Antigravity.",
                    "tierId": "free",
                }
                return Response({"ineligibleTiers": [tier], "allowedTiers": [], "currentTier": {"id": "free"}})
            return Response({"currentTier": {"id": "standard-tier"}, "cloudaicompanionProject": "project-1"})
        if self.server.fault and request.path.endswith(("/messages", "/responses", "GenerateContent")):
            fault = self.server.fault
            return fault if isinstance(fault, Response) else refusal(fault, request)
        if request.path == "/v1internal:streamGenerateContent":  # the API for keys, in an envelope
            path = f"/models/{request.model}:streamGenerateContent"
            inner = self.server.stand_in.answer(Request(path, {}, request.body["request"]))
            return Response(events=[{"response": event} for event in inner.events])
        return self.server.stand_in.answer(request)

    def log_message(self, *details):
        pass
