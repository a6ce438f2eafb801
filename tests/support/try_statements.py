"""Runs inside a sandbox: tries each statement in the JSON object on stdin, and prints which ones worked."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path


def connect(address, family=socket.AF_INET):
    with socket.socket(family) as client:
        client.settimeout(5)
        client.connect(address)


def serve(address, family=socket.AF_INET):
    with socket.socket(family) as server:
        server.bind(address)
        server.listen()
        connect(server.getsockname(), family)
        return server.getsockname()


def sh(script):
    subprocess.run(script, shell=True, check=True)


def works(statement):
    tools = {"connect": connect, "serve": serve, "sh": sh}
    try:
        exec(statement, {"os": os, "signal": signal, "socket": socket, "Path": Path, **tools})
    except (OSError, AssertionError, subprocess.CalledProcessError):
        return False
    return True


print(json.dumps({name: works(statement) for name, statement in json.load(sys.stdin).items()}))
