import itertools

import pytest

from agentteam import inputs
from agentteam.core.model import WorkingCopy


class Bench:
    """A run's folder, and one step after another working on an input in it."""

    def __init__(self, folder):
        self.root, self._steps, self._count = folder / "run", folder / "steps", itertools.count()

    def freeze(self, kind, source, base=None, name="repo"):
        source = inputs.Selection(source, base) if base else source
        return inputs.freeze(name, kind, source, self.root, f"versions/{next(self._count)}")

    def stage(self, version):
        self.version, self.work = version, self._steps / str(next(self._count))
        copy = self.work / version.entry
        inputs.stage(version, self.root, copy, self.work / "inbox")
        return copy

    def keep(self, secrets=(), **rules):
        copy = WorkingCopy(version=self.version, keep=True, **rules)
        return inputs.keep(copy, self.work, self.root, f"versions/{next(self._count)}", secrets)

    def delivered(self, version):
        (path,) = inputs.delivered(version).values()
        return self.root / path


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path)
