"""Have an image model edit a picture, or without --from draw a new one."""

# This runs inside a sandbox, with the standard library alone and without a key. It reads and writes the
# files itself and passes only their bytes to agentteam, so it can reach no file that the agent can't.

import argparse
import base64
import http.client
import json
import sys
import tempfile
import urllib.request
from pathlib import Path
from typing import Any

MAX_BYTES = 20_000_000


def main() -> None:
    parser = argparse.ArgumentParser(prog="edit-image", description=__doc__)
    parser.add_argument("--from", dest="source", metavar="FILE", type=Path, help="the picture to edit")
    parser.add_argument("--to", metavar="FILE", type=Path, required=True, help="a .png, .jpg or .webp file")
    parser.add_argument("instruction", help="what to change or to draw, in quotes")
    arguments = parser.parse_args()
    target: Path = arguments.to
    image = read(arguments.source) if arguments.source else None
    try:
        # Try the folder first: a call is paid for, whether or not its picture can be saved.
        target.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=target.parent).close()
        if target.exists():
            target.open("ab").close()
        answer = call({"instruction": arguments.instruction, "image": image, "suffix": target.suffix})
        left = f"Calls left: {answer['calls_left']}."
        if "error" in answer:
            sys.exit(f"edit-image: {answer['error']} {target} was not written. {left}")
        draft = target.with_name(f".{target.name}.part")  # a kill must not leave half a picture
        draft.write_bytes(base64.b64decode(answer["image"]))
        draft.replace(target)
    except OSError as error:
        sys.exit(f"edit-image: Can't write {target}: {error.strerror}.")
    print(f"Wrote {target}. Look at it before you rely on it. {left}")


def read(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        sys.exit(f"edit-image: Can't read {path}: {error.strerror}.")
    if len(data) > MAX_BYTES:
        sys.exit(f"edit-image: {path} is larger than the limit of {MAX_BYTES // 10**6} MB.")
    return base64.b64encode(data).decode()


def call(request: dict[str, Any]) -> Any:
    home = Path(__file__).parent.parent  # not $HOME, which an agent's shell may have changed
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        url = (home / ".agentteam-service").read_text().strip()
        with direct.open(url, json.dumps(request).encode()) as response:
            return json.load(response)
    except (OSError, ValueError, http.client.HTTPException) as error:
        sys.exit(f"edit-image: Can't reach agentteam, which makes the call: {error}.")


if __name__ == "__main__":
    main()
