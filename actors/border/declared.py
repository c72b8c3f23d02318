"""The exception classes that a federation names in `errors`, which cross as themselves.

Each side goes by its own list: attributes are sent only for a class that the callee lists, and an
instance is made only of one that the caller lists. No `__init__` runs, since its parameters need
not be the exception's `args`.
"""

import inspect
from collections.abc import Iterable
from contextlib import suppress
from enum import Enum
from types import MemberDescriptorType
from typing import Any, Final

import msgspec

from unknot.values import Codec, Unfit, family_of, find_class, lineage_of

_PLAIN: Final = Codec(Any)
_MAX_ATTRIBUTES: Final = 64


class _Description(msgspec.Struct):
    lineage: tuple[str, ...]
    args: bytes | None
    attributes: dict[str, bytes]


class DeclaredErrors:
    def __init__(self, classes: Iterable[type[Exception]] = ()) -> None:
        if isinstance(classes, type | str) or not isinstance(classes, Iterable):
            raise TypeError(f"errors takes a list of exception classes, not {classes!r}")
        self._classes = tuple(classes)
        for cls in self._classes:
            if not (isinstance(cls, type) and issubclass(cls, Exception)):
                raise TypeError(f"errors takes subclasses of Exception, not {cls!r}")
            if issubclass(cls, StopIteration | StopAsyncIteration | ExceptionGroup):
                raise ValueError(f"{cls.__name__} cannot be in errors: it has a meaning to asyncio")

    def includes(self, error: BaseException) -> bool:
        return any(
            isinstance(error, cls) and type(error) in family_of(cls) for cls in self._classes
        )

    def revive(self, data: bytes, message: str) -> Exception | None:
        """None if its class is not listed here, or cannot do with what was sent."""
        try:
            lineage = msgspec.msgpack.decode(data, type=_Description).lineage
        except Exception:  # a peer may send anything
            return None
        cls = find_class(lineage, self._classes)
        return None if cls is None else revive(data, message, cls)


def describe(error: BaseException, max_bytes: int) -> bytes:
    """Its class, and those of its arguments and attributes that are plain and fit."""

    def plain(value: object) -> bytes | None:
        nonlocal max_bytes
        with suppress(Unfit):
            if len(data := _PLAIN.encode(_bare(value))) <= max_bytes:
                max_bytes -= len(data)
                return data
        return None

    args, found = plain(tuple(map(_bare, error.args))), {}
    names = [name for name in (*vars(error), *_slots(type(error))) if _may_set(error, name)]
    for name in names[:_MAX_ATTRIBUTES]:
        if hasattr(error, name) and (data := plain(getattr(error, name))) is not None:
            found[name] = data
    return msgspec.msgpack.encode(_Description(lineage_of(type(error)), args, found))


def revive(data: bytes, message: str, cls: type) -> Exception | None:
    """An instance of `cls` from what `describe` gave. None if it cannot do with that."""
    with suppress(Exception):  # a user's `__new__` or `__str__` may raise anything
        sent = msgspec.msgpack.decode(data, type=_Description)
        args = (message,) if sent.args is None else _PLAIN.decode(sent.args)
        error: Exception = _allocate(cls)
        object.__setattr__(error, "args", args)
        for name, value in sent.attributes.items():
            # OSError's text tells an attribute that is None from one that was never set.
            value = _PLAIN.decode(value)
            if _may_set(error, name) and getattr(error, name, data) is not value:
                object.__setattr__(error, name, value)
        str(error)
        return error
    return None


def _bare(value: object) -> object:
    """A member of a `StrEnum` or `IntEnum`, such as an error's code, goes as its equal value."""
    return value.value if isinstance(value, Enum) and value == value.value else value


def _allocate(cls: Any) -> Any:
    builtin = OSError if issubclass(cls, OSError) else Exception
    try:
        return builtin.__new__(cls)
    except TypeError:  # it is laid out as another built-in exception
        return cls.__new__(cls)


def _slots(cls: type) -> list[str]:
    members = (item for base in cls.__mro__ for item in vars(base).items())
    return [name for name, member in members if isinstance(member, MemberDescriptorType)]


def _may_set(error: BaseException, name: str) -> bool:
    """A peer may give data, but may not replace a method or touch what Python keeps."""
    member = inspect.getattr_static(type(error), name, None)
    is_data = isinstance(member, MemberDescriptorType) or not hasattr(member, "__get__")
    return is_data and name.isidentifier() and not name.startswith("__")
