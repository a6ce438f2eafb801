"""Decides what runs next: trials, phases, retries and budgets. It knows no vendor, persona or method by name."""
