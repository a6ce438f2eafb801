"""The Python that runs the programs in the shipped `sandbox` folder."""

import functools
import sys
import sysconfig
from pathlib import Path

from agentteam.core import paths
from agentteam.core.model import Access


@functools.cache
def python() -> Path:
    """The interpreter behind any virtual environment. It has the standard library only."""
    return Path(getattr(sys, "_base_executable", sys.executable)).resolve()


@functools.cache
def python_access() -> Access:
    """Not the whole prefix, which can be `~/.local` or the home folder itself."""
    libraries = {Path(sys.base_prefix, "lib"), Path(sysconfig.get_path("stdlib")).parent}
    framework = [Path(sys.base_prefix)] if sysconfig.get_config_var("PYTHONFRAMEWORK") else []
    return Access(mounts=(python(), *sorted(libraries), *framework, paths.shipped("sandbox")))
