"""`Store` on a SQLite file in write-ahead mode, with every commit synced.

Writes and reads each have a connection and a thread, so that a read does not wait for a sync. A
scan or a fill has a connection of its own, since it keeps a transaction open.
"""

import contextlib
import os
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TypeVar

from unknot.core.errors import StoreError
from unknot.storage.rows import (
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
)
from unknot.storage.sqlite import queries, schema
from unknot.storage.sqlite.connection import Connection, DiskFull, check_library, fold_log
from unknot.storage.store import (
    SCHEMA_VERSION,
    OutcomeUnknown,
    Store,
    StoreUnavailable,
    wait_until_unused,
)

T = TypeVar("T")


class SqliteStore(Store):
    needs_the_gil = True

    def __init__(self, path: str | Path) -> None:
        self.name = f"the store {path}"
        self._path = Path(os.path.expanduser(path)).absolute()
        self._writer: Connection | None = None
        self._reader: Connection | None = None
        self._views = ""
        self._log_holds_forgotten = False

    async def open(self, *, create: bool = True) -> None:
        check_library()
        writer = self._writer = Connection(self._path, self.name, create=create)
        try:
            version = await writer.run(schema.version_of, self.name)
            if not (version or create):
                raise StoreError(f"{self.name} is empty: it is not an unknot store")
            self._views = schema.VIEWS_OF_VERSION_1 if version == 1 else ""
            if create and version < SCHEMA_VERSION:
                await self._prepare()
            elif create:
                await writer.run(schema.use_write_ahead_log, self.name)
        except BaseException:
            await self.close()
            raise
        self._reader = Connection(self._path, self.name, views=self._views)

    async def close(self) -> None:
        # The writer goes last: the last connection folds the log into the file and removes it.
        for connection in (self._reader, self._writer):
            if connection is not None:
                await connection.aclose()

    async def acquire(self, domain: str, holder: str, seconds: float, lapsed: float = 0) -> Lease:
        return await self._write(queries.acquire, domain, holder, seconds, lapsed)

    async def renew(self, lease: Lease, seconds: float) -> None:
        await self._write(queries.renew, lease, seconds)
        if self._log_holds_forgotten:
            await self._empty_log()

    async def leases(self, domain: str) -> list[Lease]:
        return await self._read(queries.leases, domain)

    async def reshare(self, row: Lease, revoked: Sequence[Lease]) -> bool:
        return await self._write(queries.reshare, row, revoked)

    async def commit(self, lease: Lease, changes: Sequence[Change]) -> None:
        await self._write(queries.commit, lease, changes)
        if any(change.forget for change in changes):
            await self._empty_log()

    async def state(self, address: str) -> State | None:
        return await self._read(queries.state, address)

    async def entries(self, address: str, log: str, start: int, stop: int) -> list[Entry]:
        return await self._read(queries.entries, address, log, start, stop)

    async def addresses(self, start: str, before: str, limit: int) -> list[str]:
        return await self._read(queries.addresses, start, before, limit)

    async def runs(self, address: str) -> list[ScheduledCall]:
        return await self._read(queries.runs, address)

    async def resume_runs(self, node: str, partitions: frozenset[int] | None = None) -> None:
        await self._write(queries.resume_runs, node, partitions)

    async def receipt(self, address: str, key: str) -> Receipt | None:
        return await self._read(queries.receipt, address, key)

    async def call(self, call_id: str) -> ScheduledCall | None:
        return await self._read(queries.call, call_id)

    async def named_call(self, sender: str, name: str) -> ScheduledCall | None:
        return await self._read(queries.named_call, sender, name)

    async def calls_of(self, sender: str, limit: int) -> list[ScheduledCall]:
        return await self._read(queries.calls_of, sender, limit)

    async def due(
        self, domain: str, now: float, room: Room
    ) -> tuple[list[ScheduledCall], float | None]:
        return await self._read(queries.due, domain, now, room)

    async def backlog(self, domain: str) -> dict[str, Backlog]:
        return await self._read(queries.backlog, domain)

    async def dead_letters(self, domain: str, limit: int) -> list[ScheduledCall]:
        return await self._read(queries.dead_letters, domain, limit)

    async def purge(self, domain: str, now: float, limit: int) -> int:
        return await self._opened(self._writer).run(queries.purge, domain, now, limit)

    async def revive(self, call: ScheduledCall) -> bool:
        if self._views:
            await self._prepare()
        return await self._write(queries.revive, call)

    async def discard(self, call: ScheduledCall) -> bool:
        return await self._write(queries.discard, call.id)

    async def scan(self, tables: Sequence[Table], prefix: str = "") -> AsyncGenerator[list[Row]]:
        own = Connection(self._path, self.name, views=self._views)
        async with contextlib.aclosing(own) as connection:
            pages = await connection.run(queries.scan, tables, prefix)
            try:
                while page := await connection.run(lambda _: next(pages, None)):
                    yield page
            finally:
                await connection.run(lambda _: pages.close())

    async def fill(self, pages: AsyncIterable[list[Row]]) -> None:
        async with contextlib.aclosing(Connection(self._path, self.name)) as connection:
            await connection.run(queries.begin_fill, self.name)
            async for page in pages:
                await connection.run(queries.fill, page)
            await connection.run(queries.end_fill)

    def _read(self, query: Callable[..., T], *args: object) -> Awaitable[T]:
        return self._opened(self._reader).run(query, *args)

    async def _write(self, query: Callable[..., T], *args: object) -> T:
        writer = self._opened(self._writer)
        try:
            try:
                result = await writer.run(query, *args)
            except DiskFull:
                # What has filled the disk may be SQLite's own log, which it folds only past 4 MB.
                await writer.run(fold_log)
                result = await writer.run(query, *args)
        except (StoreUnavailable, OutcomeUnknown, DiskFull) as error:
            self.away = str(error)
            raise
        self.away = None
        return result

    async def _prepare(self) -> None:
        writer = self._opened(self._writer)
        if self._views:
            await wait_until_unused(self.name, partial(writer.run, schema.expiries))
        await writer.run(schema.prepare, self.name)
        self._views = ""
        if (reader := self._reader) is not None:  # its views would hide the new columns
            self._reader = Connection(self._path, self.name)
            await reader.aclose()

    async def _empty_log(self) -> None:
        """The log keeps earlier forms of each page. If a reader needs them, a renewal retries."""
        self._log_holds_forgotten = True
        with contextlib.suppress(StoreError):
            self._log_holds_forgotten = not await self._opened(self._writer).run(fold_log)

    def _opened(self, connection: Connection | None) -> Connection:
        if connection is None:
            raise StoreUnavailable(f"{self.name} is not open")
        return connection
