"""Exceptions as they cross a border: a name, a message and plain data, never a traceback."""

import builtins
from contextlib import suppress
from typing import Any, Literal

import msgspec

from unknot.actors.border.declared import DeclaredErrors
from unknot.actors.border.declared import describe as describe_declared
from unknot.core import errors
from unknot.core.errors import ActorNotFound, CallDenied, InvalidCall, RemoteError, UnknotError
from unknot.core.log import MAX_ERROR_TEXT, text_of
from unknot.core.terms import Counter
from unknot.transport.workload import ErrorInfo

_MAX_MEMBER_TEXT = 2048  # so that the widest and deepest group fits in a message
_MAX_GROUP_WIDTH = 8
_MAX_GROUP_DEPTH = 3
_MAX_FIELD_BYTES = 1024**2
_NONE_DECLARED = DeclaredErrors()
_MISTAKES = (ActorNotFound, CallDenied, InvalidCall, RemoteError)
"""Our other errors, such as a missed deadline, befall correct code too."""

_OURS: dict[str, type[UnknotError]] = {
    name: cls
    for name, cls in vars(errors).items()
    if isinstance(cls, type) and issubclass(cls, UnknotError)
}
_FIELD_TYPES: dict[str, Any] = {
    "started": bool | None,
    "arose": Literal["call", "handler", "state", "operator"],
    "cycle": tuple[str, ...],
    "retryable": bool,
    "type_name": str,
    "required": float,
    "certified": float,
    "retry_after": float,
    "limit": int | float | None,
    "remaining": int | float | None,
    "counters": tuple[Counter, ...],
}
_BUILT_IN: dict[str, type[Exception]] = {
    name: cls
    for name, cls in vars(builtins).items()
    # A future refuses StopIteration, and StopAsyncIteration would end the reader's loop.
    if isinstance(cls, type) and issubclass(cls, Exception) and not name.startswith("Stop")
}


def is_unexpected(error: BaseException, declared: DeclaredErrors) -> bool:
    """Whether a handler raised it, and somebody will want to know at which line."""
    if isinstance(error, ExceptionGroup):
        return error.subgroup(lambda each: _is_unexpected_leaf(each, declared)) is not None
    return _is_unexpected_leaf(error, declared)


def _is_unexpected_leaf(error: BaseException, declared: DeclaredErrors) -> bool:
    if isinstance(error, ExceptionGroup) or declared.includes(error):
        return False
    if type(error) in _OURS.values():
        return isinstance(error, _MISTAKES) and error.started is True
    return True


def note_origin(error: Exception, label: str, call_id: str, declared: DeclaredErrors) -> None:
    """Tell the caller where to look. Our own refusals and expiries say that themselves."""
    note = f"raised by {label} in call {call_id}"
    if is_unexpected(error, declared):
        error.add_note(f"{note}; its domain's log may have more")
    elif declared.includes(error):
        vars(error)["__notes__"] = [note]  # a frozen dataclass would refuse `add_note`


def describe(
    error: BaseException, depth: int = 0, declared: DeclaredErrors = _NONE_DECLARED
) -> ErrorInfo:
    info = _describe(error, depth, declared)
    if declared.includes(error):  # beside the rest, which is all that other callers can use
        room = _MAX_MEMBER_TEXT if depth else _MAX_FIELD_BYTES
        info.fields["declared"] = describe_declared(error, room)
    return info


def _describe(error: BaseException, depth: int, declared: DeclaredErrors) -> ErrorInfo:
    cls = type(error)
    limit = _MAX_MEMBER_TEXT if depth else MAX_ERROR_TEXT
    text = text_of(error)[:limit]
    if isinstance(error, UnknotError):
        name = next(base.__name__ for base in cls.__mro__ if _OURS.get(base.__name__) is base)
        fields = {
            key: value
            for key, value in vars(error).items()
            if key in _FIELD_TYPES and _fits(value, limit if depth else _MAX_FIELD_BYTES)
        }
        return ErrorInfo("unknot", name, text, fields)
    if isinstance(error, ExceptionGroup) and depth < _MAX_GROUP_DEPTH:
        members = tuple(
            describe(each, depth + 1, declared) for each in error.exceptions[:_MAX_GROUP_WIDTH]
        )
        return ErrorInfo("group", cls.__name__, text_of(error.message)[:limit], children=members)
    if _BUILT_IN.get(cls.__name__) is cls:
        return ErrorInfo("builtin", cls.__name__, text, {"args": _plain_args(error, limit)})
    return ErrorInfo("other", cls.__name__, text)


def revive(
    info: ErrorInfo, label: str, depth: int = 0, declared: DeclaredErrors = _NONE_DECLARED
) -> Exception:
    """Only declared errors, our own and Python's built-in ones are ever constructed."""
    description = info.fields.get("declared")
    if (
        isinstance(description, bytes)
        and (own := declared.revive(description, info.message)) is not None
    ):
        return own
    with suppress(KeyError, TypeError, ValueError, msgspec.ValidationError):
        if info.family == "unknot":
            error = _OURS[info.type_name](info.message)
            for key in vars(error).keys() & info.fields.keys():
                setattr(error, key, msgspec.convert(info.fields[key], _FIELD_TYPES[key]))
            return error
        if info.family == "builtin":
            return _BUILT_IN[info.type_name](*info.fields["args"])
        if info.family == "group" and depth < _MAX_GROUP_DEPTH:
            members = info.children[:_MAX_GROUP_WIDTH]
            return ExceptionGroup(
                info.message, [revive(each, label, depth + 1, declared) for each in members]
            )
    return RemoteError(f"{label} raised {info.type_name}: {info.message}", type_name=info.type_name)


def _plain_args(error: BaseException, limit: int) -> list[Any]:
    args = list(error.args)
    if isinstance(error, OSError) and error.filename is not None:
        args.append(error.filename)
    plain = all(isinstance(arg, str | bytes | int | float | None) for arg in args)
    return args if plain and _fits(args, limit) else [text_of(error)[:limit]]


def _fits(value: object, limit: int) -> bool:
    try:
        return len(msgspec.msgpack.encode(value)) <= limit
    except (TypeError, OverflowError, UnicodeError, RecursionError):
        return False
