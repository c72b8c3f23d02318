"""`Store` on PostgreSQL. It owns the retries that ride out an outage, and the commits' numbers.

While the database is away, an operation is tried again for `OUTAGE_SECONDS`. That is safe for a
commit, whose number lets it apply only once. If it is given up with its outcome unknown, it is
fenced off before anything else is done, so that it cannot land after a read has missed it.
"""

import asyncio
import contextlib
import itertools
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterable, Sequence
from typing import Any, TypeVar

from unknot.core.backoff import backoff
from unknot.core.errors import StoreError
from unknot.core.log import log
from unknot.storage.postgres import schema
from unknot.storage.postgres.columns import (
    TABLE_OF,
    commit_arguments,
    encode_text,
    from_columns,
    to_columns,
)
from unknot.storage.postgres.connections import Interrupted, Pool
from unknot.storage.postgres.url import without_secrets
from unknot.storage.rows import (
    PAGE_BYTES,
    PAGE_ROWS,
    RUN_KEY,
    RUN_LOGS,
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
    batch_length,
    size_of,
)
from unknot.storage.store import Conflict, LeaseLost, OutcomeUnknown, Store, StoreUnavailable

R = TypeVar("R", bound=Row)

OUTAGE_SECONDS = 30.0

_STATEMENT_SECONDS = 10.0
_SLOWEST_BYTES_A_SECOND = 4 << 20
_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 0.02, 0.25
_POOL_SIZE = 4

_COMMIT = f"SELECT unknot.commit({', '.join(f'${n}' for n in range(1, 18))})"
_RENEW = """UPDATE unknot.leases SET clock = $4,
    expires = CASE WHEN $3::float8 > 0 THEN extract(epoch FROM clock_timestamp()) + $3 ELSE 0 END
    WHERE domain = $1 AND epoch = $2 RETURNING epoch"""
_FENCE = """UPDATE unknot.leases SET last_commit = greatest(last_commit, $3::bigint + 1)
    WHERE domain = $1 AND epoch = $2"""
_DUE = f"SELECT * FROM unknot.due({', '.join(f'${n}' for n in range(1, 11))})"
_PROBE = "UPDATE unknot.version SET version = version RETURNING version"
_PURGE = f"""WITH purged AS (
        DELETE FROM unknot.receipts WHERE expires < $2 AND ctid = ANY (array(
            SELECT ctid FROM unknot.receipts WHERE split_part(address, '/', 1) = $1 AND expires < $2
            ORDER BY expires LIMIT $3)) RETURNING address, key),
    logs AS (
        DELETE FROM unknot.entries e USING purged, unnest($4::text[]) prefix
        WHERE key LIKE '{RUN_KEY}%' AND e.address = purged.address
        AND e.log = prefix || convert_from(key, 'UTF8'))
    SELECT 1 FROM purged"""
_ENTRIES = f"""SELECT * FROM (
        SELECT *, sum(length(data)) OVER (ORDER BY nth) - length(data) AS before FROM (
            SELECT * FROM unknot.entries WHERE address = $1 AND log = $2 AND nth >= $3 AND nth < $4
            AND {schema.ON_PRIMARY} ORDER BY nth LIMIT {PAGE_ROWS}) page) page
    WHERE before < {PAGE_BYTES} ORDER BY nth"""
_ADDRESSES = " UNION ".join(
    f"""(SELECT DISTINCT {column} FROM unknot.{source} AND {column} >= $1 AND {column} < $2
        AND {schema.ON_PRIMARY} ORDER BY 1 LIMIT $3)"""
    for column, source in (
        ("address", "states WHERE true"),
        ("address", "receipts WHERE length(reply) > 1"),
        ("sender", "calls WHERE dead"),
        ("sender", "calls WHERE NOT dead"),
    )
)
_NO_PAYLOAD = ", ".join(ScheduledCall.__struct_fields__).replace("payload", "''::bytea")
_DEAD_LETTERS = f"""SELECT * FROM (
    (SELECT {_NO_PAYLOAD} FROM unknot.calls
        WHERE dead AND target = '{RUNS}' AND split_part(sender, '/', 1) = $1
        ORDER BY sender LIMIT $2) UNION ALL
    (SELECT {_NO_PAYLOAD} FROM unknot.calls
        WHERE dead AND target <> '{RUNS}' AND sender >= $1 || '/' AND sender < $1 || '0'
        ORDER BY sender LIMIT $2)) letters
    ORDER BY target <> '{RUNS}', sender, id LIMIT $2"""
_CALLS_OF = " UNION ALL ".join(
    f"""(SELECT {_NO_PAYLOAD}
        FROM unknot.calls WHERE {which} AND sender = $1 AND target <> '{RUNS}'
        AND {schema.ON_PRIMARY} ORDER BY send_at, id LIMIT $2)"""
    for which in ("NOT dead", "dead")
)
_SCANS: dict[Table, tuple[type[Row], str]] = {
    "leases": (Lease, "WHERE domain BETWEEN $1 AND $2 ORDER BY domain"),
    "states": (State, "WHERE address BETWEEN $1 AND $2 ORDER BY address"),
    "entries": (Entry, "WHERE address BETWEEN $1 AND $2 ORDER BY address, log, nth"),
    "receipts": (Receipt, "WHERE address BETWEEN $1 AND $2 ORDER BY address, key"),
    "pending": (ScheduledCall, "WHERE NOT dead AND sender BETWEEN $1 AND $2 ORDER BY sender, id"),
    "dead": (ScheduledCall, "WHERE dead AND sender BETWEEN $1 AND $2 ORDER BY sender, id"),
}


class PostgresStore(Store):
    def __init__(self, url: str) -> None:
        self.name = f"the store {without_secrets(url)}"
        # Two pools, so that a burst of reads cannot keep a commit or a renewal waiting.
        self._writers = Pool(url, self.name, _POOL_SIZE)
        self._readers = Pool(url, self.name, _POOL_SIZE)
        self._closed = False
        self._views: dict[str, str] = {}
        self._committing: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._last_number = 0
        self._in_doubt: dict[tuple[str, int], int] = {}
        """For a domain and epoch, the number of a commit that may still be on its way."""
        self._waiting = 0
        """How many operations have failed, and are trying again."""
        self._has_written = False
        """Whether a write has succeeded since the latest failure."""
        self._probe: asyncio.Task[None] | None = None

    async def open(self, *, create: bool = True) -> None:
        async with self._writers.connection(OUTAGE_SECONDS) as lent:
            if create:
                await schema.prepare(lent.db, self.name)
                self._views = {}
            elif not (version := await schema.version_of(lent.db, self.name)):
                raise StoreError(
                    f"{self.name} has no tables in a schema `unknot`: it is not an unknot store"
                )
            else:
                self._views = schema.VIEWS_OF_VERSION_1 if version == 1 else {}
        if create:
            # A statement's first use takes tens of milliseconds, which a standby should not spend
            # while callers wait. No lease has the epoch 0, so this changes nothing.
            await self._fetch(self._writers, _COMMIT, "", 0, 0, *commit_arguments([]))
            await self.due("", 0, Room(1, 1))

    async def close(self) -> None:
        self._closed = True
        try:
            for lock in list(self._committing.values()):
                async with lock:
                    pass
        finally:
            if self._probe is not None:
                self._probe.cancel()
                await asyncio.wait([self._probe])
            await asyncio.gather(self._writers.close(), self._readers.close())

    async def acquire(self, domain: str, holder: str, seconds: float, lapsed: float = 0) -> Lease:
        query = "SELECT * FROM unknot.acquire($1, $2, $3, $4)"
        arguments = (domain, holder, seconds, lapsed)
        (record,) = await self._fetch(self._writers, query, *arguments, wait=False)
        lease: Lease = from_columns(Lease, record)
        return lease

    async def renew(self, lease: Lease, seconds: float) -> None:
        arguments = (lease.domain, lease.epoch, seconds, lease.clock)
        if not await self._fetch(self._writers, _RENEW, *arguments, wait=seconds > 0, writes=True):
            raise self._lost(lease)

    async def leases(self, domain: str) -> list[Lease]:
        return await self._rows(Lease, schema.LEASES, domain, wait=False)

    async def reshare(self, row: Lease, revoked: Sequence[Lease]) -> bool:
        nodes = [each.domain for each in revoked], [each.expires for each in revoked]
        query, columns = "SELECT unknot.reshare($1, $2, $3)", (*to_columns(row), 0)
        ((done,),) = await self._fetch(self._writers, query, columns, *nodes, wait=False)
        return bool(done)

    async def commit(self, lease: Lease, changes: Sequence[Change]) -> None:
        arrays, size = commit_arguments(changes), sum(change.size for change in changes)
        async with self._committing[lease.domain]:
            # Each number leaves the next one free for its fence.
            number = self._last_number = max(self._last_number + 2, time.time_ns())
            breaks: list[Interrupted] = []
            try:
                ((verdict,),) = await self._fetch(
                    self._writers,
                    _COMMIT,
                    *(lease.domain, lease.epoch, number, *arrays),
                    writes=True,
                    size=size,
                    breaks=breaks,
                )
            except BaseException as error:
                if breaks or not isinstance(error, StoreError):
                    self._in_doubt[lease.domain, lease.epoch] = number
                if breaks and isinstance(error, StoreError):
                    raise OutcomeUnknown(f"a commit was not acknowledged: {error}") from None
                raise
        if verdict == "done":
            return
        if breaks and verdict in ("lost", "late"):
            raise OutcomeUnknown(f"a commit was not acknowledged, and then {self._lost(lease)}")
        if verdict == "lost":
            raise self._lost(lease)
        address = verdict.partition(" ")[2] or "an actor"
        raise Conflict(f"the state of {address} was changed by another writer")

    async def state(self, address: str) -> State | None:
        return await self._find(State, "address = $1", address)

    async def entries(self, address: str, log: str, start: int, stop: int) -> list[Entry]:
        records = await self._fetch(self._readers, _ENTRIES, address, log, start, stop)
        return [Entry(*record[:-1]) for record in records]

    async def addresses(self, start: str, before: str, limit: int) -> list[str]:
        query = f"{_ADDRESSES} ORDER BY 1 LIMIT $3"
        return [each for (each,) in await self._fetch(self._readers, query, start, before, limit)]

    async def runs(self, address: str) -> list[ScheduledCall]:
        query = f"""SELECT * FROM unknot.calls WHERE dead = ANY ('{{f,t}}') AND sender = $1
            AND target = $2 AND NOT reminder AND {schema.ON_PRIMARY} ORDER BY id"""
        return await self._rows(ScheduledCall, query, address, RUNS)

    async def resume_runs(self, node: str, partitions: frozenset[int] | None = None) -> None:
        await self._fetch(self._writers, "SELECT unknot.resume_runs($1, $2)", node, partitions)

    async def receipt(self, address: str, key: str) -> Receipt | None:
        return await self._find(Receipt, "address = $1 AND key = $2", address, encode_text(key))

    async def call(self, call_id: str) -> ScheduledCall | None:
        return await self._find(ScheduledCall, "id = $1", call_id)

    async def named_call(self, sender: str, name: str) -> ScheduledCall | None:
        return await self._find(
            ScheduledCall, "sender = $1 AND name = $2", sender, encode_text(name)
        )

    async def calls_of(self, sender: str, limit: int) -> list[ScheduledCall]:
        query = f"{_CALLS_OF} ORDER BY dead, send_at, id"
        return await self._rows(ScheduledCall, query, sender, limit)

    async def due(
        self, domain: str, now: float, room: Room
    ) -> tuple[list[ScheduledCall], float | None]:
        places = [*room.destinations], [*room.destinations.values()]
        taken = [pair[0] for pair in room.taken], [pair[1] for pair in room.taken]
        arguments = (domain, now, room.total, room.each, *places, *taken, room.payload_bytes)
        ((calls, later),) = await self._fetch(self._readers, _DUE, *arguments, room.partitions)
        return [from_columns(ScheduledCall, call) for call in calls], later

    async def backlog(self, domain: str) -> dict[str, Backlog]:
        query = """SELECT kind, sum(pending)::bigint, sum(dead)::bigint FROM unknot.backlog
            WHERE domain = $1 GROUP BY kind HAVING sum(pending + dead) > 0"""
        records = await self._fetch(self._readers, query, domain)
        return {kind: Backlog(pending, dead) for kind, pending, dead in records}

    async def dead_letters(self, domain: str, limit: int) -> list[ScheduledCall]:
        return await self._rows(ScheduledCall, _DEAD_LETTERS, domain, limit)

    async def purge(self, domain: str, now: float, limit: int) -> int:
        return len(await self._fetch(self._readers, _PURGE, domain, now, limit, RUN_LOGS))

    async def revive(self, call: ScheduledCall) -> bool:
        if self._views:
            await self.open()
        async with self._writers.connection(_STATEMENT_SECONDS) as lent:
            ((revived,),) = await lent.fetch("SELECT unknot.revive($1)", to_columns(call))
        return bool(revived)

    async def discard(self, call: ScheduledCall) -> bool:
        query, domain = "SELECT unknot.discard($1, $2)", call.sender.partition("/")[0]
        async with self._writers.connection(_STATEMENT_SECONDS) as lent:
            ((discarded,),) = await lent.fetch(query, domain, call.id)
        return bool(discarded)

    async def scan(self, tables: Sequence[Table], prefix: str = "") -> AsyncGenerator[list[Row]]:
        await self._fence()
        async with self._readers.connection(None) as lent:
            db = lent.db
            await db.execute("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")
            await db.execute(f"{schema.NO_TIME_LIMITS}; SELECT {schema.ON_PRIMARY}")
            for table in tables:
                kind, which = _SCANS[table]
                # asyncpg's own cursors leave a named statement in the session.
                query = f"DECLARE pages NO SCROLL CURSOR FOR SELECT * FROM {self._table(kind)}"
                # No address holds the last code point, which is not printable.
                await db.execute(f"{query} {which}", prefix, prefix + "\U0010ffff")
                rows = 16
                while records := await db.fetch(f"FETCH {rows} FROM pages"):
                    page = [from_columns(kind, record) for record in records]
                    size = sum(map(size_of, page))
                    yield page
                    rows = max(1, min(4 * rows, PAGE_ROWS, PAGE_BYTES * rows // (size + 1)))
                await db.execute("CLOSE pages")
            await db.execute("COMMIT")

    async def fill(self, pages: AsyncIterable[list[Row]]) -> None:
        tables = [f"unknot.{table}" for table in TABLE_OF.values()]
        async with self._writers.connection(None) as lent:
            db = lent.db
            # If this fails, the connection is dropped, and the transaction with it.
            await db.execute(f"BEGIN; {schema.NO_TIME_LIMITS}")
            await db.execute(f"LOCK {', '.join(tables)} IN EXCLUSIVE MODE")
            for table in tables:
                if await db.fetchval(f"SELECT true FROM {table} LIMIT 1"):
                    raise StoreError(f"{self.name} is not empty: copy into a new store")
            async for page in pages:
                for kind, group in itertools.groupby(page, lambda row: row.__class__):
                    table, rows = f"unknot.{TABLE_OF[kind]}", list(group)
                    # asyncpg's COPY leaves a named statement in the session.
                    query = f"INSERT INTO {table} SELECT * FROM unnest($1::{table}[])"
                    own = (0,) if kind is Lease else ()  # last_commit
                    while count := batch_length(map(size_of, rows)):
                        await db.execute(query, [(*to_columns(row), *own) for row in rows[:count]])
                        del rows[:count]
            await db.execute("COMMIT")

    def _table(self, kind: Any) -> str:
        return self._views.get(TABLE_OF[kind], f"unknot.{TABLE_OF[kind]}")

    async def _find(self, kind: type[R], which: str, *arguments: object) -> R | None:
        query = f"SELECT * FROM {self._table(kind)} WHERE {which} AND {schema.ON_PRIMARY}"
        return next(iter(await self._rows(kind, query, *arguments)), None)

    async def _rows(
        self, kind: type[R], query: str, *arguments: object, wait: bool = True
    ) -> list[R]:
        records = await self._fetch(self._readers, query, *arguments, wait=wait)
        return [from_columns(kind, record) for record in records]

    async def _fetch(
        self,
        pool: Pool,
        query: str,
        *arguments: object,
        wait: bool = True,
        writes: bool = False,
        size: int = 0,
        breaks: list[Interrupted] | None = None,
    ) -> list[Any]:
        """Run one statement that is safe to repeat. `breaks` gets the tries that were cut off."""
        give_up_at = time.monotonic() + (OUTAGE_SECONDS if wait else 0)
        gap = _FIRST_RETRY_SECONDS
        seconds = _STATEMENT_SECONDS + size / _SLOWEST_BYTES_A_SECOND
        has_failed = False
        try:
            while True:
                try:
                    if self._in_doubt:
                        await self._fence()
                    async with pool.connection(seconds) as lent:
                        records = await lent.fetch(query, *arguments)
                except StoreUnavailable as error:
                    if breaks is not None and isinstance(error, Interrupted):
                        breaks.append(error)
                    if self._closed:
                        raise
                    if self.away is None:
                        log.warning("%s; waiting for it", error)
                    self.away, self._has_written = str(error), False
                    self._waiting += not has_failed
                    has_failed = True
                    if time.monotonic() >= give_up_at:
                        raise
                    await asyncio.sleep(gap)
                    gap = backoff(gap, _LONGEST_RETRY_SECONDS)
                else:
                    break
        finally:
            self._waiting -= has_failed
        if self.away is not None:
            self._on_success(writes and bool(records))
        return records

    def _on_success(self, was_a_write: bool) -> None:
        """The outage is over once a write has succeeded and no operation is still held up."""
        self._has_written |= was_a_write
        if self._has_written and not self._waiting:
            self.away = None
            log.warning("%s is back", self.name)
        elif not (self._has_written or self._probe or self._closed):
            self._probe = asyncio.create_task(self._try_a_write())

    async def _try_a_write(self) -> None:
        """A standby only reads, and would otherwise never learn that the store is back."""
        with contextlib.suppress(StoreError):
            await self._fetch(self._writers, _PROBE, wait=False, writes=True)
        self._probe = None

    async def _fence(self) -> None:
        """Wait for each commit in doubt if it is running, and forbid it if it is not."""
        for key, number in list(self._in_doubt.items()):
            async with self._writers.connection(_STATEMENT_SECONDS) as lent:
                await lent.fetch(_FENCE, *key, number)
            if self._in_doubt.get(key) == number:
                del self._in_doubt[key]

    def _lost(self, lease: Lease) -> LeaseLost:
        return LeaseLost(f"another process has taken domain {lease.domain} in {self.name}")
