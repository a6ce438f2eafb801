"""A server that reads a tool's arguments as models write them, and says plainly what is wrong with them."""

from typing import Any

from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import CallToolResult, InputRequiredResult
from pydantic import ValidationError

from agentteam.core.errors import did_you_mean
from agentteam.core.text import one_line

_MOST_FAULTS = 5


class CarefulServer(MCPServer[Any]):
    async def call_tool(
        self, name: str, arguments: dict[str, Any], context: Context[Any, Any] | None = None
    ) -> CallToolResult | InputRequiredResult:
        """The library would drop an unknown argument, and a misspelt `paths` would pay for a review of everything."""
        for tool in (each for each in await self.list_tools() if each.name == name):
            known = tool.input_schema["properties"]
            for unknown in arguments.keys() - known:
                raise ToolError(f"`{name}` has no argument '{one_line(unknown, 40)}'. {did_you_mean(unknown, known)}")
        try:
            return await super().call_tool(name, _without_empty(arguments), context)
        except ToolError as error:
            if type(error) is not ToolError or not isinstance(error.__cause__, ValidationError):
                raise
            faults = (f"`{it['loc'][0]}`: {it['msg']}." for it in error.__cause__.errors()[:_MOST_FAULTS])
            raise ToolError(" ".join(faults).replace("Value error, ", "")) from None


def _without_empty(arguments: dict[str, Any]) -> dict[str, Any]:
    """Some models fill in every argument, with an empty value for those that they don't mean."""
    kept = {}
    for name, value in arguments.items():
        given = [each for each in value if not _is_empty(each)] if isinstance(value, list) else value
        if not _is_empty(given):
            kept[name] = given
    return kept


def _is_empty(value: Any) -> bool:
    return value is None or value == [] or (isinstance(value, str) and not value.strip())
