"""A step that is cut short goes on in its own conversation and folder, with the real CLIs."""

import os
import signal
import threading
import time
from collections import Counter
from itertools import chain
from pathlib import Path

import pytest

from agentteam.agents.base import Conversation
from agentteam.core import paths
from agentteam.execution import unfinished
from agentteam.rehearsal import Script, StandIn
from agentteam.store import Store
from tests.support import vendor_proxy
from tests.support.clis import KEY, KEYS, KINDS
from tests.support.counting import COUNT, FLOW, REQUEST_USD, counting, point, turn_of
from tests.support.project import eventually, steps, text_of
from tests.support.tools import require

LOGINS = (vendor_proxy.CLAUDE_TOKEN, vendor_proxy.GOOGLE_TOKEN, "made-up-lasting-google-token", "eyJhbGciOiAibm9uZSJ9")


@pytest.fixture(autouse=True)
def flow(project):
    project.write("flow.yaml", FLOW)


@pytest.fixture
def vendor(project, monkeypatch):
    for name, value in KEYS.items():
        monkeypatch.setenv(name, value)
    with StandIn(counting(3), record=True) as stand_in:
        point(project, stand_in.url)
        yield stand_in


@pytest.fixture
def logins(tmp_path, monkeypatch):
    for kind in KINDS:
        require(kind)
    vendor_proxy.log_in(Path.home(), seconds_left=86_400)
    with vendor_proxy.serve(tmp_path) as proxy:
        for name, value in proxy.environ.items():
            monkeypatch.setenv(name, value)
        yield proxy


def holding(*secrets):
    """The files in the runs' scratch folders that hold one."""
    found = []
    for folder, _, names in chain.from_iterable(map(os.walk, scratch())):
        for path in (Path(folder, name) for name in names):
            try:
                found += [path] * any(secret.encode() in path.read_bytes() for secret in secrets)
            except FileNotFoundError:  # it is being cleared away
                found.append(path)
    return found


def scratch():
    return list(paths.data_folder().glob("runs/*/scratch/*"))


def turns_by_vendor(requests):
    return {name: [turn_of(it) for it in requests if it.vendor == name] for name in REQUEST_USD}


def test_on_keys_a_kill_in_the_middle_of_a_request_loses_only_that_request(project, vendor):
    vendor.faults = lambda request: "stall" if turn_of(request) == 2 else None
    coordinator = project.spawn("run", "flow.yaml")
    eventually(lambda: Counter(map(turn_of, vendor.requests))[2] == 3, 120)
    threading.Event().wait(1)  # for the CLIs to write their conversations down
    coordinator.kill()
    coordinator.communicate()
    killed = project.json("show")
    assert killed["estimated_cost_usd"] > 0  # for the three requests that were in flight
    assert killed["cost_usd"] - killed["estimated_cost_usd"] == pytest.approx(2 * sum(REQUEST_USD.values()))
    assert not holding(KEY)

    vendor.faults = None
    said = project.cli("resume").stderr
    done = project.json("show")
    assert turns_by_vendor(vendor.requests) == {name: [0, 1, 2, 2, 3] for name in REQUEST_USD}
    assert [text_of(step, COUNT) for step in steps(done)] == ["0\n1\n2\n"] * 3
    assert all(step["estimated_cost_usd"] > 0 for step in steps(done))
    assert done["cost_usd"] - done["estimated_cost_usd"] == pytest.approx(4 * sum(REQUEST_USD.values()))
    assert said.count("went on where it had stopped") == 3 and "cost about $" in said
    assert not scratch()


def test_on_logins_a_kill_leaves_no_login_behind_and_the_work_goes_on(project, logins):
    copy_the_login = "cat ~/.codex/auth.json ~/.gemini/oauth_creds.json /proc/$PPID/environ | tr '\\0' ' ' | tee copy"
    commands = [f"{copy_the_login}; echo 0 >> {COUNT}", f"echo 1 >> {COUNT}; sleep 600", f"echo 2 >> {COUNT}"]
    logins.stand_in.script = Script(commands, meet_contract=False)
    coordinator = project.spawn("run", "flow.yaml")
    counts = lambda: [path.read_text() for path in paths.data_folder().glob(f"runs/*/scratch/*/work/{COUNT}")]  # noqa: E731
    eventually(lambda: counts() == ["0\n1\n"] * 3, 120)
    threading.Event().wait(1)
    assert sum(path.name == "copy" for path in holding(*LOGINS)) == 3
    coordinator.kill()
    coordinator.communicate()
    eventually(lambda: not holding(*LOGINS))

    done = project.json("resume")
    assert [text_of(step, COUNT) for step in steps(done)] == ["0\n1\n2\n"] * 3
    tokens = {step["agent"]: step["tokens"]["input"] for step in steps(done)}
    # Each made four requests. What Codex and Gemini had not written down is lost with their processes.
    assert (tokens, done["cost_usd"]) == ({"claude": 4000, "codex": 3000, "gemini": 2000}, None)
    assert not scratch()


def test_an_outage_a_spent_quota_and_ctrl_c_each_keep_the_work(project, vendor):
    team = ("--set", "team=claude,codex")
    vendor.script, failures = counting(4), Counter()

    def faults(request):
        failures[request.vendor, turn := turn_of(request)] += 1
        tries = {"anthropic": 4, "openai": 8}[request.vendor]  # after which the CLI gives up
        return "server_error" if turn == 1 and failures[request.vendor, 1] <= tries else "quota" if turn == 2 else None

    vendor.faults = faults
    paused = project.json("run", "flow.yaml", *team, code=4)
    assert "out of quota" in paused["reason"]

    vendor.faults = lambda request: "stall" if turn_of(request) == 3 else None
    coordinator = project.spawn("resume")
    eventually(lambda: Counter(map(turn_of, vendor.requests))[3] == 2, 120)
    threading.Event().wait(1)
    coordinator.send_signal(signal.SIGINT)
    coordinator.communicate()
    assert coordinator.returncode == 130

    vendor.faults = None
    done = project.json("resume")
    assert [text_of(step, COUNT) for step in steps(done)] == ["0\n1\n2\n3\n"] * 2
    assert Counter(map(turn_of, vendor.requests))[0] == 2
    assert max(step["attempts"] for step in steps(done)) == 4


def test_a_login_is_stopped_when_its_own_count_shows_the_budget_spent(project, logins):
    logins.stand_in.script = Script([f"echo {n} >> {COUNT}; sleep 0.3" for n in range(5)], meet_contract=False)
    paused = project.json("run", "flow.yaml", "--set", "team=claude", "--budget", 0.01, code=4)
    assert paused["cost_usd"] == pytest.approx(3 * REQUEST_USD["anthropic"])
    assert "The budget of $0.0100 is reached" in paused["reason"]
    assert not holding(*LOGINS)
    (step,) = steps(project.json("resume", "--budget", 1))
    assert (text_of(step, COUNT).split(), step["tokens"]["input"]) == (list("01234"), 6000)


def test_a_conversation_that_cannot_be_continued_starts_over_and_says_so(project, vendor):
    vendor.faults = lambda request: "quota" if turn_of(request) == 1 else None
    project.cli("run", "flow.yaml", "--set", "team=claude,codex", code=4)
    for path in paths.data_folder().glob("runs/*/scratch/*/conversation/**/*.jsonl"):
        path.write_text("damaged\n")
    vendor.faults = None
    said = project.cli("resume").stderr
    assert said.count("could not go on and started over, ok") == 2 and "2 interrupted steps could not be" in said
    assert [text_of(step, COUNT) for step in steps(project.json("show"))] == ["0\n1\n2\n"] * 2


def test_work_outlasts_the_retries_of_an_outage_but_not_a_stopped_step(project, vendor):
    project.write("flow.yaml", FLOW.replace("prompt:", "retries: 0, prompt:"))
    vendor.faults = lambda request: "server_error" if turn_of(request) == 1 else None
    project.cli("run", "flow.yaml", "--set", "team=claude", code=1)

    vendor.faults = lambda request: "stall" if turn_of(request) == 2 else None
    coordinator = project.spawn("resume", "--retry-failed")
    eventually(lambda: 2 in map(turn_of, vendor.requests), 120)
    with Store() as store:
        run = store.find()
        run.request_stop(run.live_steps()[0].id)
    coordinator.communicate()
    (step,) = steps(project.json("show"))
    assert (step["error_kind"], Counter(map(turn_of, vendor.requests))[0]) == ("stopped", 1)
    assert step["cost_usd"] - step["estimated_cost_usd"] == pytest.approx(2 * REQUEST_USD["anthropic"])
    assert not scratch()


def test_links_in_a_kept_home_lead_nowhere(tmp_path):
    outside, folder = tmp_path / "outside", tmp_path / "scratch"
    for path in (outside / "sessions/theirs", folder / "home/.b/sessions/ours", folder / "work/notes"):
        path.parent.mkdir(parents=True)
        path.write_text("a made-up secret")
    (folder / "home/.a").symlink_to(outside)
    (folder / "home/.b/sessions/link").symlink_to(outside / "sessions/theirs")
    (folder / "work/link").symlink_to(outside / "sessions/theirs")
    os.mkfifo(folder / "home/.b/sessions/pipe")
    conversation = Conversation(id="1", kind="any", files=(".a/sessions", ".b/sessions"))
    unfinished.record(folder, unfinished.UnfinishedWork(conversation=conversation, work=folder))
    with unfinished.janitor(folder, ["made-up secret"]):
        (folder / "work/notes").touch()
    unfinished.keep(folder, ["made-up secret"])

    assert unfinished.restore(folder, folder, "any").conversation == conversation
    assert [str(path.relative_to(folder)) for path in folder.glob("home/**/*") if not path.is_dir()] == [
        "home/.b/sessions/ours"
    ]
    assert (folder / "home/.b/sessions/ours").read_text() == (folder / "work/notes").read_text() == "a [masked]"
    assert (outside / "sessions/theirs").read_text() == "a made-up secret"
    assert unfinished.restore(folder, folder, "another kind") is None and not folder.exists()


def test_a_secret_that_the_install_command_wrote_is_not_kept(tmp_path):
    (tmp_path / "home").mkdir()
    (tmp_path / "work").mkdir()
    with unfinished.janitor(tmp_path, ["made-up secret"]):
        (tmp_path / "work/.npmrc").write_text("a made-up secret")
    time.sleep(0.02)  # File times are coarse.
    with unfinished.janitor(tmp_path, ["made-up secret"]):
        conversation = Conversation(id="1", kind="any", files=())
        unfinished.record(tmp_path, unfinished.UnfinishedWork(conversation=conversation, work=tmp_path))
    unfinished.keep(tmp_path, ["made-up secret"])
    assert (tmp_path / "work/.npmrc").read_text() == "a [masked]"
