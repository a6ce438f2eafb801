"""Loads a workflow file, fills in the user's settings, checks every arm, and gives a `ResolvedWorkflow`."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

from agentteam.config import Config
from agentteam.core import paths, yamlfile
from agentteam.core.errors import UsageError, did_you_mean
from agentteam.core.text import well_formed
from agentteam.core.yamlfile import Document, Place
from agentteam.language import lookup
from agentteam.language.pipeline import RESULT, Phase, Pipeline, Scope, flatten
from agentteam.language.resolved import ONLY_ARM, Arm, ResolvedWorkflow, StoredPipeline
from agentteam.language.schema import Blocks, Experiment, Match, Workflow
from agentteam.language.values import Reference, parse_team, whole_name

_PHASE_LISTS = ("phases", "prepare", "judge")
_LEFT_AS_WRITTEN = ("name", "prompt", "system", "run", "approve")  # loading fills no `$name` into these keys


@dataclass(frozen=True)
class Setting:
    value: Any
    origin: str  # where it was set, for error messages
    as_text: Any  # The value for prompts and commands, in which text from the command line stays exactly as typed.

    @classmethod
    def typed(cls, name: str, value: Any, default: Any) -> "Setting":
        """A setting that the user has given with `--set`."""
        return cls(_read(value, default) if isinstance(value, str) else value, f"--set {name}", value)


Settings = Mapping[str, Setting]


def _read(typed: str, default: Any) -> Any:
    """Read a value from the command line as YAML. For a setting that holds a list, commas separate the items."""
    try:
        value = yamlfile.parse(typed, Path()).data
    except UsageError:
        return typed
    if isinstance(default, list) and isinstance(value, str):
        return [part.strip() for part in value.split(",")]
    return value


def section(document: Document, *place: str) -> dict[str, Any]:
    """The mapping at this place in the file. Anything else gives an empty one here, and an error in validation."""
    data = document.data
    for key in place:
        data = data.get(key) if isinstance(data, dict) else None
    return data if isinstance(data, dict) else {}


def defaults(document: Document) -> dict[str, Setting]:
    return {
        name: Setting(value, document.locate(("settings", name)), value)
        for name, value in section(document, "settings").items()
    }


def bind(document: Document, settings: Settings) -> tuple[Workflow, Document]:
    """Fill in the settings and validate the file. The returned document's errors name the setting behind a value."""
    if not section(document):
        raise document.error((), "this is no workflow: it needs 'phases'. `agentteam init explore` writes an example.")
    noted = replace(document, notes={})
    workflow = noted.validate(Workflow, _fill(document.data, (), settings, noted))
    if workflow.experiment and len(workflow.experiment.scores) > 1:
        workflow = workflow.model_copy(update={"experiment": _with_one_score(workflow.experiment, settings)})
    return workflow, noted


def _with_one_score(design: Experiment, settings: Settings) -> Experiment:
    """Of several scores, keep the first that doesn't depend on a judge which is switched off."""
    judge = Pipeline(phases=design.judge, settings={name: setting.as_text for name, setting in settings.items()})
    off = _phases(judge).keys() - {phase.name for phase in judge.active_phases()}
    scored = {score: score.field if isinstance(score, Match) else score for score in design.scores}
    usable = [score for score, field in scored.items() if not (isinstance(field, Reference) and field.phase in off)]
    return design.model_copy(
        update={"scores": tuple(usable or design.scores), "judge": design.judge * bool(judge.active_phases())}
    )


def _fill(value: Any, place: Place, settings: Settings, document: Document) -> Any:
    """Replace each `$name` with its setting, and note in the document where that was set."""
    in_phase = len(place) >= 3 and place[-3] in _PHASE_LISTS and isinstance(place[-2], int)
    if place in (("settings",), ("description",)) or (in_phase and place[-1] in _LEFT_AS_WRITTEN):
        return value
    if isinstance(value, dict):
        return {key: _fill(each, (*place, key), settings, document) for key, each in value.items()}
    if isinstance(value, list):
        return [_fill(each, (*place, index), settings, document) for index, each in enumerate(value)]

    def setting(name: str) -> Any:
        if name in section(document, "inputs"):
            raise document.error(
                place, f"the input '${name}' can stand only in prompt, system, run and approve. Make it a setting."
            )
        if name not in settings:
            raise document.error(place, f"there is no setting '${name}'. {did_you_mean(name, settings)}")
        document.notes[place] = f"${name} is set by {settings[name].origin}"
        return settings[name].value

    if name := whole_name(value):
        return setting(name)
    if isinstance(value, str) and not {"until", "stop_if", "when", "where", "only_if"}.isdisjoint(place[-2:]):
        # A condition may compare with a setting, as in `check.score >= $bar`.
        return re.sub(r"(?<=[>=]=)\s*\$(\w+)\s*$", lambda match: f" {setting(match[1])}", value)
    return value


# The keys of an arm that aren't settings.
ARM_WORKFLOW, EACH_OF, ON_REQUEST = "workflow", "each_of", "on_request"


@dataclass(frozen=True)
class _ArmSource:
    written: str  # the arm's name in the file
    member: str = ""  # Under `each_of`, the member that this arm is for.


class Loader:
    """Loads one workflow with the user's `--set` values. Those for inputs are left to the caller, which stores them."""

    def __init__(self, name: str, values: Mapping[str, Any], config: Config) -> None:
        self._document = yamlfile.load(lookup.workflow(name))
        self._config = config
        written = section(self._document, "inputs")
        self._overrides = {
            key: well_formed(value) if isinstance(value, str) else value
            for key, value in values.items()
            if key.removesuffix(".base") not in written
        }
        self._settings = self._with_overrides(defaults(self._document))
        self._problems: list[str] = []
        self._columns: list[str] = []
        self._known_settings = set(self._settings)
        self._arms: dict[str, _ArmSource] = {}
        self.workflow, self._noted = bind(self._document, self._settings)
        self._experiment = self.workflow.experiment or Experiment()

    def resolve(self, arms: Sequence[str] = (), *, experiment: bool = True) -> ResolvedWorkflow:
        """Check all arms, and return the workflow with the chosen ones. Without `experiment`, it has no scoring."""
        design, path = self._experiment, self._document.path
        self._problems, self._columns = [], []
        prepare = self._pipeline(
            self._noted, self.workflow, design.prepare, ("experiment", "prepare"), self._settings, {}
        )
        self._arms = self._expand_arms()
        names = list(self._arms) or [ONLY_ARM]
        wanted = self._wanted(arms, names) if arms or experiment else [ONLY_ARM]
        built = {name: self._arm(name, prepare) for name in dict.fromkeys([*names, *wanted])}
        if not self._problems:
            written = {name: built[name] for name in names}
            self._problems += _scoring_problems(self._noted, self.workflow, written, self._config)
            self._check_only_if(prepare)
        self._finish()
        chosen = {name: arm for name, arm in built.items() if name in wanted}
        common = {
            "name": path.stem,
            "source": path.stem if path.parent == paths.shipped("workflows") else str(path.resolve()),
            "overrides": self._overrides,
            "inputs": {name: str(kind) for name, kind in self.workflow.inputs.items()},
            "prepare": prepare,
            "only_if": [str(condition) for condition in design.only_if],
        }
        if not (experiment and self.workflow.experiment):
            return ResolvedWorkflow.model_validate(
                common | {"arms": {name: Arm(method=arm.method) for name, arm in chosen.items()}}
            )
        return ResolvedWorkflow.model_validate(
            common | {"arms": chosen} | _scoring_keys(design, self._pairs(list(chosen)), self._columns)
        )

    def _expand_arms(self) -> dict[str, _ArmSource]:
        """An arm with `each_of: SETTING` stands for one arm for each member of that team, named after the member."""
        found: dict[str, _ArmSource] = {}
        for name, keys in self._experiment.arms.items():
            if EACH_OF not in keys:
                found[name] = _ArmSource(name)
                continue
            at, team = ("experiment", "arms", name, EACH_OF), self._settings.get(str(keys[EACH_OF]))
            try:
                if team is None:
                    raise ValueError(f"name a setting, without $. {did_you_mean(str(keys[EACH_OF]), self._settings)}")
                members = list(map(str, parse_team(team.value)))
                if twice := next((it for it in members if members.count(it) > 1), None):
                    raise ValueError(f"'{twice}' has one arm, so name it once. For several tries, use --repeats.")
                if not members:
                    raise ValueError(f"the team '{keys[EACH_OF]}' is empty. Name an agent.")
                if taken := next((it for it in members if it in found or it in self._experiment.arms), None):
                    raise ValueError(f"'{taken}' is the name of both a member and another arm. Rename one.")
            except ValueError as error:
                raise self._document.error(at, str(error)) from None
            found |= {member: _ArmSource(name, member) for member in members}
        return found

    def _named(self, name: str) -> list[str]:
        """The arms that a name stands for. The name of an arm with `each_of` stands for all that it was expanded to."""
        return [arm for arm, source in self._arms.items() if name in (arm, source.written)]

    def _wanted(self, asked: Sequence[str], names: Sequence[str]) -> list[str]:
        """The arms to run. One that is `on_request` runs only if it is named, and then beside the usual ones."""
        if unknown := [name for name in asked if name != ONLY_ARM and not self._named(name)]:
            raise UsageError(f"{self._document.path} has no arm '{unknown[0]}'. {did_you_mean(unknown[0], names)}")
        extra = {arm for arm, source in self._arms.items() if self._experiment.arms[source.written].get(ON_REQUEST)}
        named = [arm for name in asked for arm in self._named(name) or [name]]
        return [*(name for name in names if name not in extra and extra.issuperset(named)), *named] or list(names)

    def _pairs(self, chosen: Sequence[str]) -> list[tuple[str, str]]:
        """The pairs of arms to compare. By default each arm is compared with the first."""
        if self._experiment.compare is None:
            return [(arm, chosen[0]) for arm in chosen[1:]]
        pairs = (
            pair for one, other in self._experiment.compare for pair in product(self._named(one), self._named(other))
        )
        return [pair for pair in pairs if set(pair) <= set(chosen)]

    def _check_only_if(self, prepare: Pipeline) -> None:
        scope = Scope(self._noted, prepare, self._config, {}, judging=False)
        found = scope.check_conditions("only_if", self._experiment.only_if, _phases(prepare), "phase under 'prepare'")
        self._problems += (self._noted.point(("experiment", *place), message) for place, message in found)

    def _with_overrides(self, settings: dict[str, Setting]) -> dict[str, Setting]:
        given = settings.keys() & self._overrides
        return settings | {name: Setting.typed(name, self._overrides[name], settings[name].value) for name in given}

    def _finish(self) -> None:
        """Raise the problems found so far. If there are none, check that every `--set` name has had a use."""
        known = [*self._known_settings, *self.workflow.inputs]
        for name in () if self._problems else self._overrides.keys() - self._known_settings:
            self._problems.append(
                f"{self._document.path} has no input or setting '{name}'. {did_you_mean(name, known)}"
            )
        if self._problems:
            raise UsageError("\n".join(dict.fromkeys(self._problems)))

    def _arm(self, name: str, prepare: Pipeline) -> Arm:
        try:
            document, settings, changes = self._arm_settings(name)
            workflow, noted = bind(document, settings)
            judge_settings = self._settings | {key: changes[key] for key in changes.keys() & self._settings}
            judged, judge_noted = bind(self._document, judge_settings)
        except UsageError as error:
            self._problems += str(error).splitlines()
            return Arm(method=StoredPipeline())
        self._check_header(noted, workflow, name)
        pipeline = self._pipeline(noted, workflow, workflow.phases, ("phases",), settings, _phases(prepare))
        judges = (judged.experiment or Experiment()).judge
        earlier = _phases(prepare) | _phases(pipeline)
        judge = self._pipeline(judge_noted, judged, judges, ("experiment", "judge"), judge_settings, earlier)
        active = [phase.name for phase in pipeline.active_phases()]
        written = workflow.result or tuple(active or _phases(pipeline))[-1:]
        result = tuple(name for name in written if name in active or name not in _phases(pipeline))
        if written and not result:
            message = f"'{written[0]}' gives the result, but has no team, command or rounds. Give it one."
            self._problems.append(noted.point(("result",) if workflow.result else ("phases",), message))
        member = self._arms[name].member if name in self._arms else ""
        return Arm(method=pipeline.model_copy(update={"result": result}), judge=judge, member=member)

    def _arm_settings(self, name: str) -> tuple[Document, Settings, Settings]:
        """The file that the arm runs, all its settings, and those among them that the arm itself gives."""
        source = self._arms.get(name) or _ArmSource(name)
        at = ("experiment", "arms", source.written)
        given, document = dict(self._experiment.arms.get(source.written, {})), self._document
        given.pop(ON_REQUEST, None)
        if source.member:
            given[str(given.pop(EACH_OF))] = [f"{source.member}:1"]
        if other := given.pop(ARM_WORKFLOW, None):
            try:
                path = lookup.workflow(str(other), document.path.parent)
            except UsageError as error:
                raise document.error((*at, ARM_WORKFLOW), str(error)) from None
            document = yamlfile.load(path)
        own = self._with_overrides(defaults(document))
        self._known_settings |= own.keys()
        changes = {}
        for key, value in given.items():
            if key not in own and key not in self._settings:
                hint = did_you_mean(key, [*own, *self._settings, ARM_WORKFLOW])
                raise self._document.error((*at, key), f"arm '{name}' changes '{key}', which is no setting. {hint}")
            passed_on = self._settings.get(whole_name(section(self._document, *at).get(key)) or "")
            changes[key] = passed_on or Setting(value, f"arm '{name}', {self._document.locate((*at, key))}", value)
        return document, {key: changes.get(key) or self._settings.get(key) or own[key] for key in own}, changes

    def _check_header(self, document: Document, workflow: Workflow, arm: str) -> None:
        """Check the inputs, settings and result of the file that an arm runs."""

        def report(place: Place, message: str) -> None:
            self._problems.append(document.point(place, message))

        phases = [phase for phase, _ in flatten(workflow.phases)]
        edited = [phase.edited_input for phase in phases if phase.edited_input]
        results = [*(phase.name for phase in phases), *edited]
        if not phases:
            hint = f" Or choose an arm: {', '.join(self._experiment.arms)}." if arm not in self._arms else ""
            report(("phases",), f"there is nothing to run. Add 'phases'.{hint if self._experiment.arms else ''}")
        for result in (name for name in workflow.result if phases and name not in results):
            report(("result",), f"the result '{result}' is no phase or edited input. {did_you_mean(result, results)}")
        for name, kind in workflow.inputs.items():
            supplied = self.workflow.inputs.get(name)
            if name in workflow.settings:
                report(("settings", name), f"'{name}' is both an input and a setting. Rename one.")
            if supplied.kind != kind.kind if supplied else not kind.optional:
                report(
                    ("inputs", name), f"arm '{arm}' needs the input '{name}: {kind}'. Add it to {self._document.path}."
                )

    def _pipeline(
        self,
        document: Document,
        workflow: Workflow,
        phases: Blocks,
        at: Place,
        settings: Settings,
        earlier: dict[str, Phase],
    ) -> StoredPipeline:
        pipeline = StoredPipeline.model_validate(
            {
                "phases": phases,
                "result": workflow.result if at == ("phases",) else (),
                "inputs": {name: str(kind) for name, kind in workflow.inputs.items()},
                "settings": {name: setting.as_text for name, setting in settings.items()},
                "tallies_each_item": True,
            }
        )
        scope = Scope(document, pipeline, self._config, earlier, judging=at[-1] == "judge")
        scope.check(at)
        self._problems += scope.problems
        self._columns += scope.columns
        return pipeline.model_copy(update={"personas": scope.personas, "files": scope.files})


def _phases(pipeline: Pipeline) -> dict[str, Phase]:
    return {phase.name: phase for phase, _ in flatten(pipeline.phases)}


def _scoring_keys(design: Experiment, pairs: Sequence[tuple[str, str]], columns: Sequence[str]) -> dict[str, Any]:
    """The scoring keys that the resolved workflow keeps."""
    matched = [design.score.column] if isinstance(design.score, Match) else []
    return design.model_dump(include={"dataset", "also_score", "ranker"}, by_alias=True) | {
        "score": next(iter(design.model_dump(include={"scores"}, by_alias=True)["score"]), None),
        "experiment": True,
        "compare": pairs,
        "columns": list(dict.fromkeys([*columns, *matched])),
    }


def _scoring_problems(document: Document, workflow: Workflow, arms: Mapping[str, Arm], config: Config) -> list[str]:
    design = workflow.experiment or Experiment()
    found = [*_score(design, arms), *_also_score(design, arms), *_ranker(design, config)]
    found += _options(design, [name for name, kind in workflow.inputs.items() if kind.is_options], arms)
    for index, pair in enumerate(design.compare or ()):
        unknown = [name for name in pair if name not in (*arms, *design.arms)]
        found += [(("compare", index), f"there is no arm '{name}'. {did_you_mean(name, arms)}") for name in unknown]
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
        # The step to grade takes the place of the result, so a judge that reads anything else would never see it.
        read = (name for phase, _ in flatten(arm.judge.phases) for name in phase.read_names)
        if not any(name == RESULT or (name in arm.method.result and arm.method.phase(name)) for name in read):
            return f"the judge would never see '{reference.phase}'. Let it read '{RESULT}'."
    elif isinstance(scored := design.score, Reference) and arm.field_type(reference) != arm.field_type(scored):
        return f"without a judge '{reference}' is its own score, so it needs the type of '{scored}'."
    return None


def _options(design: Experiment, inputs: Sequence[str], arms: Mapping[str, Arm]) -> Iterator[tuple[Place, str]]:
    """Check that only options are made of several columns, and that every arm receives the options."""
    for name, columns in design.dataset.columns.items():
        if isinstance(columns, tuple) and name not in inputs:
            yield ("dataset", "columns", name), f"only options are made of several columns. Add '{name}: options'."
    for name, (arm, it) in product(inputs, arms.items()):
        if it.method.phases and name not in it.method.inputs:
            fix = "Call that input 'options'." if "options" in it.method.inputs else "Its method takes no options."
            yield ("arms", arm), f"arm '{arm}' would never see '{name}'. {fix}"


def _ranker(design: Experiment, config: Config) -> Iterator[tuple[Place, str]]:
    for member in design.ranker:
        if design.score != "rank":
            yield ("ranker",), "a ranker needs 'score: rank'."
        try:
            config.agent(member)
        except UsageError as error:
            yield ("ranker",), str(error)
