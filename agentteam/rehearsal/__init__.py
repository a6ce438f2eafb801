"""A loopback stand-in for the vendors' APIs, so that real CLIs can run a workflow without an account."""

from agentteam.rehearsal.examples import example
from agentteam.rehearsal.exchange import Request, Response, Script
from agentteam.rehearsal.faults import Fault
from agentteam.rehearsal.redirect import redirect
from agentteam.rehearsal.server import StandIn

__all__ = ["Fault", "Request", "Response", "Script", "StandIn", "example", "redirect"]
