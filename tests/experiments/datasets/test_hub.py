"""The real huggingface_hub client, against a mock server for the hub on loopback."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from agentteam.core.errors import UsageError
from agentteam.experiments import datasets

pytestmark = pytest.mark.quick

CONTENT = b'{"question": "Why?"}\n'


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.command, self.path))
        status, code = 200, ""
        if "/nobody/" in self.path:
            status, code = 401, "RepoNotFound"
        elif "/gated/" in self.path and self.headers["Authorization"] != "Bearer made-up":
            status, code = 401, "GatedRepo"
        elif not self.path.endswith("/data/test.jsonl"):
            status, code = 404, "EntryNotFound"
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("ETag", f'"{hashlib.sha1(CONTENT).hexdigest()}"')
        self.send_header("Content-Length", str(len(CONTENT)))
        self.end_headers()
        self.wfile.write(CONTENT if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.requests, url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        # The client reads its variables once, on import.
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield server
        server.shutdown()


def read(address):
    return list(datasets.read(address, columns={}, required=["question"], optional=[], sample=None, seed=1))


def test_a_file_is_downloaded_once_and_then_works_offline(hub, monkeypatch):
    address = "hf://datasets/some/quiz@v2/data/test.jsonl"
    assert read(address) == read(address) == [datasets.DatasetRow("1", {"question": "Why?"}, f"{address}:1")]
    assert hub.requests.count(("GET", "/datasets/some/quiz/resolve/v2/data/test.jsonl")) == 1
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert len(read(address)) == 1
    with pytest.raises(UsageError, match="no copy is in the cache"):
        read("hf://datasets/other/quiz/data/test.jsonl")


@pytest.mark.parametrize("revision", ["refs/convert/parquet", "refs%2Fconvert%2Fparquet"])
def test_a_revision_may_have_slashes(hub, revision):
    assert len(read(f"hf://datasets/some/quiz@{revision}/data/test.jsonl")) == 1
    assert ("GET", "/datasets/some/quiz/resolve/refs%2Fconvert%2Fparquet/data/test.jsonl") in hub.requests


def test_a_gated_dataset_says_how_to_get_in(hub, monkeypatch):
    with pytest.raises(UsageError, match=r"is gated. Accept its terms at .*/datasets/some/gated, .*HF_TOKEN"):
        read("hf://datasets/some/gated/data/test.jsonl")
    monkeypatch.setenv("HF_TOKEN", "made-up")
    assert len(read("hf://datasets/some/gated/data/test.jsonl")) == 1


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("hf://datasets/nobody/quiz/data/test.jsonl", "shows no dataset nobody/quiz"),
        ("hf://datasets/some/quiz/train.jsonl", "has no file train.jsonl"),
        ("hf://datasets/some", "Write hf://datasets/OWNER/NAME/PATH"),
        ("hf://some/quiz", "Write hf://datasets/OWNER/NAME/PATH"),
    ],
)
def test_a_wrong_address(hub, address, message):
    with pytest.raises(UsageError, match=message):
        read(address)
