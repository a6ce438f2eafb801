import re
import textwrap

import jsonschema
import pytest

from agentteam import config
from agentteam.core import yamlfile
from agentteam.core.errors import UsageError
from agentteam.language import calls, lookup, starter
from agentteam.language.loading import Loader
from agentteam.language.resolved import ResolvedWorkflow
from agentteam.language.values import parse_team

pytestmark = pytest.mark.quick

BASE = """\
inputs: {question: text, picture: optional image}
settings:
  team: [claude, codex]
  rounds: 2
phases:
  - name: think
    ask: $team
    prompt: "Think about $question"
    writes: [notes.md]
  - name: solve
    ask: claude
    reads: [think]
    prompt: Solve it.
    returns: {answer: text, sure: fraction}
result: solve
experiment:
  arms:
    solo: {team: []}
    both: {}
  score: {field: solve.answer, equals: answer}
"""


def load(folder, text, **values):
    (folder / "flow.yaml").write_text(textwrap.dedent(text))
    return Loader(str(folder / "flow.yaml"), values, config.load()).resolve()


@pytest.mark.parametrize(
    ("old", "new", "line", "said"),
    [
        ("writes:", "write:", 9, "unknown key 'write'. Did you mean 'writes'?"),
        ("result:", "reslt:", 15, "Did you mean 'result'?"),
        ("  arms:", "  armz:", 17, "Did you mean 'arms'?"),
        ("    reads: [think]", "    ask: codex", 12, "duplicate key 'ask', first used on line 11"),
        ("[think]", "[thnk]", 12, "Did you mean 'think'?"),
        ("$question", "$qestion", 8, "Did you mean 'question'?"),
        ("$question", "$answer", 8, "'$answer' is no input or setting"),
        ("$question", "$picture", 8, "under 'reads'"),
        ("$team", "$question", 7, "only in prompt, system, run and approve"),
        ("$team", "$teem", 7, "Did you mean 'team'?"),
        ("ask: claude", "ask: claud", 11, "Did you mean 'claude'?"),
        ("ask: claude", "ask: claude:0", 11, "from 1 to"),
        ("ask: claude", "ask: []", 15, "has no team"),
        ("ask: claude", "ask: claude:2", 20, "several members"),
        ("{team: []}", "{team: [gemni]}", 7, "arm 'solo'"),
        ("{team: []}", "{tem: []}", 18, "Did you mean 'team'?"),
        ("{team: []}", "{workflow: nowhere}", 18, "neither a file nor a built-in"),
        ("writes: [notes.md]", "personas: [profesor]", 9, "Did you mean 'professor'?"),
        ("writes: [notes.md]", "personas: [../../secret]", 9, "no persona"),
        ("[notes.md]", "[../notes.md]", 9, "inside the working directory"),
        ("[think]", "[./../outside.txt]", 12, "lies outside"),
        ("writes: [notes.md]", "edits: question", 9, "one writer at a time"),
        ("writes: [notes.md]", "need: 3", 9, "Lower 'need'"),
        ("writes: [notes.md]", "timeout: soon", 9, "90s, 30m"),
        ("writes: [notes.md]", "run: ls", 6, "exactly one of ask, run, tally, pick and approve"),
        ("writes: [notes.md]", "tools: [webb]", 9, "Did you mean 'web'?"),
        ("writes: [notes.md]", "profile: open", 9, "unknown key 'profile'"),
        ("sure: fraction", "sure: fractoin", 14, "Did you mean 'fraction'?"),
        ("name: solve", "name: think", 10, "is taken"),
        ("result: solve", "result: solv", 15, "Did you mean 'solve'?"),
        ("solve.answer", "solve.answr", 20, "Did you mean 'solve.answer'?"),
        ("question: text", "question: txt", 1, "Did you mean 'text'?"),
        ("writes: [notes.md]", "take_turns: sometimes", 9, "'take_turns' can't be 'sometimes'"),
        ("equals: answer}", "equals: answer, numbered_from: 2}", 20, "can't be 2. Choose from: 0, 1."),
        ("  arms:", "  compare: [[solo]]\n  arms:", 17, "'compare' can't be ['solo']: an item is missing"),
        ("    prompt: Solve it.", "\tprompt: Solve it.", 13, "not tabs"),
    ],
)
def test_a_mistake_is_named_with_its_line(tmp_path, old, new, line, said):
    assert old in BASE
    with pytest.raises(UsageError, match=rf"flow.yaml:{line}: .*{re.escape(said)}"):
        load(tmp_path, BASE.replace(old, new))


@pytest.mark.parametrize(
    ("block", "said"),
    [
        ("{repeat: 2, until: a.sure >= 85, phases: [A]}", "can never hold"),
        ("{repeat: 2, until: a.sure, phases: [A]}", "compare with '>='"),
        ("{repeat: 2, until: b.sure >= 1, phases: [A]}", "no phase of this repeat"),
        ("{repeat: {min: 3, max: 2}, phases: [A]}", "can't fit"),
        ("{repeat: 2, phases: [{repeat: 2, phases: [A]}]}", "can't be nested"),
        ("A, {name: t, tally: a.sure, rule: quadratic}", "counts ballots"),
        ("{name: v, ask: claude, prompt: x, returns: {votes: ballot}}", "needs candidates"),
        ("{name: r, run: 'echo $question'}", "never spliced"),
    ],
)
def test_blocks_that_cannot_work_are_refused(tmp_path, block, said):
    phases = block.replace("A", "{name: a, ask: claude, prompt: x, returns: {sure: fraction}}")
    with pytest.raises(UsageError, match=said):
        load(tmp_path, f"inputs: {{question: text}}\nphases: [{phases}]")


def test_a_mistake_in_the_only_phase_of_a_loop_is_reported_once(tmp_path):
    with pytest.raises(UsageError) as raised:
        load(tmp_path, "phases: [{repeat: 2, phases: [{name: a, ask: claude, prompt: x, effort: hihg}]}]")
    assert str(raised.value).endswith("flow.yaml:1: 'effort' can't be 'hihg'. Did you mean 'high'?")


def test_a_file_that_links_to_itself_is_refused(tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(UsageError, match="doesn't exist"):
        load(tmp_path, "phases: [{name: a, ask: claude, reads: ./loop}]")


@pytest.mark.parametrize("name", ["chart.png", "scan.tiff", "paper.pdf"])
def test_an_agent_without_tools_is_not_asked_for_a_picture(tmp_path, name):
    with pytest.raises(UsageError, match="is an api agent"):
        load(tmp_path, f"phases: [{{name: a, ask: ollama/m, prompt: x, writes: {name}}}]")


@pytest.mark.parametrize("word", ['""', '" "', '"two words "', "plain"])
def test_a_condition_on_any_text_can_be_stored_and_read_back(tmp_path, word):
    text = f"""
    phases:
      - {{name: a, ask: claude, prompt: x, returns: {{doubts: optional text}}}}
      - {{name: b, ask: claude, prompt: x, when: 'not a.doubts == {word}'}}
    """
    workflow = load(tmp_path, text)
    assert ResolvedWorkflow.model_validate_json(workflow.model_dump_json(by_alias=True, exclude_unset=True)) == workflow


def test_the_broker_is_told_of_a_call_for_each_record(tmp_path):
    text = """
    phases:
      - {name: a, ask: claude, prompt: x, returns: {claims: [text]}}
      - repeat: 2
        phases: [{name: b, ask: {choose_from: [claude, codex], budget: 1}, for_each: a.claims, max: 10, prompt: $item}]
    """
    method = load(tmp_path, text).arms["default"].method
    assert method.calls_and_personas(method.phase("b").team_request) == (20, ())


def test_a_ballot_must_be_on_the_phase_that_the_tally_chooses_from(tmp_path):
    text = """
    phases:
      - {name: a, ask: claude, prompt: x}
      - {name: v, ask: claude, reads: [READS], returns: {votes: ballot}}
      - {name: t, tally: v.votes, rule: rank}
    experiment:
      prepare: [{name: brief, ask: claude, prompt: x}]
    """
    load(tmp_path, text.replace("READS", "a, brief"))
    with pytest.raises(UsageError, match="ballots would be on 'brief'"):
        load(tmp_path, text.replace("READS", "brief, a"))


def test_an_arm_outranks_set_which_outranks_the_default(tmp_path):
    workflow = load(tmp_path, BASE, team="gemini:2,codex")
    teams = {name: list(map(str, arm.method.phase("think").ask)) for name, arm in workflow.arms.items()}
    assert teams == {"solo": [], "both": ["gemini", "gemini", "codex"]}
    assert calls.per_row(workflow).first == 1 + 4


def test_a_bad_set_names_itself(tmp_path):
    with pytest.raises(UsageError, match="Did you mean 'rounds'"):
        load(tmp_path, BASE, round="3")
    with pytest.raises(UsageError, match="--set team"):
        load(tmp_path, BASE, team="nobody")


def test_a_link_cannot_bring_in_a_file_from_outside(tmp_path):
    (tmp_path / "secret.md").write_text("private")
    (tmp_path / "flow/personas").mkdir(parents=True)
    (tmp_path / "flow/personas/spy.md").symlink_to(tmp_path / "secret.md")
    with pytest.raises(UsageError, match="lies outside"):
        load(tmp_path / "flow", BASE.replace("writes: [notes.md]", "personas: [spy]"))


def test_a_persona_beside_the_workflow_comes_first(tmp_path):
    (tmp_path / "personas").mkdir()
    (tmp_path / "personas/professor.md").write_text("Mine.\r\n", encoding="utf-16")
    workflow = load(tmp_path, BASE.replace("writes: [notes.md]", "personas: [professor]"))
    assert workflow.arms["both"].method.personas == {"professor": "Mine."}


@pytest.mark.parametrize(
    ("written", "members"),
    [
        ("codex:2", ["codex", "codex"]),
        ("ollama/qwen3:8b", ["ollama/qwen3:8b"]),
        ("ollama/qwen3:8b:2", ["ollama/qwen3:8b"] * 2),
        ("router/org/model, claude", ["router/org/model", "claude"]),
        ("", []),
    ],
)
def test_only_a_last_suffix_of_digits_is_a_count(written, members):
    assert list(map(str, parse_team(written))) == members


@pytest.mark.parametrize("name", lookup.built_in_workflows())
def test_every_built_in_checks_freezes_and_fits_the_editor_schema(name):
    workflow = Loader(name, {}, config.load()).resolve()
    assert ResolvedWorkflow.model_validate_json(workflow.model_dump_json(by_alias=True, exclude_unset=True)) == workflow
    jsonschema.validate(yamlfile.load(lookup.workflow(name)).data, starter.editor_schema())


def test_the_editor_schema_catches_a_misspelt_key(tmp_path):
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(yamlfile.parse(BASE.replace("writes", "write"), tmp_path).data, starter.editor_schema())


def test_the_published_experiment_takes_600_calls(project):
    assert "50 rows: at most 600 calls" in project.cli("check", "hle.yaml").stdout


@pytest.mark.parametrize("name", ["hle", "livecodebench"])
def test_init_writes_a_copy_that_checks_and_replaces_nothing(project, name):
    written = project.cli("init", name).stdout.split()
    assert {f"{name}.yaml", f"{name}-example.jsonl"} <= set(written)
    project.cli("check", f"./{name}.yaml")
    project.write(f"{name}.yaml", "my changes")
    assert "exists already" in project.cli("init", name, code=2).stderr
    assert (project.folder / f"{name}.yaml").read_text() == "my changes"


def test_a_name_that_would_stay_unfilled_is_refused(tmp_path):
    with pytest.raises(UsageError, match=r"flow.yaml:8: .*Write \$question"):
        load(tmp_path, BASE.replace("$question", "${question}"))
    load(tmp_path, BASE.replace("$question", "$${question} ${other}"))
    judged = BASE.replace("{field: solve.answer, equals: answer}", "j.passed\n  judge: [{name: j, run: 'COMMAND'}]")
    with pytest.raises(UsageError, match="never spliced"):
        load(tmp_path, judged.replace("COMMAND", 'grep -q "$answer" inbox/solve/A/answer.md'))
    load(tmp_path, judged.replace("COMMAND", "x=1; for f in $HOME/*; do read -r a b < $f; echo $x $a $b; done"))


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ("reads: [question, ./question.txt]", "one name in the inbox"),
        ("reads: [./paper.md, paper]", "one name in the inbox"),
        ("reads: [./paper.md, ./old/paper.md]", "one name in the inbox"),
        ("writes: [output.txt]", "another name"),
        ("in: inbox", "Rename the input"),
    ],
)
def test_files_that_would_replace_one_another_are_refused(project, keys, said):
    for name in ("question.txt", "paper.md", "old/paper.md"):
        project.write(name, "x")
    flow = """
    inputs: {question: text, paper: file, inbox: folder}
    phases: [{name: a, run: ls, reads: [./old/paper.md]}, {name: b, run: ls, KEYS}]
    """
    load(project.folder, flow.replace("KEYS", "reads: [./paper.md, question]"))
    with pytest.raises(UsageError, match=said):
        load(project.folder, flow.replace("KEYS", keys))


def test_a_decimal_stays_as_written_and_still_counts_as_a_number(tmp_path):
    flow = """
    settings: {python: 3.10, bar: .80}
    phases:
      - repeat: 2
        until: a.sure >= $bar
        phases: [{name: a, ask: {choose_from: claude, budget: 1.50}, prompt: $python, returns: {sure: fraction}}]
    """
    method = load(tmp_path, flow).arms["default"].method
    assert method.settings["python"] == "3.10"
    assert (method.phases[0].until[0].at_least, method.phase("a").ask.budget) == (0.8, 1.5)


def test_a_phase_needs_a_prompt_only_if_nothing_else_instructs_it(tmp_path):
    assert load(tmp_path, BASE.replace("    prompt: Solve it.\n", "")).arms["both"].method.phase("solve").prompt == ""
    with pytest.raises(UsageError, match="asks nothing"):
        load(tmp_path, "phases: [{name: a, ask: claude, writes: [a.md]}]")


@pytest.mark.parametrize(
    ("keys", "more", "tone"),
    [
        ("timeout: 999999h", "", "dry"),
        ("retries: 0", "experiment: {arms: {1: {}, 3: {}}, compare: [[3, 1]]}", "dry"),
        ("retries: 0", "", "caf\udce9"),
    ],
)
def test_odd_values_survive_freezing(tmp_path, keys, more, tone):
    workflow = load(tmp_path, f"settings: {{tone: x}}\nphases: [{{name: a, run: ls, {keys}}}]\n{more}", tone=tone)
    assert ResolvedWorkflow.model_validate_json(workflow.model_dump_json(by_alias=True, exclude_unset=True)) == workflow


def test_check_tells_a_column_from_a_typo_by_the_rows_at_hand(project):
    project.cli("init", "hle")
    project.write("hle.yaml", (project.folder / "hle.yaml").read_text().replace("$answer", "$anwser"))
    assert "anwser" in project.cli("check", "hle.yaml", code=2).stderr
