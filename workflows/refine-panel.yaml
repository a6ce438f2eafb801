description: Each round, all editors make a candidate of an image, and a refiner keeps the best or merges them.

inputs:
  image: image
  brief: optional text

settings:
  rounds: 3
  editors: [claude, codex, gemini]
  refiner: claude

phases:
  - repeat: $rounds
    phases:
      - name: propose
        ask: $editors
        personas: [information-architect, visual-designer, visual-communicator]
        need: 1
        in: image
        tools: [image]
        prompt: |
          Review the image in your working directory through your lens, and make a better version of it as candidate.png.
          It will be compared with other candidates and with the image as it is. Open it and look at it closely first.

          The brief from its owner, if there is one:
          <brief>
          $brief
          </brief>

          Choose the few changes that matter most, and give them to edit-image in one instruction. The image model knows
          only the picture and your words, so say where each change goes, quote any new text exactly, and say that all
          else must stay as it is. Look at the result and reread every word and number, since image models garble text.
          If you can't improve on the image, copy it to candidate.png.

          In notes.md, say in a few sentences what you changed, or why you changed nothing. If edit-image failed, say so.
          Claim no change that you have not seen in the candidate, and don't name yourself.
        writes: [candidate.png, notes.md]

      - name: choose
        ask: $refiner
        reads: [propose]
        edits: image
        tools: [image]
        prompt: |
          The image in your working directory is the current version. Your inbox holds candidates to replace it, in random
          order, each with its maker's notes. Open them all. Trust what you see, not what the notes claim.

          The brief from the image's owner, if there is one:
          <brief>
          $brief
          </brief>

          Compare them on accuracy first, reading every word and number, then on how clearly they get the point across,
          then on design. Do one of three things:
          - Keep the best: copy that candidate over the current image.
          - Merge: run edit-image on the strongest version, and describe in words what to bring in from the others, since
            the image model sees only that one picture. Have the result written to a new file, check it, and copy it over
            the current image only if it beats every candidate.
          - Keep the current image, if no candidate is a clear gain.

          In notes.md, say in a few sentences which you did, and why.
        writes: [notes.md]

result: image
