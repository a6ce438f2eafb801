description: Members answer, and an arbiter's synthesis goes back to them until the arbiter is confident.

inputs:
  question: text
  attachments: optional folder

settings:
  members: [claude, codex, gemini]
  personas: []
  arbiter: claude
  threshold: 0.8
  min_rounds: 1
  rounds: 3
  system: ""
  tools: []  # [web] lets the agents search
  effort: null

phases:
  - repeat: {min: $min_rounds, max: $rounds}
    until: arbitrate.confidence >= $threshold
    phases:
      - name: respond
        ask: $members
        need: 1
        personas: $personas
        reads: [attachments, arbitrate]
        system: $system
        tools: $tools
        effort: $effort
        prompt: |
          Answer this question. Any attachments in your inbox belong to it.

          <question>
          $question
          </question>

          If your inbox holds an arbiter's verdict on earlier answers, close the gaps it names and weigh its dissent.
          It may be wrong: follow it only as far as its reasons convince you.

          In answer.md, work the question through and end with your answer. Don't name yourself. The fields:
          - `answer`: that answer alone, as short as it can be: a number, a name or one sentence.
          - `confidence`: the probability, from 0 to 1, that it is right.
        writes: [answer.md]
        returns: {answer: text, confidence: fraction}

      - name: arbitrate
        ask: $arbiter
        reads: [attachments, respond]
        system: $system
        tools: $tools
        effort: $effort
        prompt: |
          You are the arbiter of several independent responses to this question. Any attachments in your inbox belong
          to it.

          <question>
          $question
          </question>

          Check the responses in your inbox. Weigh their arguments, not their number or confidence: a lone dissenter
          may be right.

          In answer.md, write the best answer that you can build from them, for the person who asked and has not seen
          them. In the fields, name a response by its letter in square brackets:
          - `answer`: your answer alone, as short as it can be: a number, a name or one sentence.
          - `analysis`: what each response gets right and wrong.
          - `dissent`: which responses disagree with you in substance, and their best reason. Empty if none does.
          - `gaps`: what another round should check or add, one point per line. Empty if nothing.
          - `confidence`: the probability, from 0 to 1, that your answer is right and complete. Keep it low while an
            objection stands unanswered.
        writes: [answer.md]
        returns: {answer: text, analysis: text, dissent: text, gaps: text, confidence: fraction}

result: arbitrate
