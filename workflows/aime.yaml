description: Competition mathematics, solved alone, by majority vote and by deliberation.

inputs:
  question: text

settings:
  solver: claude
  members: [claude, codex, gemini]
  rounds: 3
  system: |
    Every problem has one answer, a whole number from 0 to 999. Wherever you hand back the field `answer`, it is that
    number in digits and nothing else. Commit to one number even if you are unsure.

experiment:
  dataset:
    source: hf://datasets/MathArena/aime_2025/data/train-00000-of-00001.parquet
    example: aime-example.jsonl
    columns: {id: problem_idx, question: problem}
  arms:
    solo: {workflow: solo}
    majority: {workflow: majority}
    deliberation: {workflow: deliberate}
  score: {field: result.answer, equals: answer, as: number}
  also_score: [solve.answer, propose.answer, elect.answer]
  compare: [[deliberation, solo], [deliberation, majority], [majority, solo]]
