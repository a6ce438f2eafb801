"""What every kind of phase provides: its keys, its checks, its fields and its plan."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from agentteam.core.model import FieldType, Frozen, Member
from agentteam.core.yamlfile import Place
from agentteam.language.phases.context import Decision, Decisions, PhaseContext, Task
from agentteam.language.values import Conditions, Name

if TYPE_CHECKING:
    from agentteam.language.check import Scope
    from agentteam.language.resolved import Pipeline

Problem = tuple[str | Place, str]  # the key at fault, and the cause with its fix


class Phase(Frozen):
    """A subclass is a kind of phase, and its pydantic fields are the keys that the kind takes."""

    verb: ClassVar[str]
    own_fields: ClassVar[Mapping[str, FieldType]] = {}  # what it yields without being asked to
    own_files: ClassVar[tuple[str, ...]] = ()

    name: Name
    when: Conditions = ()

    @abstractmethod
    def check(self, scope: "Scope") -> Iterator[Problem]:
        """What is wrong with the names that the phase uses."""

    @abstractmethod
    async def plan(self, context: PhaseContext) -> Sequence[Task] | Decision | Decisions | None:
        """Tasks to run in sandboxes, a decision that needs none, or None to be skipped. Every resume asks again."""

    def fields(self, pipeline: "Pipeline") -> dict[str, FieldType]:
        """The fields that its steps yield."""
        return dict(self.own_fields)

    def is_off(self, pipeline: "Pipeline", values: Mapping[str, Any]) -> bool:
        """Whether it has nothing to do, as with an empty team. `values` are the settings and inputs known so far."""
        return False

    def most_steps(self, pipeline: "Pipeline") -> int:
        """How many steps it can have in one round."""
        return 1

    def fewest_steps(self, pipeline: "Pipeline") -> int:
        """How many it has at least, in a round in which it runs and nothing fails."""
        return self.most_steps(pipeline)

    def needed(self, steps: int) -> int:
        """How many of its steps must succeed."""
        return steps

    def chooses_from(self, pipeline: "Pipeline") -> Sequence["Phase"]:
        """If it passes on the work of a winner: the phases that the candidates come from."""
        return ()

    @property
    def members(self) -> tuple[Member, ...]:
        """Everyone who may be asked."""
        return ()

    @property
    def summary(self) -> str:
        """A few words for the outline that `agentteam check` prints."""
        return self.verb

    @classmethod
    def outcome(cls, fields: Mapping[str, Any]) -> tuple[bool, str]:
        """Of a step that ended well: whether its fields are good news, and a word or two on them, if any."""
        return True, ""


PhaseKind = type[Phase]
