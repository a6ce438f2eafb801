"""A command of the user's, or an interactive shell, run exactly as a check is."""

import sys
from collections.abc import Callable

from agentteam import config, inputs
from agentteam.agents.command import PROGRAM, Shell
from agentteam.core import errors
from agentteam.core.errors import UsageError
from agentteam.core.model import Step, WorkingCopy
from agentteam.execution import console
from agentteam.execution.attempt import Assignment, Attempt
from agentteam.execution.local import open_local
from agentteam.inputs.git import repositories, repository_settings
from agentteam.inputs.git.repository_settings import Confirm
from agentteam.runs.repository import REPO, RepositoryOptions, checkout_around, scratch_folder, with_grants
from agentteam.store.records import Options

_INTERACTIVE = f"PS1='(sandbox) \\W\\$ ' exec {PROGRAM} {'--norc ' * PROGRAM.endswith('bash')}-i <&1"
_NO_LIMIT = 10**9  # seconds


async def run(
    command: str | None,
    wanted: RepositoryOptions,
    install: str | None,
    options: Options,
    confirm: Confirm | None,
    say: Callable[[str], None],
) -> int:
    """Returns the exit status. Without a command, the user's terminal is joined to a shell. Nothing is kept."""
    top = checkout_around(wanted.folder).top
    settings, remarks = repository_settings.load(top), list[str]()
    if install is None:
        confirmed, remarks = repository_settings.with_confirmed_install(top, settings, confirm)
        install = confirmed.install or ""
    selection = wanted.selection(top, install=install.strip())
    selection, patterns = repository_settings.with_patterns(selection, settings, confirm)
    options, grants = with_grants(options, wanted.grants, top, confirm)
    with open_local(config.load(), options, rehearsal=False) as executor, scratch_folder() as root:
        with errors.explained(root):
            copy = WorkingCopy(version=inputs.freeze(REPO, "git", selection, root, "inputs"), keep=False)
        say(f"In a copy of the repository, which is deleted afterwards. Sandbox: {executor.sandbox.name}")
        for remark in (*remarks, *patterns, *grants, *repositories.describe(root / copy.version.path)):
            say(f"  {remark}")
        step = Step(member=None, prompt=command or _INTERACTIVE, works_on=copy)
        if not command:
            step = step.model_copy(update={"timeout": _NO_LIMIT, "silence": _NO_LIMIT})
        attempt = Attempt(executor.setup(None), Assignment(step, root))
        with console.joined() as on_terminal:
            result = await attempt.run(Shell(echo=_print) if command else Shell(on_terminal=on_terminal))
    if result.failure:
        raise UsageError(result.failure.message)
    if attempt.install_failure is not None:
        _print(attempt.install_failure)
        say("The install command failed, so nothing else was run.")
    return result.exit_code or 0


def _print(line: str) -> None:
    sys.stdout.write(line)
    sys.stdout.flush()
