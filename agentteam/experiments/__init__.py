"""Rows times arms make trials: datasets, scoring and statistics."""
