"""The kinds of phase, one module each. A phase in a workflow file names its kind with one key, the kind's `verb`."""

from agentteam.language.phases.approve import ApprovePhase
from agentteam.language.phases.ask import AskPhase
from agentteam.language.phases.pick import PickPhase
from agentteam.language.phases.run import RunPhase
from agentteam.language.phases.tally import TallyPhase
from agentteam.language.pipeline import Phase

KINDS: dict[str, type[Phase]] = {
    kind.verb: kind
    for kind in (
        AskPhase,
        RunPhase,
        TallyPhase,
        PickPhase,
        ApprovePhase,
    )
}
