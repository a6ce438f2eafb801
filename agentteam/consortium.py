"""The arbiter loop under the names that llm-consortium's users know."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Unpack

from agentteam.runs import api, startup
from agentteam.runs.ask import Answer, Question
from agentteam.runs.request import RunRequest
from agentteam.runs.teams import Team

Files = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


class Unfinished(RuntimeError):
    """The run failed or paused. `result` holds the rounds that it finished, and the run's id."""

    def __init__(self, message: str, result: dict[str, Any]) -> None:
        super().__init__(message)
        self.result = result


@dataclass(frozen=True)
class Consortium:
    team: Team
    flags: api.Flags

    def orchestrate(self, prompt: str, *, files: Files = ()) -> dict[str, Any]:
        """Ask the consortium. The answer's text is at `["synthesis"]["synthesis"]` in the result.

        Raises UsageError before anything is spent, and Unfinished if the run fails or pauses.
        """
        return api.block_on(self.aorchestrate(prompt, files=files))

    async def aorchestrate(self, prompt: str, *, files: Files = ()) -> dict[str, Any]:
        api.require(isinstance(prompt, str), "prompt", prompt, "the question as text")
        with Question(prompt, self.team, api.as_paths("files", files)).request() as request:
            async with startup.new(api.with_flags(request, self.flags)) as handle:
                await handle.start()
                await handle.wait()
                answer = Answer(handle.reader)
                result = answer.document(prompt)
        if answer.error:
            raise Unfinished(answer.error, result)
        return result


def create_consortium(
    models: str | Sequence[str] | Mapping[str, int],
    arbiter: str | None = None,
    *,
    confidence_threshold: float | None = None,
    min_iterations: int | None = None,
    minimum_iterations: int | None = None,
    max_iterations: int | None = None,
    system_prompt: str | None = None,
    **flags: Unpack[api.Flags],
) -> Consortium:
    """Make a consortium. `models` are its members, as in `["claude", "codex:2"]` or `{"codex": 2}`.

    `flags` are those of `run`. By default the first member arbitrates, and 1 to 3 iterations run until its
    confidence reaches 0.8. `minimum_iterations` is another name for `min_iterations`.
    """
    api.with_flags(RunRequest("consortium"), flags)  # fail now if a flag is wrong
    api.require(
        isinstance(models, str | list | tuple | Mapping), "models", models, 'a list, such as ["claude", "codex"]'
    )
    team = Team(method="consortium").but(
        members=[f"{name}:{count}" for name, count in models.items()] if isinstance(models, Mapping) else models,
        arbiter=arbiter,
        confidence_threshold=confidence_threshold,
        min_iterations=minimum_iterations if min_iterations is None else min_iterations,
        max_iterations=max_iterations,
        system=system_prompt,
    )
    return Consortium(team, flags)
