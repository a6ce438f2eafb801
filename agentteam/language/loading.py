"""From a workflow file and the user's settings to a checked resolved workflow."""

from collections.abc import Mapping, Sequence
from typing import Any

from agentteam.config import Config
from agentteam.core import paths, yamlfile
from agentteam.core.errors import UsageError, did_you_mean
from agentteam.core.text import well_formed
from agentteam.core.yamlfile import Document, Place
from agentteam.language import lookup, scoring
from agentteam.language.binding import Setting, Settings, bind, defaults, section
from agentteam.language.check import Scope
from agentteam.language.phases import Phase, SandboxedPhase
from agentteam.language.resolved import ONLY_ARM, Arm, Pipeline, ResolvedWorkflow
from agentteam.language.schema import Blocks, Experiment, Workflow, flatten
from agentteam.language.template import whole_name

ARM_WORKFLOW = "workflow"


class Loader:
    """`values` are the user's settings. Names of inputs among them are left for the caller."""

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
        self.workflow, self._noted = bind(self._document, self._settings)
        self._experiment = self.workflow.experiment or Experiment()

    def resolve(self, arms: Sequence[str] = (), *, experiment: bool = True) -> ResolvedWorkflow:
        """Checks every arm, chosen or not. Without `experiment`, nothing is scored."""
        design, path = self._experiment, self._document.path
        self._problems, self._columns = [], []
        prepare = self._pipeline(
            self._noted, self.workflow, design.prepare, ("experiment", "prepare"), self._settings, {}
        )
        names = list(design.arms) or [ONLY_ARM]
        wanted = arms or (names if experiment else [ONLY_ARM])
        if unknown := [name for name in wanted if name not in (*names, ONLY_ARM)]:
            raise UsageError(f"{path} has no arm '{unknown[0]}'. {did_you_mean(unknown[0], names)}")
        built = {name: self._arm(name, prepare) for name in dict.fromkeys([*names, *wanted])}
        if not self._problems:
            written = {name: built[name] for name in names}
            self._problems += scoring.problems(self._noted, self.workflow, written, self._config)
        self._finish()
        chosen = {name: arm for name, arm in built.items() if name in wanted}
        common = {
            "name": path.stem,
            "source": path.stem if path.parent == paths.shipped("workflows") else str(path.resolve()),
            "overrides": self._overrides,
            "inputs": {name: str(kind) for name, kind in self.workflow.inputs.items()},
            "prepare": prepare,
        }
        if not (experiment and self.workflow.experiment):
            return ResolvedWorkflow.model_validate(
                common | {"arms": {name: Arm(method=arm.method) for name, arm in chosen.items()}}
            )
        return ResolvedWorkflow.model_validate(
            common | {"arms": chosen} | scoring.keys(design, list(chosen), self._columns)
        )

    def _with_overrides(self, settings: dict[str, Setting]) -> dict[str, Setting]:
        given = settings.keys() & self._overrides
        return settings | {name: Setting.typed(name, self._overrides[name], settings[name].value) for name in given}

    def _finish(self) -> None:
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
            return Arm(method=Pipeline())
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
        return Arm(method=pipeline.model_copy(update={"result": result}), judge=judge)

    def _arm_settings(self, name: str) -> tuple[Document, Settings, Settings]:
        """The file that the arm runs, all its settings, and those among them that the arm itself gives."""
        at = ("experiment", "arms", name)
        given, document = dict(self._experiment.arms.get(name, {})), self._document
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
        def report(place: Place, message: str) -> None:
            self._problems.append(document.point(place, message))

        phases = [phase for phase, _ in flatten(workflow.phases)]
        edited = [phase.edits for phase in phases if isinstance(phase, SandboxedPhase) and phase.edits]
        results = [*(phase.name for phase in phases), *edited]
        if not phases:
            hint = f" Or choose an arm: {', '.join(self._experiment.arms)}." if arm not in self._experiment.arms else ""
            report(("phases",), f"there is nothing to run. Add 'phases'.{hint if self._experiment.arms else ''}")
        for result in (name for name in workflow.result if phases and name not in results):
            report(("result",), f"the result '{result}' is no phase or edited input. {did_you_mean(result, results)}")
        if sum(kind.kind == "git" for kind in workflow.inputs.values()) > 1:
            report(("inputs",), "a workflow has at most one git input. Make the others 'folder'.")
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
    ) -> Pipeline:
        pipeline = Pipeline.model_validate(
            {
                "phases": phases,
                "result": workflow.result if at == ("phases",) else (),
                "inputs": {name: str(kind) for name, kind in workflow.inputs.items()},
                "settings": {name: setting.as_text for name, setting in settings.items()},
                "tallies_each_item": True,
            }
        )
        scope = Scope(document, pipeline, self._config, earlier, judging=at[-1] == "judge")
        checked = scope.check(at)
        self._problems += scope.problems
        self._columns += scope.columns
        return checked


def _phases(pipeline: Pipeline) -> dict[str, Phase]:
    return {phase.name: phase for phase, _ in flatten(pipeline.phases)}
