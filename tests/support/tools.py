"""The real programs that tests need."""

import os
import shutil

import pytest

# Read once, because each test gets a clean environment.
PATH = os.environ["PATH"]
IN_CI = bool(os.environ.get("CI"))


def require(program):
    """The program's path. Without it the test is skipped, except in CI, where that is a failure."""
    if found := shutil.which(program, path=PATH):
        return found
    message = f"{program} is not on PATH; `make test` installs the CLIs"
    return pytest.fail(message) if IN_CI else pytest.skip(message)
