"""Serves a running federation. Its loop only takes samples; other threads do the rest."""

import asyncio
import contextvars
import threading
import time
from collections import deque
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from functools import cache, partial

import anyio
import msgspec
from msgspec.structs import replace

from unknot.actors.api.federation import Federation
from unknot.dashboard.history import History
from unknot.dashboard.page import render
from unknot.dashboard.server import LOOPBACK, Server
from unknot.dashboard.view import Update
from unknot.events import Event
from unknot.journal.observer import DEFAULT_INTERVAL, Observer, check_settings
from unknot.journal.records import Dropped, Record
from unknot.transport.checks import require_type

KEEPS_SECONDS = 15 * 60.0
MAX_PENDING = 20_000
"""Records that wait for the history. Samples and alarms may take as many again."""
_BEAT_SECONDS = 1.0
_DIGEST_SECONDS = 0.1


@asynccontextmanager
async def serve(
    federation: Federation,
    *,
    host: str = LOOPBACK,
    port: int = 0,
    allowed_hosts: Iterable[str] = (),
    interval: float = DEFAULT_INTERVAL,
) -> AsyncIterator[str]:
    """Serve a read-only page of the federation until the block ends. Yields its URL.

    Port 0 takes any that is free. A request must name `host`, the loopback or one of
    `allowed_hosts`. The waits are sampled every `interval` seconds.
    """
    check_settings(federation, interval)
    require_type("host", host, str)
    if not host:
        raise ValueError('host is empty: write "0.0.0.0" to listen on every interface')
    if isinstance(allowed_hosts, str):
        raise TypeError(f"allowed_hosts takes a list: write allowed_hosts=[{allowed_hosts!r}]")
    feed = _Feed(federation, interval)
    page = cache(partial(render, None))
    server = Server(page, feed.update, host=host, port=port, allowed_hosts=allowed_hosts)
    try:
        feed.start()
        server.start()
        yield server.url
    finally:
        feed.detach()
        with anyio.CancelScope(shield=True):
            await asyncio.gather(asyncio.to_thread(server.stop), asyncio.to_thread(feed.join))


class _Feed:
    """Carries records from the app's loop to a history. That loop never takes the lock."""

    def __init__(self, federation: Federation, interval: float) -> None:
        self._federation, self._interval = federation, interval
        self._loop = asyncio.get_running_loop()
        self._pending: deque[Record | float] = deque()
        """A float is the loop's clock, which shows that a quiet app is alive."""
        self._dropped = 0
        self._history = History()
        self._lock = threading.Lock()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._digest, name="unknot history", daemon=True)

    def start(self) -> None:
        self._observer = Observer(self._federation, self._put, self._interval)
        self._beat()
        self._take_pending()
        self._thread.start()

    def detach(self) -> None:
        self._observer.close()
        self._timer.cancel()
        self._stopping.set()

    def join(self) -> None:
        self._thread.join()

    def update(self, after: int) -> bytes:
        with self._lock:
            run = self._history.run("Live")
        fresh = [moment for moment in run.moments if moment.id > after]
        # A scene can still grow while it is the latest, and the page may have left off in it.
        since = max((moment.scene for moment in run.moments if moment.id <= after), default=0)
        plans = {scene: plan for scene, plan in run.plans.items() if scene >= since}
        kept = [moment.id for moment in run.moments]
        silent_for = time.monotonic() - self._beat_at
        return msgspec.json.encode(
            Update(replace(run, moments=fresh, plans=plans), kept, silent_for)
        )

    def _put(self, record: Record) -> None:
        routine = isinstance(record, Event) and not record.noteworthy
        if len(self._pending) < (MAX_PENDING if routine else 2 * MAX_PENDING):
            self._pending.append(record)
        else:
            self._dropped += 1

    def _beat(self) -> None:
        now, self._beat_at = self._loop.time(), time.monotonic()
        if len(self._pending) < 2 * MAX_PENDING:
            if self._dropped:
                self._pending.append(Dropped(time=now, count=self._dropped))
                self._dropped = 0
            self._pending.append(now)
        self._timer = self._loop.call_later(
            _BEAT_SECONDS, self._beat, context=contextvars.Context()
        )

    def _digest(self) -> None:
        while not self._stopping.wait(_DIGEST_SECONDS):
            self._take_pending()

    def _take_pending(self) -> None:
        for _ in range(len(self._pending)):
            if self._stopping.is_set():
                return
            record = self._pending.popleft()
            with self._lock:
                if isinstance(record, float):
                    self._history.advance(record, keeping=KEEPS_SECONDS)
                else:
                    self._history.add(record)
