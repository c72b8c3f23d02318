"""One SQLite connection and the thread that owns it. Errors leave here as `StoreError`s."""

import asyncio
import contextlib
import os
import queue
import sqlite3
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from unknot.core.errors import StoreError
from unknot.core.gil import GilSharing
from unknot.core.shares import partition_of
from unknot.storage.store import OutcomeUnknown, StoreUnavailable

T = TypeVar("T")

LOCK_SECONDS = 5.0
LEAST_VERSION = (3, 24, 0)
"""The first with `ON CONFLICT DO UPDATE`, which the schema's triggers use."""
_HELP_AFTER_SECONDS = 0.003
_CREATING = threading.Lock()


class DiskFull(StoreError):
    """It is not `StoreUnavailable`, since a smaller write may still fit."""


def check_library() -> None:
    """Refuse a SQLite that cannot run our SQL, before it touches a file."""
    with contextlib.closing(sqlite3.connect(":memory:")) as db:
        try:
            db.execute("SELECT * FROM json_each('[]')")
            lacks = ""
        except sqlite3.OperationalError:  # they were an option of the build until 3.38
            lacks = " without them"
    if lacks or sqlite3.sqlite_version_info < LEAST_VERSION:
        raise StoreError(
            f"a store needs SQLite {'.'.join(map(str, LEAST_VERSION))} or later with its JSON "
            f"functions, and this Python has {sqlite3.sqlite_version}{lacks}: use a Python with "
            "a newer SQLite, or a postgresql:// store"
        )


def _create_private(path: Path) -> None:
    """SQLite gives the log and its index the mode of this file, and reports what fails here.

    Closing a descriptor drops all of the process's locks on its file. So a file that exists is
    never opened, and another thread that would create this one waits until it is closed.
    """
    with _CREATING, contextlib.suppress(OSError):
        Path(os.path.realpath(path)).touch(0o600, exist_ok=False)


def fold_log(db: sqlite3.Connection) -> bool:
    """Move the log's commits into the file and empty it. False if a reader or the disk forbids."""
    is_held_up = True
    (patience,) = db.execute("PRAGMA busy_timeout").fetchone()
    db.execute("PRAGMA busy_timeout = 0")  # or a long scan would hold up every write
    with contextlib.suppress(sqlite3.OperationalError):
        is_held_up = db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]
    db.execute(f"PRAGMA busy_timeout = {patience}")
    return not is_held_up


class Connection:
    """Jobs run in the order given, and each runs to its end even if its caller is cancelled.

    One job waits `LOCK_SECONDS` for another process's lock. If that is in vain, later jobs try
    once without waiting until the lock is gone, so that their waits do not add up.
    """

    def __init__(self, path: Path, name: str, *, create: bool = False, views: str = "") -> None:
        self._path = path
        self._name = name
        self._create = create
        self._views = views
        self._loop = asyncio.get_running_loop()
        self._jobs: queue.SimpleQueue[tuple[Callable[..., Any] | None, Any, asyncio.Future[Any]]]
        self._jobs = queue.SimpleQueue()
        self._closed = False
        self._locked_out = False
        self._open_jobs = 0
        self._sharing = GilSharing(_HELP_AFTER_SECONDS)
        threading.Thread(target=self._serve, name="unknot-sqlite", daemon=True).start()

    def run(self, job: Callable[..., T], *args: object) -> asyncio.Future[T]:
        """Call `job(db, *args)` on the thread."""
        if self._closed:
            raise StoreUnavailable(f"{self._name} is closed")
        return self._submit(job, args)

    async def aclose(self) -> None:
        if not self._closed:
            self._closed = True
            await self._submit(None, ())

    def _submit(self, job: Callable[..., T] | None, args: tuple[object, ...]) -> asyncio.Future[T]:
        result: asyncio.Future[T] = self._loop.create_future()
        self._open_jobs += 1
        self._sharing.start()
        self._jobs.put((job, args, result))
        return result

    def _settle(self, result: asyncio.Future[T], value: T, failure: StoreError | None) -> None:
        self._open_jobs -= 1
        if not self._open_jobs:
            self._sharing.stop()
        if result.done():
            return
        if failure is None:
            result.set_result(value)
        else:
            result.set_exception(failure)

    def _serve(self) -> None:
        db = None
        while True:
            job, args, result = self._jobs.get()
            value = failure = None
            try:
                if job is not None:
                    db = db or self._connect()
                    self._check_still_there()
                    value = self._try(db, job, args)
                elif db is not None:
                    db.close()
            except sqlite3.Error as error:
                failure = self._explain(error)
            except StoreError as error:
                failure = error
            except Exception as error:
                failure = StoreError(f"{self._name} cannot take this value: {error}")
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._settle, result, value, failure)
            if job is None:
                return
            del args, result, value, failure  # an idle thread should not keep the last rows alive

    def _try(self, db: sqlite3.Connection, job: Callable[..., T], args: tuple[object, ...]) -> T:
        if not self._locked_out:
            return job(db, *args)
        db.execute("PRAGMA busy_timeout = 0")
        written = db.total_changes
        value = job(db, *args)
        if db.total_changes > written or not written:  # for a writer, a read proves nothing
            self._locked_out = False
            db.execute(f"PRAGMA busy_timeout = {round(LOCK_SECONDS * 1000)}")
        return value

    def _connect(self) -> sqlite3.Connection:
        if self._create:
            _create_private(self._path)
        if os.path.isfile(self._path) and os.path.getsize(self._path) == 1:
            raise self._not_a_database()  # SQLite would take it for empty, and overwrite it
        uri, timeout = f"{self._path.as_uri()}?mode=rw", 0 if self._locked_out else LOCK_SECONDS
        db = sqlite3.connect(uri, uri=True, timeout=timeout, isolation_level=None)
        try:
            db.execute("PRAGMA synchronous = FULL")
            db.execute("PRAGMA fullfsync = ON")  # on macOS, a plain sync stops at the disk's cache
            db.execute("PRAGMA secure_delete = ON")  # or a forgotten state stays in free pages
            db.execute(f"PRAGMA journal_size_limit = {64 << 20}")
            db.create_function("partition_of", 1, partition_of, deterministic=True)
            db.executescript(self._views)
        except sqlite3.Error:
            db.close()
            raise
        self._file = os.stat(self._path)
        return db

    def _check_still_there(self) -> None:
        """SQLite would go on confirming commits to a file that has been deleted."""
        with contextlib.suppress(OSError):
            if os.path.samestat(os.stat(self._path), self._file):
                return
        raise StoreUnavailable(
            f"{self._name} has been deleted, moved or replaced while in use: "
            "put it back, or restart the process"
        )

    def _explain(self, error: sqlite3.Error) -> StoreError:
        name, path = self._name, self._path
        code = getattr(error, "sqlite_errorcode", 0)
        match code & 0xFF:
            case sqlite3.SQLITE_FULL:
                return DiskFull(f"the disk that holds {name} is full: free some space")
            case sqlite3.SQLITE_BUSY | sqlite3.SQLITE_LOCKED | sqlite3.SQLITE_PROTOCOL:
                self._locked_out = True
                return StoreUnavailable(f"{name} is locked by another process")
            case sqlite3.SQLITE_NOTADB:
                return self._not_a_database()
            case sqlite3.SQLITE_CORRUPT:
                return StoreUnavailable(f"{name} is damaged ({error}): restore it from a copy")
            case sqlite3.SQLITE_CANTOPEN | sqlite3.SQLITE_READONLY:
                return StoreUnavailable(f"cannot use {name}: {self._why_shut(error)}")
            case sqlite3.SQLITE_IOERR if code == sqlite3.SQLITE_IOERR_FSYNC:
                return OutcomeUnknown(f"the disk did not confirm a write to {name} ({error})")
            case sqlite3.SQLITE_IOERR:
                return StoreUnavailable(
                    f"{name} met a {error} ({error.sqlite_errorname}): check that the disk that "
                    f"holds {path.parent} works and is not full, and that no quota is reached"
                )
        return StoreError(f"{name} refused the operation: {error}")

    def _not_a_database(self) -> StoreError:
        return StoreError(f"{self._name} is not a SQLite database, so it is not an unknot store")

    def _why_shut(self, error: sqlite3.Error) -> str:
        path, folder = self._path, self._path.parent
        if os.path.isdir(path):
            return f"it is a folder; name a file in it, such as {path / 'store.db'}"
        if not os.path.isdir(folder):
            return f"the folder {folder} does not exist"
        if not os.path.exists(path) and not self._create:
            return "there is no such file"
        if os.path.exists(path) and not os.access(path, os.R_OK | os.W_OK):
            return "the file is read-only, or belongs to another user"
        if not os.access(folder, os.W_OK):
            return f"the folder {folder} is read-only, and SQLite keeps its log beside the file"
        return str(error)
