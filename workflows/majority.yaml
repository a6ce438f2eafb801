description: Members answer alone, and the most common answer wins. For questions with a short, exact answer.

inputs:
  question: text
  options: optional options
  attachments: optional folder

settings:
  members: [claude, codex, gemini]
  system: ""

phases:
  - name: solve
    ask: $members
    need: 1
    reads: [attachments]
    system: $system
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

  - name: elect
    tally: solve.answer
    rule: majority

result: elect
