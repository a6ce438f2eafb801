"""The server that `warm_start` forks from imports this, to do once what every command would do at its start."""

import contextlib
import gc
import importlib

from agentteam.core import text
from agentteam.core.errors import UsageError
from agentteam.core.model import Frozen
from agentteam.execution import selftest
from agentteam.inputs import toolchains

OWN = (
    *("cli.run_command", "cli.run", "cli.ask", "cli.repository", "cli.stored", "runs.build", "runs.review"),
    *("views.outcome", "views.progress", "views.report", "views.listing", "rehearsal"),
    *("execution.network.gateway", "agents.command"),
)
LIBRARIES = ("pytest", "acp", "openai", "google.genai", "genai_prices.data", "PIL.Image", "pathspec", "psutil")


def build_schemas(model):
    for each in model.__subclasses__():
        each.model_rebuild()
        build_schemas(each)


for name in (*LIBRARIES, *(f"agentteam.{each}" for each in OWN)):
    importlib.import_module(name)
build_schemas(Frozen)
text.decode(b"This loads the detector's tables.")
toolchains.lists()
with contextlib.suppress(UsageError):
    selftest.choose("auto")
gc.freeze()  # Otherwise each collection in a child would copy all of this memory.
