"""How much goes into a step, and how much may come out."""

MB = 1_000_000

FILE_BYTES = 100 * MB
TEXT_BYTES = 5 * MB  # result.json, and an edited text input
TREE_BYTES = 2_000 * MB
TREE_ENTRIES = 200_000
TREE_DEPTH = 64
PATH_BYTES = 700  # leaves room for the run's folder in macOS's 1,024
CHANGED_BYTES = 200 * MB  # new and changed files that one step leaves in a folder or repository
CHANGED_ENTRIES = 10_000
IGNORE_SECONDS = 60.0  # for git to match new files against `.gitignore`


def megabytes(size: int) -> str:
    return f"{size / MB:,.0f} MB"
