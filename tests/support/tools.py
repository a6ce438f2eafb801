"""The real programs that tests need."""

import os
import shutil
import sys

import pytest

# Read once, because each test gets a clean environment.
# pyenv's shims are left out, because asking them for each tool costs every build a second.
PATH = os.pathsep.join(
    dict.fromkeys(
        os.path.dirname(sys.executable) if ".pyenv" in it else it for it in os.environ["PATH"].split(os.pathsep)
    )
)
RUSTUP_HOME = os.environ.get("RUSTUP_HOME") or os.path.expanduser("~/.rustup")
IN_CI = bool(os.environ.get("CI"))
LINUX = sys.platform == "linux"
linux_only = pytest.mark.skipif(not LINUX, reason="it needs Linux")


def require(program):
    """The program's path. Without it the test is skipped, except in CI, where that is a failure."""
    if program == "bwrap" and not LINUX:
        pytest.skip("bubblewrap needs Linux")
    if found := shutil.which(program, path=f"{PATH}{os.pathsep}{os.path.dirname(sys.executable)}"):
        return found
    message = f"{program} is not on PATH; `make test` installs the CLIs"
    return pytest.fail(message) if IN_CI else pytest.skip(message)
