"""Mocks of Bedrock, Vertex AI, Azure and a company's gateway under their real host names, behind a loopback proxy.

They check each request's credentials, and share no code with agentteam's signing or its reading of replies.
"""

import base64
import hashlib
import hmac
import json
import re
import struct
import zlib
from contextlib import contextmanager
from dataclasses import replace
from urllib.parse import parse_qsl, quote, unquote

from agentteam.rehearsal import Request, Response
from tests.support import vendor_proxy

SECRET = "made-up-secret"  # every credential starts with this, so that one search finds any of them
KEY, AWS_ID, AWS_SECRET, AWS_SESSION = f"{SECRET}-key", "AKIAMADEUP", f"{SECRET}-aws", f"{SECRET}-session"
REFRESH_TOKEN, CLIENT_SECRET = f"{SECRET}-refresh", f"{SECRET}-client"
BEDROCK, MANTLE = "bedrock-runtime.us-west-2.amazonaws.com", "bedrock-mantle.us-west-2.api.aws"
VERTEX, GLOBAL_VERTEX = "europe-west1-aiplatform.googleapis.com", "aiplatform.googleapis.com"
FOUNDRY, AZURE, COMPANY = "acme.services.ai.azure.com", "acme.openai.azure.com", "models.acme.test"
_ENTRA, _PROFILES = "login.microsoftonline.com", "bedrock.us-west-2.amazonaws.com"
_AWS_PATHS = r"/model/[^/]+/invoke(-with-response-stream)?"
_VERTEX_PATHS = (
    r"/v1(beta1)?(/projects/acme/locations/{})?/publishers/"
    r"(anthropic/models/[^/]+:(streamR|r)awPredict|google/models/[^/]+:(streamG|g)enerateContent)"
)
_PATHS = {
    BEDROCK: f"{_AWS_PATHS}|/openai/v1/responses",
    MANTLE: "/anthropic/v1/messages|/openai/v1/responses",
    VERTEX: _VERTEX_PATHS.format("europe-west1"),
    GLOBAL_VERTEX: _VERTEX_PATHS.format("global"),
    FOUNDRY: "/anthropic/v1/messages",
    AZURE: "/openai/v1/responses",
    COMPANY: "/v1/messages|/v1/responses|/v1beta/models/[^/]+:streamGenerateContent",
}


@contextmanager
def serve(folder):
    """Yields the proxy. `.served` has the model requests that were answered, in the vendor's own format.

    `.tokens` are the access tokens that are valid, and `.signed_out` makes the sign-in services refuse new ones.
    """
    with vendor_proxy.serve(folder, _Handler, (*vendor_proxy.HOSTS, *_PATHS, _ENTRA, _PROFILES)) as proxy:
        proxy.served, proxy.tokens, proxy.issued, proxy.signed_out = [], set(), 0, False
        proxy.before_reply, proxy.stream_error = lambda: None, ()
        proxy.environ["REQUESTS_CA_BUNDLE"] = proxy.environ["SSL_CERT_FILE"]
        yield proxy


def frame(payload, **headers):
    """Encode one message of AWS's binary event stream."""
    pairs = ((f":{name.replace('_', '-')}".encode(), value.encode()) for name, value in headers.items())
    head = b"".join(bytes([len(name)]) + name + struct.pack(">BH", 7, len(value)) + value for name, value in pairs)
    body = json.dumps(payload).encode()
    message = struct.pack(">II", 16 + len(head) + len(body), len(head))
    message += struct.pack(">I", zlib.crc32(message)) + head + body
    return message + struct.pack(">I", zlib.crc32(message))


def event_stream(events, keep=None, exception=""):
    """With an `exception`, the stream has only its first `keep` events."""
    ending = (
        frame({"message": "Please wait."}, message_type="exception", exception_type=exception) if exception else b""
    )
    chunks = ({"bytes": base64.b64encode(json.dumps(event).encode()).decode()} for event in events[:keep])
    frames = (frame(it, message_type="event", event_type="chunk", content_type="application/json") for it in chunks)
    return Response(b"".join(frames) + ending, headers={"Content-Type": "application/vnd.amazon.eventstream"})


def aws_error(status, name, message):
    return Response({"message": message}, status=status, headers={"x-amzn-errortype": f"{name}:http://internal/"})


def google_error(status, name, message):
    return Response({"error": {"code": status, "message": message, "status": name}}, status=status)


def azure_error(status, name, message):
    return Response({"error": {"code": name, "message": message}}, status=status)


class _Handler(vendor_proxy.Handler):
    def answer(self, request):
        host, server = request.headers["host"], self.server
        if host in ("oauth2.googleapis.com", _ENTRA):
            return self._sign_in(request)
        if host == _PROFILES and self._is_authorised(request):
            return Response({"inferenceProfileSummaries": []})
        if not re.fullmatch(_PATHS.get(host, "(?!)"), request.path):
            return azure_error(404, "NotFound", f"There is no {host}{request.path}.")
        if not self._is_authorised(request):
            if "bedrock" in host:
                return aws_error(403, "InvalidSignatureException", "The signature does not match.")
            return (google_error if "google" in host else azure_error)(401, "UNAUTHENTICATED", "Bad credentials.")
        if server.fault:
            return server.fault
        on_bedrock = re.fullmatch(_AWS_PATHS, request.path)
        if on_bedrock or request.path.endswith("awPredict"):
            assert "model" not in request.body and "anthropic_version" in request.body
            model = unquote(request.path.split("/")[2]) if on_bedrock else request.model
            more = {"stream": bool(on_bedrock[1])} if on_bedrock else {}
            request = Request("/v1/messages", request.headers, request.body | more | {"model": model})
        server.served.append(replace(request, headers=request.headers | {"target": self.path}))
        server.before_reply()
        reply = server.stand_in.answer(request)
        return event_stream(reply.events, *server.stream_error) if on_bedrock and reply.events else reply

    def _sign_in(self, request):
        server = self.server
        if request.path.endswith("/openid-configuration"):
            root = f"https://{_ENTRA}/acme"
            endpoints = {f"{name}_endpoint": f"{root}/oauth2/v2.0/{name}" for name in ("authorization", "token")}
            return Response(endpoints | {"issuer": f"{root}/v2.0"})
        form = dict(parse_qsl(self.raw.decode()))
        if server.signed_out or form.get("client_secret") != CLIENT_SECRET:
            return Response({"error": "invalid_grant", "error_description": "It has expired."}, status=400)
        server.issued += 1
        server.tokens.add(token := f"{SECRET}-token-{server.issued}")
        return Response({"access_token": token, "expires_in": 3600, "token_type": "Bearer"})

    def _is_authorised(self, request):
        authorization = request.headers.get("authorization", "")
        if authorization.startswith("AWS4-HMAC-SHA256 "):
            return self._has_valid_signature(request.headers)
        if authorization:
            return authorization in [f"Bearer {each}" for each in (KEY, *self.server.tokens)]
        return KEY in map(request.headers.get, ("x-api-key", "api-key", "x-goog-api-key"))

    def _has_valid_signature(self, headers):
        """Check AWS Signature Version 4, from the request as it arrived."""
        given = dict(re.findall(r"(\w+)=([^, ]+)", headers["authorization"]))
        names, time = given["SignedHeaders"].split(";"), headers["x-amz-date"]
        scope = [time[:8], "us-west-2", "bedrock-mantle" if headers["host"] == MANTLE else "bedrock", "aws4_request"]
        path, _, query = self.path.partition("?")
        canonical = [self.command, quote(path), "&".join(sorted(query.split("&")))]
        canonical += [*(f"{name}:{' '.join(headers[name].split())}" for name in names), "", ";".join(names)]
        digest = hashlib.sha256("\n".join([*canonical, hashlib.sha256(self.raw).hexdigest()]).encode()).hexdigest()
        signature = f"AWS4{AWS_SECRET}".encode()
        for part in [*scope, "\n".join(["AWS4-HMAC-SHA256", time, "/".join(scope), digest])]:
            signature = hmac.digest(signature, part.encode(), "sha256")
        unsigned = [
            name for name in headers if name.startswith(("host", "x-amz-", "x-amzn-bedrock")) and name not in names
        ]
        expected = ("/".join([AWS_ID, *scope]), signature.hex(), AWS_SESSION)
        return not unsigned and (given["Credential"], given["Signature"], headers["x-amz-security-token"]) == expected
