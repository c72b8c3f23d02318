"""An actor's handlers as the tools of an MCP server."""

from contextlib import aclosing
from typing import Any

import msgspec

try:
    from mcp.server import MCPServer
    from mcp.server.mcpserver import Context
    from mcp.types import CallToolResult, InputRequiredResult, TextContent, Tool
except ImportError as error:
    raise ImportError(
        'unknot.bridges.mcp needs the `mcp` extra: run pip install ".[mcp]" in a clone of unknot'
    ) from error

from unknot.bridges.outside.entrance import MAX_DOMAINS, Caller, Entrance, explain
from unknot.bridges.outside.shapes import Schema
from unknot.bridges.outside.skills import Arguments, Skill

__all__ = ["server"]


def server(
    ref: object, *, caller: Caller = "mcp", max_domains: int = MAX_DOMAINS, **settings: Any
) -> MCPServer:
    """An `MCPServer` whose tools are the actor's handlers. Run it on the federation's loop.

    Clients call as the domain named `caller`, which is started on first use. It may be a function
    from the HTTP request to a name, or to None for a caller to turn away; it may give up to
    `max_domains` names. `settings`, such as `auth` and `token_verifier`, go to `MCPServer`.
    """
    entrance = Entrance(ref, "server", caller, max_domains)
    # With a log level, the SDK would configure the whole program's logging.
    defaults = {"name": entrance.address, "instructions": entrance.description, "log_level": None}
    return _ActorServer(entrance, defaults | settings)


class _ActorServer(MCPServer):
    """`add_tool` would check arguments with pydantic alone, which knows no msgspec Struct."""

    def __init__(self, entrance: Entrance, settings: dict[str, Any]) -> None:
        super().__init__(**settings)
        self._entrance = entrance

    async def list_tools(self) -> list[Tool]:
        return [*map(_tool, self._entrance.skills.values()), *await super().list_tools()]

    async def call_tool(
        self, name: str, arguments: dict[str, Any], context: Context[Any, Any] | None = None
    ) -> CallToolResult | InputRequiredResult:
        if any(tool.name == name for tool in await super().list_tools()):
            return await super().call_tool(name, arguments, context)
        try:
            caller = self._entrance.identify(context.request_context.request if context else None)
            skill = self._entrance.skill(name)
            if skill.streams:
                reply = await self._collect(caller, skill, skill.read(arguments), context)
            else:
                reply = await self._entrance.call(caller, skill, skill.read(arguments))
        except Exception as error:
            return CallToolResult(content=[TextContent(text=explain(error))], is_error=True)
        value = msgspec.json.decode(reply)
        return CallToolResult(
            content=[TextContent(text=_text(reply))],
            structured_content=value if _is_object(skill) else {"result": value},
        )

    async def _collect(
        self, caller: str, skill: Skill, arguments: Arguments, context: Context[Any, Any] | None
    ) -> bytes:
        """A tool has one result, so a stream's is its list. Each item is also sent as progress."""
        items = []
        async with aclosing(self._entrance.stream(caller, skill, arguments)) as batches:
            async for batch in batches:
                for item in batch:
                    items.append(item)
                    if context is not None:
                        await context.report_progress(len(items), message=_text(item))
        return b"[" + b",".join(items) + b"]"


def _tool(skill: Skill) -> Tool:
    return Tool(
        name=skill.name,
        description=skill.description,
        input_schema=skill.input_schema,
        output_schema=skill.output_schema if _is_object(skill) else _wrapped_schema(skill),
    )


def _is_object(skill: Skill) -> bool:
    """Before 2026-07-28 a structured result must be an object. Others go under `result`."""
    return not skill.streams and skill.output_schema.get("type") == "object"


def _wrapped_schema(skill: Skill) -> Schema:
    inner = dict(skill.output_schema)
    definitions = {"$defs": inner.pop("$defs")} if "$defs" in inner else {}
    result = {"type": "array", "items": inner} if skill.streams else inner
    return {
        "type": "object",
        "properties": {"result": result},
        "required": ["result"],
    } | definitions


def _text(data: bytes) -> str:
    return msgspec.json.decode(data, type=str) if data.startswith(b'"') else data.decode()
