"""One attempt at one step: stage files, launch, watch, collect, check."""
