"""Find a dataset's file: on disk, or through Hugging Face's cache."""

import re
from pathlib import Path
from urllib.parse import unquote

from agentteam import paths
from agentteam.errors import UsageError
from agentteam.text import one_line

_ADDRESS = re.compile(r"hf://datasets/(?P<repo>[^/@]+/[^/@]+)(?:@(?P<revision>[^/]+))?/(?P<path>.+)")
_SIGN_IN = "sign in with `hf auth login`, or set HF_TOKEN to a token of that account"


def locate(source: str) -> Path:
    if re.match(r"[a-z][a-z0-9]+://", source):
        return _download(source)
    path = paths.expand(source)
    try:
        if path.exists() and not path.is_file():
            raise UsageError(f"{source} is a folder or a pipe. A dataset must be an ordinary file.")
        path.open("rb").close()
    except OSError as error:
        raise UsageError(f"Can't read the dataset {source}: {error.strerror}. Check the path.") from None
    return path


def _download(source: str) -> Path:
    address = _ADDRESS.fullmatch(source)
    if not address:
        raise UsageError(f"{source} is no dataset address. Write hf://datasets/OWNER/NAME/PATH, or download the file.")
    from huggingface_hub import errors, hf_hub_download

    repo, path = address["repo"], address["path"]
    revision = unquote(address["revision"]) if address["revision"] else None
    page = f"https://huggingface.co/datasets/{repo}"
    try:
        return Path(hf_hub_download(repo, path, repo_type="dataset", revision=revision))
    except errors.GatedRepoError:
        problem = f"The dataset {repo} is gated. Accept its terms at {page}, then {_SIGN_IN}."
    except errors.RepositoryNotFoundError:
        problem = f"Hugging Face shows no dataset {repo}. Check the name. If it is private, {_SIGN_IN}."
    except errors.RevisionNotFoundError:
        problem = f"The dataset {repo} has no revision '{revision}'. See {page}."
    except errors.LocalEntryNotFoundError as error:
        problem = (
            f"Can't get {source}, and no copy is in the cache: {one_line(str(error.__cause__ or error))} "
            "Check the connection and your token, or give a local file with --dataset."
        )
    except errors.EntryNotFoundError:
        problem = f"The dataset {repo} has no file {path}. Its files are listed at {page}/tree/main."
    except Exception as error:  # the hub lets through the errors of whichever HTTP library it uses
        problem = f"Can't get {source}: {one_line(str(error))} Try again, or give a local file with --dataset."
    raise UsageError(problem)
