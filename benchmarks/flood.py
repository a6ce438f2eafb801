"""The coordinator's memory while an agent prints 500 MB, against an agent that prints a tenth of it."""

import sys

from harness import scratch_home, shell_agent, verdict

LIMIT = 1.2
SHAPES = {"lines of 100 bytes": f"yes {'x' * 99}", "one line": "tr '\\0' x < /dev/zero"}
WORKFLOW = "{phases: [{name: work, ask: loud, prompt: Talk., writes: [out.txt]}], result: work}"


def peak(source: str, megabytes: int) -> float:
    with scratch_home() as home:
        home.configure(loud=shell_agent(f"{source} | head -c {megabytes}000000; echo x > out.txt"))
        (home.folder / "loud.yaml").write_text(WORKFLOW)
        used = home.agentteam("run", "loud.yaml")
        (transcript,) = home.data.glob("runs/*/steps/**/transcript.txt")
        kept = transcript.read_bytes()
    assert b"the transcript is capped" in kept
    print(f"  {megabytes} MB: peak {used.megabytes:.0f} MB, {used.wall:.1f} s, {len(kept) / 1e6:.1f} MB kept")
    return used.megabytes


if __name__ == "__main__":
    missed = False
    for shape, source in SHAPES.items():
        print(shape)
        floor = peak(source, 50)
        missed |= verdict("  memory, ratio", peak(source, 500) / floor, LIMIT)
    sys.exit(missed)
