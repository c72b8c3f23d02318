"""Rebuilds many values that were written one by one, such as a log's entries, a field at a time.

It gives what `Reader` gives for each, but a refusal or a trim does not name its place.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import accumulate, chain, pairwise, repeat
from operator import itemgetter
from typing import Any, Final

from msgspec import Raw, Struct, msgpack

from unknot.values import format
from unknot.values.context import Reading
from unknot.values.expected import Expected
from unknot.values.format import LEAVES, MAX_DEPTH
from unknot.values.reader import Reader, common_parts
from unknot.values.records import Record

MIN_BATCH: Final = 4
"""Fewer nodes than this are quicker to read one by one."""
_CONTENT: Final = itemgetter(1)
_NONE: Final = {type(None)}


class _Opened(Struct, array_like=True, gc=False):
    """A `Document` of which only the root is read."""

    root: Any
    classes: Raw
    withheld: Raw


_open = msgpack.Decoder(_Opened).decode


def read_all(datas: Sequence[bytes], expected: Expected, reading: Reading) -> list[Any]:
    """The value in each of `datas`, which are in the exact form."""
    opened = [_open(data[2:]) for data in datas]

    def read_alike(indexes: list[int]) -> list[Any]:
        reader = _ColumnReader(format.open_document(datas[indexes[0]]), reading)
        first = reader.read(expected)  # which also takes note of what was withheld
        return [first, *reader.column([opened[index].root for index in indexes[1:]], expected, 0)]

    heads = (
        (data[1], bytes(each.classes), bytes(each.withheld))
        for data, each in zip(datas, opened, strict=True)
    )
    return _by_group(heads, read_alike)


def _by_group(keys: Iterable[Hashable], make: Callable[[list[int]], list[Any]]) -> list[Any]:
    """A value for each key. `make` is given the indexes of equal keys, and gives their values."""
    groups: defaultdict[Hashable, list[int]] = defaultdict(list)
    for index, key in enumerate(keys):
        groups[key].append(index)
    made: dict[int, Any] = {}
    for indexes in groups.values():
        made.update(zip(indexes, make(indexes), strict=True))
    return [*map(made.__getitem__, range(len(made)))]


class _ColumnReader(Reader):
    def column(self, nodes: list[Any], expected: Expected, depth: int) -> list[Any]:
        """As `node` for each."""
        if LEAVES.issuperset(map(type, nodes)):
            return nodes
        kinds = [each[0] if type(each) is list else None for each in nodes]
        if len(set(kinds)) > 1:
            return _by_group(kinds, lambda at: self.column([nodes[n] for n in at], expected, depth))
        kind = kinds[0]
        if len(nodes) >= MIN_BATCH and depth < MAX_DEPTH and kind is not None:
            contents = [*map(_CONTENT, nodes)]
            classes = set(map(type, contents))
            if kind == "plain" and format.all_plain(contents, depth):
                return contents
            if kind == "list" and classes == {list} and (item := common_parts(expected)[0]):
                items = self.column([*chain.from_iterable(contents)], item, depth + 1)
                ends = accumulate(map(len, contents), initial=0)
                return [items[start:stop] for start, stop in pairwise(ends)]
            if type(kind) is int and classes == {dict}:
                _, record, is_as_sent = self._match(kind, contents[0], expected, None)
                keys = tuple(record.fields) if record and is_as_sent and not record.is_root else ()
                if record and keys and {*map(tuple, contents)} == {keys}:
                    return self._records_of(record, contents, [each[2:] for each in nodes], depth)
        return [self.node(each, expected, None, depth) for each in nodes]

    def _records_of(
        self, record: Record, contents: list[dict[str, Any]], unsets: list[Any], depth: int
    ) -> list[Any]:
        """Each of `contents` has just the record's fields, in their order."""
        layout, named, all_fit = record.layout, {}, True
        columns = [*zip(*map(dict.values, contents), strict=True)]
        for (key, field), nodes in zip(record.fields.items(), columns, strict=True):
            column: Any = nodes
            if not (classes := set(map(type, nodes))) <= LEAVES:
                classes = set(map(type, column := self.column([*nodes], field, depth + 1)))
            if all_fit and not _all_stay(record, field, column, classes - field.exact):
                if layout.validates or float in field.exact:
                    all_fit = False  # the record does more than check this field
                elif classes != _NONE or field.check(None, None, self._reading) is not None:
                    column = [*map(field.check, column, repeat(None), repeat(self._reading))]
            named[key] = column
        if all_fit and not record.may_change:
            return [*layout.make_all(named, unsets)]
        for (key, column), nodes in zip(named.items(), columns, strict=True):
            for content, item in zip(contents, () if column is nodes else column, strict=False):
                content[key] = item
        if all_fit:
            return [*map(layout.make, contents, unsets)]
        return [*map(record.build, contents, repeat(None), repeat(self._reading), unsets)]


def _all_stay(record: Record, field: Expected, column: list[Any], inexact: set[type]) -> bool:
    """Whether it is quick to see that the record takes each of these values as it is."""
    if inexact == {int} and float in field.exact and not record.layout.validates:
        return True  # as in `seconds: float = 0`
    if inexact == {str} and field.texts.issuperset(each for each in column if type(each) is str):
        return True
    return not inexact or field.all_fit(column)
