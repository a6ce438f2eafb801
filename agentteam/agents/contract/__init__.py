"""What a step must hand back: how it is put to the agent, and how the answer is read."""
