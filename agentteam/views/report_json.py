"""`report --json`: the arms and comparisons of every run's document, with the rest of the report's figures."""

from statistics import fmean
from typing import Any

from agentteam.experiments.analysis import ArmSummary, analyse, to_json
from agentteam.experiments.comparison import verdict
from agentteam.experiments.team_scores import analyse_teams
from agentteam.store.reader import RunReader
from agentteam.store.totals import Usage
from agentteam.views import sections, team_table, unreadable


def document(run: RunReader) -> dict[str, Any]:
    analysis = analyse(run)
    record, basics = analysis.record, to_json(analysis)
    comparisons = [
        basic
        | {
            "rows": each.rows,
            "corrected_p": each.corrected_p,
            "rows_for_power": each.rows_for_power,
            "verdict": verdict(each, analysis.kind, unfailed) if analysis.kind and not record.rehearsal else None,
        }
        for basic, each, unfailed in zip(
            basics["comparisons"], analysis.comparisons, analysis.comparisons_without_failed, strict=True
        )
    ]
    return {
        "run": record.id,
        "status": record.status,
        "seed": record.seed,
        "rehearsal": record.rehearsal,
        "cost_usd": record.cost_usd,
        "arms": {arm.name: basics["arms"][arm.name] | _arm(arm) for arm in analysis.arms if analysis.is_experiment},
        "comparisons": comparisons,
        **team_table.to_json(analyse_teams(run), rehearsal=record.rehearsal),
        "unreadable": unreadable.find(run),
        "judges": _usage(analysis.overhead.get("judge", Usage())),
        "warnings": sections.warnings(analysis, run.workflow),
    }


def _arm(arm: ArmSummary) -> dict[str, Any]:
    rounds = arm.findings.rounds if arm.findings else {}
    return {
        "failed": arm.failed,
        "refused": arm.refused,
        "ungraded": arm.ungraded,
        "mean_without_failed": arm.mean_without_failed,
        **_usage(arm.usage),
        "calibration_error": arm.calibration_error,
        "by_round": {phase: [fmean(each) if each else None for each in history] for phase, history in rounds.items()},
    }


def _usage(usage: Usage) -> dict[str, Any]:
    return {
        "calls": usage.calls,
        "cost_usd": usage.cost_usd,
        "tokens": usage.tokens,
        "seconds": round(usage.seconds, 3),
    }
