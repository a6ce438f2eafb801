"""The run at a glance: its state, progress and spending, and each arm's score and pipeline."""

import time
from collections.abc import Iterator

from agentteam.store.totals import Usage
from agentteam.text import dollars, duration, one_line, plural
from agentteam.tui.glance import Glance
from agentteam.tui.lines import ACCENT, BAD, FAINT, GOOD, WARN, Line, bar, cell, fit, joined, length, part, spread
from agentteam.tui.pager import Paragraph, wrap
from agentteam.views import figures
from agentteam.workflow.resolved import Pipeline
from agentteam.workflow.schema import Repeat, flatten

_STATUS_STYLES = {"running": ACCENT, "done": GOOD, "failed": BAD}
_COUNTS = (("ok", "✓", GOOD), ("failed", "✗", BAD), ("running", "●", ACCENT), ("waiting", "↻", WARN))


def title(glance: Glance, width: int) -> Line:
    record = glance.record
    end = time.time() if glance.going else record.ended_at
    status = [part(record.status, f"bold {_STATUS_STYLES.get(record.status, WARN)}")]
    status += [part(f" {clock(end - record.resumed_at)}")] if end else []
    badges = [("REHEARSAL", WARN)] * record.rehearsal + [("NO SANDBOX", BAD)] * (record.sandbox == "none")
    left = joined([[part(f" {text} ", f"bold reverse {style}")] for text, style in badges], " ")
    name = joined([[part(one_line(record.workflow), "bold")], [part(record.title)] if record.title else []])
    return spread(joined([left, name], " "), joined([[part(record.id, FAINT)] * (width > 60), status], "  "), width)


def clock(seconds: float) -> str:
    return duration(int(max(seconds, 0)))


def summary(glance: Glance, width: int) -> list[Line]:
    """The most important first, since a small terminal gets only the first few."""
    bar_width = max(min(width // 3 - 12, 40), 4)
    lines = [_progress(glance, bar_width), _spending(glance, bar_width, width)]
    record = glance.record
    if record.reason:
        lines += wrap(Paragraph(one_line(record.reason, 1000), WARN), width)[:3]
    if record.status in ("paused", "interrupted"):
        lines.append([part(f"To go on: agentteam resume {record.id}", WARN)])
    if record.rehearsal:
        lines.append([part("A stand-in answers for the models, so scores and costs mean nothing.", WARN)])
    return lines


def _progress(glance: Glance, bar_width: int) -> Line:
    arms, left = glance.arms.values(), glance.seconds_left
    trials, failed = sum(arm.trials for arm in arms), sum(arm.failed for arm in arms)
    if trials > 1:
        done = f"{sum(arm.finished for arm in arms):,} of {trials:,} trials"
    else:
        done = f"{plural(glance.total('ok'), 'step')} done"
    facts = [[part(f"{int(glance.share * 100)}%", "bold")], [part(done)]]
    facts.append([part(f"{failed:,} failed", BAD)] * bool(failed and trials > 1))
    if left is not None:
        facts.append([part("under a minute left" if left < 50 else f"about {_roughly(left)} left")])
    style = _STATUS_STYLES.get(glance.record.status, WARN)
    return [*bar(glance.share, bar_width, style), part(" "), *joined(facts)]


def _roughly(seconds: float) -> str:
    minutes = max(round(seconds / 60), 1)
    return f"{minutes}m" if minutes < 60 else duration(minutes * 60)


def _spending(glance: Glance, bar_width: int, width: int) -> Line:
    record, in_flight = glance.record, glance.calls_in_flight
    known, budget, limit = record.known_cost_usd, record.options.budget, record.options.max_calls
    unknown = record.open_calls > in_flight
    if known or unknown or not in_flight:
        cost = [part("" if known or not unknown else "cost "), part(dollars(known, complete=not unknown), "bold")]
        cost += [part(f" + {in_flight:,} in flight", FAINT)] * bool(in_flight)
    else:
        cost = [part("cost not known yet")]
    tokens = Usage(input_tokens=record.tokens.input, output_tokens=record.tokens.output)
    facts = joined(
        [
            cost,
            [part(f"budget {dollars(budget)}")] if budget is not None else [],
            [part(plural(record.calls, "call") if limit is None else f"{record.calls:,} of {limit:,} calls")],
            [part(f"{figures.tokens(tokens)} tokens")] if tokens.tokens else [],
        ]
    )
    if not budget or length(facts) + bar_width >= width:
        return facts
    return [*bar(known / budget, bar_width, GOOD if known < 0.8 * budget else WARN), part(" "), *facts]


def arms(glance: Glance, width: int, height: int) -> list[Line]:
    workflow = glance.run.workflow
    if not workflow.experiment and len(workflow.arms) == 1:
        return [_pipeline(glance, name, [arm.method], width) for name, arm in workflow.arms.items()][:height]
    shared = [""] * any(arm == "" for arm, _ in glance.counts)
    heads = {name: _standing(glance, name) for name in (*workflow.arms, *shared)}
    label = {"rank": "mean rank"}.get(workflow.score_kind or "", "score") if workflow.score else ""
    label = "mock score" if label and glance.record.rehearsal else label
    name_width = min(max(6, *map(len, heads)), max(width // 5, 6)) + 2
    trials_width = max(6, *(length(trials) for trials, _ in heads.values())) + 2
    score_width = max(len(label), *(length(score) for _, score in heads.values())) + 2 * bool(label)
    lines = [[part(f"{'arm':{name_width}}{'trials':{trials_width}}{label:{score_width}}phases", FAINT)]]
    for name, (trials, score) in list(heads.items())[:height]:
        pipelines = [workflow.arms[name].method, workflow.arms[name].judge] if name else [workflow.prepare]
        line = [cell(name or "shared", name_width - 2, "bold" if name else FAINT), part("  ")]
        line += [*fit(trials, trials_width), *fit(score, score_width)]
        lines.append([*line, *_pipeline(glance, name, pipelines, width - length(line))])
    if len(heads) >= height:
        lines = lines[1:]
    if len(heads) > height > 1:
        lines[-1] = [part(f"… and {len(heads) - height + 1} more", FAINT)]
    return lines[:height]


def _standing(glance: Glance, name: str) -> tuple[Line, Line]:
    if (arm := glance.arms.get(name)) is None:
        return [], []
    trials = [part(f"{arm.finished:,}"), part(f"/{arm.trials:,}", FAINT)]
    trials += [part(f" ✗{arm.failed:,}", BAD)] * bool(arm.failed)
    if (kind := glance.run.workflow.score_kind) is None or not arm.graded:
        return trials, [part(figures.NOTHING, FAINT)] * bool(kind)
    score = part(figures.score(arm.total_score / arm.graded, kind), FAINT if glance.record.rehearsal else "bold")
    return trials, [score, part(f" of {arm.graded:,}", FAINT)]


def _pipeline(glance: Glance, arm: str, pipelines: list[Pipeline], width: int) -> Line:
    """If it is too long, phases before the first one at work give way."""
    stages = [stage for pipeline in pipelines for stage in _stages(glance, arm, pipeline)]
    if not arm:  # a ranker's phase is in no workflow
        named = {phase.name for pipeline in pipelines for phase, _ in flatten(pipeline.phases)}
        stages += [_phase(glance, arm, name) for owner, name in list(glance.counts) if not owner and name not in named]
    first_busy = next((index for index, (_, busy) in enumerate(stages) if busy), 0)
    for start in range(first_busy + 1):
        line = joined([[part("…", FAINT)] * bool(start), *(stage for stage, _ in stages[start:])], " → ")
        if length(line) <= width:
            break
    return line


def _stages(glance: Glance, arm: str, pipeline: Pipeline) -> Iterator[tuple[Line, bool]]:
    for block in pipeline.phases:
        names = [phase.name for phase, rounds in flatten((block,)) if rounds and not pipeline.skips(phase)]
        stages = [_phase(glance, arm, name) for name in names]
        if isinstance(block, Repeat) and block.repeat.max > 1 and stages:
            number = max(glance.rounds.get((arm, name), 0) for name in names)
            alone = number and all(each.trials == 1 for each in glance.arms.values())
            rounds = f"round {number} of {block.repeat.max}" if alone else f"↻{block.repeat.max}"
            stages[0][0].insert(0, part("[", FAINT))
            stages[-1][0].extend([part("] ", FAINT), part(rounds, "" if alone else FAINT)])
        yield from stages


def _phase(glance: Glance, arm: str, name: str) -> tuple[Line, bool]:
    counts = glance.counts.get((arm, name))
    if not counts:
        return [part(name, FAINT)], False
    busy = bool(counts["running"] or counts["waiting"])
    tallies = [part(f" {sign}{counts[status]:,}", style) for status, sign, style in _COUNTS if counts[status]]
    return [part(name, f"bold {ACCENT}" if busy else ""), *tallies], busy
