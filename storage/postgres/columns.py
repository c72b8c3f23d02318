"""Rows to and from the columns of the tables in schema.py."""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import astuple

from unknot.storage.rows import Change, Entry, Lease, Receipt, Row, ScheduledCall, State

TABLE_OF: dict[type[Row], str] = {
    Lease: "leases",
    State: "states",
    Entry: "entries",
    Receipt: "receipts",
    ScheduledCall: "calls",
}
_TEXT_AS_BYTES: dict[type[Row], tuple[int, ...]] = {
    Receipt: (Receipt.__struct_fields__.index("key"),),
    ScheduledCall: tuple(map(ScheduledCall.__struct_fields__.index, ("name", "error"))),
}


def encode_text(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def to_columns(row: Row) -> Sequence[Any]:
    columns = list(astuple(row))
    for index in _TEXT_AS_BYTES.get(type(row), ()):
        if columns[index] is not None:
            columns[index] = encode_text(columns[index])
    return tuple(columns)


def from_columns(kind: Any, record: Any) -> Any:
    """`kind` is a class of rows. Columns past its fields are the store's own, and are left out."""
    columns = list(record)[: len(kind.__struct_fields__)]
    for index in _TEXT_AS_BYTES.get(kind, ()):
        if columns[index] is not None:
            columns[index] = columns[index].decode(errors="surrogatepass")
    return kind(*columns)


def commit_arguments(changes: Sequence[Change]) -> tuple[list[Any], ...]:
    """The arrays that the function `unknot.commit` takes, in its order."""
    checked = [change for change in changes if change.revision is not None]
    names = [(change.address, name) for change in changes for name in change.unschedule]
    updated = {change.update.id: change.update for change in changes if change.update}
    drops = [(change.address, *drop) for change in changes for drop in change.drops]
    entries = {each[:3]: each for change in changes for each in map(astuple, change.entries)}
    return (
        [change.address for change in checked],
        [change.revision for change in checked],
        [change.address for change in changes if change.forget],
        [astuple(change.state) for change in changes if change.state],
        [to_columns(receipt) for change in changes for receipt in change.receipts],
        [address for address, _ in names],
        [encode_text(name) for _, name in names],
        [to_columns(call) for change in changes for call in change.schedule],
        [to_columns(call) for call in updated.values()],
        [change.finish for change in changes if change.finish is not None],
        *([drop[part] for drop in drops] for part in range(3)),
        list(entries.values()),
    )
