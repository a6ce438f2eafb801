"""One budget for the gateways of several workers, and steps that go on after a pause."""

from collections import Counter

import pytest

from agentteam.core import paths
from agentteam.rehearsal import StandIn
from tests.support.clis import KEY, KEYS
from tests.support.cluster import Cluster
from tests.support.counting import COUNT, FLOW, REQUEST_USD, counting, point, spent, turn_of
from tests.support.project import steps, text_of


def test_workers_keep_to_one_budget_and_their_steps_go_on_where_they_stopped(project, tmp_path_factory):
    project.write("flow.yaml", FLOW)
    with (
        Cluster(tmp_path_factory.mktemp("cluster"), project.folder, **KEYS) as cluster,
        StandIn(counting(500), record=True) as vendor,
    ):
        cluster.add("first", "second")
        point(project, vendor.url)
        run = ("run", "flow.yaml", "--set", "team=claude:3,codex", "--scheduler", cluster.address)
        paused = project.json(*run, "--budget", 0.06, code=4)
        assert 0.06 <= spent(vendor.requests) < 0.06 + max(REQUEST_USD.values())
        assert paused["cost_usd"] == pytest.approx(spent(vendor.requests))
        kept = list(paths.data_folder().glob("runs/*/scratch/*/*"))
        assert kept and not any(KEY.encode() in path.read_bytes() for path in kept)

        turns = max(map(turn_of, vendor.requests)) + 2
        vendor.script = counting(turns)
        done = project.json("resume", "--budget", 1000)
    assert Counter(map(turn_of, vendor.requests)) == dict.fromkeys(range(turns + 1), 4)
    assert [text_of(step, COUNT).split() for step in steps(done)] == [list(map(str, range(turns)))] * 4
    assert done["cost_usd"] == pytest.approx(spent(vendor.requests))
    assert not list(paths.data_folder().glob("runs/**/*.tar"))
