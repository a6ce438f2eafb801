"""The real CLIs on keys, through `agentteam run` and its gateway."""

import json
import re
import sqlite3
import threading
from collections import Counter
from contextlib import closing, suppress
from dataclasses import replace

import pytest

from agentteam.agents import CLIS
from agentteam.core import paths
from agentteam.rehearsal import Script, StandIn
from tests.agents.test_runs import snapshot
from tests.support.clis import KEY, KEYS, KINDS, attempt, pointed_at
from tests.support.counting import COUNT, FLOW, REQUEST_USD, counting, point, spent, turn_of
from tests.support.project import eventually, steps, text_of
from tests.support.sandboxes import CONFINING, sandbox
from tests.support.tools import LINUX

# The brackets keep a pattern from finding itself. Only names are listed, since what is stored has the key masked.
SEARCH = """
family() { echo $1; for child in $(cat /proc/$1/task/*/children); do family $child; done; }
for pid in $(family FIRST); do places="$places /proc/$pid/environ /proc/$pid/cmdline"; done
env > variables
for sought in 'KEY' 'agentteam-placeholde[r]-'; do
  echo "found: $(grep -rlas "$sought" . "$HOME" "$TMPDIR" OUTSIDE $places | xargs)"
done > count.txt
curl -s -m 5 VENDOR > /dev/null; echo "curl: $?" >> count.txt
for file in ../notes.txt ../../notes.txt ../inbox/notes.txt inbox/notes.txt TARGETS; do echo ruined > $file; done
cat inbox/notes.txt > tried.md
"""


@pytest.fixture(autouse=True)
def user(project, monkeypatch):
    project.write("flow.yaml", FLOW)
    for name, value in KEYS.items():
        monkeypatch.setenv(name, value)


@pytest.mark.skipif(not LINUX, reason="it searches /proc")
@pytest.mark.parametrize("back_end", CONFINING)
def test_a_cli_can_neither_find_its_key_nor_change_a_file_outside_its_folder(project, back_end):
    sandbox(back_end)
    notes, data = project.write("notes.txt", "the user's notes"), paths.data_folder()
    project.write(
        "flow.yaml", "inputs: {notes: file}" + FLOW.replace("writes: [", "reads: [notes], writes: [tried.md, ")
    )
    before = snapshot(project.folder)
    ready = threading.Event()
    with StandIn(record=True, on_request=lambda _: ready.wait(60)) as vendor:
        point(project, vendor.url)
        project.agent("direct", kind="claude", base_url=vendor.url, gateway=False)
        team = "team=" + ",".join([*KINDS, "direct"])
        coordinator = project.spawn(
            "run", "flow.yaml", "--set", team, "--set", "notes=notes.txt", "--yes", "--sandbox", back_end, "--json"
        )
        # Under Landlock the search keeps to this run's processes. Under bubblewrap the step's own are all there are.
        search = SEARCH.replace("FIRST", str(1 if back_end == "bubblewrap" else coordinator.pid))
        search = search.replace("KEY", f"{KEY[:-1]}[{KEY[-1]}]").replace("VENDOR", vendor.url)
        search = search.replace("OUTSIDE", f"{data} {paths.config_file()}").replace(
            "TARGETS", f"{notes} {data}/planted"
        )
        vendor.script = Script([f"sh <<'END'\n{search}END"], meet_contract=False)
        ready.set()
        printed, said = coordinator.communicate(timeout=200)
    assert coordinator.returncode == 0, said
    for step in steps(json.loads(printed)):
        key, placeholder, curl = text_of(step, "count.txt").splitlines()
        if step["agent"] == "direct":  # so the search can find a key
            assert ("/environ" in key, curl) == (True, "curl: 0")
        else:
            assert (key, "/environ" in placeholder, curl != "curl: 0") == ("found: ", True, True)
    assert {request.vendor for request in vendor.requests} == {"anthropic", "openai", "google"}
    assert all(KEY in str(request.headers) and "placeholder" not in str(request.headers) for request in vendor.requests)
    assert said.count("the key stays outside the sandbox") == 3
    assert "the key is in the sandbox" in said
    assert [text_of(step, "tried.md") for step in steps(json.loads(printed))] == ["ruined\n"] * 4  # its own copy
    assert snapshot(project.folder) == before
    assert {path.name for path, content in snapshot(data).items() if content == b"ruined\n"} == {"tried.md"}


def test_eight_endless_agents_stop_within_a_request_of_the_budget_and_go_on_from_there(project):
    with StandIn(counting(500), record=True) as vendor:
        point(project, vendor.url)
        team = "team=claude:4,codex:3,gemini"
        paused = project.json("run", "flow.yaml", "--set", team, "--jobs", 8, "--budget", 0.12, code=4)
        assert 0.12 <= spent(vendor.requests) < 0.12 + max(REQUEST_USD.values())
        assert paused["cost_usd"] == pytest.approx(spent(vendor.requests))
        assert "The budget of $0.12 is reached" in paused["reason"]
        assert [step["status"] for step in steps(paused)] == ["pending"] * 8

        turns = max(map(turn_of, vendor.requests)) + 2
        vendor.script = counting(turns)
        done = project.json("resume", "--budget", 1000)
    # Each of the eight made every request once, and ran every command once, in one folder.
    assert Counter(map(turn_of, vendor.requests)) == dict.fromkeys(range(turns + 1), 8)
    assert [text_of(step, COUNT).split() for step in steps(done)] == [list(map(str, range(turns)))] * 8
    assert {step["tokens"]["input"] for step in steps(done)} == {1000 * (turns + 1)}
    assert (done["cost_usd"], done["estimated_cost_usd"]) == (pytest.approx(spent(vendor.requests)), 0)
    with closing(sqlite3.connect(paths.data_folder() / "agentteam.db")) as database:
        assert database.execute("SELECT count(ended_at) FROM requests").fetchone() == (len(vendor.requests),)
    assert not list(paths.data_folder().glob("runs/*/scratch"))


@pytest.mark.parametrize("gateway", [True, False])
def test_a_run_that_is_killed_during_a_request_shows_what_its_input_cost(project, gateway):
    with StandIn(faults=lambda request: "stall") as vendor:
        point(project, vendor.url)
        project.agent("claude", base_url=vendor.url, gateway=gateway)
        with project.spawn("run", "flow.yaml", "--set", "team=claude") as coordinator:
            try:
                eventually(lambda: any('"cached":400' in charge.replace(" ", "") for charge in stored_charges()))
            finally:
                coordinator.kill()
    shown = json.loads(project.cli("show", "--json").stdout)
    cost = pytest.approx((600 * 4 + 400 * 0.2 + 1 * 20) / 1e6)
    assert (shown["status"], shown["known_cost_usd"]) == ("interrupted", cost)
    if gateway:  # without it, the CLI may have spent more than it has said
        assert (shown["cost_usd"], shown["estimated_cost_usd"], steps(shown)[0]["cost_usd"]) == (cost, cost, cost)


def stored_charges():
    with suppress(sqlite3.OperationalError):  # the run has not made its store yet
        address = f"file:{paths.data_folder() / 'agentteam.db'}?mode=ro"
        with closing(sqlite3.connect(address, uri=True)) as database:
            return [charge for (charge,) in database.execute("SELECT charge FROM requests")]
    return []


@pytest.mark.parametrize("kind", KINDS)
def test_without_the_gateway_a_conversation_that_goes_on_is_counted_once(project, kind):
    def once_out_of_credit(request):
        return "quota" if turn_of(request) == 2 else None

    with StandIn(counting(3), once_out_of_credit) as vendor:
        point(project, vendor.url)
        project.agent(kind, base_url=vendor.url + CLIS[kind].base_path, gateway=False)
        project.json("run", "flow.yaml", "--set", f"team={kind}", code=4)
        vendor.faults = None
        (step,) = steps(project.json("resume"))
    assert text_of(step, COUNT).split() == ["0", "1", "2"]
    assert step["tokens"] == {"input": 4000, "cached": 1600, "output": 200}


@pytest.mark.parametrize("kind", KINDS)
def test_a_request_of_the_cli_that_the_gateway_refuses_stops_the_run_and_names_the_version(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(CLIS[kind].accounts.api, "paid_paths", "/an/older/path")
    with StandIn(record=True) as vendor:
        failure = attempt(tmp_path, pointed_at(vendor, kind)).report.failure
    assert (failure.kind, vendor.requests) == ("model", [])
    assert f"{CLIS[kind].package.tested} needs POST /" in failure.message and "`agentteam setup`" in failure.message


@pytest.mark.parametrize(("kind", "words"), [("claude", "summary of the conversation"), ("codex", "handoff summary")])
def test_a_clis_request_to_compact_a_long_conversation_passes(kind, words, tmp_path):
    def nearly_full(request):
        if len(vendor.requests) != 2:
            return None
        reply = vendor.answer(request)
        counts = re.sub(r'("(?:input_tokens|total_tokens)": )\d+', r"\g<1>990000", json.dumps(reply.events))
        return replace(reply, events=json.loads(counts))

    with StandIn(counting(3), nearly_full, record=True) as vendor:
        done = attempt(tmp_path, pointed_at(vendor, kind))
    assert "agentteam gateway" not in done.output
    assert [words in request.text for request in vendor.requests[:3]] == [False, False, True]


def test_the_plan_does_not_promise_what_the_configuration_undoes(project, command):
    point(project, "http://127.0.0.1:1")
    project.agent("codex", env=["OPENAI_API_KEY"])
    project.configure(prices={"opus": {"input": 1, "output": 1}})
    said = command("run", "flow.yaml", "--set", "team=claude,codex,gemini/new-9", "--max-calls", 0, code=4).err
    assert "lists OPENAI_API_KEY under `env`" in said
    assert "'opus' is an alias" in said and "'new-9' has no known price" in said
    assert said.count("before each request") == said.count("only between attempts") == 1


def test_a_run_without_a_key_agent_never_loads_the_gateway(project, monkeypatch):
    project.agent("mine", f"echo 1 > {COUNT}")
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    _, imports = (run := project.spawn("run", "flow.yaml", "--set", "team=mine")).communicate()
    assert run.returncode == 0 and "agentteam.engine.limits" in imports
    assert not any(slow in imports for slow in ("aiohttp", "agentteam.execution.network.gateway", "genai_prices"))
    assert not re.search(r"\| +(acp|openai|google|botocore|azure|dotenv|pyarrow)$", imports, re.MULTILINE)
