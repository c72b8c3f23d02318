"""Connections to one database. Errors leave here as `StoreError`s, and none holds a password.

asyncpg's own pool is not used: it waits on the server to give a connection back or to close, which
never ends once the network is cut. Here a connection that fails in any way is dropped at once.
"""

import asyncio
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from urllib.parse import parse_qsl, urlsplit

import asyncpg

from unknot.storage.store import StoreUnavailable
from unknot.transport.errors import StoreError

_CONNECT_SECONDS = 5.0
# asyncpg would send these of libpq's options to the server, which refuses them. None is needed:
# each connection and statement has a time limit here, and the rest only state a preference.
_NEEDLESS_OPTION = re.compile(
    r"(connect_timeout|keepalives\w*|tcp_user_timeout|fallback_application_name)=.*"
    r"|(channel_binding|gssencmode)=(prefer|disable)"
)
_HOST = r"(\[[^\]]*\]|[^:,\[\]]*)(:\d{0,5})?"
_FORM = (
    "the store's URL is malformed: write postgresql://user:password@host:5432/database, and "
    "percent-encode any of @ / ? # [ ] % inside a part, as in %40 for @"
)
# Connection faults, rolled-back conflicts, too many connections, and a server that is shutting
# down or starting. 25006 is a replica, which may be about to be promoted.
_PASSING_STATES = ("08", "40", "53300", "57P01", "57P02", "57P03", "57P05", "25006")
_DISK_FULL = "53100"


class Interrupted(StoreUnavailable):
    """The connection broke in mid-use, so what was sent on it may have taken effect."""


def without_secrets(url: str) -> str:
    """A password with a bare `/` or `@` would be read as a host or a port, and so be printed."""
    try:
        parts = urlsplit(url)
    except ValueError:
        raise ValueError(_FORM) from None
    hosts = parts.netloc.rpartition("@")[2]
    if url.count("@") > ("@" in parts.netloc) or not re.fullmatch(f"{_HOST}(,{_HOST})*", hosts):
        raise ValueError(_FORM)
    if any(int(port) >= 2**16 for port in re.findall(r":(\d+)(?:,|$)", hosts)):
        raise ValueError("the port in the store's URL must be below 65536")
    if "password=" in hosts + parts.path:
        raise ValueError("the options in the store's URL must follow a ?, and be joined with &")
    return f"{parts.scheme}://{hosts}{parts.path}"


class Pool:
    def __init__(self, url: str, name: str, size: int) -> None:
        place, _, query = url.partition("?")
        options = [each for each in query.split("&") if not _NEEDLESS_OPTION.fullmatch(each)]
        self._url = f"{place}?{'&'.join(options)}"
        self._application = dict(parse_qsl(query)).get("application_name", "unknot")
        self._name = name
        self._free = asyncio.Semaphore(size)
        self._idle: list[asyncpg.Connection] = []
        self._closed = False

    @asynccontextmanager
    async def connection(self, timeout: float | None) -> AsyncIterator[asyncpg.Connection]:
        """Lend a connection for up to `timeout` seconds."""
        async with self._free:
            db = self._take_idle() or await self._connect()
            try:
                async with asyncio.timeout(timeout):
                    yield db
            except BaseException as error:
                broke = db.is_closed() or isinstance(error, OSError) or _may_pass(error)
                db.terminate()
                if isinstance(error, StoreError) or not isinstance(error, Exception):
                    raise
                if broke:
                    self.drop_idle()  # after a restart they are all dead
                    raise Interrupted(f"{self._name} is away: {_reason(error)}") from None
                raise self._refusal(error) from None
            self._idle.append(db)
            if self._closed:
                self.drop_idle()

    def drop_idle(self) -> None:
        while self._idle:
            self._idle.pop().terminate()

    def close(self) -> None:
        """Connections that are lent are closed as they come back."""
        self._closed = True
        self.drop_idle()

    def _take_idle(self) -> asyncpg.Connection | None:
        while self._idle:
            if not (db := self._idle.pop()).is_closed():
                return db
        return None

    async def _connect(self) -> asyncpg.Connection:
        if self._closed:
            raise StoreUnavailable(f"{self._name} is closed")
        try:
            return await asyncpg.connect(
                self._url,
                timeout=_CONNECT_SECONDS,
                server_settings={"application_name": self._application},
                max_cached_statement_lifetime=0,
            )
        except ValueError:  # its text may quote the URL
            raise StoreError(f"{_FORM}; and check its options") from None
        except Exception as error:
            problem = f"cannot connect to {self._name}: {_reason(error)}"
            passing = _may_pass(error) or not isinstance(error, asyncpg.PostgresError)
            raise (StoreUnavailable if passing else StoreError)(problem) from None

    def _refusal(self, error: Exception) -> StoreError:
        if getattr(error, "sqlstate", "") == _DISK_FULL:
            return StoreError(f"the disk that holds {self._name} is full: free some space")
        return StoreError(f"{self._name} refused the operation: {_reason(error)}")


def _may_pass(error: BaseException) -> bool:
    return (getattr(error, "sqlstate", None) or "").startswith(_PASSING_STATES)


def _reason(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return "it did not answer in time"
    if isinstance(error, ConnectionRefusedError):
        return "connection refused"
    return str(error).partition("\n")[0][:300] or type(error).__name__
