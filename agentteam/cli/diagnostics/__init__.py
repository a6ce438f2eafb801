"""What `agentteam doctor` finds out about this machine."""
