"""`Store` on a SQLite file in write-ahead mode, with every commit synced.

Writes and reads each have a connection and a thread, so that a read does not wait for a sync. A
scan or a fill has a connection of its own, since it keeps a transaction open.
"""

import contextlib
import os
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Collection, Sequence
from pathlib import Path
from typing import TypeVar

from unknot.storage.rows import Backlog, Change, Lease, Receipt, Row, ScheduledCall, State, Table
from unknot.storage.sqlite import queries, schema
from unknot.storage.sqlite.connection import Connection, DiskFull, fold_log
from unknot.storage.store import OutcomeUnknown, Store, StoreUnavailable

T = TypeVar("T")


class SqliteStore(Store):
    needs_the_gil = True

    def __init__(self, path: str | Path) -> None:
        self.name = f"the store {path}"
        self._path = Path(os.path.expanduser(path)).absolute()
        self._writer: Connection | None = None
        self._reader: Connection | None = None

    async def open(self, *, create: bool = True) -> None:
        self._writer = Connection(self._path, self.name, create=create)
        try:
            await self._writer.run(schema.prepare, self.name, create)
        except BaseException:
            await self.close()
            raise
        self._reader = Connection(self._path, self.name)

    async def close(self) -> None:
        # The writer goes last: the last connection folds the log into the file and removes it.
        for connection in (self._reader, self._writer):
            if connection is not None:
                await connection.aclose()

    async def acquire(self, domain: str, holder: str, seconds: float) -> Lease:
        return await self._write(queries.acquire, domain, holder, seconds)

    async def renew(self, lease: Lease, seconds: float) -> None:
        await self._write(queries.renew, lease, seconds)

    async def commit(self, lease: Lease, changes: Sequence[Change]) -> None:
        await self._write(queries.commit, lease, changes)

    async def state(self, address: str) -> State | None:
        return await self._opened(self._reader).run(queries.state, address)

    async def receipt(self, address: str, key: str) -> Receipt | None:
        return await self._opened(self._reader).run(queries.receipt, address, key)

    async def call(self, call_id: str) -> ScheduledCall | None:
        return await self._opened(self._reader).run(queries.call, call_id)

    async def due(
        self, domain: str, now: float, limit: int, skip: Collection[tuple[str, str]] = ()
    ) -> tuple[list[ScheduledCall], float | None]:
        return await self._opened(self._reader).run(queries.due, domain, now, limit, list(skip))

    async def backlog(self, domain: str) -> dict[str, Backlog]:
        return await self._opened(self._reader).run(queries.backlog, domain)

    async def purge(self, domain: str, now: float, limit: int) -> int:
        return await self._opened(self._writer).run(queries.purge, domain, now, limit)

    async def revive(self, call: ScheduledCall) -> bool:
        return await self._write(queries.revive, call)

    async def scan(self, tables: Sequence[Table], prefix: str = "") -> AsyncGenerator[list[Row]]:
        async with contextlib.aclosing(Connection(self._path, self.name)) as connection:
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

    def _opened(self, connection: Connection | None) -> Connection:
        if connection is None:
            raise StoreUnavailable(f"{self.name} is not open")
        return connection
