"""Agents of kind `api`: one call to an OpenAI-compatible endpoint, with no tools and no process."""

from agentteam.agents.api.agent import answer, is_free, ready

__all__ = ["answer", "is_free", "ready"]
