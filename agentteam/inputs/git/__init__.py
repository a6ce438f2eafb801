"""Git repositories: taking a snapshot, making copies for steps, and applying patches."""
