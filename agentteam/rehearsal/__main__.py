"""`python -m agentteam.rehearsal`: the mock server on its own, for agents whose `base_url` points at it."""

import argparse
import contextlib
import json
import sys
import threading
from pathlib import Path

from agentteam.rehearsal import Request, StandIn, faults


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m agentteam.rehearsal",
        description="Serve the mock server for the vendors' APIs on loopback, and print its address.",
    )
    parser.add_argument("--port", type=int, default=0, help="default: any free port")
    parser.add_argument("--log", type=Path, metavar="FILE", help="append each request as a line of JSON")
    parser.add_argument("--faults", type=float, default=0, metavar="SHARE", help="fail this share of requests")
    parser.add_argument("--seed", type=int, default=0, help="decides which requests fail, and how")
    options = parser.parse_args()
    if not 0 <= options.faults <= 1:
        parser.error("--faults is a share from 0 to 1, such as 0.2")
    lock = threading.Lock()

    def log(request: Request) -> None:
        # Headers stay out, because they hold keys.
        line = json.dumps({"path": request.path, "model": request.model, "body": request.body})
        with lock, options.log.open("a") as file:
            print(line, file=file)

    try:
        if options.log:
            options.log.open("a").close()
        stand_in = StandIn(
            faults=faults.transient(options.faults, options.seed),
            on_request=log if options.log else None,
            port=options.port,
        )
    except (OSError, OverflowError) as error:
        print(f"The mock server can't start: {error}. Check --port and --log.", file=sys.stderr)
        raise SystemExit(2) from None
    with stand_in, contextlib.suppress(KeyboardInterrupt):
        print(stand_in.url, flush=True)
        threading.Event().wait()


if __name__ == "__main__":
    main()
