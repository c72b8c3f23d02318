"""The bytes of a value. This format is stored and sent, so a change needs a new version.

Plain data (None, bool, int, float, str, bytes, and lists and dicts of them) is bare msgpack.
Anything else is in the exact form: `MARK`, a version, and a `Document` in msgpack. Its nodes are:

    a scalar of plain data          itself
    ["plain", data]                 a list or dict that holds only plain data
    ["rows", data]                  a list of tuples that hold only scalars of plain data
    [collection, nodes, *options]   see `standard.COLLECTIONS`; a mapping lists key, value, key, ...
    [scalar, *parts]                see `standard.SCALARS`
    ["int", bytes]                  an integer past 64 bits, signed and big-endian
    ["ref", address, streams]       a ref to an actor
    ["log", handle]                 a `Detached` collection, as a field of the root record
    [number, content, *unset]       an instance of `Document.classes[number]`. Its content is a map
                                    from fields to nodes, or one node. `unset` names the fields that
                                    a pydantic model was not given, or that msgspec would omit.

Version 2 adds two nodes. A document that has neither is still written as version 1.

    a datetime in UTC               msgpack's timestamp
    ["table", number, content, unsets]
                                    a list of instances of one class. Where one's content has a
                                    node, this has a list of them. `unsets` has a list of names for
                                    each instance, or one for all
"""

import gc
from datetime import datetime
from typing import Annotated, Any, Final

from msgspec import Meta, Struct, msgpack

from unknot.values.context import Trim, Unfit

MAX_DEPTH: Final = 100
MAX_CLASSES: Final = 1024
MAX_LINEAGE: Final = 32
MAX_NOTES: Final = 64

MARK: Final = b"\xc1"
"""The one byte that msgpack never uses."""
PREFIXES: Final = (MARK + b"\x01", MARK + b"\x02")

TOO_DEEP: Final = f"it is nested more than {MAX_DEPTH} levels deep, or contains itself: flatten it"

ATOMS: Final = frozenset({type(None), bool, int, float, str, bytes})
PLAIN: Final = ATOMS | {list, dict}
LEAVES: Final = ATOMS | {datetime}
"""The classes of the nodes that stand for themselves."""

Lineage = Annotated[tuple[str, ...], Meta(min_length=1, max_length=MAX_LINEAGE)]
"""A class and then its bases, each as `module:qualified name`."""


class Document(Struct, array_like=True):
    """A value in the exact form: its root node, the classes in it, and what was left out."""

    root: Any
    classes: Annotated[list[Lineage], Meta(max_length=MAX_CLASSES)]
    withheld: Annotated[list[Trim], Meta(max_length=MAX_NOTES)] = []


pack: Final = msgpack.Encoder().encode
PACK_ERRORS: Final = (TypeError, ValueError, OverflowError)
_decode = msgpack.Decoder(Document).decode


def is_exact(data: bytes) -> bool:
    return data[:1] == MARK


def open_document(data: bytes) -> Document:
    if not data.startswith(PREFIXES):
        raise Unfit("it is in a format of a later release: upgrade unknot")
    return _decode(data[2:])


inside: Final = gc.get_referents
"""All that some lists, tuples and dicts hold, at the speed of C. It may omit keys that are text."""


def all_plain(level: list[Any], depth: int) -> bool:
    """Whether these values are plain data. They lie `depth` levels down, and hold no loop."""
    while not (classes := set(map(type, level))) <= ATOMS:
        if not classes <= PLAIN:
            return False
        level, depth = inside(*level), depth + 1
        if level and depth > MAX_DEPTH:
            raise Unfit(TOO_DEEP)
    return True


def pack_if_plain(value: Any, depth: int = 0) -> bytes | None:
    """`value` is a list or a dict."""
    level = inside(value)
    if not (classes := set(map(type, level))) <= PLAIN:
        return None
    try:
        data = pack(value)  # before looking deeper, since this notices a value that contains itself
    except PACK_ERRORS:
        return None
    return data if classes <= ATOMS or all_plain(inside(*level), depth + 2) else None


def are_rows(items: list[Any], cls: type) -> bool:
    return {cls}.issuperset(map(type, items)) and ATOMS.issuperset(map(type, inside(*items)))


def check_depth(value: object) -> None:
    """`value` must hold no instance of a class written in Python, which refers to its class."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        if not (level := inside(*level)):
            return
    raise Unfit(TOO_DEEP)


def full_name(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def short_name(name: str) -> str:
    """`shop.orders:Page[shop.Item]` gives `Page`."""
    return name.partition(":")[2].partition("[")[0].rpartition(".")[2][:80]
