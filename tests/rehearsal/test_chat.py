import json

import pytest

from agentteam.config import AgentConfig
from agentteam.core.model import Contract, Member, Step
from agentteam.rehearsal import StandIn
from agentteam.rehearsal.script import NOTICE, USAGE
from tests.support.clis import api_call

pytestmark = pytest.mark.quick

CONTRACT = Contract(writes=("a.md", "b.md"), returns={"votes": "ballot"}, labels=("A", "B"))


def rehearse(work, fault=None):
    with StandIn(faults=lambda request: fault) as stand_in:
        agent = AgentConfig(kind="api", base_url=f"{stand_in.url}/v1", model="tiny")
        step = Step(member=Member(agent="x"), prompt="Vote.", contract=CONTRACT)
        return api_call(agent, step, work)[1]


def test_an_api_agent_meets_its_contract_and_is_labelled(tmp_path):
    report = rehearse(tmp_path)
    assert (report.failure, report.tokens) == (None, USAGE)
    assert NOTICE in (tmp_path / "b.md").read_text()
    assert list(json.loads((tmp_path / "result.json").read_text())["votes"]) == ["A", "B"]


@pytest.mark.parametrize(
    ("fault", "kind"),
    {
        "bad_key": "auth",
        "unknown_model": "model",
        "too_long": "refused",
        "quota": "quota",
        "rate_limit": "overload",
        "server_error": "overload",
        "cut": "dropped",
    }.items(),
)
def test_each_fault_has_its_kind(tmp_path, fault, kind):
    assert rehearse(tmp_path, fault).failure.kind == kind
