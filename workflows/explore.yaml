description: Members explore a question alone, and a fresh solver weighs their analyses and answers.

inputs:
  question: text
  attachments: optional folder

settings:
  members: [claude, codex, gemini]
  personas: [plain, contrarian, professor]
  solver: claude
  system: ""
  tools: []  # [web] lets the agents search
  effort: null

phases:
  - name: explore
    ask: $members
    need: 1
    personas: $personas
    reads: [attachments]
    system: $system
    tools: $tools
    effort: $effort
    prompt: |
      Analyse this question. Any attachments in your inbox belong to it. Someone else gives the final answer, with your
      analysis to hand but no way to ask you anything.

      <question>
      $question
      </question>

      In analysis.md, give your reasoning in steps that a reader can check, the alternatives you ruled out, your best
      answer, and the step most likely to be wrong. Don't name yourself or your role. The field `answer` is your best
      answer alone, as short as it can be: a number, a name or one sentence.
    writes: [analysis.md]
    returns: {answer: text}

  - name: solve
    ask: $solver
    reads: [attachments, explore]
    system: $system
    tools: $tools
    effort: $effort
    prompt: |
      Answer this question. Any attachments in your inbox belong to it.

      <question>
      $question
      </question>

      Read the analyses in your inbox. They were written independently, and any or all of them may be wrong. Weigh their
      arguments, not their number or confidence. Where they differ, find the step at which they part, and settle it.

      Write answer.md for the person who asked, who has not seen the analyses. The fields:
      - `answer`: that answer alone, as short as it can be: a number, a name or one sentence.
      - `dissent`: which analyses disagree with you in substance, and their best reason. Name each by its letter in
        square brackets. Leave it empty if none does.
    writes: [answer.md]
    returns: {answer: text, dissent: text}

result: solve
