"""An actor's handlers as the tools of an MCP server."""

from collections.abc import Sequence
from contextlib import aclosing
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin

import msgspec
from mcp.server import MCPServer
from mcp.server.mcpserver import Context
from mcp.types import CallToolResult, ContentBlock, InputRequiredResult, TextContent, Tool
from pydantic import TypeAdapter, ValidationError

from unknot.bridges.json_schemas import Json, Schema
from unknot.bridges.mcp.failures import ERROR_KEY
from unknot.bridges.outside.failures import details_of, explain
from unknot.bridges.outside.gateway import MAX_DOMAINS, Caller, Gateway, OutsideCall
from unknot.bridges.outside.skills import Skill

_Context = Context[Any, Any] | None
_BLOCK = TypeAdapter[ContentBlock](ContentBlock)


def server(
    ref: object, *, caller: Caller = "mcp", max_domains: int = MAX_DOMAINS, **settings: Any
) -> MCPServer:
    """An `MCPServer` whose tools are the actor's handlers. Run it on the federation's loop.

    Await its `run_stdio_async()`, or serve its `streamable_http_app()`. Arguments are checked as
    the SDK's own `add_tool` checks them, except that an unknown one is refused.

    Args:
        ref: The actor to serve. A ref typed with a `Protocol` serves only that protocol's handlers.
        caller: The domain that clients call as. Many processes may share it. It may instead be a
            function from the Starlette request to a domain's name, or to None to deny the call.
        max_domains: How many different names a `caller` function may give.
        **settings: Passed to `MCPServer`, such as `name`, `auth` and `token_verifier`.

    Raises:
        TypeError: `ref` is no typed ref, or has no handler whose values JSON can carry.
        ValueError: `caller` is no domain's name, or is the name of the actor's own domain.

    Example:
        await unknot.bridges.mcp.server(await shop.spawn(Till, "till")).run_stdio_async()
    """
    gateway = Gateway(ref, "server", caller, max_domains)
    # With a log level, the SDK would configure the whole program's logging.
    defaults = {"name": gateway.address, "instructions": gateway.description, "log_level": None}
    return _ActorServer(gateway, defaults | settings)


class _ActorServer(MCPServer):
    """A server of the gateway's skills. `add_tool` would not do, since it knows no Struct."""

    def __init__(self, gateway: Gateway, settings: dict[str, Any]) -> None:
        super().__init__(**settings)
        self._gateway = gateway

    async def list_tools(self) -> list[Tool]:
        return [*map(_tool, self._gateway.skills.values()), *await super().list_tools()]

    async def call_tool(
        self, name: str, arguments: dict[str, Any], context: _Context = None
    ) -> CallToolResult | InputRequiredResult:
        if any(tool.name == name for tool in await super().list_tools()):
            return await super().call_tool(name, arguments, context)
        try:
            call = self._read(name, arguments, context)
            skill = call.skill
            reply = await (
                self._collect(call, context) if skill.streams else self._gateway.call(call)
            )
        except Exception as error:
            text, meta = TextContent(text=explain(error)), {ERROR_KEY: details_of(error)}
            return CallToolResult(content=[text], is_error=True, _meta=meta)
        value = msgspec.json.decode(reply)
        if _returns_content(skill.reply_type):
            return CallToolResult(content=_as_content(value))
        return CallToolResult(
            content=[TextContent(text=_text(reply))],
            structured_content=value if _is_object(skill) else {"result": value},
        )

    def _read(self, name: str, arguments: dict[str, Any], context: _Context) -> OutsideCall:
        request = context.request_context.request if context else None
        meta = context.request_context.meta if context else None
        headers = [*(meta or {}).items(), *(request.headers.items() if request else ())]
        caller, skill = self._gateway.identify(request), self._gateway.skill(name)
        return OutsideCall(caller, headers, skill, skill.read(arguments))

    async def _collect(self, call: OutsideCall, context: _Context) -> bytes:
        """A stream's items as one list, since a tool has one result. Each is sent as progress."""
        items = []
        async with aclosing(self._gateway.stream(call)) as batches:
            async for batch, _ in batches:
                for item in batch:
                    items.append(item)
                    if context is not None:
                        await context.report_progress(len(items), message=_text(item))
        return b"[" + b",".join(items) + b"]"


def _tool(skill: Skill) -> Tool:
    structured = skill.output_schema if _is_object(skill) else _wrapped_schema(skill)
    return Tool(
        name=skill.name,
        description=skill.description,
        input_schema=skill.input_schema,
        output_schema=None if _returns_content(skill.reply_type) else structured,
    )


def _returns_content(annotation: Any) -> bool:
    """Whether it is one of MCP's content blocks, such as an image, or a list or union with one."""
    if get_origin(annotation) in (list, tuple, Sequence, Union, UnionType, Annotated):
        return any(map(_returns_content, get_args(annotation)))
    return isinstance(annotation, type) and issubclass(annotation, get_args(ContentBlock))


def _as_content(value: Json) -> list[ContentBlock]:
    if isinstance(value, list):
        return [block for each in value for block in _as_content(each)]
    try:
        return [] if value is None else [_BLOCK.validate_python(value)]
    except ValidationError:
        return [TextContent(text=_text(msgspec.json.encode(value)))]


def _is_object(skill: Skill) -> bool:
    """Whether the reply is an object, as a structured result must be before 2026-07-28."""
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
