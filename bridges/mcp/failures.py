"""A foreign MCP server's failures as our errors.

MCP has no field that says whether a tool ran. A server may refuse arguments with a tool error, and
a tool may pass on a protocol error after doing its work. So `started` is False or True only where
the server's words are known, or where its own list of tools agrees with its answer.
"""

import re
from typing import Any, Final

from jsonschema.validators import validator_for  # type: ignore[import-untyped]
from mcp import types
from mcp.shared.exceptions import MCPError, RequestTimeoutError, SessionNotFoundError
from msgspec import Struct
from referencing import Registry

from unknot.bridges.json_schemas import Json
from unknot.bridges.outside.exchanges import Exchange
from unknot.bridges.outside.failures import error_from, remote_error
from unknot.core.errors import (
    DeadlineExceeded,
    DomainUnreachable,
    InvalidCall,
    UnknotError,
    first_leaf,
)
from unknot.core.log import text_of

ERROR_KEY: Final = "unknot/error"
"""Where a failed result's `_meta` holds the error's name and fields, if unknot is the server."""

_REFUSAL_CODES: Final = (types.INVALID_PARAMS, types.METHOD_NOT_FOUND)
_REFUSAL_WORDS: Final = (
    # The Python SDK's.
    r"Unknown tool: {tool}\Z",
    r"Error executing tool {tool}: \d+ validation errors? for \w+Arguments\n",
    # The TypeScript SDK's.
    r"MCP error -32602: Tool {tool} (not found|disabled)\Z",
    r"MCP error -32602: Input validation error: Invalid arguments for tool {tool}: ",
)
_NO_SESSION: Final = re.compile(r"session|not initialized|returned an error response", re.I)
"""The last is the SDK's stand-in for a body that is not JSON-RPC."""


class ToolCall(Struct, frozen=True):
    """A call of a foreign tool, and the tool as its server lists it, if it does."""

    tool: str
    arguments: Json
    listed: types.Tool | None

    def is_refused_by(self, text: str) -> bool:
        name = re.escape(self.tool)
        return any(re.match(words.format(tool=name), text) for words in _REFUSAL_WORDS)

    def fits(self) -> bool | None:
        """Whether the server lists the tool, with a schema that takes the arguments."""
        if self.listed is None:
            return False
        schema = self.listed.input_schema
        try:
            # With an empty registry, no reference is fetched.
            validator = validator_for(schema)(schema, registry=Registry[Any]())
            return bool(validator.is_valid(self.arguments))
        except Exception:  # the schema is not valid
            return None


def tool_error(
    result: types.CallToolResult, text: str, call: ToolCall, exchange: Exchange
) -> UnknotError:
    """Our error for a result that is marked as one."""
    label = exchange.label
    if (error := error_from((result.meta or {}).get(ERROR_KEY), text, label)) is not None:
        return error
    if not exchange.started and call.is_refused_by(text):
        return _refusal(label, text, started=False)
    return remote_error(label, "ToolError", text, exchange.started or call.fits() or None)


def protocol_error(
    error: BaseException, exchange: Exchange, call: ToolCall | None = None
) -> UnknotError:
    """Our error for one that the SDK raised."""
    error = first_leaf(error)
    if isinstance(error, UnknotError):
        return error
    label, started = exchange.label, exchange.started
    if isinstance(error, SessionNotFoundError):
        return DomainUnreachable(f"{label} has ended the session", started=started)
    # "Not Found" is the SDK's stand-in for a bare status 404.
    if isinstance(error, MCPError) and error.code in _REFUSAL_CODES and str(error) != "Not Found":
        never_ran = call is None or call.is_refused_by(str(error)) or call.fits() is False
        return _refusal(label, error, started or (False if never_ran else None))
    if (failure := exchange.failure()) is not None:
        return failure
    if isinstance(error, RequestTimeoutError | TimeoutError):
        return DeadlineExceeded(f"{label} gave no answer in time", started=started)
    if isinstance(error, OSError) or getattr(error, "code", None) == types.CONNECTION_CLOSED:
        return DomainUnreachable(f"{label} cannot be reached: {text_of(error)}", started=started)
    return remote_error(label, type(error).__name__, text_of(error), started)


def may_mean_no_session(error: Exception, exchange: Exchange) -> bool:
    """Whether a status 400 may mean an unknown session. Some servers send it in place of 404."""
    is_refusal = not isinstance(error, MCPError) or error.code in _REFUSAL_CODES
    return exchange.status == 400 and not is_refusal and bool(_NO_SESSION.search(str(error)))


def _refusal(label: str, reason: object, started: bool | None) -> UnknotError:
    return InvalidCall(f"{label} refused the call: {text_of(reason)}", started=started)
