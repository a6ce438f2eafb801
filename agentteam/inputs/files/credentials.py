"""Files that are plainly credentials. Unless git tracks one or the user asks for it, no agent gets it."""

import re
from contextlib import suppress
from pathlib import Path

from agentteam.inputs.files.selection import matcher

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
