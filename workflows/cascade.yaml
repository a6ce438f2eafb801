description: Two members answer alone, and the rest only if those two differ. A majority's answer for fewer calls.

inputs:
  question: text
  options: optional options
  attachments: optional folder

settings:
  first: [claude, codex]
  then: [gemini]
  system: ""
  tools: []  # [web] lets the agents search
  effort: null

phases:
  - name: first
    ask: $first
    need: 0
    reads: [attachments]
    system: $system
    tools: $tools
    effort: $effort
    prompt: &prompt |
      Answer this question. Any attachments in your inbox belong to it.

      <question>
      $question
      </question>
      $options
      In answer.md, work the question through and end with your answer. The field `answer` is that answer alone, as
      short as it can be: a number, a name or one sentence.
    writes: [answer.md]
    returns: {answer: text}

  - name: agree
    tally: first.answer
    rule: majority
    ties: first
    need: 0

  - name: then
    when: not agree.settled
    ask: $then
    need: 0
    reads: [attachments]
    system: $system
    tools: $tools
    effort: $effort
    prompt: *prompt
    writes: [answer.md]
    returns: {answer: text}

  - name: elect
    when: not agree.settled
    tally: [first.answer, then.answer]
    rule: majority
    ties: first

result: [elect, agree]
