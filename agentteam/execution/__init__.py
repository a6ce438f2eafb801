"""Carrying out one attempt at a step, in a sandbox on this machine or on a cluster."""
