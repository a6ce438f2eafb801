"""Start, resume and load a run. Every front end gets a `RunHandle` from `startup`, and works with that."""
