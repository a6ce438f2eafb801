import pytest

from tests.support.project import AGENTTEAM, steps
from tests.support.scripted import done
from tests.support.terminal import Terminal

REVIEWED = """
inputs: {topic: text}
phases:
  - repeat: 3
    until: not ok.revise
    phases:
      - {name: plan, ask: writer, reads: [ok], prompt: Plan $topic., writes: [plan.md]}
      - {name: ok, approve: Is this plan for $topic good, reads: [plan]}
  - {name: work, when: ok.approved, ask: writer, reads: [plan], prompt: Work., writes: [out.md]}
"""
RUN = ("run", "w.yaml", "--set", "topic=tea")


@pytest.fixture(autouse=True)
def workflow(project):
    project.write("w.yaml", REVIEWED)


def test_without_a_terminal_the_run_pauses_and_only_approve_answers(scripted):
    scripted.agent("writer")
    printed = scripted.cli(*RUN, "--yes", code=4).err
    assert "Plan tea." in printed and "Is this plan for tea good" in printed and "agentteam approve" in printed
    assert scripted.json("resume", "--yes", code=4)["calls"] == 1
    run = scripted.json("approve", "--comment", "Fine.")
    assert (run["calls"], steps(run, "ok")[0]["fields"]["comment"]) == (2, "Fine.")
    assert "waits for no approval" in scripted.cli("approve", code=2).err


def test_a_comment_reaches_the_next_round_and_a_plain_no_ends_the_run(scripted):
    scripted.agent("writer")
    scripted.cli(*RUN, code=4)
    scripted.cli("approve", "--reject", "--comment", "Less sugar.", code=4)
    assert "Less sugar." in scripted.calls[1].step.items[0].text
    run = scripted.json("approve", "--reject", code=3)
    assert [step["phase"] for step in steps(run)] == ["plan", "ok", "plan", "ok"]


def test_other_trials_go_on_and_each_answer_is_for_the_question_shown(project, scripted):
    scripted.agent("writer")
    project.rows([{"topic": topic} for topic in ("tea", "milk", "jam")])
    printed = scripted.cli("run", "w.yaml", "--dataset", "rows.jsonl", "--jobs", 1, code=4).err
    assert len(scripted.calls) == 3 and "3 approvals" in printed and "plan for tea" in printed
    assert "plan for milk" in scripted.cli("approve", code=4).err
    assert "plan for jam" in scripted.cli("approve", "--reject", code=4).err
    assert [trial["status"] for trial in scripted.json("approve")["trials"]] == ["done", "unmet", "done"]


def test_at_a_terminal_it_asks_and_goes_on(project):
    project.agent(
        "writer", r"printf 'A plan.\033]0;title\007\n' | tee plan.md > out.md; cat inbox/ok/*/* >> plan.md; :"
    )
    with Terminal([*AGENTTEAM, *RUN, "--yes"], project.folder, size=(120, 50)) as terminal:
        terminal.see("Approve?")
        terminal.send("n\n")
        terminal.see("What should change?")
        terminal.send("Less sugar.\n")
        terminal.until(lambda: terminal.raw.count(b"Approve?") == 2)
        assert "Less sugar." in terminal.afterwards
        terminal.send("y\n")
        assert terminal.exit_code() == 0
        assert b"\x1b]0;title" not in terminal.raw
    assert project.json("show")["calls"] == 3


def test_ctrl_c_at_the_question_leaves_it_open(project):
    project.agent("writer", "echo text | tee plan.md > out.md")
    with Terminal([*AGENTTEAM, *RUN], project.folder, size=(120, 50)) as terminal:
        terminal.see("Approve?")
        terminal.send("\x03")
        assert terminal.exit_code() == 4
    assert project.json("approve")["calls"] == 2


def test_a_person_grades_every_answer_without_being_told_the_arm(project, scripted):
    scripted.agent("worker", lambda call: done(answer="1"))
    project.rows([{"question": "Why?"}])
    project.write(
        "w.yaml",
        """
        inputs: {question: text}
        phases:
          - {name: solve, ask: "worker:2", prompt: $question, writes: [out.md], returns: {answer: text}}
          - {name: elect, tally: solve.answer, rule: majority}
        experiment:
          dataset: rows.jsonl
          arms: {favourite: {}}
          judge: [{name: grade, approve: "Is it right?", reads: [result]}]
          score: grade.approved
          also_score: [solve.answer]
        """,
    )
    asked = scripted.cli("run", "w.yaml", code=4).err.partition("result/A/out.md")[2]
    assert "Is it right?" in asked and "favourite" not in asked
    assert "waits for 2 approvals" in scripted.cli("approve", code=4).err
    scripted.cli("approve", "--reject", code=4)
    run = scripted.json("approve")
    assert run["trials"][0]["score"] is True
    assert sorted(step["score"] for step in steps(run, "solve")) == [False, True]
