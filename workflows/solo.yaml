description: One agent answers alone. The baseline that a team has to beat.

inputs:
  question: text
  options: optional options
  attachments: optional folder

settings:
  solver: claude
  system: ""
  tools: []  # [web] lets the agents search
  effort: null

phases:
  - name: solve
    ask: $solver
    reads: [attachments]
    system: $system
    tools: $tools
    effort: $effort
    prompt: |
      Answer this question. Any attachments in your inbox belong to it.

      <question>
      $question
      </question>
      $options
      In answer.md, work the question through and end with your answer. The field `answer` is that answer alone, as
      short as it can be: a number, a name or one sentence.
    writes: [answer.md]
    returns: {answer: text}

result: solve
