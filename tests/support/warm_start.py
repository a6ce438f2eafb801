"""The command line in a process of its own, forked from one that has done the imports. They take a second each time."""

import contextlib
import importlib
import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload(["tests.support.preload"])


def run(arguments, cwd, stdin, timeout):
    with tempfile.TemporaryDirectory() as folder:
        streams = [Path(folder, name) for name in ("stdin", "stdout", "stderr")]
        streams[0].write_text(stdin)
        process = _PROCESSES.Process(target=_main, args=(arguments, cwd, dict(os.environ), streams))
        process.start()
        process.join(timeout)
        if process.is_alive():
            process.kill()
            process.join()
        return subprocess.CompletedProcess(arguments, process.exitcode, *(path.read_text() for path in streams[1:]))


def _main(arguments, cwd, environ, streams):
    os.environ.clear()
    os.environ.update(environ)
    os.chdir(cwd)
    with contextlib.ExitStack() as files:
        for descriptor, (path, mode) in enumerate(zip(streams, "rww", strict=True)):
            os.dup2(files.enter_context(path.open(mode)).fileno(), descriptor)
    sys.stdin, sys.argv = os.fdopen(0), ["agentteam", *arguments]
    importlib.import_module("agentteam.cli").main()
