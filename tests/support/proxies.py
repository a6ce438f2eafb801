"""A web server and a company's proxy, both on loopback. Names under .test exist only behind that proxy."""

import contextlib
import select
import socket
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.tools import require

HOST = "api.vendor.test"


def certificate(folder, hosts=(HOST,)):
    """The file of a made-up authority, and a server's context with a certificate from it."""
    key = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
    names = "".join(f"DNS:{host}," for host in hosts)
    (folder / "names").write_text(f"subjectAltName={names}IP:127.0.0.1\nauthorityKeyIdentifier=keyid\n")
    for arguments in (
        f"req -x509 {key} -keyout authority.key -subj /CN=authority -addext keyUsage=keyCertSign -out authority.pem",
        f"req {key} -keyout server.key -subj /CN=server -out request",  # before OpenSSL 3, `req` can't sign it too
        "x509 -req -in request -CA authority.pem -CAkey authority.key -set_serial 1 -extfile names -out server.pem",
    ):
        subprocess.run([require("openssl"), *arguments.split()], cwd=folder, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "server.pem", folder / "server.key")
    return folder / "authority.pem", context


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        while "Transfer-Encoding" in self.headers:
            size = int(self.rfile.readline(), 16)
            body += self.rfile.read(size + 2)[:-2]
            if not size:
                break
        self.server.seen.append((self.command, self.path, self.headers))
        reply = body or b"hello"
        self.send_response(200)
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    do_POST = do_GET

    def do_CONNECT(self):
        self.server.seen.append((self.command, self.path, self.headers))
        if not self.server.tunnel_to:
            self.send_error(407)
            return
        self.send_response(200)
        self.end_headers()
        self.close_connection = True
        near = self.connection
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self.server.tunnel_to)) as far:
            if self.server.inner_tls:
                near = self.server.inner_tls.wrap_socket(near, server_side=True)
            with near:
                while data := (source := select.select([near, far], [], [])[0][0]).recv(65536):
                    (far if source is near else near).sendall(data)


@contextlib.contextmanager
def serve(tunnel_to=None, inner_tls=None, tls=None):
    """Answers any request with its body or `hello`. A CONNECT leads to the port `tunnel_to`, whatever it names."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.seen, server.tunnel_to, server.inner_tls = [], tunnel_to, inner_tls
        server.address = f"127.0.0.1:{server.server_port}"
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
