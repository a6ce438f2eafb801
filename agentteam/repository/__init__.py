"""`review` and `build` without a command line: from options to a request, and from a stored run to its result."""
