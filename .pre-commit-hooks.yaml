- id: agentteam-review
  name: agentteam review
  description: A team of agents reviews what is staged.
  entry: agentteam review --staged --allow-empty
  language: system # the agentteam on your PATH, whose version wrote your stored runs
  pass_filenames: false
  always_run: true # a commit that only deletes files is a change too
  verbose: true # findings below --fail-on are shown as well
  stages: [pre-commit]
