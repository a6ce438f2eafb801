"""Real CLIs that count, one number to a request, so that a test can tell what was repeated and what it cost."""

from agentteam.agents import CLIS
from agentteam.rehearsal import Script
from tests.support.clis import KINDS
from tests.support.tools import require

COUNT = "count.txt"
FLOW = f"""
settings: {{team: [claude, codex, gemini]}}
phases: [{{name: work, ask: $team, prompt: Count., writes: [{COUNT}]}}]
result: work
"""
# The mock server's 600 fresh, 400 cached and 50 output tokens, at the default models' list prices.
REQUEST_USD = {"anthropic": 0.00348, "openai": 0.00696, "google": 0.00188}


def counting(turns):
    return Script([f"echo {turn} >> {COUNT}" for turn in range(turns)], meet_contract=False)


def point(project, url):
    for kind in KINDS:
        require(kind)
        project.agent(kind, base_url=url + CLIS[kind].base_path)


def turn_of(request):
    """How many numbers the request's conversation has had counted."""
    return next(turn for turn in range(10_000) if f"echo {turn} >> {COUNT}" not in request.text)


def spent(requests):
    return sum(REQUEST_USD[request.vendor] for request in requests)
