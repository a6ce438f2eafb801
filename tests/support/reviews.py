"""Scripts for reviewers that are shell commands."""

import json
import shlex

TEAM = ("--team", "ann", "--verify", "ann")
# What it was shown comes back as the summary.
ECHO = """
    shown=$({ grep -o '<focus>.*'; cat inbox/*.*; find repo -name .git -prune -o -type f -print; } |
        tr -d '\\\\"' | tr '\\n\\t' '| ')
    printf '{"findings": [], "summary": "%s"}' "$shown" > result.json
"""


def finding(severity, file, line, title, detail="Why."):
    return {"severity": severity, "file": file, "line": line, "title": title, "detail": detail}


def answering(**fields):
    return f"printf %s {shlex.quote(json.dumps(fields))} > result.json"
