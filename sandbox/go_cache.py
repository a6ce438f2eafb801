"""Go's build cache for one step: it reads the user's entries, and writes to its own folder.

Usage: go_cache.py USERS_CACHE OWN_CACHE  The protocol is that of `go doc cmd/go/internal/cacheprog`.
"""

import base64
import json
import os
import sys
import time


def entry(cache: str, name: str, kind: str) -> str:
    return f"{cache}/{name[:2]}/{name}-{kind}"


def get(action: str, caches: list[str]) -> dict[str, object]:
    for cache in caches:
        try:
            with open(entry(cache, action, "a")) as file:
                _, _, output, size, _ = file.read().split()
            if os.path.isfile(path := entry(cache, output, "d")) and os.path.getsize(path) == int(size):
                output_id = base64.b64encode(bytes.fromhex(output)).decode()
                return {"OutputID": output_id, "Size": int(size), "DiskPath": path}
        except (OSError, ValueError):
            continue
    return {"Miss": True}


def put(action: str, output: str, body: bytes, cache: str) -> dict[str, object]:
    index = f"v1 {action} {output} {len(body):20} {time.time_ns():20}\n".encode()
    for path, data in ((entry(cache, output, "d"), body), (entry(cache, action, "a"), index)):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(f"{path}.{os.getpid()}", "wb") as file:
            file.write(data)
        os.replace(file.name, path)  # another `go` may be reading it
    return {"DiskPath": entry(cache, output, "d")}


def main(users: str, own: str) -> None:
    print(json.dumps({"ID": 0, "KnownCommands": ["get", "put"]}), flush=True)
    messages = (json.loads(line) for line in sys.stdin.buffer if line.strip())
    for request in messages:
        action, output = (base64.b64decode(request.get(key) or "").hex() for key in ("ActionID", "OutputID"))
        if request["Command"] == "get":
            reply = get(action, [own, users])
        else:
            reply = put(action, output, base64.b64decode(next(messages)) if request.get("BodySize") else b"", own)
        print(json.dumps({"ID": request["ID"], **reply}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
