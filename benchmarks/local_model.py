"""Run GSM8K rows through four methods on a real model, and count the replies that couldn't be used.

    python benchmarks/local_model.py ROWS.jsonl --model smollm2 --keep RESULTS

Rows have `question` and `answer`, as in GSM8K's test.jsonl; the published figures used a file of its first 100.
The run is kept in RESULTS, apart from your own runs and configuration: AGENTTEAM_HOME=RESULTS agentteam show

It takes about ten minutes on two threads. First, with `ollama serve` running under OLLAMA_CONTEXT_LENGTH=8192:

hf download HuggingFaceTB/SmolLM2-360M-Instruct --local-dir weights \\
  --include '*.json' --include model.safetensors
cat > Modelfile <<'END'
FROM ./weights
TEMPLATE \"""{{ range .Messages }}<|im_start|>{{ .Role }}
{{ .Content }}<|im_end|>
{{ end }}<|im_start|>assistant
\"""
PARAMETER stop <|im_end|>
PARAMETER num_predict 600
END
ollama create smollm2 --quantize q8_0
"""

import argparse
import os
from collections import Counter, defaultdict
from pathlib import Path

import yaml

import agentteam
from agentteam.store import Store


def experiment(member: str, team: int, rounds: int) -> dict[str, object]:
    members = [f"{member}:{team}"]
    arms = {
        "solo": {"workflow": "solo", "solver": f"{member}:1"},
        "majority": {"workflow": "majority", "members": [f"{member}:3"]},
        "consortium": {"workflow": "consortium", "members": members, "arbiter": f"{member}:1", "rounds": rounds},
        "deliberate": {"workflow": "deliberate", "members": members, "rounds": rounds},
    }
    score = {"field": "result.answer", "equals": "answer", "as": "number"}
    return {"inputs": {"question": "text"}, "experiment": {"arms": arms, "score": score}}


def report(run: agentteam.Run) -> None:
    arm_of = {step.id: trial.arm for trial in run.trials for step in trial.steps}
    replies: defaultdict[str, Counter[str | None]] = defaultdict(Counter)
    with Store() as store:
        for _, attempt in store.find(run.run).attempts_after(0):
            replies[arm_of[attempt.step]][attempt.failure and attempt.failure.message] += 1
    print("| Method | Right | Failed trials | No consensus | Unusable replies |\n|---|---|---|---|---|")
    for arm, outcomes in replies.items():
        trials = [trial for trial in run.trials if trial.arm == arm]
        right, ends = sum(trial.score is True for trial in trials), Counter(trial.status for trial in trials)
        unusable = outcomes.total() - outcomes[None]
        share = f"{unusable} of {outcomes.total()} ({unusable / outcomes.total():.0%})"
        print(f"| {arm} | {right} of {len(trials)} | {ends['failed']} | {ends['unmet']} | {share} |")
    print(f"\nThe run is {run.status}. {run.reason or ''}\nWhy replies were unusable:")
    for message, count in sum(replies.values(), Counter[str | None]()).most_common():
        if message:
            print(f"{count:5}  {message}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", type=Path)
    parser.add_argument("--model", required=True)
    parser.add_argument("--keep", type=Path, required=True)
    parser.add_argument("--url", default="http://127.0.0.1:11434/v1")
    parser.add_argument("--temperature", type=float, default=0.2)
    for name, default in (("sample", 10), ("team", 2), ("rounds", 2), ("seed", 1)):
        parser.add_argument(f"--{name}", type=int, default=default)
    given = parser.parse_args()

    given.keep.mkdir(parents=True, exist_ok=True)
    config, workflow = given.keep / "local-model-config.yaml", given.keep / "local-model.yaml"
    agent = {"base_url": given.url, "temperature": given.temperature}
    config.write_text(yaml.safe_dump({"agents": {"ollama": agent}}))
    workflow.write_text(yaml.safe_dump(experiment(f"ollama/{given.model}", given.team, given.rounds), sort_keys=False))
    os.environ.update(AGENTTEAM_HOME=str(given.keep), AGENTTEAM_CONFIG=str(config))
    report(agentteam.run(workflow, dataset=given.rows, sample=given.sample, seed=given.seed, jobs=1))


if __name__ == "__main__":
    main()
