"""Exceptions as they cross a border: a name, a message and plain data, never a traceback."""

import builtins
from contextlib import suppress
from typing import Any

import msgspec

from unknot.transport import errors
from unknot.transport.errors import RemoteError, UnknotError
from unknot.transport.workload import ErrorInfo

_MAX_TEXT = 16_384
_MAX_GROUP_WIDTH = 8
_MAX_GROUP_DEPTH = 3

_OURS: dict[str, type[UnknotError]] = {
    name: cls
    for name, cls in vars(errors).items()
    if isinstance(cls, type) and issubclass(cls, UnknotError)
}
_FIELD_TYPES: dict[str, Any] = {
    "started": bool | None,
    "cycle": tuple[str, ...],
    "retryable": bool,
    "type_name": str,
}
_BUILT_IN: dict[str, type[Exception]] = {
    name: cls
    for name, cls in vars(builtins).items()
    # A future refuses StopIteration, and StopAsyncIteration would end the reader's loop.
    if isinstance(cls, type) and issubclass(cls, Exception) and not name.startswith("Stop")
}


def describe(error: BaseException, depth: int = 0) -> ErrorInfo:
    cls = type(error)
    if isinstance(error, UnknotError):
        name = next(base.__name__ for base in cls.__mro__ if _OURS.get(base.__name__) is base)
        fields = {key: value for key, value in vars(error).items() if key in _FIELD_TYPES}
        return ErrorInfo("unknot", name, text_of(error), fields)
    if isinstance(error, ExceptionGroup) and depth < _MAX_GROUP_DEPTH:
        members = tuple(describe(each, depth + 1) for each in error.exceptions[:_MAX_GROUP_WIDTH])
        return ErrorInfo("group", cls.__name__, text_of(error.message), children=members)
    if _BUILT_IN.get(cls.__name__) is cls:
        return ErrorInfo("builtin", cls.__name__, text_of(error), {"args": _plain_args(error)})
    return ErrorInfo("other", cls.__name__, text_of(error))


def revive(info: ErrorInfo, label: str, depth: int = 0) -> Exception:
    """Only our own errors and Python's built-in ones are ever constructed."""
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
                info.message, [revive(each, label, depth + 1) for each in members]
            )
    return RemoteError(f"{label} raised {info.type_name}: {info.message}", type_name=info.type_name)


def _plain_args(error: BaseException) -> list[Any]:
    args = list(error.args)
    if isinstance(error, OSError) and error.filename is not None:
        args.append(error.filename)
    if all(isinstance(arg, str | bytes | int | float | None) for arg in args):
        with suppress(OverflowError, UnicodeError):
            if len(msgspec.msgpack.encode(args)) <= _MAX_TEXT:
                return args
    return [text_of(error)]


def text_of(thing: object) -> str:
    try:
        text = str(thing)
    except Exception:
        text = f"<unprintable {type(thing).__name__}>"
    return text[:_MAX_TEXT].encode(errors="replace").decode()
