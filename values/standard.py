"""The standard library's types that msgpack lacks. They may be built under any annotation."""

import ipaddress
import re
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from datetime import date, datetime, time, timedelta, timezone, tzinfo
from decimal import Decimal
from functools import partial
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, Final, NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo

from msgspec import Raw, msgpack

_ZONE_KEY: Final = re.compile(r"[\w+-]{1,40}(/[\w+-]{1,40}){0,3}", re.ASCII)
_FACTORIES: Final = {cls.__name__: cls for cls in (list, dict, set, int, float, str, bool, Counter)}


WRAPPABLE: Final = (str, int, float, bytes, list, tuple, set, frozenset, dict)
"""The built-in classes whose subclasses are rebuilt from one value, as in `Name("ann")`."""


class UnknownZone(Exception):
    """This host lacks a time's zone. `fixed` is the same time with only its offset."""

    def __init__(self, key: str, fixed: datetime | time) -> None:
        super().__init__(f"the time zone {key[:80]!r} is unknown here, so only its offset is kept")
        self.fixed = fixed


def zone_key(zone: tzinfo | None) -> str | None:
    return zone.key if isinstance(zone, ZoneInfo) else getattr(zone, "zone", None)  # as in pytz


def loses_zone(value: datetime | time) -> bool:
    """Whether its zone has rules, such as summer time, and no name to send them by."""
    zone = value.tzinfo
    return zone is not None and zone_key(zone) is None and zone.utcoffset(None) is None


def _split_time(value: datetime | time) -> list[Any]:
    zone, label = value.tzinfo, None
    if isinstance(zone, timezone) and value.tzname() != str(timezone(zone.utcoffset(None))):
        label = value.tzname()
    text = (datetime if isinstance(value, datetime) else time).isoformat(value)  # type: ignore[arg-type]
    return [text, value.fold, zone_key(zone), label]


def _join_time(cls: Any, text: str, fold: int, key: str | None, label: str | None) -> Any:
    fixed = cls.fromisoformat(text)
    if fold:
        fixed = fixed.replace(fold=fold)
    if key is None:
        return fixed if label is None else fixed.replace(tzinfo=timezone(fixed.utcoffset(), label))
    try:
        zone = ZoneInfo(key if _ZONE_KEY.fullmatch(key) else "")
    except (KeyError, ValueError, OSError):
        raise UnknownZone(key, fixed) from None
    zoned = fixed.replace(tzinfo=zone)
    # If the two hosts' rules for the zone differ, the instant counts and not the clock's face.
    return (
        zoned if cls is time or zoned.utcoffset() == fixed.utcoffset() else fixed.astimezone(zone)
    )


class ScalarForm(NamedTuple):
    """How a scalar is split into plain data, and joined again."""

    name: str
    cls: type
    split: Callable[[Any], list[Any]]
    join: Callable[..., Any]


def _from_one(name: str, cls: type, part: type = str) -> ScalarForm:
    def join(content: object) -> object:
        if type(content) is not part:  # `bytearray(10**12)` must not be tried
            raise ValueError(f"a {name} must be given as {part.__name__}")
        return cls(content)

    return ScalarForm(name, cls, lambda value: [part(value)], join)


SCALARS: Final = (
    ScalarForm("datetime", datetime, _split_time, partial(_join_time, datetime)),
    ScalarForm("time", time, _split_time, partial(_join_time, time)),
    ScalarForm("date", date, lambda day: [date.isoformat(day)], date.fromisoformat),
    ScalarForm("timedelta", timedelta, lambda t: [t.days, t.seconds, t.microseconds], timedelta),
    ScalarForm("complex", complex, lambda number: [number.real, number.imag], complex),
    ScalarForm("ext", msgpack.Ext, lambda ext: [ext.code, bytes(ext.data)], msgpack.Ext),
    _from_one("decimal", Decimal),
    _from_one("uuid", UUID),
    _from_one("bytearray", bytearray, bytes),
    _from_one("memoryview", memoryview, bytes),
    _from_one("raw", Raw, bytes),
    _from_one("path", type(Path())),
    _from_one("posix path", PurePosixPath),
    _from_one("windows path", PureWindowsPath),
    _from_one("ipv4", ipaddress.IPv4Address),
    _from_one("ipv6", ipaddress.IPv6Address),
    _from_one("ipv4 network", ipaddress.IPv4Network),
    _from_one("ipv6 network", ipaddress.IPv6Network),
    _from_one("ipv4 interface", ipaddress.IPv4Interface),
    _from_one("ipv6 interface", ipaddress.IPv6Interface),
)
SCALAR_BY_CLASS: Final = {scalar.cls: scalar for scalar in SCALARS}
LARGE_INT: Final = ScalarForm(
    "int",
    int,
    lambda number: [number.to_bytes(number.bit_length() // 8 + 1, signed=True)],
    lambda content: int.from_bytes(content, signed=True),
)
SCALAR_BY_NAME: Final = {scalar.name: scalar for scalar in (*SCALARS, LARGE_INT)}


class Collection(NamedTuple):
    """How a collection is made again from its items."""

    name: str
    cls: type
    join: Callable[..., Any]
    """Takes a list of items, or for a mapping a dict, and then the options."""
    options: Callable[[Any], list[Any]] | None = None


def _factory_name(value: defaultdict[Any, Any]) -> list[str | None]:
    return [next((n for n, cls in _FACTORIES.items() if cls is value.default_factory), None)]


def loses_factory(value: defaultdict[Any, Any]) -> bool:
    return value.default_factory is not None and _factory_name(value) == [None]


COLLECTIONS: Final = (
    Collection("list", list, list),
    Collection("tuple", tuple, tuple),
    Collection("set", set, set),
    Collection("frozenset", frozenset, frozenset),
    Collection("deque", deque, deque, lambda value: [value.maxlen]),
    Collection("dict", dict, dict),
    Collection("ordered dict", OrderedDict, OrderedDict),
    Collection("counter", Counter, Counter),
    Collection(
        "default dict",
        defaultdict,
        lambda items, factory: defaultdict(_FACTORIES.get(factory), items),
        _factory_name,
    ),
)
COLLECTION_BY_CLASS: Final = {collection.cls: collection for collection in COLLECTIONS}
COLLECTION_BY_NAME: Final = {collection.name: collection for collection in COLLECTIONS}
