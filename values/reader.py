"""Rebuilds a value from the exact form.

The bytes may come from anyone. A class is made only if the annotation at its place names it or
one of its bases, and it is loaded already: a name in the bytes is compared, and never looked up.
"""

from collections.abc import Iterator, Sequence
from enum import Enum
from functools import lru_cache
from itertools import count, repeat
from typing import Any, Final, get_origin

from msgspec import convert

from unknot.values import format, hints, models, records, standard
from unknot.values.context import Place, Reading, Refs, Trim, Unfit, attempt, refusal
from unknot.values.detached import MISPLACED
from unknot.values.expected import ANYTHING, KEY, Apart, Entries, Expected, Row, Scalar
from unknot.values.families import cached_by_class, family_of, is_root
from unknot.values.format import ATOMS, LEAVES, MAX_DEPTH, TOO_DEEP, Document, full_name, short_name
from unknot.values.layouts import rows_of
from unknot.values.records import AppClass, Record, expect, part_of, record_of, records_in

_MALFORMED: Final = "its bytes are malformed"
_TEXT: Final = frozenset({str})

Unset = Sequence[str]
_Table = tuple[int, dict[str, list[Any]] | tuple[str, list[list[Any]]], list[list[str]]]
Match = tuple[type, Record | None, bool]
"""A class to make, its record if it has one, and whether it is the class that was sent."""
_NO_MATCH: Final[Match] = (object, None, False)


class Reader:
    """Reads one document, and remembers which class it has chosen at each place."""

    def __init__(self, document: Document, reading: Reading) -> None:
        self._document = document
        self._reading = reading
        self._matches: dict[tuple[Expected, int], Match] = {}
        self._records: dict[tuple[Expected, int], Record] = {}
        """The matches that are records of the class that was sent."""
        self._members: dict[tuple[Expected, int, object], Enum] = {}
        self._parts: dict[tuple[Expected, object], Expected] = {}

    def read(self, expected: Expected) -> Any:
        for place, loss, reason in self._document.withheld:
            self._reading.add(Trim(place[:300], loss, reason[:300]))
        return self.node(self._document.root, expected, None, 0)

    def node(self, node: Any, expected: Expected, at: Place, depth: int) -> Any:
        if type(node) is not list or len(node) < 2:
            if type(node) in LEAVES:
                return node
            raise Unfit(_MALFORMED, at)
        if depth > MAX_DEPTH:
            raise Unfit(TOO_DEEP)
        kind, content = node[0], node[1]
        if type(kind) is int:
            unset = node[2:] if len(node) > 2 else ()
            if unset and not _TEXT.issuperset(map(type, unset)):
                raise Unfit(_MALFORMED, at)
            if type(content) is dict and (record := self._records.get((expected, kind))):
                return record.build(content, at, self._reading, unset, self.node, depth + 1)
            if type(content) in (str, int) and (expected, kind, content) in self._members:
                return self._members[expected, kind, content]
            if 0 <= kind < len(self._document.classes):
                return self.instance(kind, content, unset, expected, at, depth)
        elif type(kind) is not str:
            pass
        elif type(content) is list and kind in standard.COLLECTION_BY_NAME:
            return self._collection(node, expected, at, depth)
        elif kind == "plain" and (not content or format.all_plain([content], depth)):
            return content
        elif (scalar := standard.SCALAR_BY_NAME.get(kind)) and ATOMS.issuperset(map(type, node)):
            try:
                return scalar.join(*node[1:])
            except standard.UnknownZone as error:
                self._reading.trim(at, "class", str(error))
                return error.fixed
            except Exception as error:
                raise Unfit(error, at) from None
        elif kind == "table" and len(node) == 4:
            return self._table(attempt(at, convert, node[1:], _Table), expected, at, depth)
        elif kind == "rows" and type(content) is list and format.are_rows(content, list):
            return list(map(tuple, content))
        elif kind == "log" and type(content) is list and format.all_plain(content, depth):
            return self.detached(content, expected, at)
        elif kind == "ref":
            return attempt(at, self._ref, expected, *node[1:])
        raise Unfit(_MALFORMED, at)

    def detached(self, handle: list[Any], expected: Expected, at: Place) -> Any:
        if not self._reading.detached:
            raise Unfit(MISPLACED, at)
        if not isinstance(expected, Apart):
            raise Unfit("it was stored as a Log, and its field is not one", at)
        return attempt(at, expected.kind.from_handle, handle)

    def _ref(self, expected: Expected, address: object, streams: Any) -> Any:
        is_listed = isinstance(streams, list) and _TEXT.issuperset(map(type, streams))
        if not (isinstance(address, str) and is_listed):
            raise ValueError(_MALFORMED)
        refs = self._reading.refs
        classes = (option.cls for option in expected.options if isinstance(option, AppClass))
        return refs.make(address, streams, next(filter(refs.is_actor_type, classes), None))

    def _collection(self, node: list[Any], expected: Expected, at: Place, depth: int) -> Any:
        collection, nodes = standard.COLLECTION_BY_NAME[node[0]], node[1]
        every_item, every_key, every_value = common_parts(expected)
        read, below = self.node, depth + 1
        items: Any
        if issubclass(collection.cls, dict):
            items = {}
            if len(nodes) % 2:
                raise Unfit(_MALFORMED, at)
            for key, item in zip(nodes[::2], nodes[1::2], strict=True):
                if type(key) not in ATOMS:
                    attempt(at, hash, key := read(key, every_key, at, below))
                part = every_value or self._part(expected, (key,))
                items[key] = read(item, part, (at, (key,)), below)
            if 2 * len(items) != len(nodes):
                raise Unfit("two of its keys became the same", at)
        else:
            items = nodes[:]
            for index, item in enumerate(nodes):
                if type(item) not in LEAVES:
                    part = every_item or self._part(expected, index)
                    items[index] = read(item, part, (at, index), below)
            if collection.cls in (set, frozenset) and dict in map(type, items):
                return items  # records that arrived as dicts, which no set can hold
        is_made = type(items) is collection.cls
        return items if is_made else attempt(at, collection.join, items, *node[2:])

    def _table(self, table: _Table, expected: Expected, at: Place, depth: int) -> Any:
        number, content, unsets = table
        columns = list(content.values()) if isinstance(content, dict) else content[1]
        unsets = unsets * len(columns[0]) if columns and len(unsets) == 1 else unsets
        if {*map(len, columns)} != {len(unsets)} or not unsets or depth >= MAX_DEPTH:
            raise Unfit(_MALFORMED, at)
        contents: Iterator[Any] = (
            rows_of(content)
            if isinstance(content, dict)
            else ([content[0], [*row]] for row in zip(*columns, strict=True))
        )
        first, every_item = next(contents), common_parts(expected)[0] or ANYTHING
        _, record, is_as_sent = self._match(number, first, every_item, (at, 0))
        if record and is_as_sent and not record.is_root:
            named = content if isinstance(content, dict) else record.by_name(columns)
            if type(named) is dict and named.keys() == record.fields.keys():
                return self._by_column(record, named, unsets, at, depth)
        rows = zip((first, *contents), unsets, strict=True)
        nodes = [[number, row, *unset] for row, unset in rows]
        return self._collection(["list", nodes], expected, at, depth)

    def _by_column(
        self, record: Record, named: dict[str, Any], unsets: list[Any], at: Place, depth: int
    ) -> list[Any]:
        """For a table with just the fields of `record`. Each is checked for all rows at once."""
        all_fit = not record.may_change
        for key, column in named.items():
            field = record.fields[key]
            if not LEAVES.issuperset(map(type, column)):
                for index, node in enumerate(column):
                    column[index] = self.node(node, field, ((at, index), key), depth + 2)
            all_fit = all_fit and field.all_fit(column)
        if not all_fit:
            places = zip(repeat(at), count())
            return [*map(record.build, rows_of(named), places, repeat(self._reading), unsets)]
        made: list[Any] = []
        try:
            made += record.layout.make_all(named, unsets)
        except Exception as error:
            raise refusal(error, (at, len(made))) from None
        return made

    def _part(self, expected: Expected, step: object) -> Expected:
        """Remembered, so that the items of one collection share their tree and their matches."""
        if (expected, step) not in self._parts:
            self._parts[expected, step] = part_of(expected, step)
        return self._parts[expected, step]

    def instance(
        self, number: int, content: Any, unset: Unset, expected: Expected, at: Place, depth: int
    ) -> Any:
        cls, record, is_as_sent = self._match(number, content, expected, at)
        if not is_as_sent:
            sent = short_name(self._document.classes[number][0])
            return self._substitute(sent, record, content, unset, expected, at, depth)
        if record is None:
            made = self._wrap(cls, content, at, depth)
            if type(content) in (str, int) and isinstance(made, Enum):
                self._members[expected, number, content] = made
            return made
        self._records[expected, number] = record
        return self._record(record, content, unset, at, depth)

    def _match(self, number: int, content: Any, expected: Expected, at: Place) -> Match:
        if (match := self._matches.get((expected, number))) is None:
            if not 0 <= number < len(self._document.classes):
                raise Unfit(_MALFORMED, at)
            lineage = self._document.classes[number]
            if (named := _named_in(expected).get(lineage[0])) is not None:
                match = named.cls, named.record, True
            else:
                match = attempt(at, _nearest, lineage, expected, content)
            if self._reading.refs.is_actor_type(match[0]):  # a peer may never make an actor
                raise Unfit(f"Expected a ref to a `{match[0].__name__}`, got a record", at)
            self._matches[expected, number] = match
        return match

    def _substitute(
        self,
        sent: str,
        base: Record | None,
        content: Any,
        unset: Unset,
        expected: Expected,
        at: Place,
        depth: int,
    ) -> Any:
        """For a class that cannot be made here: its base, a record like it, or plain data."""
        record = base or _stand_in(expected, content, at, self._reading.refs)
        if record is None:
            asked_for = (each.cls for each in expected.options if isinstance(each, Scalar))
            if type(content) in asked_for:  # such as a subclass of `str`, where `str` is annotated
                return content
            if type(content) is dict and (root := _bare_root(expected)):
                raise Unfit(f"`{root}` is too general to build a {sent}: name its class", at)
            reason = (
                f"the annotation does not allow {sent}, so it arrived as plain data: "
                f"annotate this place with {sent}, or with a union that has it"
            )
            self._reading.trim(at, "class", reason)
            if type(content) is dict:
                return self.fields(content, expected, at, depth)
            value = self.node(content, expected, at, depth + 1)
            if len(enums := _enums_with(value, expected)) > 1:
                raise Unfit(f"{sent} is not known here, and could be {' or '.join(enums)}", at)
            return value
        keys = record.layout.keys
        extra = [key for key in content if key not in keys] if type(content) is dict else []
        reason = f"{sent} is not known here, so it arrived as {record.name}"
        if base is not None and extra and record.layout.unknown != "keep":
            for key in extra:
                self._reading.trim((at, str(key)), "field", f"{reason}, without {key!r:.80}")
            content = {key: item for key, item in content.items() if key in keys}
        elif base is not None or not extra:
            self._reading.trim(at, "name" if base is None else "class", reason)
        return self._record(record, content, unset, at, depth)

    def fields(self, content: dict[Any, Any], expected: Expected, at: Place, depth: int) -> Any:
        """A record's content as a dict."""
        same = common_parts(expected)[2]
        return {
            key: self.node(item, same or self._part(expected, (key,)), (at, str(key)), depth + 1)
            for key, item in content.items()
        }

    def _record(self, record: Record, content: Any, unset: Unset, at: Place, depth: int) -> Any:
        if (
            record.layout.positional
            and type(content) is list
            and content[:1] in (["list"], ["tuple"])
        ):
            content = record.by_name(content[-1])
        if type(content) is dict:
            return record.build(content, at, self._reading, unset, self.node, depth + 1)
        inner = record.fields["root"] if record.is_root else ANYTHING
        return record.build(self.node(content, inner, at, depth + 1), at, self._reading, unset)

    def _wrap(self, cls: type, content: Any, at: Place, depth: int) -> Any:
        if issubclass(cls, Enum):
            return attempt(at, cls, self.node(content, ANYTHING, at, depth + 1))
        inner = _items_of(cls)
        value = self.node(content, inner, at, depth + 1)
        base: Any = next((base for base in standard.WRAPPABLE if issubclass(cls, base)), None)
        if base is not None and isinstance(value, base):
            value = inner.check(value, at, self._reading)
            made = attempt(at, cls, value)
            if base.__ne__(made, value) and value == value:  # NaN differs from itself
                raise Unfit(f"`{cls.__name__}(value)` changes the value: make it a dataclass", at)
            return made
        if models.has_own_schema(cls):
            return attempt(at, lambda: models.adapter_of(cls).validate_python(value))
        raise Unfit(f"a {cls.__name__} cannot be built: make it a dataclass, Struct or model", at)


@cached_by_class
def _items_of(cls: type) -> Expected:
    """What `class Steps(list[Step])` says of its content."""
    bases = getattr(cls, "__orig_bases__", ())
    wrapped = (base for base in bases if get_origin(base) in standard.WRAPPABLE)
    return next(map(expect, wrapped), ANYTHING)


@lru_cache(maxsize=4096)
def common_parts(expected: Expected) -> tuple[Expected | None, Expected, Expected | None]:
    """What it expects of every item, key and value. None where that varies, as in a `Row`."""
    key = part_of(expected, KEY)
    if any(isinstance(option, Row | AppClass) for option in expected.options):
        return None, key, None
    return part_of(expected, 0), key, part_of(expected, (None,))


@lru_cache(maxsize=4096)
def _named_in(expected: Expected) -> dict[str, AppClass]:
    """The annotation's classes, by full name. `Box[A] | Box[B]` counts as `Box[A | B]`."""
    options: dict[str, list[AppClass]] = {}
    for option in expected.options:
        if isinstance(option, AppClass):
            options.setdefault(option.full_name, []).append(option)
    return {
        name: AppClass(hints.either_of([option.annotation for option in alike]))
        for name, alike in options.items()
        if len({option.cls for option in alike}) == 1
    }


def _nearest(lineage: Sequence[str], expected: Expected, content: Any) -> Match:
    """The class that was sent, or else the nearest of its bases that the annotation allows."""
    named = [option for option in expected.options if isinstance(option, AppClass)]
    allowed = {cls: option for option in reversed(named) for cls in family_of(option.cls)}
    for name in lineage:
        # Programs that share no package, or that run a file as `__main__`, differ in the module.
        found = [cls for cls in allowed if full_name(cls) == name] or [
            cls
            for cls in allowed
            if short_name(full_name(cls)) == short_name(name)
            and (models.origin_of(cls) is cls or allowed[cls].cls is cls)
        ]
        made = {cls: record_of(cls, allowed[cls].annotation) for cls in found}
        if len(found) > 1:
            likely = records.likeliest(filter(None, made.values()), content)
            found = [cls for cls in found if made[cls] in likely] or found
            found = [cls for cls in found if allowed[cls].cls is cls] or found
        if len({full_name(cls) for cls in found}) > 1:
            raise ValueError(f"several classes here are named {short_name(name)}: rename one")
        if found:  # of classes with one full name, the last is the one that replaced the others
            same = short_name(name) == short_name(lineage[0]) and (
                name == lineage[0] or "[" in lineage[0]
            )
            return found[-1], made[found[-1]], same
    return _NO_MATCH


def _enums_with(value: object, expected: Expected) -> list[str]:
    """The names of the annotation's enums that have a member with this value."""
    classes = {each.cls: None for each in expected.options if isinstance(each, AppClass)}
    enums = (cls for cls in classes if issubclass(cls, Enum))
    return [cls.__name__ for cls in enums if any(each.value == value for each in cls)]


def _takes_dict(expected: Expected) -> bool:
    return any(each is ANYTHING or isinstance(each, Entries) for each in expected.options)


def _bare_root(expected: Expected) -> str | None:
    """The name of `BaseModel`, if that is the only option that would take a dict."""
    classes = (each.cls for each in expected.options if isinstance(each, AppClass))
    roots = (cls.__name__ for cls in classes if models.is_model(cls) and is_root(cls))
    return None if _takes_dict(expected) else next(roots, None)


def _stand_in(expected: Expected, content: Any, at: Place, refs: Refs) -> Record | None:
    """The record to make from the fields of a class that has no relative here."""
    named = [each for each in records_in(expected) if not refs.is_actor_type(each.layout.cls)]
    if type(content) is not dict or not named:
        return None
    if len(named) == 1 and not _takes_dict(expected):
        return named[0]
    likely = records.likeliest(named, content)
    if len(likely) > 1 and not _takes_dict(expected):
        raise records.ambiguous(likely, at)
    return likely[0] if len(likely) == 1 else None
