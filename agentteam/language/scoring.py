"""The scoring keys of an experiment: whether they fit its arms, and what a resolved workflow keeps of them."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import Any

from agentteam.config import Config
from agentteam.core.errors import UsageError, did_you_mean
from agentteam.core.yamlfile import Document, Place
from agentteam.language.phases import SandboxedPhase
from agentteam.language.phases.approve import ApprovePhase
from agentteam.language.resolved import RESULT, Arm
from agentteam.language.schema import Experiment, Match, Workflow, flatten
from agentteam.language.values import Reference


def keys(design: Experiment, arms: Sequence[str], columns: Sequence[str]) -> dict[str, Any]:
    """By default each arm is compared with the first."""
    pairs = [(arm, arms[0]) for arm in arms[1:]] if design.compare is None else design.compare
    matched = [design.score.column] if isinstance(design.score, Match) else []
    return design.model_dump(include={"dataset", "score", "also_score", "ranker"}, by_alias=True) | {
        "experiment": True,
        "compare": [pair for pair in pairs if set(pair) <= set(arms)],
        "columns": list(dict.fromkeys([*columns, *matched])),
    }


def problems(document: Document, workflow: Workflow, arms: Mapping[str, Arm], config: Config) -> list[str]:
    design = workflow.experiment or Experiment()
    found = [*_score(design, arms), *_also_score(design, arms), *_ranker(design, config)]
    found += _options(design, [name for name, kind in workflow.inputs.items() if kind.is_options], arms)
    for index, pair in enumerate(design.compare or ()):
        found += [
            (("compare", index), f"there is no arm '{n}'. {did_you_mean(n, arms)}") for n in pair if n not in arms
        ]
        if pair[0] == pair[1]:
            found.append((("compare", index), f"'{pair[0]}' is compared with itself. Name two arms."))
    found += [(("arms", name), "an arm needs a name.") for name in arms if not name.strip()]
    return [document.point(("experiment", *place), message) for place, message in found]


def _fields(arms: Mapping[str, Arm]) -> list[str]:
    pipelines = [pipeline for arm in arms.values() for pipeline in (arm.method, arm.judge)]
    return [f"{phase.name}.{name}" for it in pipelines for phase, _ in flatten(it.phases) for name in phase.fields(it)]


def _score(design: Experiment, arms: Mapping[str, Arm]) -> Iterator[tuple[Place, str]]:
    scored = design.score.field if isinstance(design.score, Match) else design.score
    if design.judge and not isinstance(scored, Reference):
        yield ("judge",), "the judge's verdict isn't used. Add 'score: PHASE.FIELD'."
    if not isinstance(scored, Reference):
        return
    for name, arm in arms.items():
        if (kind := arm.field_type(scored)) is None:
            yield ("score",), f"arm '{name}' has no field '{scored}'. {did_you_mean(str(scored), _fields({name: arm}))}"
        elif not isinstance(design.score, Match) and kind not in ("boolean", "number", "fraction"):
            yield (
                ("score",),
                f"'{scored}' is no boolean or number. To match it, write {{field: {scored}, equals: COLUMN}}.",
            )
        elif any(phase.most_steps(owner) > 1 for phase, owner in arm.phases(scored.phase)):
            yield ("score",), f"in arm '{name}' several members return '{scored}'. Score a tally of them instead."


def _also_score(design: Experiment, arms: Mapping[str, Arm]) -> Iterator[tuple[Place, str]]:
    if design.also_score and design.score in (None, "rank"):
        yield ("also_score",), "'also_score' needs a 'score' by judge or by match."
    for index, reference in enumerate(design.also_score):
        if not any(arm.method.phase(reference.phase) and arm.field_type(reference) for arm in arms.values()):
            yield ("also_score", index), f"no arm has '{reference}'. {did_you_mean(str(reference), _fields(arms))}"
        if any(earlier.phase == reference.phase for earlier in design.also_score[:index]):
            yield ("also_score", index), f"a step has one score. Keep one field of '{reference.phase}'."
        for arm in arms.values():
            if arm.method.phase(reference.phase) and (problem := _unscorable(design, arm, reference)):
                yield ("also_score", index), problem


def _unscorable(design: Experiment, arm: Arm, reference: Reference) -> str | None:
    if arm.judge.phases:
        # The step to grade stands in for the result, so a judge that reads anything else would never see it.
        readers = (it for it, _ in flatten(arm.judge.phases) if isinstance(it, SandboxedPhase | ApprovePhase))
        read = (name for it in readers for name in it.reads)
        if not any(name == RESULT or (name in arm.method.result and arm.method.phase(name)) for name in read):
            return f"the judge would never see '{reference.phase}'. Let it read '{RESULT}'."
    elif isinstance(scored := design.score, Reference) and arm.field_type(reference) != arm.field_type(scored):
        return f"without a judge '{reference}' is its own score, so it needs the type of '{scored}'."
    return None


def _options(design: Experiment, inputs: Sequence[str], arms: Mapping[str, Arm]) -> Iterator[tuple[Place, str]]:
    for name, columns in design.dataset.columns.items():
        if isinstance(columns, tuple) and name not in inputs:
            yield ("dataset", "columns", name), f"only options are made of several columns. Add '{name}: options'."
    for name, (arm, it) in product(inputs, arms.items()):
        if it.method.phases and name not in it.method.inputs:
            yield (
                ("arms", arm),
                f"arm '{arm}' would never see '{name}'. The built-in methods call that input 'options'.",
            )


def _ranker(design: Experiment, config: Config) -> Iterator[tuple[Place, str]]:
    for member in design.ranker:
        if design.score != "rank":
            yield ("ranker",), "a ranker needs 'score: rank'."
        try:
            config.agent(member)
        except UsageError as error:
            yield ("ranker",), str(error)
