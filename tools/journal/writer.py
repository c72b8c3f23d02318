"""Writes records to a file from a thread, so that a slow disk never holds up the loop."""

import asyncio
import os
import threading
import time
from pathlib import Path
from typing import BinaryIO, Self

import anyio
import msgspec
from msgspec.structs import replace

from unknot.actors.api.federation import Federation
from unknot.core.checks import require_count
from unknot.core.gil import GilSharing
from unknot.core.log import log
from unknot.journal.observer import DEFAULT_INTERVAL, Observer, check_settings
from unknot.journal.records import MAX_LINE_BYTES, Alive, Dropped, Record, Start
from unknot.journal.sieve import Sieve

HEARTBEAT = 2.0
"""The longest that a living process leaves its journal silent, which bounds the time of a death."""
_SECONDS_BETWEEN_WRITES = 0.1
"""Waking the thread for each event would slow the loop."""


class Journal:
    """An async context manager that appends a federation's events and waits to a file.

    `unknot dashboard` opens the file. It holds no argument or result, and is never rotated.

        async with Federation() as federation, Journal(federation, "app.jsonl"):
            ...

    Args:
        federation: The one to record. It need not have been entered yet.
        path: The file. If it does not exist, it is made private to its owner.
        interval: Seconds between samples of the waits and the actors.
        buffer: Bytes that may wait for the disk. A record that does not fit is dropped.

    Raises:
        OSError: On entry, if the file cannot be opened. A later failure to write is only logged.
        TypeError, ValueError: A setting is wrong.
    """

    def __init__(
        self,
        federation: Federation,
        path: str | os.PathLike[str],
        *,
        interval: float = DEFAULT_INTERVAL,
        buffer: int = MAX_LINE_BYTES,
    ) -> None:
        check_settings(federation, interval)
        require_count("buffer", buffer)
        self._federation, self._path = federation, Path(path)
        self._interval, self._buffer = interval, buffer
        self._lock = threading.Lock()
        self._unwritten = bytearray()
        self._dropped = self._noted = 0
        self._now = self._put_at = 0.0
        """The time of the last record, by the loop's clock and by the monotonic one."""
        self._entered = False
        self._closing = threading.Event()
        self._sharing = GilSharing(DEFAULT_INTERVAL)

    @property
    def dropped(self) -> int:
        """How many records were lost to a slow or full disk. The file says where."""
        return self._dropped

    async def __aenter__(self) -> Self:
        if self._entered:
            raise RuntimeError("a Journal can be entered only once: make a new one")
        self._entered = True
        with self._sharing:
            file = await asyncio.to_thread(_open_for_append, self._path)
        self._sharing.start()
        self._thread = threading.Thread(target=self._write, args=(file,), daemon=True)
        self._observer = Observer(self._federation, self._put, self._interval)
        self._sieve = Sieve(self._federation, self._put, self._interval)
        self._thread.start()
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._sieve.close()
        self._observer.close()
        self._closing.set()
        with anyio.CancelScope(shield=True), self._sharing:
            await asyncio.to_thread(self._thread.join)

    def _put(self, record: Record) -> None:
        if isinstance(record, Start):
            record = replace(record, heartbeat=HEARTBEAT)
        line = msgspec.json.encode(record) + b"\n"
        with self._lock:
            self._now, self._put_at = record.time, time.monotonic()
            fits = len(self._unwritten) + len(line) <= self._buffer and len(line) <= MAX_LINE_BYTES
            if fits or isinstance(record, Start):
                self._note_drops()
                self._unwritten += line
            else:
                self._dropped += 1

    def _note_drops(self) -> None:
        if count := self._dropped - self._noted:
            self._noted += count
            self._unwritten += msgspec.json.encode(Dropped(time=self._now, count=count)) + b"\n"

    def _beat(self) -> None:
        """The thread does this, or a blocked loop would pass for a dead process."""
        with self._lock:
            silence = time.monotonic() - self._put_at
            if silence >= HEARTBEAT and not self._unwritten:
                self._now, self._put_at = self._now + silence, self._put_at + silence
                self._unwritten += msgspec.json.encode(Alive(time=round(self._now, 3))) + b"\n"

    def _write(self, file: BinaryIO) -> None:
        """What a full disk refuses stays in the buffer, and is tried again."""
        failing = last = False
        with file:
            while not last:
                last = self._closing.wait(_SECONDS_BETWEEN_WRITES)
                self._beat()
                try:
                    self._flush(file)
                    failing = False
                except OSError as error:
                    if not failing:
                        log.error("the journal %s cannot be written: %s", self._path, error)
                    failing = True
        self._dropped += self._unwritten.count(b"\n")

    def _flush(self, file: BinaryIO) -> None:
        while True:
            with self._lock:
                if not self._unwritten:
                    self._note_drops()
                data = bytes(self._unwritten)
            written = file.write(data) if data else 0
            with self._lock:
                del self._unwritten[:written]
                if written == len(data) and self._dropped == self._noted:
                    return


def _open_for_append(path: Path) -> BinaryIO:
    """A crash may have left half a line, which must not run into the next."""
    if path.is_file() and path.stat().st_size:
        with path.open("r+b") as file:
            file.seek(-1, os.SEEK_END)
            if file.read(1) != b"\n":
                file.write(b"\n")
    return open(path, "ab", buffering=0, opener=private)


def private(path: str, flags: int) -> int:
    """An `opener` for `open`. Only its owner can use a new file, and an old one keeps its mode."""
    return os.open(path, flags, 0o600)
