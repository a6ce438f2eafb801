"""What reviewers get beside the change: its commit messages, and the project's notes for those who work on it."""

import os
from contextlib import suppress

from agentteam.core.errors import Rejected
from agentteam.core.text import decode, one_line
from agentteam.inputs.files import trees
from agentteam.inputs.git.checkouts import INDEX
from agentteam.inputs.git.selection import is_under, matcher
from agentteam.inputs.git.snapshots import Snapshot

MOST_COMMITS = 100
LONGEST = 60_000  # characters of messages, and as many of notes
# These hold for the folder that they stand in.
_FOLDER_NOTES = ("agents.md", "claude.md", "gemini.md", "review.md", "contributing", "contributing.*")
_PROJECT_NOTES = (
    "/.claude/claude.md",
    "/.gemini/styleguide.md",
    "/.github/contributing.*",
    "/.github/copilot-instructions.md",
    "/docs/contributing.*",
)


def commit_messages(snapshot: Snapshot) -> str:
    """The latest first, and without their authors."""
    end = snapshot.checkout.commit("HEAD") if snapshot.end in (None, INDEX) else snapshot.end
    if end in (None, snapshot.start):
        return ""
    options = ("--no-show-signature", "--no-color", "--encoding=UTF-8", f"--max-count={MOST_COMMITS}")
    log = snapshot.checkout.git("log", *options, "--format=commit %h%n%n%w(0,4,4)%B", f"{snapshot.start}..{end}", "--")
    return _cut(log.decode(errors="replace"), "older commits")


def notes(snapshot: Snapshot) -> str:
    """As they were at the base, so that a change can't rewrite the rules that it is held to."""
    checkout, is_excluded = snapshot.checkout, matcher(snapshot.selection.exclude)
    is_for_folder, is_for_project = matcher(_FOLDER_NOTES), matcher(_PROJECT_NOTES)

    def applies(path: str) -> bool:
        folder, name = os.path.split(path.lower())
        if is_for_project(path.lower()):
            return True
        above = [os.path.dirname(path) if folder else "."]
        return is_for_folder(name) and any(is_under(changed, above) for changed in snapshot.changed)

    tree = checkout.tree(snapshot.start or checkout.empty_tree())
    files = [path for path, it in tree.items() if it.mode in (trees.PLAIN, trees.PROGRAM) and applies(path)]
    sections = []
    for path in sorted((path for path in files if not is_excluded(path)), key=lambda path: path.count("/")):
        with suppress(Rejected, UnicodeDecodeError):  # not fetched in a partial clone, or encrypted
            (data,) = checkout.contents([tree[path]])
            if "\0" not in (text := decode(data)):
                sections.append(f"===== {one_line(path, 700)} =====\n{text.strip()}\n")
    return _cut("\n".join(sections), "more notes, which repo/ holds")


def _cut(text: str, rest: str) -> str:
    return text if len(text) <= LONGEST else f"{text[:LONGEST]}\n[Cut here. There are {rest}.]\n"
