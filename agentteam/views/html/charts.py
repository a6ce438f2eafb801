"""Where the marks of each chart go. Positions are percentages of the plot, from its left and its top."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from agentteam.core.text import duration, one_line
from agentteam.experiments.analysis import Analysis, ArmSummary, ScoreKind
from agentteam.experiments.team_scores import TeamAnalysis
from agentteam.store.totals import Usage
from agentteam.views import sections, team_table

_TEAMS_PLOT = (800, 320)  # its least size in pixels, as report.css sets it
_LETTER, _LINE = 7.5, 16  # the pixels that a label needs for each letter, and from top to bottom


def _dollars(amount: float) -> str:
    return f"${amount:,.2f}" if round(amount, 2) == amount else f"${amount:g}"


_SPENDING: tuple[tuple[str, Callable[[Usage], float | None], Callable[[float], str]], ...] = (
    ("Cost", lambda usage: usage.cost_usd, _dollars),
    ("Tokens", lambda usage: usage.tokens, lambda count: sections.tokens(Usage(input_tokens=round(count)))),
    ("Agent time", lambda usage: usage.seconds, duration),
)


@dataclass(frozen=True)
class Point:
    x: float
    y: float
    tip: str
    whisker: tuple[float, float] | None = None
    label: str = ""
    offset: tuple[int, int] = (10, 0)  # of the label, in pixels to the right and down


@dataclass(frozen=True)
class Series:
    name: str
    colour: int
    points: Sequence[Point]
    style: int = 0  # tells apart the lines of one arm
    joined: bool = True  # whether a line joins its points


@dataclass(frozen=True)
class Chart:
    title: str
    x_title: str
    x_ticks: Sequence[tuple[float, str]]
    y_ticks: Sequence[tuple[float, str]]
    series: Sequence[Series]
    legend: bool = True


class Axis:
    """A range that is widened to round numbers."""

    def __init__(self, values: Sequence[float], flipped: bool = False) -> None:
        low, high = min(values), max(values)
        rough = max((high - low) or abs(high) or 1, abs(high) * 1e-9, 1e-300) / 5
        unit = 10.0 ** math.floor(math.log10(rough))
        step = next(unit * factor for factor in (1, 2, 2.5, 5, 10) if unit * factor >= rough * 0.999)
        first = math.floor(low / step + 1e-9)
        last = max(first + 1, math.ceil(high / step - 1e-9))
        self._marks = [float(f"{index * step:.14g}") for index in range(first, last + 1)]
        self._flipped = flipped

    def at(self, value: float) -> float:
        share = (value - self._marks[0]) / (self._marks[-1] - self._marks[0])
        return round(100 * (1 - share if self._flipped else share), 2)

    def ticks(self, spell: Callable[[float], str]) -> list[tuple[float, str]]:
        return [(self.at(mark), spell(mark)) for mark in self._marks]


def draw(analysis: Analysis) -> list[Chart]:
    scored = [(colour, arm, arm.mean) for colour, arm in enumerate(analysis.arms) if arm.mean is not None]
    if len(scored) < 2:  # a chart of one dot says no more than the table
        return _by_round(analysis)
    kind, name = analysis.kind, sections.mean_name(analysis.kind)
    y = _score_axis([each for _, arm, mean in scored for each in (mean, *(arm.interval or ()))], kind)
    y_ticks = y.ticks(lambda mark: sections.score(mark, kind))

    def series(colour: int, arm: ArmSummary, mean: float, x: float, labelled: bool = False) -> Series:
        tip = f"{arm.name}: {sections.score(mean, kind)} ({sections.interval(arm.interval, kind)})"
        whisker = (y.at(arm.interval[0]), y.at(arm.interval[1])) if arm.interval else None
        return Series(arm.name, colour, [Point(x, y.at(mean), tip, whisker, sections.score(mean, kind) * labelled)])

    by_arm = [series(*each, x, labelled=True) for each, x in zip(scored, _slots(len(scored)), strict=True)]
    names = [(each.points[0].x, each.name) for each in by_arm]
    charts = [Chart(f"{name}, with 95% intervals", "", names, y_ticks, by_arm, legend=len(scored) > 4)]
    for title, measure, spell in _SPENDING:  # use the first measure that is known for every arm
        totals = [measure(arm.graded_usage) for _, arm, _ in scored]
        if None not in totals and any(totals):
            spent = [(total or 0) / arm.graded for total, (_, arm, _) in zip(totals, scored, strict=True)]
            x = Axis([0, max(spent) * 1.05])
            dots = [series(*each, x.at(amount)) for each, amount in zip(scored, spent, strict=True)]
            charts.append(Chart(f"{name} against {title.lower()}", f"{title} per trial", x.ticks(spell), y_ticks, dots))
            break
    return charts + _by_round(analysis)


def _by_round(analysis: Analysis) -> list[Chart]:
    lines = [
        (f"{arm.name}: {phase}", colour, style, [fmean(scores) for scores in history])
        for colour, arm in enumerate(analysis.arms)
        for style, (phase, history) in enumerate(arm.findings.rounds.items() if arm.findings else ())
        if len(history) > 1 and all(history)
    ]
    if not lines:
        return []
    kind = analysis.kind
    y = _score_axis([mean for *_, means in lines for mean in means], kind)
    slots = _slots(max(len(means) for *_, means in lines))
    series = []
    for name, colour, style, means in lines:
        points = [Point(x, y.at(mean), sections.score(mean, kind)) for x, mean in zip(slots, means, strict=False)]
        series.append(Series(name, colour, points, style))
    ticks = [(x, str(number)) for number, x in enumerate(slots, 1)][:: math.ceil(len(slots) / 12)]
    y_ticks = y.ticks(lambda mark: sections.score(mark, kind))
    return [Chart(f"{sections.mean_name(kind)} by round", "Round", ticks, y_ticks, series)]


def teams_by_cost(found: TeamAnalysis, analysis: Analysis) -> Chart | None:
    """Plot the listed teams' scores against their cost, or against their calls if the cost is unknown or zero."""
    if len(teams := team_table.listed(found)) < 2:
        return None
    kind, costs, means = analysis.kind, [team.cost_usd for team in teams], [team.mean for team in teams]
    priced = None not in costs and any(costs)
    spent = [(team.cost_usd or 0) if priced else team.calls for team in teams]
    x = Axis([0, max(spent) * 1.05])
    y = Axis(means, flipped=True) if len(set(means)) > 1 else _score_axis(means, kind)
    advised = None if analysis.record.rehearsal else found.advice.team
    points = [
        Point(x.at(amount), y.at(team.mean), f"{name}: {sections.score(team.mean, kind)}", label=one_line(name, 56))
        for team, amount, name in zip(teams, spent, map(team_table.name, teams), strict=True)
    ]
    groups: dict[tuple[int, str], list[Point]] = {}
    for team, point in zip(teams, _with_room_for_labels(points), strict=True):
        group = (2, "advised") if team == advised else (0 if team.method == "solo" else 1, team.method)
        groups.setdefault(group, []).append(point)
    series = [Series(name, colour, groups[colour, name], joined=False) for colour, name in sorted(groups)]
    measure = "Cost" if priced else "Calls"
    return Chart(
        f"Teams: {sections.mean_name(kind).lower()} against {measure.lower()}",
        f"{measure} per row",
        x.ticks(_dollars if priced else "{:g}".format),
        y.ticks(lambda mark: sections.score(mark, kind)),
        series,
    )


def _with_room_for_labels(points: Sequence[Point]) -> Iterator[Point]:
    """Put each label at the nearest place beside its dot where it covers no dot and no earlier label."""
    width, height = _TEAMS_PLOT
    centres = [(point.x * width / 100, point.y * height / 100) for point in points]
    taken = [(x - 6, x + 6, y) for x, y in centres]  # the left, the right and the middle of each dot and label
    for point, (x, y) in zip(points, centres, strict=True):
        length = _LETTER * len(point.label)
        places = [
            ((side * gap, down), (min(ends), max(ends), y + down))
            for down in sorted(range(-height, height, _LINE // 2), key=abs)
            for side in (1, -1)
            for gap in [24 if down else 10]
            for ends in [(x + side * gap, x + side * (gap + length))]
            if min(ends) >= 0 and max(ends) <= width and -_LINE < y + down < height + 1
        ]
        free = (
            (offset, box)
            for offset, box in places
            if not any(
                box[0] < right and left < box[1] and abs(middle - box[2]) < _LINE for left, right, middle in taken
            )
        )
        offset, box = next(free, (point.offset, (x, x, y)))
        taken.append(box)
        yield replace(point, offset=offset)


def _score_axis(values: Sequence[float], kind: ScoreKind | None) -> Axis:
    """Return an axis with the better scores at the top."""
    return Axis([*values, *{"boolean": [0], "rank": [1]}.get(kind or "", [])], flipped=kind != "rank")


def _slots(count: int) -> list[float]:
    return [round(100 * (index + 0.5) / count, 2) for index in range(count)]
