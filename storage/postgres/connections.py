"""Connections to one database's primary. Errors leave here as `StoreError`s, with no password.

asyncpg's own pool is not used: it waits on the server to give a connection back or to close, which
never ends once the network is cut. Here a connection that fails in any way is dropped.

Nothing is left in a session, neither a setting nor a named statement, since a pooler such as
PgBouncer may run each transaction in another one.
"""

import asyncio
import re
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import asyncpg
from asyncpg.prepared_stmt import PreparedStatement

from unknot.core.errors import StoreError
from unknot.storage.postgres.url import MALFORMED, by_host
from unknot.storage.store import StoreUnavailable

_CONNECT_SECONDS = 5.0
_CANCEL_SECONDS = 2.0
_READ_ONLY = "25006"
_DISK_FULL = "53100"
_PASSING_STATES = (
    *("08", "40", "53300"),  # connection faults, rolled-back conflicts, too many connections
    *("57P01", "57P02", "57P03", "57P05"),  # a server that is shutting down or starting
    *("57014", "55P03"),  # statement_timeout and lock_timeout
    _READ_ONLY,  # a replica, which may be about to be promoted
)
_TLS_CUT_OFF = (ssl.SSLEOFError, ssl.SSLZeroReturnError, ssl.SSLSyscallError)
_UNKNOWN_OPTION = re.compile("unrecognized configuration parameter|unsupported startup parameter")
_NAME_AN_AUTHORITY = (
    "set sslrootcert in the URL to the file of the authority that signed the server's "
    "certificate, or to `system`"
)


class Interrupted(StoreUnavailable):
    """The connection broke in mid-use, so what was sent on it may have taken effect."""


class Connection:
    """An asyncpg connection, with the types of the statements that it has run."""

    def __init__(self, db: asyncpg.Connection) -> None:
        self.db = db
        self._statements: dict[str, PreparedStatement] = {}

    async def fetch(self, query: str, *arguments: object) -> list[Any]:
        """Run one of a fixed set of queries, outside a transaction and in one round trip.

        With its own cache off, asyncpg sends an unnamed statement's text along with each use.
        """
        if (statement := self._statements.get(query)) is None:
            # asyncpg changes a setting to look up a type, and must undo that in the same session.
            await self.db.execute("BEGIN")
            statement = self._statements[query] = await self.db.prepare(query, name="")
            await self.db.execute("COMMIT")
        return await statement.fetch(*arguments)


class Pool:
    def __init__(self, url: str, name: str, size: int) -> None:
        self._url = url
        self._name = name
        self._primary: str | None = None
        """The host that was last found to be it."""
        self._free = asyncio.Semaphore(size)
        self._idle: list[Connection] = []
        self._leaving: set[asyncio.Task[None]] = set()
        self._closed = False

    @asynccontextmanager
    async def connection(self, timeout: float | None) -> AsyncIterator[Connection]:
        """Lend a connection for up to `timeout` seconds."""
        await self._free.acquire()
        try:
            lent = self._take_idle() or await self._connect()
        except BaseException:
            self._free.release()
            raise
        try:
            async with asyncio.timeout(timeout):
                yield lent
        except BaseException as error:
            broke = lent.db.is_closed() or isinstance(error, OSError) or _may_pass(error)
            self._drop(lent.db, is_busy=isinstance(error, TimeoutError | asyncio.CancelledError))
            if isinstance(error, StoreError) or not isinstance(error, Exception):
                raise
            if broke:
                self._drop_idle()  # after a restart they are all dead
                raise Interrupted(f"{self._name} is away: {_reason(error)}") from None
            raise self._refusal(error) from None
        self._idle.append(lent)
        self._free.release()
        if self._closed:
            self._drop_idle()

    async def close(self) -> None:
        """Connections that are lent are closed as they come back."""
        self._closed = True
        self._drop_idle()
        if self._leaving:
            await asyncio.wait(self._leaving)

    def _drop(self, db: asyncpg.Connection, *, is_busy: bool) -> None:
        """A backend that waits for a lock or a replica does not notice that its client has gone.

        So a busy connection keeps its place in the pool until its statement has been cancelled.
        """

        def end(_: object = None) -> None:
            db.terminate()
            self._free.release()

        if not is_busy:
            return end()
        task = asyncio.create_task(_until_cancelled(db))
        self._leaving.add(task)
        task.add_done_callback(end)
        task.add_done_callback(self._leaving.discard)

    def _drop_idle(self) -> None:
        while self._idle:
            self._idle.pop().db.terminate()

    def _take_idle(self) -> Connection | None:
        while self._idle:
            if not (idle := self._idle.pop()).db.is_closed():
                return idle
        return None

    async def _connect(self) -> Connection:
        if self._closed:
            raise StoreUnavailable(f"{self._name} is closed")
        urls = by_host(self._url)
        # A switchover may leave the old primary read-only. With one host, that is more likely to
        # be a role that only inspects the store.
        wanted: Any = "read-write" if len(urls) > 1 else "primary"
        failures: dict[str, Exception] = {}
        for host in sorted(urls, key=lambda host: host != self._primary):
            try:
                db = await asyncpg.connect(
                    urls[host],
                    timeout=_CONNECT_SECONDS,
                    statement_cache_size=0,
                    target_session_attrs=wanted,
                )
            except Exception as error:
                failures[host] = error
            else:
                self._primary = host
                return Connection(db)
        reasons = "; ".join(
            f"{host}: " * (len(urls) > 1) + _why_not_connected(error)
            for host, error in failures.items()
        )
        kind = StoreError if all(map(_is_misconfigured, failures.values())) else StoreUnavailable
        raise kind(f"cannot connect to {self._name}: {reasons}")

    def _refusal(self, error: Exception) -> StoreError:
        if getattr(error, "sqlstate", "") == _DISK_FULL:
            return StoreError(f"the disk that holds {self._name} is full: free some space")
        return StoreError(f"{self._name} refused the operation: {_reason(error)}")


async def _until_cancelled(db: asyncpg.Connection) -> None:
    """asyncpg has asked the server to cancel, and starts no statement until that has worked."""
    with suppress(Exception):
        async with asyncio.timeout(_CANCEL_SECONDS):
            await db.execute("SELECT")


def _may_pass(error: BaseException) -> bool:
    return (getattr(error, "sqlstate", None) or "").startswith(_PASSING_STATES)


def _is_misconfigured(error: Exception) -> bool:
    if isinstance(error, asyncpg.PostgresError):
        return not _may_pass(error)
    return isinstance(error, ValueError | ssl.SSLError) and not isinstance(error, _TLS_CUT_OFF)


def _why_not_connected(error: Exception) -> str:
    reason = _reason(error)
    if isinstance(error, ssl.SSLCertVerificationError):
        return (
            f"its TLS certificate failed verification ({error.verify_message}): use a host name "
            f"that the certificate lists, and {_NAME_AN_AUTHORITY}"
        )
    if isinstance(error, ssl.SSLError):
        return f"TLS failed: {reason}"
    if isinstance(error, asyncpg.ClientConfigurationError):
        if reason.startswith("root certificate"):
            return f"{reason}: {_NAME_AN_AUTHORITY}"
        unquoted = re.sub(r"""['"].*""", "…", reason)  # it may quote the URL
        return f"{unquoted}; check its options"
    if isinstance(error, ValueError):  # its text may quote the URL
        return f"{MALFORMED}; and check its options"
    if isinstance(error, asyncpg.TargetServerAttributeNotMatched):
        return "it is a replica or is read-only, and the URL must list the primary"
    if _UNKNOWN_OPTION.search(reason):
        return f"{reason}: take that option out of the URL"
    return reason


def _reason(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return "it did not answer in time"
    if isinstance(error, ConnectionRefusedError):
        return "connection refused"
    if getattr(error, "sqlstate", "") == _READ_ONLY:
        return "it is a replica or is read-only"
    return str(error).partition("\n")[0][:300] or type(error).__name__
