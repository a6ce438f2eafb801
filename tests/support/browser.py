"""Headless Chromium, driven over its debugging pipe, so that no port is opened."""

import json
import os
import select
import shutil
import subprocess
import sys
from contextlib import contextmanager

from tests.support import tools

FLAGS = (
    "--headless --remote-debugging-pipe --no-first-run --disable-gpu --disable-background-networking "
    "--disable-component-update --disable-sync --disable-extensions --no-proxy-server --hide-scrollbars"
)
# Chromium wants the pipe as descriptors 3 and 4.
START = "import os, sys; os.dup2(0, 3); os.dup2(1, 4); os.dup2(2, 1); os.execv(sys.argv[1], sys.argv[1:])"


class Browser:
    def __init__(self, process):
        self._process, self._buffer, self._serial, self._session = process, b"", 0, None
        self.events = []
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", flatten=True, **target)["sessionId"]
        for domain in ("Page", "Runtime", "Log", "Network"):
            self.call(f"{domain}.enable")

    def call(self, method, **params):
        self._serial += 1
        message = {"id": self._serial, "method": method, "params": params}
        message |= {"sessionId": self._session} if self._session else {}
        self._process.stdin.write(json.dumps(message).encode() + b"\0")
        while (reply := self._receive()).get("id") != self._serial:
            pass
        assert "error" not in reply, reply
        return reply["result"]

    def _receive(self):
        while b"\0" not in self._buffer:
            assert select.select([self._process.stdout], [], [], 90)[0], "Chromium doesn't answer"
            chunk = self._process.stdout.read(1 << 20)
            assert chunk, "Chromium has ended"
            self._buffer += chunk
        line, _, self._buffer = self._buffer.partition(b"\0")
        self.events.append(json.loads(line))
        return self.events[-1]

    def open(self, path, fragment=""):
        self.events.clear()
        self.call("Page.navigate", url=path.resolve().as_uri() + fragment)
        while not self.seen("Page.loadEventFired"):
            self._receive()

    def seen(self, method):
        return [event["params"] for event in self.events if event.get("method") == method]

    def js(self, expression):
        result = self.call("Runtime.evaluate", expression=expression, awaitPromise=True, returnByValue=True)
        assert "exceptionDetails" not in result, result
        return result["result"].get("value")

    def until(self, condition):
        self.js(f"(async () => {{ while (!({condition})) await new Promise(go => setTimeout(go, 10)); }})()")

    def click(self, selector):
        self.js(f"document.querySelector({json.dumps(selector)}).click()")

    def texts(self, selector):
        """Of the elements that a reader can see."""
        found = f"[...document.querySelectorAll({json.dumps(selector)})]"
        return self.js(f"{found}.filter(it => it.checkVisibility()).map(it => it.innerText ?? it.textContent)")


@contextmanager
def chromium(folder):
    tools.require("chromium")
    flags = [*FLAGS.split(), "--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={folder}"]
    flags += ["--no-sandbox"] if os.geteuid() == 0 else []  # it refuses to start otherwise
    command = [sys.executable, "-c", START, shutil.which("chromium", path=tools.PATH), *flags]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env={"HOME": str(folder), "PATH": tools.PATH}, bufsize=0, **pipes) as process:
        try:
            yield Browser(process)
        finally:
            process.terminate()
