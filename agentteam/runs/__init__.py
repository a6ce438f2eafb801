"""Start, resume and load a run."""
