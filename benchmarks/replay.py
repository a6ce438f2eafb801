"""Replay recorded answers through `cascade` and `compare`, and check the table of teams against the real cascade.

    python benchmarks/replay.py FILE MODEL MODEL MODEL [MODEL]...

Each line of FILE is {"id": ..., "gold": "...", "answers": {"MODEL": "..." or null}}. The first two models are the
cascade's `first`, and the third is its `then`. No model is called: a command agent hands back each recorded answer.
The answers are normalised already, so they and the references are replayed as hashes, and null as a blank.
"""

import hashlib
import json
import sys
from pathlib import Path
from typing import Any

from harness import Home, scratch_home, shell_agent

# The question has a line `MODEL HASH` for each model.
AGENT = """
answer=$(sed -n "s|^$AGENTTEAM_MODEL ||p")
echo "Recorded: $answer" > answer.md
echo "{\\"answer\\": \\"$answer\\"}" > result.json
"""
CASCADE = """
inputs: {question: text}
experiment:
  arms: {cascade: {workflow: cascade}}
  score: {field: result.answer, equals: answer}
"""


def hashed(answer: str | None) -> str:
    return "" if answer is None else "h" + hashlib.sha256(answer.encode()).hexdigest()[:20]


def write_rows(source: Path, models: list[str], target: Path) -> int:
    rows = [json.loads(line) for line in source.read_text("utf-8").splitlines() if line.strip()]
    if unknown := set(models) - rows[0]["answers"].keys():
        sys.exit(f"{source} has no answers by {min(unknown)}. It has {', '.join(rows[0]['answers'])}.")
    with target.open("w") as file:
        for row in rows:
            question = "\n".join(f"{model} {hashed(row['answers'][model])}" for model in models)
            print(json.dumps({"id": row["id"], "question": question, "answer": hashed(row["gold"])}), file=file)
    return len(rows)


def report(home: Home, workflow: str, **teams: list[str]) -> dict[str, Any]:
    settings = [word for name, team in teams.items() for word in ("--set", f"{name}={','.join(team)}")]
    home.agentteam("run", workflow, "--dataset", "rows.jsonl", "--seed", 1, "--yes", *settings, tolerated=[1])
    home.agentteam("report", "--json")
    return json.loads((home.folder / "output.txt").read_text())


def main() -> None:
    if len(sys.argv) < 5:
        sys.exit(__doc__)
    models = sys.argv[2:]
    members = [f"recorded/{model}" for model in models]
    with scratch_home() as home:
        home.configure(recorded=shell_agent(AGENT))
        rows = write_rows(Path(sys.argv[1]), models, home.folder / "rows.jsonl")
        (home.folder / "scored.yaml").write_text(CASCADE)
        ran = report(home, "scored.yaml", first=members[:2], then=members[2:3])["arms"]["cascade"]
        compared = report(home, "compare", members=members)

    def line(mean: float, calls: float) -> str:
        return f"{round(mean * rows)} of {rows} at {calls:.2f} calls"

    print(f"cascade, run: {(outcome := line(ran['mean'], ran['calls'] / rows))}")
    for team in compared["teams"]:
        print(f"{team['method']} of {', '.join(team['members'])}, predicted: {line(team['mean'], team['calls'])}")
    print(f"advice: {json.dumps(compared['advice'])}")
    same = [line(team["mean"], team["calls"]) for team in compared["teams"] if team["members"] == members[:3]]
    if not same:
        print("The table puts a cascade's members best first. Name them in that order to check its prediction.")
    sys.exit(same not in ([], [outcome]))


if __name__ == "__main__":
    main()
