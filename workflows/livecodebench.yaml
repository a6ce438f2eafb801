description: Programming problems, solved alone and by deliberation, and graded by hidden tests in a sandbox.

inputs:
  statement: text
  starter_code: optional text
  question: text  # `prepare` puts it together from the other two

settings:
  solver: claude
  members: [claude, codex, gemini]
  rounds: 3
  system: |
    The question is a programming problem. A solution is one Python 3 program that uses only the standard library. It
    must pass hidden tests, with 6 seconds for each, so mind the limits of the input. You can write and run code: try
    a program on the examples before you trust it.

    Wherever you write answer.md, end it with the whole program in one code block marked `python`. Only the last such
    block is run. The field `answer` names the algorithm in a few words.

experiment:
  dataset:
    source: hf://datasets/livecodebench/code_generation_lite/test5.jsonl
    sample: 50
    example: livecodebench-example.jsonl
    columns: {id: question_id, statement: question_content}
  prepare:
    - name: pose
      run: |
        {
          cat inbox/statement.txt
          if [ -s inbox/starter_code.txt ]; then
            printf '\n\nComplete this code. Keep its names, and return the result:\n\n'
            cat inbox/starter_code.txt
          else
            printf '\n\nRead the input from standard input, and write the answer to standard output.'
          fi
        } > question.txt
      reads: [statement, starter_code]
      writes: [question.txt]
  arms:
    solo: {workflow: solo}
    deliberation: {workflow: deliberate}
  judge:
    - name: execute  # removes the expected outputs before it starts the program
      run: python3 inbox/livecodebench-grader.py execute
      reads: [result, public_test_cases, private_test_cases, metadata, ./livecodebench-grader.py]
    - name: test  # in a sandbox that the program never enters
      run: python3 inbox/livecodebench-grader.py grade
      reads: [execute, public_test_cases, private_test_cases, metadata, ./livecodebench-grader.py]
      returns: {correct: boolean, reason: text}
      retries: 0
  score: test.correct  # not `passed`: a grader that can't read the tests leaves the trial ungraded, not wrong
  also_score: [propose.answer, elect.answer]
