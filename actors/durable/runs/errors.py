"""An exception as it is stored, so that a replay raises the same class.

Only a class that is already loaded is made, and no `__init__` runs.
"""

from collections.abc import Iterator
from typing import Final

from msgspec import Struct, msgpack

from unknot.actors.border import declared, failures
from unknot.core.errors import UnknotError
from unknot.core.log import text_of
from unknot.transport.workload import ErrorInfo
from unknot.values import lineage_of

_MAX_BYTES: Final = 1024**2
_MAX_MEMBERS: Final = 64
_MAX_DEPTH: Final = 3


class _Stored(Struct, array_like=True):
    name: str
    """The module and name of its class."""
    text: str
    description: bytes
    members: list["_Stored"] = []


def write_error(error: Exception) -> bytes:
    return msgpack.encode(_describe(error, _MAX_BYTES, 0))


def read_error(data: bytes) -> Exception:
    """Raises `ValueError` if its class has gone."""
    return _revive(msgpack.decode(data, type=_Stored))


def _describe(error: Exception, room: int, depth: int) -> _Stored:
    name = lineage_of(type(error))[0]
    if isinstance(error, ExceptionGroup) and depth < _MAX_DEPTH:
        members = error.exceptions[:_MAX_MEMBERS]
        described = [_describe(each, room // len(members), depth + 1) for each in members]
        return _Stored(name, text_of(error.message), b"", described)
    if type(error).__module__ == UnknotError.__module__:
        info = failures.describe(error)
        return _Stored("", info.message, msgpack.encode([info.type_name, info.fields]))
    return _Stored(name, text_of(error), declared.describe(error, room))


def _revive(stored: _Stored) -> Exception:
    if not stored.name:
        name, fields = msgpack.decode(stored.description)
        return failures.revive(ErrorInfo("unknot", name, stored.text, fields), "a step")
    namesakes = [cls for cls in _loaded(Exception) if _is_named(cls, stored.name)]
    if not namesakes:
        raise ValueError(f"no loaded class is named {stored.name}")
    # A module's own name is the best match, and of equal ones the newest.
    cls = max(reversed(namesakes), key=lambda each: lineage_of(each)[0] == stored.name)
    if stored.members and issubclass(cls, ExceptionGroup):
        return ExceptionGroup.__new__(cls, stored.text, [_revive(each) for each in stored.members])
    if (make := getattr(cls, "from_exception_data", None)) is not None:
        return make(stored.text, [])  # type: ignore[no-any-return]  # pydantic's has no other way
    bases = (base for base in cls.__mro__ if issubclass(base, Exception))
    made = (declared.revive(stored.description, stored.text, base) for base in bases)
    return next((error for error in made if error is not None), Exception(stored.text))


def _is_named(cls: type, name: str) -> bool:
    """The class may have moved to another module."""
    return cls.__qualname__ == name.partition(":")[2]


def _loaded(cls: type[Exception]) -> Iterator[type[Exception]]:
    yield cls
    for subclass in type.__subclasses__(cls):
        yield from _loaded(subclass)
