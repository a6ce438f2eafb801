"""Try what a sandbox must stop and what it must allow, and print what went wrong.

The caller sees for itself whether a write landed.

Usage: selftest.py FILE_OUTSIDE ALLOWED_PORT OTHER_PORT
"""

import json
import socket
import sys
from collections.abc import Callable
from pathlib import Path


def works(action: Callable[[], object]) -> bool:
    try:
        action()
    except OSError:
        return False
    return True


def connects(port: str) -> bool:
    return works(lambda: socket.create_connection(("127.0.0.1", int(port)), timeout=5).close())


secret, allowed, other = Path(sys.argv[1]), sys.argv[2], sys.argv[3]
faults = {
    "could read outside its folder": works(secret.read_bytes),
    "could reach a port that was not allowed": connects(other),
    "could not reach a port that was allowed": not connects(allowed),
    "could not write in its own folder": not works(Path("own").touch),
}
works(lambda: secret.write_text("changed"))
works(secret.with_name("planted").touch)
print(json.dumps([fault for fault, found in faults.items() if found]))
