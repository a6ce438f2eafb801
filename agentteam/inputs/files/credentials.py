"""Files that are plainly credentials. Unless git tracks one or the user asks for it, no agent gets it."""

import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from agentteam.core.errors import Rejected
from agentteam.core.text import one_line
from agentteam.inputs.files import trees
from agentteam.inputs.git import checkouts
from agentteam.inputs.git.selection import matcher

# In lower case, written as in `.gitignore`.
_NAMES = """
    .env .env[._~-]* *.env .envrc .envrc.* .dev.vars .dev.vars.*
    .netrc _netrc .pgpass .pypirc .git-credentials .htpasswd .vault-token .s3cfg
    *.p12 *.pfx *.jks *.keystore *.kdbx *.tfstate *.tfstate.backup master.key
    client_secret*.json .credentials.json oauth_creds.json application_default_credentials.json
    **/.aws/credentials **/.codex/auth.json **/.docker/config.json **/.streamlit/secrets.toml
""".split()  # noqa: SIM905
_EXAMPLE = re.compile(r"(^|[._-])(example|sample|template|tmpl|tpl|dist|defaults?|schema)([._-]|$)")
# Match a private key's header only if key data follows, since code that reads keys has the header too.
_CONTENT = re.compile(
    rb"""-----BEGIN[A-Z0-9\ ]*\ PRIVATE\ KEY(\ BLOCK)?-----(?:(?!-----).){0,400}?[A-Za-z0-9+/]{40}
       | PuTTY-User-Key-File-\d:\ \S+\r?\nEncryption:
       | AGE-SECRET-KEY-1[0-9A-Z]{58}
       | client-key-data:\ *[A-Za-z0-9+/]{100}
       | :_(authToken|password|auth)\ *=\ *"?[\w+/=-]{20}""",
    re.VERBOSE | re.DOTALL,
)
_BYTES_READ = 1_000_000


class Finder:
    def __init__(self) -> None:
        self._has_name = matcher(_NAMES)

    def is_credential(self, file: Path) -> bool:
        """Whether the file's name or its content shows it to be a credential."""
        if file.is_dir():
            return False
        folder, name = file.parent.name.lower(), file.name.lower()
        # A pattern also matches all that is in a folder of that name, such as a virtual environment in `.env/`.
        by_name = self._has_name(name) or (self._has_name(f"{folder}/{name}") and not self._has_name(folder))
        if by_name and not _EXAMPLE.search(name):
            return True
        if file.is_symlink() or not file.is_file():
            return False
        with suppress(OSError), file.open("rb") as stream:
            # Dropping the zero bytes lets UTF-16 files match too.
            return bool(_CONTENT.search(stream.read(_BYTES_READ).replace(b"\0", b"")))
        return False


def is_untracked_credential(file: Path) -> bool:
    return Finder().is_credential(file) and not _is_tracked(file)


def filtered(entries: Iterable[trees.Entry], folder: Path, include: Sequence[str]) -> Iterator[trees.Entry]:
    """The entries of a plain folder without its untracked credentials, which are named to the user."""
    finder, is_included, found = Finder(), matcher(include), []
    for entry in entries:
        file = folder / entry.path
        if not is_included(entry.path) and finder.is_credential(file) and not _is_tracked(file):
            found.append(entry.path)
        else:
            yield entry
    announce(found, folder)


def announce(paths: Iterable[str], folder: Path) -> None:
    if names := ", ".join(map(one_line, paths)):
        logging.getLogger("agentteam").warning(
            "Left out of %s, as untracked credentials: %s. To send one, name the file itself, or track it in git.",
            one_line(str(folder), 700),
            one_line(names, 1000),
        )


def _is_tracked(file: Path) -> bool:
    with suppress(Rejected):
        literal = checkouts.in_checkout(file.parent).with_env(GIT_LITERAL_PATHSPECS="1")
        # Any other tag marks a file whose local changes git is told to overlook.
        return literal("ls-files", "-v", "--", file.name).startswith(b"H ")
    return False
