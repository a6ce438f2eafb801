"""Making `git describe` say in a copy what it says in the user's checkout, since builds take their version from it."""

import re
from pathlib import Path

from agentteam.inputs.files.disk import NEUTRAL_TIME, place
from agentteam.inputs.git import commands
from agentteam.inputs.git.checkouts import Checkout

# The nearest annotated tag, the nearest of any kind, and the nearest that setuptools-scm and others would take.
_KINDS = ((), ("--tags",), ("--tags", "--match", "*[0-9]*"), ("--tags", "--match", "v*"))
_WHO = f"agentteam <> {NEUTRAL_TIME[1]} +0000"
_PAST = "refs/past"


def imitate(checkout: Checkout, revision: str, repository: Path, branch: str) -> None:
    """Put the nearest tags as far behind `branch`, by empty commits, as they are behind `revision`."""
    depths: dict[str, int] = {}
    annotated, short_id = None, ""
    for kind in _KINDS if checkout.git.line("for-each-ref", "--count=1", "refs/tags") else ():
        if found := re.fullmatch(r"(.+)-(\d+)-g(\w+)", checkout.git.maybe("describe", "--long", *kind, revision) or ""):
            depths[found[1]], short_id = int(found[2]), found[3]
            annotated = annotated if kind else found[1]
    if not depths:
        return
    own, deepest = commands.in_own(repository), max(depths.values())
    stream = []
    for depth in range(deepest, -1, -1):
        subject = "Not copied" if depth else "Base"
        stream.append(f"commit {_PAST}\nmark :{depth + 1}\ncommitter {_WHO}\ndata {len(subject)}\n{subject}\n")
    stream.append(f'M 040000 {own.line("rev-parse", f"{branch}^{{tree}}")} ""\n')
    for tag, depth in depths.items():
        start = f"from :{depth + 1}\n"
        stream.append(
            f"tag {tag}\n{start}tagger {_WHO}\ndata 0\n" if tag == annotated else f"reset refs/tags/{tag}\n{start}"
        )
    own("fast-import", "--quiet", feed=[part.encode(errors="surrogateescape") for part in stream])
    base = own.line("rev-parse", _PAST)
    (repository / _PAST).unlink()
    if min(depths.values()) or (annotated and depths[annotated]):
        # The version ends in the user's commit id. Git accepts that as another name of the base, given the object.
        commit = checkout.git("--no-replace-objects", "cat-file", "commit", f"{revision}^{{commit}}")
        known_as = own("hash-object", "-w", "-t", "commit", "--literally", "--stdin", feed=[commit]).decode().strip()
        place(f"{base}\n", repository / "refs/replace" / known_as)
        own("config", "core.abbrev", str(len(short_id)))
        base = known_as
    for ref in (branch, *(f"refs/tags/{tag}" for tag, depth in depths.items() if not depth and tag != annotated)):
        (repository / ref).write_text(f"{base}\n")
