"""Does every name in a list of phases refer to something? Personas and files are gathered on the way."""

import re
from collections.abc import Iterator, Mapping
from pathlib import PurePosixPath

from agentteam.config import Config
from agentteam.errors import UsageError, did_you_mean
from agentteam.model import FieldType, Member
from agentteam.workflow import lookup, template
from agentteam.workflow.resolved import RESULT, Pipeline
from agentteam.workflow.schema import Phase, Repeat, TeamRequest, flatten
from agentteam.workflow.values import Reference
from agentteam.yamlfile import Document, Place


def steps_per_round(phase: Phase) -> int:
    """At most."""
    if phase.verb != "ask":
        return 1
    team = phase.ask
    size = (
        min(team.at_most or len(team.choose_from), len(team.choose_from))
        if isinstance(team, TeamRequest)
        else len(team)
    )
    return min(size, 1) if phase.take_turns else size


def _looks_like_a_column(name: str, command: str) -> bool:
    """A name in small letters that the command itself never sets. The shell would make it empty."""
    return name.islower() and not re.search(rf"\b{name}\s*=|(?<![$\w/.]){name}(?![\w.])", command)


class Checker:
    """`earlier` are the phases that ran before the method. In a judge, any other unknown name is a column."""

    def __init__(
        self,
        document: Document,
        pipeline: Pipeline,
        config: Config,
        earlier: Mapping[str, Phase],
        *,
        judging: bool = False,
    ) -> None:
        self.problems: list[str] = []
        self.columns: list[str] = []
        self._document, self._pipeline, self._config, self._judging = document, pipeline, config, judging
        self._earlier = earlier
        self._seen = dict(earlier)
        self._personas: dict[str, str] = {}
        self._files: dict[str, str] = {}

    def check(self, at: Place) -> Pipeline:
        for index, block in enumerate(self._pipeline.phases):
            if isinstance(block, Repeat):
                for inner, phase in enumerate(block.phases):
                    self._phase(phase, (*at, index, "phases", inner))
                self._until(block, (*at, index, "until"))
            else:
                self._phase(block, (*at, index))
        return self._pipeline.model_copy(update={"personas": self._personas, "files": self._files})

    def _report(self, place: Place, message: str) -> None:
        self.problems.append(self._document.point(place, message))

    def _members(self, team: tuple[Member, ...], place: Place, needs_tools: bool = False) -> None:
        for member in dict.fromkeys(team):
            try:
                if self._config.agent(member).kind == "api" and needs_tools:
                    self._report(
                        place,
                        f"'{member}' is an api agent, which can edit only text and has no tools. Ask a CLI agent.",
                    )
            except UsageError as error:
                self._report(place, str(error))

    def _phase(self, phase: Phase, at: Place) -> None:
        if phase.name in (*self._seen, *self._pipeline.inputs, RESULT):
            self._report((*at, "name"), f"the name '{phase.name}' is taken. Give the phase another.")
        for key, message in (*self._team(phase, at), *self._texts(phase), *self._copy(phase), *self._tally(phase)):
            self._report((*at, key), message)
        for index, name in enumerate(phase.reads):
            self._read(name, phase.reads, (*at, "reads", index))
        for index, name in enumerate(phase.personas):
            try:
                self._personas[name] = lookup.persona(name, self._document.path.parent)
            except UsageError as error:
                self._report((*at, "personas", index), str(error))
        if "ballot" in phase.returns.values() and not self._known_phases() & set(phase.reads):
            self._report((*at, "returns"), "a ballot needs candidates. List their phase first under 'reads'.")
        self._seen[phase.name] = phase

    def _team(self, phase: Phase, at: Place) -> Iterator[tuple[str, str]]:
        edited = self._pipeline.inputs.get(phase.edits or "")
        draws = any(name.lower().endswith((".png", ".jpg", ".jpeg", ".webp", ".gif", ".pdf")) for name in phase.writes)
        needs_tools = bool(draws or phase.tools or (edited and edited.kind not in ("text", "file")))
        self._members(phase.members, (*at, "ask"), needs_tools=needs_tools)
        if phase.need and phase.members and phase.need > steps_per_round(phase):
            yield "need", f"{phase.need} members can't succeed where {steps_per_round(phase)} are asked. Lower 'need'."
        if phase.edits and steps_per_round(phase) > 1:
            yield "edits", "an input has one writer at a time. Ask one member, add 'take_turns: true', or use 'in'."

    def _texts(self, phase: Phase) -> Iterator[tuple[str, str]]:
        inputs, settings = self._pipeline.inputs, self._pipeline.settings
        whole = template.whole_name(phase.run)
        for key, text in (("prompt", phase.prompt), ("system", phase.system), ("run", phase.run if whole else "")):
            for name in template.names(text):
                if name in inputs and inputs[name].kind != "text":
                    yield key, f"'${name}' is no text. List {name} under 'reads' instead."
                elif name not in inputs and name not in settings:
                    if self._judging:
                        self.columns.append(name)
                    else:
                        hint = did_you_mean(name, [*inputs, *settings])
                        yield key, f"'${name}' is no input or setting. {hint} A dollar sign is written $$."
        for key, text in (("prompt", phase.prompt), ("system", phase.system)):
            for name in template.braced_names(text):
                if name in inputs or name in settings or self._judging:
                    yield key, f"'${{{name}}}' is never filled in. Write ${name}, or $${{{name}}} for this very text."
        for name in () if whole else template.names(phase.run):
            if name in inputs or name in settings or (self._judging and _looks_like_a_column(name, phase.run)):
                yield (
                    "run",
                    (
                        f"'${name}' is never spliced into a command. Make the whole command one $name, or read an "
                        f"input or column from inbox/. A shell variable of that name is written ${{{name}}}."
                    ),
                )

    def _copy(self, phase: Phase) -> Iterator[tuple[str, str]]:
        inputs = self._pipeline.inputs
        for key, name in (("edits", phase.edits), ("in", phase.works_in)):
            if name and name not in inputs:
                yield key, f"'{name}' is no input. {did_you_mean(name, inputs)}"
            elif name == "inbox":
                yield key, "a copy of 'inbox' would stand where the step's inbox is. Rename the input."
            elif name and key == "edits" and inputs[name].optional:
                yield key, f"'{name}' may be absent, so it can't be edited. Remove 'optional' from it."
        if phase.edits and phase.works_in:
            yield "in", "a phase works on one copy. Keep either 'edits' or 'in'."
        if phase.must_change and not phase.edits:
            yield "must_change", "'must_change' needs 'edits'."

    def _known_phases(self) -> set[str]:
        own = {phase.name for phase, _ in flatten(self._pipeline.phases)}
        return own | set(self._earlier) | ({RESULT} if self._judging else set())

    def _first_read(self, phase: Phase) -> str:
        return next(name for name in phase.reads if name in self._known_phases())

    def _would_meet(self, file: str, other: str) -> bool:
        path, kind = PurePosixPath(file), self._pipeline.inputs.get(other)
        if kind and kind.kind in ("file", "image"):  # it keeps the ending that it comes with
            return path.stem == other
        is_text = kind.kind == "text" if kind else "/" not in other and other not in self._known_phases()
        return path.name == (f"{other}.txt" if is_text else PurePosixPath(other).name)

    def _read(self, name: str, beside: tuple[str, ...], place: Place) -> None:
        known = self._known_phases() | set(self._pipeline.inputs)
        if "/" in name:
            try:
                path = lookup.own_file(self._document.path.parent, name)
            except UsageError as error:
                return self._report(place, str(error))
            if not path.is_file():
                self._report(place, f"'{name}' is no file. List a folder's files one by one, or make it an input.")
            if other := next((it for it in beside if it != name and self._would_meet(name, it)), None):
                self._report(place, f"'{name}' and '{other}' could have one name in the inbox. Rename one.")
            self._files[name] = str(path)
        elif name not in known and self._judging:
            self.columns.append(name)
        elif name not in known:
            self._report(
                place, f"'{name}' is no input or phase. {did_you_mean(name, known)} A file is written ./{name}."
            )
        return None

    def _field(self, reference: Reference, phases: Mapping[str, Phase], what: str) -> tuple[FieldType | None, str]:
        """The field's type, or else what is wrong."""
        if reference.phase not in phases:
            return None, f"'{reference.phase}' is no {what}. {did_you_mean(reference.phase, phases)}"
        fields = self._pipeline.fields(phases[reference.phase])
        hint = did_you_mean(reference.field, fields)
        return fields.get(reference.field), f"'{reference.phase}' returns no field '{reference.field}'. {hint}"

    def _tally(self, phase: Phase) -> Iterator[tuple[str, str]]:
        if not phase.tally:
            return
        countable = {
            name: each for name, each in self._seen.items() if each.verb != "tally" and name not in self._earlier
        }
        kind, problem = self._field(phase.tally, countable, "earlier ask or run phase")
        if kind is None:
            yield "tally", problem
        elif kind != "ballot" and phase.rule != "majority":
            yield "rule", f"the rule '{phase.rule}' counts ballots, and {phase.tally} is none. Use 'majority'."
        elif not (candidates := self._pipeline.candidates(phase)) or candidates.verb == "tally":
            yield "tally", f"'{phase.tally.phase}' must read an ask or run phase of this list, to vote on."
        elif kind == "ballot" and (first := self._first_read(countable[phase.tally.phase])) != candidates.name:
            yield "tally", f"the ballots would be on '{first}'. List '{candidates.name}' first under their 'reads'."
        elif phase.same:
            kind, problem = self._field(phase.same, {candidates.name: candidates}, "phase that is voted on here")
            if kind is None:
                yield "same", problem

    def _until(self, block: Repeat, at: Place) -> None:
        for index, condition in enumerate(block.until):
            kind, problem = self._field(
                condition, {phase.name: phase for phase in block.phases}, "phase of this repeat"
            )
            if kind is None:
                self._report((*at, index), problem)
            elif kind not in (("boolean",) if condition.at_least is None else ("number", "fraction")):
                self._report((*at, index), f"'{condition}' can't hold. Name a boolean, or compare a number with '>='.")
            elif kind == "fraction" and (condition.at_least or 0) > 1:
                self._report((*at, index), f"'{condition}' can never hold. Write a fraction from 0 to 1, like 0.8.")
