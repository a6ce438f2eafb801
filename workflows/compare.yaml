description: Each member answers your questions alone. The report says which agent or team to use.

inputs:
  question: text
  options: optional options

settings:
  members: [claude, codex, gemini]
  as: text  # or number, choice or math: how an answer is matched with the column `answer`

experiment:
  dataset:
    example: compare-example.jsonl  # give your own with --dataset
  arms:
    majority: {workflow: majority}
  score: {field: result.answer, equals: answer, as: $as}
  also_score: [solve.answer]
