"""A loopback stand-in for the vendors' APIs, so that real CLIs can run a workflow without an account."""

from agentteam.rehearsal.script import Fault, Request, Response, Script, example
from agentteam.rehearsal.server import StandIn, redirect

__all__ = ["Fault", "Request", "Response", "Script", "StandIn", "example", "redirect"]
