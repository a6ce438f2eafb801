"""Step records for a tally, made from a table of credits."""

from agentteam.language.phases.tally import TallyPhase, VotingRound, count
from agentteam.store.records import StepRecord


def step(phase, seat, number=1, **more):
    where = {"row": "1", "arm": "default", "repetition": 1, "member": 0, "subject": "", "sequence": 0}
    usual = {"id": f"{phase}-{seat}-{number}", "stage": "solve", "verb": "ask", "status": "ok", "attempts": 1}
    return StepRecord(**where | usual | {"phase": phase, "round": number, "seat": seat} | more)


def poll(answers, credits=None, number=1, absent=0):
    """`answers` maps seats to answers; `credits` maps voters to what they give each seat."""
    candidates = tuple(
        step("propose", seat, number, fields={"answer": answer}, files={"answer.md": f"Because {answer}."})
        for seat, answer in answers.items()
    )
    if credits is None:
        return VotingRound(candidates, candidates, absent, number=number)
    voters = []
    for voter, given in credits.items():
        labels = dict(zip("ABCDEFGHIJKLMNOPQRSTUVWXYZ", reversed(candidates), strict=False))
        votes = {
            label: {"credits": given[each.seat], "comment": f"Worth {given[each.seat]}."}
            for label, each in labels.items()
            if each.seat in given
        }
        inbox = {f"propose/{label}": each.id for label, each in labels.items()}
        voters.append(step("review", voter, number, fields={"votes": votes}, inbox=inbox))
    return VotingRound(candidates, tuple(voters), absent, number=number)


def tally(*polls, rule="quadratic", **keys):
    """Count the rounds one after another, and return the last count. A file's path is its text."""
    written = {"tally": "review.votes", "same": "propose.answer"} if polls[0].by_ballot else {"tally": "propose.answer"}
    phase = TallyPhase.model_validate({"name": "elect", "rule": rule, **written, **keys})
    rounds = []
    for each in polls:
        counted = count(phase, [*rounds, each], str, [candidate.id for candidate in reversed(each.candidates)])
        rounds.append(VotingRound(each.candidates, each.voters, each.absent, counted.winner))
    return counted
