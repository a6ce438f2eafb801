"""What the user asks for, and how it becomes a recipe and a source of rows."""

import os
import secrets
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from agentteam import inputs, paths
from agentteam.config import Config
from agentteam.errors import UsageError
from agentteam.experiment import rows
from agentteam.store.records import Options, Row
from agentteam.workflow import lookup
from agentteam.workflow.loading import Loader
from agentteam.workflow.recipe import Method, Recipe


@dataclass(frozen=True)
class Order:
    workflow: str
    values: Mapping[str, Any] = field(default_factory=dict)  # inputs and settings
    dataset: str | None = None
    sample: int | None = None
    arms: Sequence[str] = ()
    repeats: int = 1
    seed: int | None = None
    rehearse: bool = False
    options: Options = field(default_factory=Options)
    command: str = "run"
    delivery: Mapping[str, Any] = field(default_factory=dict)
    program: str | None = None  # that the sandbox must have


def interpret(order: Order, config: Config) -> tuple[Recipe, rows.Source | None]:
    """An experiment runs on its dataset, unless the user supplies the inputs: then it is one trial."""
    loader = Loader(order.workflow, order.values, config)
    recipe = loader.recipe(order.arms)
    missing = rows.missing_inputs(recipe, order.values)
    supplied = bool(recipe.inputs.keys() & order.values.keys()) and not missing
    single = not order.dataset and (supplied or not recipe.experiment)
    # An input that is given empty is a slip in a script, and no wish to run the whole dataset.
    if lacking := next((name for name in missing if single or name in order.values), None):
        example = "TEXT" if recipe.inputs[lacking].kind == "text" else "PATH"
        raise UsageError(f"The input '{lacking}' is missing or empty. Give it with --set {lacking}={example}.")
    if single:
        if order.sample or order.repeats > 1:
            raise UsageError("--sample and --repeats need a dataset. Add --dataset FILE, or leave them out.")
        return loader.recipe(order.arms, experiment=False), None
    source = _source(order, recipe)
    dataset = recipe.dataset.model_copy(update={"source": source.location, "sample": source.sample})
    return recipe.model_copy(update={"experiment": True, "dataset": dataset, "repeats": order.repeats}), source


def _source(order: Order, recipe: Recipe) -> rows.Source:
    if order.dataset:
        remote = "://" in order.dataset
        location = order.dataset if remote else str(paths.expand(order.dataset).absolute())
        return rows.Source(location, trusted=not remote, sample=order.sample or recipe.dataset.sample)
    named = (order.rehearse and recipe.dataset.example) or recipe.dataset.source
    if not named:
        wanted = "".join(f" --set {name}=..." for name in rows.missing_inputs(recipe, order.values))
        raise UsageError(
            f"{order.workflow} names no dataset. Give --dataset FILE{wanted and ', or one task with' + wanted}."
        )
    location = named if "://" in named else str(lookup.own_file(lookup.workflow(order.workflow).parent, named))
    return rows.Source(location, trusted=False, sample=order.sample or recipe.dataset.sample)


def check(workflow: str, values: Mapping[str, Any], config: Config) -> Recipe:
    """Any rows that lie beside the workflow are read too, since only they can tell a column from a typo."""
    recipe, folder = Loader(workflow, values, config).recipe(), lookup.workflow(workflow).parent
    for named in filter(None, (recipe.dataset.source, recipe.dataset.example)):
        if os.path.exists(folder / named):
            source = rows.Source(str(lookup.own_file(folder, named)), trusted=False, sample=None)
            rows.open_dataset(recipe, source, values, seed=0)
    return recipe


def frozen_rows(order: Order, recipe: Recipe, source: rows.Source | None, seed: int, root: Path) -> Iterator[Row]:
    given = rows.given_inputs(recipe, order.values, root)
    return rows.read(recipe, source, given, seed, root) if source else iter([Row(id="1", inputs=given)])


def freeze_files(recipe: Recipe, root: Path) -> Recipe:
    """The recipe with the files that it reads copied into the run, out of reach of later changes."""

    @cache
    def copy(source: str) -> str:
        return inputs.freeze("file", "file", Path(source), root, f"workflow/{secrets.token_hex(4)}").path

    def frozen(method: Method) -> Method:
        return method.model_copy(update={"files": {name: copy(source) for name, source in method.files.items()}})

    arms = {
        name: arm.model_copy(update={"method": frozen(arm.method), "judge": frozen(arm.judge)})
        for name, arm in recipe.arms.items()
    }
    return recipe.model_copy(update={"arms": arms, "prepare": frozen(recipe.prepare)})
