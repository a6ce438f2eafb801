description: Each member answers your questions alone. The report says which agent or team to use.

inputs:
  question: text
  options: optional options

settings:
  members: [claude, codex, gemini]
  as: auto  # or text, number, choice or math: how an answer is matched with the column `answer`
  numbered_from: null  # 0 or 1, if that column holds the number of the right option

experiment:
  dataset:
    example: compare-example.jsonl  # give your own with --dataset
    columns: {options: choices}  # either name will do
  arms:
    majority: {workflow: majority}
  score: {field: result.answer, equals: answer, as: $as, numbered_from: $numbered_from}
  also_score: [solve.answer]
