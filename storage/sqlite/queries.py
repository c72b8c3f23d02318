"""The SQL of each operation. These functions block, so they run on a connection's thread."""

import heapq
import json
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from itertools import islice, starmap
from operator import attrgetter
from sqlite3 import Connection
from typing import Any, TypeVar

from msgspec.structs import astuple, replace

from unknot.core.address import domain_of, parse
from unknot.core.errors import StoreError
from unknot.storage.rows import (
    PAGE_BYTES,
    PAGE_ROWS,
    RUNS,
    Backlog,
    Change,
    Entry,
    Lease,
    Receipt,
    Room,
    Row,
    ScheduledCall,
    State,
    Table,
    size_of,
)
from unknot.storage.store import Conflict, LeaseLost, may_reshare

R = TypeVar("R", bound=Row)

_RECEIPT = ", ".join(Receipt.__struct_fields__)
_CALL_FIELDS = ", ".join(ScheduledCall.__struct_fields__)
_CALL = ", ".join(f"calls.{field}" for field in ScheduledCall.__struct_fields__)
_UPDATE_CALL = "UPDATE calls SET {} WHERE id = ?".format(
    ", ".join(f"{field} = ?" for field in ScheduledCall.__struct_fields__[1:])
)
_IS_IN = "(? IS NULL OR partition_of({}) IN (SELECT value FROM json_each(?)))"
_DUE = f"""SELECT {_CALL} FROM queues CROSS JOIN calls ON id = head
    WHERE queues.domain = ? AND queues.destination = ? AND head_send_at <= ?
    AND {_IS_IN.format("queues.sender")}
    AND queues.sender || char(10) || queues.target NOT IN (SELECT value FROM json_each(?))
    ORDER BY head_send_at LIMIT ?"""
_NEXT_DUE = f"""SELECT head_send_at FROM queues
    WHERE domain = ? AND destination = ? AND head_send_at > ? AND {_IS_IN.format("sender")}
    ORDER BY head_send_at LIMIT 1"""
_NO_PAYLOAD = _CALL_FIELDS.replace("payload", "x''")
_CALLS_OF = " UNION ALL ".join(
    f"""SELECT * FROM (SELECT {_NO_PAYLOAD} FROM calls
    WHERE dead = {dead} AND sender = :sender AND target != '{RUNS}'
    ORDER BY send_at, id LIMIT :limit)"""
    for dead in (0, 1)
)
_DEAD_LETTERS = f"""SELECT * FROM (
    SELECT * FROM (SELECT {_NO_PAYLOAD} FROM calls INDEXED BY runs_to_resume
        WHERE domain = :domain AND target = '{RUNS}' AND (dead = 1 OR send_at > 1e308) AND dead
        ORDER BY sender LIMIT :limit) UNION ALL
    SELECT * FROM (SELECT {_NO_PAYLOAD} FROM calls
        WHERE dead = 1 AND sender >= :domain || '/' AND sender < :domain || '0'
        AND target != '{RUNS}' ORDER BY sender LIMIT :limit))
    ORDER BY target != '{RUNS}', sender, id LIMIT :limit"""
_SEND_AT = attrgetter("send_at")
_MAKE = {"leases": Lease, "states": State, "entries": Entry, "receipts": Receipt}
_SCANS: dict[Table, str] = {
    "leases": "SELECT * FROM leases WHERE domain >= ? AND domain < ? ORDER BY domain",
    "states": "SELECT * FROM states WHERE address >= ? AND address < ? ORDER BY address",
    "entries": "SELECT * FROM entries WHERE address >= ? AND address < ? "
    "ORDER BY address, log, nth",
    "receipts": f"SELECT {_RECEIPT} FROM receipts WHERE address >= ? AND address < ? "
    "ORDER BY address, key",
    "pending": f"SELECT {_CALL} FROM calls WHERE dead = 0 AND sender >= ? AND sender < ? "
    "ORDER BY sender, id",
    "dead": f"SELECT {_CALL} FROM calls WHERE dead = 1 AND sender >= ? AND sender < ? "
    "ORDER BY sender, id",
}


def acquire(db: Connection, domain: str, holder: str, seconds: float, lapsed: float) -> Lease:
    def is_free(lease: Lease) -> bool:
        return lease.holder == holder or lease.expires <= time.time() or lease.expires == lapsed

    # Look before locking, so that a standby's polling never holds up the owner.
    if not is_free(lease := _lease(db, domain)):
        return lease
    with db:
        db.execute("BEGIN IMMEDIATE")
        if is_free(lease := _lease(db, domain)):
            epoch = lease.epoch + (lease.holder != holder)
            lease = Lease(domain, epoch, holder, time.time() + seconds, lease.clock)
            _insert(db, lease)
    return lease


def renew(db: Connection, lease: Lease, seconds: float) -> None:
    with db:
        db.execute("BEGIN IMMEDIATE")
        _check_epoch(db, lease)
        _insert(db, replace(lease, expires=seconds and time.time() + seconds))


def leases(db: Connection, domain: str) -> list[Lease]:
    query = "SELECT * FROM leases WHERE domain = ? OR domain GLOB ?"
    return list(starmap(Lease, db.execute(query, (domain, f"{domain}~*"))))


def reshare(db: Connection, row: Lease, revoked: Sequence[Lease]) -> bool:
    with db:
        db.execute("BEGIN IMMEDIATE")
        if fits := may_reshare(row, revoked, leases(db, row.domain)):
            _insert(db, row)
            db.executemany("DELETE FROM leases WHERE domain = ?", [(e.domain,) for e in revoked])
    return fits


def commit(db: Connection, lease: Lease, changes: Sequence[Change]) -> None:
    with db:
        db.execute("BEGIN IMMEDIATE")
        _check_epoch(db, lease)
        _write_states(db, changes)
        entries: list[Entry] = []
        for change in changes:
            if change.forget or change.drops:  # it may delete what an earlier change has added
                _write_entries(db, entries)
                entries.clear()
                for log, before in change.drops:
                    query = "DELETE FROM entries WHERE address = ? AND log = ? AND nth < ?"
                    db.execute(query, (change.address, log, before))
            _write_calls(db, change)
            entries += change.entries
        _write_entries(db, entries)


def _write_entries(db: Connection, entries: list[Entry]) -> None:
    # `executemany` would wait for the GIL at each row. Old SQLites take 999 parameters.
    for start in range(0, len(entries), 199):
        rows = entries[start : start + 199]
        marks = ", ".join(["(?, ?, ?, ?, ?)"] * len(rows))
        values = [value for row in rows for value in astuple(row)]
        db.execute(f"INSERT OR REPLACE INTO entries VALUES {marks}", values)


def _lease(db: Connection, domain: str) -> Lease:
    row = db.execute("SELECT * FROM leases WHERE domain = ?", (domain,)).fetchone()
    return Lease(*row) if row else Lease(domain, 0, "", 0.0)


def _check_epoch(db: Connection, lease: Lease) -> None:
    current = _lease(db, lease.domain)
    if current.epoch != lease.epoch:
        raise LeaseLost(
            f"domain {lease.domain} has been taken over by {current.holder or 'other nodes'}"
        )


def _write_states(db: Connection, changes: Sequence[Change]) -> None:
    updates = []
    for change in changes:
        address, revision, state = change.address, change.revision, change.state
        if revision is None:
            continue
        if revision and state is not None:
            updates.append((state.state_version, state.data, address, revision))
            continue
        row = db.execute("SELECT revision FROM states WHERE address = ?", (address,)).fetchone()
        if (row[0] if row else 0) != revision:
            raise Conflict(f"the state of {address} was changed by another writer")
        if state is not None:
            _insert(db, state)
        elif change.forget:
            db.execute("DELETE FROM states WHERE address = ?", (address,))
    if updates:
        cursor = db.executemany(
            "UPDATE states SET revision = revision + 1, state_version = ?, data = ? "
            "WHERE address = ? AND revision = ?",
            updates,
        )
        if cursor.rowcount != len(updates):
            which = updates[0][2] if len(updates) == 1 else "an actor"
            raise Conflict(f"the state of {which} was changed by another writer")


def _write_calls(db: Connection, change: Change) -> None:
    if change.forget:
        db.execute("DELETE FROM entries WHERE address = ?", (change.address,))
        db.execute("DELETE FROM calls WHERE dead IN (0, 1) AND sender = ?", (change.address,))
        db.execute(
            "UPDATE receipts SET fingerprint = '', reply = x'', status = 'forgotten' "
            "WHERE address = ? AND length(reply) > 0",
            (change.address,),
        )
    for each in change.receipts:
        _insert(db, each)
    for name in change.unschedule:
        db.execute("DELETE FROM calls WHERE sender = ? AND name = ?", (change.address, name))
    for call in change.schedule:
        _insert(db, call)
    if change.update is not None:
        db.execute(_UPDATE_CALL, (*astuple(change.update)[1:], change.update.id))
    if change.finish is not None:
        db.execute("DELETE FROM calls WHERE id = ?", (change.finish,))


def _insert(db: Connection, row: Row) -> None:
    values = astuple(row)
    match row:
        case Lease():
            into = "OR REPLACE INTO leases"
        case State():
            into = "INTO states"
        case Entry():
            into = "INTO entries"
        case Receipt():
            into = f"OR REPLACE INTO receipts ({_RECEIPT}, domain)"
            values += (parse(row.address).domain,)
        case ScheduledCall():
            into = f"INTO calls ({_CALL_FIELDS}, domain, kind, destination)"
            values += (*parse(row.sender)[:2], row.destination)
    db.execute(f"INSERT {into} VALUES (?{', ?' * (len(values) - 1)})", values)


def state(db: Connection, address: str) -> State | None:
    row = db.execute("SELECT * FROM states WHERE address = ?", (address,)).fetchone()
    return State(*row) if row else None


def entries(db: Connection, address: str, log: str, start: int, stop: int) -> list[Entry]:
    query = (
        "SELECT * FROM entries WHERE address = ? AND log = ? AND nth >= ? AND nth < ? ORDER BY nth"
    )
    with closing(db.execute(query, (address, log, start, stop))) as rows:
        return _page(starmap(Entry, rows))


def _page(rows: Iterator[R], most_bytes: int = PAGE_BYTES, most: int = PAGE_ROWS) -> list[R]:
    page, size = [], 0
    for row in islice(rows, most):
        page.append(row)
        if (size := size + size_of(row)) >= most_bytes:
            break
    return page


def addresses(db: Connection, start: str, before: str, limit: int) -> list[str]:
    sources = (
        "address FROM states WHERE 1",
        "address FROM receipts WHERE length(reply) > 1",
        "sender AS address FROM calls WHERE dead = 0",
        "sender AS address FROM calls WHERE dead = 1",
    )
    which = "AND address >= ? AND address < ? ORDER BY address LIMIT ?"
    pages = (
        db.execute(f"SELECT DISTINCT {each} {which}", (start, before, limit)) for each in sources
    )
    return sorted({address for page in pages for (address,) in page})[:limit]


def runs(db: Connection, address: str) -> list[ScheduledCall]:
    query = f"""SELECT {_CALL} FROM calls
        WHERE dead IN (0, 1) AND sender = ? AND target = ? AND reminder = 0 ORDER BY id"""
    return list(starmap(_call, db.execute(query, (address, RUNS))))


def _among(partitions: frozenset[int] | None) -> tuple[str | None, str | None]:
    """The two arguments of `_IS_IN`."""
    listed = None if partitions is None else json.dumps([*partitions])
    return listed, listed


def resume_runs(db: Connection, node: str, partitions: frozenset[int] | None) -> None:
    query = f"""UPDATE calls SET send_at = due, dead = 0
        WHERE domain = ? AND target = '{RUNS}' AND (dead = 1 OR send_at > 1e308)
        AND {_IS_IN.format("sender")}"""
    db.execute(query, (domain_of(node), *_among(partitions)))


def receipt(db: Connection, address: str, key: str) -> Receipt | None:
    query = f"SELECT {_RECEIPT} FROM receipts WHERE address = ? AND key = ?"
    row = db.execute(query, (address, key)).fetchone()
    return Receipt(*row) if row else None


def call(db: Connection, call_id: str) -> ScheduledCall | None:
    row = db.execute(f"SELECT {_CALL} FROM calls WHERE id = ?", (call_id,)).fetchone()
    return _call(*row) if row else None


def named_call(db: Connection, sender: str, name: str) -> ScheduledCall | None:
    query = f"SELECT {_CALL} FROM calls WHERE sender = ? AND name = ?"
    row = db.execute(query, (sender, name)).fetchone()
    return _call(*row) if row else None


def calls_of(db: Connection, sender: str, limit: int) -> list[ScheduledCall]:
    query = f"{_CALLS_OF} ORDER BY dead, send_at, id"
    return list(starmap(_call, db.execute(query, {"sender": sender, "limit": limit})))


def _call(*columns: Any) -> ScheduledCall:
    call = ScheduledCall(*columns)  # SQLite keeps a bool as a number
    return replace(call, dead=bool(call.dead), reminder=bool(call.reminder), aside=bool(call.aside))


def due(
    db: Connection, domain: str, now: float, room: Room
) -> tuple[list[ScheduledCall], float | None]:
    # An address holds no line break, so one can join the two.
    taken = json.dumps([f"{sender}\n{target}" for sender, target in room.taken])
    found: list[ScheduledCall] = []
    query = "SELECT min(destination) FROM queues WHERE domain = ? AND destination > ?"
    destination, later = "", []
    while (destination := db.execute(query, (domain, destination)).fetchone()[0]) is not None:
        place = (domain, destination, now, *_among(room.partitions))
        rows = db.execute(_DUE, (*place, taken, room.destinations.get(destination, room.each)))
        with closing(rows):
            earliest = heapq.merge(found, starmap(_call, rows), key=_SEND_AT)
            found = _page(earliest, room.payload_bytes, room.total)
        later += [send_at for (send_at,) in db.execute(_NEXT_DUE, place)]
    return found, min(later, default=None)


def backlog(db: Connection, domain: str) -> dict[str, Backlog]:
    query = "SELECT kind, pending, dead FROM backlog WHERE domain = ? AND pending + dead > 0"
    return {kind: Backlog(pending, dead) for kind, pending, dead in db.execute(query, (domain,))}


def dead_letters(db: Connection, domain: str, limit: int) -> list[ScheduledCall]:
    return list(starmap(_call, db.execute(_DEAD_LETTERS, {"domain": domain, "limit": limit})))


def purge(db: Connection, domain: str, now: float, limit: int) -> int:
    return db.execute(
        "DELETE FROM receipts WHERE rowid IN "
        "(SELECT rowid FROM receipts WHERE domain = ? AND expires < ? LIMIT ?)",
        (domain, now, limit),
    ).rowcount


def revive(db: Connection, call: ScheduledCall) -> bool:
    return db.execute(f"{_UPDATE_CALL} AND dead = 1", (*astuple(call)[1:], call.id)).rowcount == 1


def discard(db: Connection, call_id: str) -> bool:
    return db.execute("DELETE FROM calls WHERE id = ? AND dead = 1", (call_id,)).rowcount == 1


def scan(db: Connection, tables: Sequence[Table], prefix: str) -> Generator[list[Row]]:
    """The transaction, and with it the snapshot, lasts until the connection closes."""
    db.execute("BEGIN")
    for table in tables:
        make: Any = _MAKE.get(table, _call)
        # No address holds the last code point, which is not printable.
        rows = starmap(make, db.execute(_SCANS[table], (prefix, prefix + "\U0010ffff")))
        while page := _page(rows):
            yield page


def begin_fill(db: Connection, name: str) -> None:
    """Unless `end_fill` follows, closing the connection takes back what `fill` added."""
    db.execute("BEGIN IMMEDIATE")
    for table in ("leases", "states", "receipts", "calls"):
        if db.execute(f"SELECT 1 FROM {table} LIMIT 1").fetchone():
            raise StoreError(f"{name} is not empty: copy into a new store")


def fill(db: Connection, page: list[Row]) -> None:
    for row in page:
        _insert(db, row)


def end_fill(db: Connection) -> None:
    db.commit()
