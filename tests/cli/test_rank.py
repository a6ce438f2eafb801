import re
from pathlib import Path

import pexpect
import pytest

from agentteam.inputs.files.images import fingerprint
from tests.support.pictures import opened
from tests.support.project import AGENTTEAM, steps
from tests.support.tools import require

WORKFLOW = """
    inputs: {topic: text}
    settings: {word: "", ranker: []}
    phases:
      - {name: write, ask: writer, prompt: "WORD=$word", writes: [text.md]}
    result: write
    experiment:
      dataset: {source: rows.jsonl}
      arms: {first: {word: good}, second: {word: fair}, third: {word: poor}}
      score: rank
      ranker: $ranker
"""


@pytest.fixture
def texts(project):
    require("bwrap")
    project.agent("writer", "sed -n 's/^WORD=//p' > text.md")
    project.write("texts.yaml", WORKFLOW)
    project.rows([{"topic": f"Topic {number}"} for number in range(4)])
    return project


def means(document):
    return {name: arm["mean"] for name, arm in document["arms"].items()}


def test_infographics_share_one_first_image_and_get_mean_ranks(project):
    require("bwrap")
    script = """
        if [ -f image.png ]; then edit-image --from image.png --to image.png Better && echo Done. > notes.md
        else edit-image --to image.png "$(cat)"; fi
    """
    project.agent("editor", script)
    team = ["--set", "illustrator=editor", "--set", "editors=editor", "--set", "rounds=1"]
    project.agent("claude", script)
    ran = project.json("run", "infographics.yaml", "--rehearse", "--sample", 2, *team)
    assert len({step["id"] for step in steps(ran, "draw")}) == 2
    for trial in ran["trials"]:
        drawn, result = (Path(each["files"]["image.png"]) for each in (trial["steps"][0], trial["result"]))
        assert (fingerprint(drawn.read_bytes()) == fingerprint(result.read_bytes())) == (trial["arm"] == "original")
    done = project.cli("rank", stdin="b a c\nCAB\n")
    assert "Mean rank" in done.stdout
    assert not re.search("original|single-model|mixture|editor", done.stderr)
    assert opened(Path(re.search("Side by side: (.*)", done.stderr)[1]).read_bytes()).width > 2000
    assert sum(means(project.json("show")).values()) == 6


def test_a_person_ranks_in_a_terminal_stops_and_goes_on(texts):
    texts.cli("run", "texts.yaml", "--seed", 1)
    orders = []

    def sitting(rows):
        child = pexpect.spawn(AGENTTEAM[0], [*AGENTTEAM[1:], "rank"], encoding="utf-8", timeout=60)
        for row in rows:
            child.expect(f"Row {row} of 4")
            child.expect("Best first: ")
            files = re.findall(r"  ([ABC])  (\S+)", child.before)
            letters = {Path(path).read_text().strip(): letter for letter, path in files}
            orders.append(" ".join(letters[word] for word in ("good", "fair", "poor")))
            child.sendline("A A B")
            child.expect("once each")
            child.sendline(orders[-1])
        if rows[-1] < 4:
            child.sendline("quit")
        return child.read()

    assert "3 rows left" in sitting([1])
    assert "rows left" not in sitting([2, 3, 4])
    assert len(set(orders)) > 1
    assert means(texts.json("show")) == {"first": 1, "second": 2, "third": 3}


def test_piped_lines_may_skip_and_tie_and_a_bad_one_stops_the_rest(texts):
    texts.cli("run", "texts.yaml")
    assert "'A B' is no order" in texts.cli("rank", stdin="\ufeffskip\r\nA=B=C\r\nA B\r\nA B C\r\n", code=2).stderr
    assert [trial["score"] for trial in texts.json("rank")["trials"]] == [None] * 3 + [2] * 3 + [None] * 6
    texts.cli("rank", "--again", stdin="abc\n" * 4)
    assert sorted(trial["score"] for trial in texts.json("show")["trials"]) == [1] * 4 + [2] * 4 + [3] * 4


def test_a_model_s_ranks_reach_the_right_arms_and_are_labelled(texts):
    script = """
        test -f inbox/topic.txt || exit 1
        at() { grep -l "$1" inbox/results/*/text.md | cut -d/ -f3; }
        echo "{\\"reasons\\": \\"-\\", \\"$(at good)\\": 1, \\"$(at fair)\\": 2, \\"$(at poor)\\": 2}" > result.json
    """
    texts.agent("critic", script)
    assert "model-ranked" in texts.cli("run", "texts.yaml", "--set", "ranker=critic").stdout
    assert means(texts.json("show")) == {"first": 1, "second": 2.5, "third": 2.5}
    assert "is model-ranked" in texts.cli("rank", code=2).stderr


def test_the_report_names_the_arms_that_a_ranker_saw_also_where_a_tally_gave_the_result(texts):
    tallied = WORKFLOW.replace(
        "writes: [text.md]}", "returns: {word: text}}\n      - {name: elect, tally: write.word, rule: majority}"
    )
    texts.write("texts.yaml", tallied.replace("result: write", "result: elect"))
    texts.agent("writer", """echo '{"word": "same"}' > result.json""")
    texts.agent("critic", """echo '{"reasons": "-", "A": 1, "B": 2, "C": 3}' > result.json""")
    texts.cli("run", "texts.yaml", "--set", "ranker=critic", "--sample", 1)
    page = texts.cli("report", "--html", "-").stdout
    assert set(re.findall(r"the result of (\w+)", page)) == {"first", "second", "third"}


def test_a_ranker_that_leaves_a_result_out_gives_no_ranks(texts):
    texts.agent("critic", """echo '{"reasons": "-", "A": 1, "B": 2}' > result.json""")
    document = texts.json("run", "texts.yaml", "--set", "ranker=critic", "--sample", 1, code=1)
    assert [trial["score"] for trial in document["trials"]] == [None] * 3


def test_a_failed_arm_does_not_improve_the_mean_rank_of_the_others(texts):
    texts.agent("writer", "sed -n 's/^WORD=//p' | grep -v poor > text.md")
    texts.cli("run", "texts.yaml", "--sample", 1, "--yes", code=1)
    texts.cli("rank", stdin="A B\n")
    found = means(texts.json("show"))
    assert sorted([found["first"], found["second"]]) == pytest.approx([4 / 3, 8 / 3])
