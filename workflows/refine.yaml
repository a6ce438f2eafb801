description: Each round, one agent looks at an image through one lens, and edits it or leaves it as it is.

inputs:
  image: image
  brief: optional text

settings:
  rounds: 3
  editors: [claude, codex, gemini]

phases:
  - repeat: $rounds
    phases:
      - name: improve
        ask: $editors
        personas: [information-architect, visual-designer, visual-communicator]
        take_turns: true
        edits: image
        tools: [image]
        prompt: |
          Review the image in your working directory through your lens, and improve it if you can. It may have been through
          other hands already. Open it and look at it closely before you decide anything.

          The brief from its owner, if there is one:
          <brief>
          $brief
          </brief>

          If no change would be a clear gain, leave the image as it is: every edit redraws all of it and can bring in new
          faults. Otherwise choose the few changes that matter most, and give them to edit-image in one instruction. The
          image model knows only the picture and your words, so say where each change goes, quote any new text exactly,
          and say that all else must stay as it is.

          Have the result written to a new file, and look at it: reread every word and number, since image models garble
          text. Copy it over the image only if it is better. If it is not, try another instruction or keep what you had.

          In notes.md, say in a few sentences what you found and what you changed, or why you changed nothing. If
          edit-image failed, say so. Claim no change that you have not seen in the image.
        writes: [notes.md]

result: image
