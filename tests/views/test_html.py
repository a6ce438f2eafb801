"""The web page, as Chromium shows it."""

import asyncio
import io
import itertools

import pytest
from PIL import Image

from agentteam.core.model import Failure, InputVersion
from agentteam.engine import scoring
from agentteam.language.resolved import ResolvedWorkflow
from agentteam.store import Store
from agentteam.views import html
from agentteam.views.html import trials
from tests.support.browser import chromium
from tests.support.panel import panel
from tests.support.recorded import compared, published, recording

MARKUP = "</template></script></pre><script>window.ran = 1</script><img src=x onerror='window.ran = 1'>\"&amp;"


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("chromium")) as started:
        yield started


@pytest.fixture
def visit(browser, tmp_path):
    def visit(run, fragment=""):
        path = tmp_path / "report.html"
        with path.open("w", encoding="utf-8") as stream:
            html.write(run, stream)
        browser.open(path, fragment)
        if fragment:
            browser.until("document.querySelector('#detail').open")
        return browser

    yield visit
    assert browser.seen("Runtime.exceptionThrown") == browser.seen("Log.entryAdded") == []
    requested = {event["request"]["url"].partition(":")[0] for event in browser.seen("Network.requestWillBeSent")}
    assert requested <= {"file", "data"}


def squeezed(texts):
    return [" ".join(text.split()) for text in texts]


def test_verdict_charts_and_a_grid_that_filters(visit):
    tab = visit(published())
    assert tab.texts(".verdict h2") == ["mixture +10 points over solo, inconclusive at 50 rows"]
    assert tab.texts(".chart h3") == ["Accuracy, with 95% intervals", "Accuracy against cost"]
    dots = tab.js("[...document.querySelectorAll('circle')].map(it => it.getBoundingClientRect().toJSON())")
    solo, mixture = dots[2:]
    assert mixture["x"] > solo["x"]  # dearer
    assert mixture["y"] < solo["y"]  # and better
    assert len(tab.texts("#grid tbody tr")) == 50
    tab.click("[value=disagrees]")
    assert tab.texts("#grid a") == [f"q{number}" for number in range(18, 29)]
    tab.click("#grid a[href='#row-29']")
    tab.until("document.querySelector('#detail').open")
    assert squeezed(tab.texts(".results h3")) == ["solo ✓", "mixture ✗"]
    assert tab.js("document.querySelector('#next').disabled")  # the rows after it are filtered out
    tab.click("#previous")
    tab.until("location.hash == '#row-28'")
    assert tab.texts("#detail-title") == ["Row q27"]


@pytest.mark.parametrize("pack_above", [0, 1000])
def test_markup_from_agents_and_datasets_stays_text(visit, monkeypatch, pack_above):
    monkeypatch.setattr(html, "_PACK_ABOVE", pack_above)
    with recording((MARKUP, "team"), record={"title": MARKUP}) as it:
        it.row(MARKUP, question=MARKUP, answer=MARKUP)
        work = {"files": {MARKUP: it.file("answer.md", MARKUP + "\u202e")}, "fields": {"answer": MARKUP}}
        it.step(MARKUP, MARKUP, model=MARKUP, **work)
        it.trial(MARKUP, MARKUP, True, notes=(MARKUP,), **work)
        it.step(MARKUP, "team", status="failed", failure=Failure(kind="crash", message=MARKUP))
        it.trial(MARKUP, "team", False, status="failed", error=MARKUP)
    tab = visit(it.run, "#row-1")
    assert tab.texts(".results pre") == [MARKUP + "\\u202e"]
    assert tab.texts(".results .warning") == tab.texts(".inputs pre") == [MARKUP]
    assert tab.js("document.querySelectorAll('img[src], script:not([type])').length") == 1  # the page's own script
    assert tab.js("window.ran") is None


ANSWER = r"""# Result

It is $\frac{1}{2}$, for $5 or $10.

| a | b |
|---|---|
| 1 | 2 |

```python
return "<b>"
```

[link](https://example.com) <https://example.com> ![picture](https://example.com/a.png) [js](javascript:window.ran=1)
$\href{https://example.com}{x} \style{position:fixed}{y} \text{</math><img src=x onerror="window.ran=1">}$
$\text{&#x3c;script&#x3e;window.ran=1&#x3c;/script&#x3e;}$ &#x202e;

```"><img/src=x>
x
```
"""


def test_an_ask_page_can_be_sent_on_and_its_markdown_does_nothing(project, command, visit):
    def script(call):
        text = {name: f"{ANSWER}\n{MARKUP}\x1b[2J" for name in call.fields if name == "answer.md"}
        return call.reply("1/3" if call.model == "bob" else "1/2", **text)

    project.write("notes.txt", "Private content.")
    with panel(project, script):
        command("ask", "Before?", "-m", "m/ann", "-m", "m/bob", "-f", "notes.txt")
        command("ask", "-c", f"What is $x^2$? {MARKUP}")
    tab = visit(Store().find())
    assert tab.texts("#question pre")[0].endswith(MARKUP) and tab.texts("#question .note") == ["Attached: notes.txt"]
    assert tab.texts("#question summary") == ["Earlier: Before?"]
    assert sorted(tab.texts(".facts dd")[0].split(", ")) == ["m/ann", "m/bob"]
    assert "answered otherwise: 1/3" in tab.texts("#dissent")[0]
    assert (tab.texts("#answer h1"), tab.texts("#answer td"), tab.texts("#answer .code-k")) == (
        ["Result"],
        ["1", "2"],
        ["return"],
    )
    top, bottom = tab.js("[...document.querySelectorAll('#answer mfrac mn')].map(it => it.getBoundingClientRect().y)")
    assert top < bottom
    text = tab.texts("#answer")[0]
    assert all(
        it in text for it in ("for $5 or $10", "[link](https://example.com)", "</script>", "\\x1b[2J", "\\u202e")
    )
    assert tab.js("document.querySelectorAll('body :is([href], [src], [onerror], math [style], script)').length") == 1
    assert tab.js("window.ran") is None
    page = tab.js("document.documentElement.outerHTML")
    assert "Private content." not in page and str(Store().folder) not in page


def test_a_comparison_has_a_column_for_each_member_and_names_every_dot(visit):
    names = ["claude", "codex", "gemini/gemini-3.1-pro-preview", "other", "twin"]
    tab = visit(compared(dict(zip(names, (["42", "42"], ["42", "7"], ["42", "8"], *[["42", "42"]] * 2), strict=True))))
    assert tab.texts("#grid th") == ["Row", "Task", "Reference", *names, "majority"]
    tab.click("[value=disagrees]")
    assert squeezed(tab.texts("#grid td"))[:6] == ["q1", "What is it?", "42", "✓ 42", "✗ 7", "✗ 8"]
    assert tab.texts(".chart h3") == ["Teams: accuracy against cost"]
    labels = tab.js("[...document.querySelectorAll('.chart .value')].map(it => it.getBoundingClientRect().toJSON())")
    assert len(labels) == tab.js("document.querySelectorAll('circle').length") == 15
    for a, b in itertools.combinations(labels, 2):
        assert a["right"] <= b["left"] or b["right"] <= a["left"] or abs(a["y"] - b["y"]) >= 14
    assert visit(compared({"alone": ["42"]})).texts(".chart") == []


def test_a_deliberation_shows_who_voted_for_whom_and_how_sure_they_were(visit):
    with recording(("default",), kind=None, experiment=False) as it:
        for round, confidence in enumerate((0.4, 0.9), 1):

            def step(phase, agent, round=round, **more):
                return it.step("1", "default", phase, agent=agent, seat=f"{agent}#1", round=round, **more)

            ann = step("propose", "ann", fields={"answer": "12", "confidence": confidence})
            bob = step("propose", "bob", fields={"answer": "13"})
            votes = {"A": {"credits": -9, "comment": "Off by one."}, "B": {"credits": 64, "comment": "Sound."}}
            step("review", "cy", inbox={"propose/A": bob.id, "propose/B": ann.id}, fields={"votes": votes})
        it.trial("1", "default")
    tab = visit(it.run)
    lines = squeezed(tab.texts(".matrix tr"))
    assert "propose: ann 12 40% confidence 12 90% confidence" in lines
    assert lines[-3:] == ["Work of Credits from cy", "ann +64 As B. Sound.", "bob -9 As A. Off by one."]
    tab.click("details:last-of-type summary")
    assert "It read propose/A: bob; propose/B: ann." in tab.texts("details .note")


def test_image_versions_stand_side_by_side(visit):
    def version(colour):
        Image.new("RGB", (3000, 1500), colour).save(buffer := io.BytesIO(), "PNG")
        folder = it.file("image.png", buffer.getvalue()).rpartition("/")[0]
        return InputVersion(name="image", kind="image", entry="image.png", folder=folder)

    with recording(("default",), kind=None, experiment=False) as it:
        it.row("1", image=version("red"))
        it.step("1", "default", "improve", version=version("blue"), changed=True, persona="designer")
        it.step("1", "default", "improve", round=2, version=version("blue"), changed=False, agent="codex")
        it.trial("1", "default")
    tab = visit(it.run)
    assert squeezed(tab.texts(".pictures figcaption")) == [
        "Original",
        "improve, round 1: edited claude as designer",
        "improve, round 2: unchanged codex as plain",
    ]
    assert tab.js("[...document.querySelectorAll('.pictures img')].map(it => it.naturalWidth)") == [1400] * 3
    assert tab.js("new Set([...document.querySelectorAll('.pictures img')].slice(0, 2).map(it => it.y)).size") == 1


def test_a_task_from_a_commit_shows_its_rewritten_text_and_the_real_patch_beside_the_results(visit):
    def repository(name, patch):
        folder = it.file("changes.patch", patch).rpartition("/")[0]
        return InputVersion(name=name, kind="git", entry=name, folder=folder)

    describe = {"name": "describe", "ask": ["claude"], "prompt": "$question", "writes": ["question.md"]}
    with recording(inputs={"question": "text"}, prepare={"phases": [describe]}) as it:
        it.row("a", "Fix it.", repo=repository("repo", ""), solution=repository("solution", f"-old\n+{MARKUP}\n"))
        it.step("a", "", "describe", stage="prepare", files={"question.md": it.file("question.md", "Make it add.")})
        it.trial("a", "solo", False, files={"changes.patch": it.file("changes.patch", "")})
    tab = visit(it.run, "#row-1")
    assert (tab.texts(".inputs h4")[0], tab.texts(".inputs pre")) == ("question", ["Make it add."])
    assert (tab.texts(".results .code-gd"), tab.texts(".results .code-gi")) == (["-old"], [f"+{MARKUP}"])
    assert tab.texts(".results .note") == ["No change."]


def test_a_rankers_labels_are_traced_to_their_arms():
    async def walk(method, works):
        inbox = {f"results/{label}": work.id for label, work in zip("BA", works["results"], strict=True)}
        return it.step("a", "", "rank", stage="judge", inbox=inbox, fields={"A": "1", "B": "2"})

    with recording(kind="rank") as it:
        it.trial("a", "solo", 2.0, fields={"answer": "41"})
        it.trial("a", "team", 1.0, fields={"answer": "42"})
        asyncio.run(scoring.rank(it.rows["a"], it.trials, walk, ResolvedWorkflow(name="", arms={}, ranker=["claude"])))
    html.write(it.run, stream := io.StringIO())
    assert "<code>results/A</code>: the result of team" in stream.getvalue()


def test_a_rehearsal_says_so_and_gives_no_verdict(visit):
    tab = visit(published(record={"rehearsal": True}))
    assert tab.js("document.title").startswith("Rehearsal")
    assert tab.texts(".verdict") == []
    assert all("meaningless" in title for title in tab.texts(".chart h3"))


@pytest.mark.parametrize("kind", ["boolean", "number", "rank", None])
def test_a_run_that_has_barely_begun(kind):
    with recording(kind=kind, record={"status": "paused"}) as it:
        it.trial("a", "solo", {"boolean": False, "number": 0.0, "rank": 1.0}.get(kind))
        it.trial("a", "team", status="pending")
    html.write(it.run, stream := io.StringIO())
    assert "these figures lack 1 trial" in stream.getvalue()


def test_files_that_cannot_be_shown_whole_say_where_they_are(tmp_path):
    for name, content in {"long.md": b"x" * 5000, "a.bin": b"\0\1", "broken.png": b"no image"}.items():
        (tmp_path / name).write_bytes(content)
    shown = trials.Files(tmp_path, texts=1_000_000, pictures=1)
    assert shown.file("it", "long.md").text == "x" * 1000
    for name in ("long.md", "a.bin", "broken.png"):
        assert shown.file("it", name).note.endswith(f"at {name}.")
    assert "no longer" in shown.file("it", "gone.md").note
