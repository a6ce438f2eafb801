"""Agents that speak the Agent Client Protocol: JSON-RPC on stdin and stdout."""
