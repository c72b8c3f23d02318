"""Serves a running federation. Its loop only takes samples; other threads do the rest."""

import asyncio
import contextvars
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from functools import cache, partial

import anyio
import msgspec
from msgspec.structs import replace
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from unknot.actors.api.federation import Federation
from unknot.core.checks import require_type
from unknot.core.gil import GilSharing
from unknot.core.log import place
from unknot.dashboard.chains import LiveChains
from unknot.dashboard.controls import Controls
from unknot.dashboard.history import History
from unknot.dashboard.page import render
from unknot.dashboard.server import LOOPBACK, Server
from unknot.dashboard.situation import Situation
from unknot.dashboard.view import Update
from unknot.events import Event
from unknot.journal.observer import DEFAULT_INTERVAL, Observer, check_settings
from unknot.journal.phrases import duration
from unknot.journal.records import Dropped, Record
from unknot.journal.status import Status, Verdict

KEEPS_SECONDS = 15 * 60.0
MAX_PENDING = 20_000
"""Records that wait for the history. Samples and alarms may take as many again."""
BLOCKED_AFTER = 5.0
"""Seconds without a beat, after which the app's loop counts as blocked."""
_MAX_FRAMES = 20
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
    operator_token: str | None = None,
) -> AsyncIterator[str]:
    """Serve a page of the federation until the block ends, and yield its URL.

    The page is read-only and has no login. `unknot ps URL` prints what it shows.

        async with Federation() as federation, unknot.dashboard.serve(federation) as url:
            print(url)

    Args:
        federation: The one to show. It need not have been entered yet.
        host: Where to listen.
        port: 0 takes any that is free.
        allowed_hosts: Names that a request's `Host` may have, besides `host` and the loopback's.
        interval: Seconds between samples.
        operator_token: A secret of 16 characters or more. Whoever has it may use `unknot abort`,
            `drain`, `resend` and `cancel`. With none, nobody can.

    Raises:
        OSError: The port is in use.
        TypeError, ValueError: A setting is wrong.
    """
    check_settings(federation, interval)
    require_type("host", host, str)
    if not host:
        raise ValueError('host is empty: write "0.0.0.0" to listen on every interface')
    if isinstance(allowed_hosts, str):
        raise TypeError(f"allowed_hosts takes a list: write allowed_hosts=[{allowed_hosts!r}]")
    feed = _Feed(federation, interval)
    chains = LiveChains(federation, interval)
    page = cache(partial(render, None))
    routes = [*feed.routes(), *chains.routes(), *Controls(federation, operator_token).routes()]
    server = Server(page, routes, host=host, port=port, allowed_hosts=allowed_hosts)
    with GilSharing(_DIGEST_SECONDS), chains:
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
        self._loop_thread = threading.get_ident()
        self._situation = Situation()
        self._history = History(self._situation, least_bar=1.0)
        self._lock = threading.Lock()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._digest, name="unknot history", daemon=True)

    def start(self) -> None:
        self._observer = Observer(self._federation, self._put, self._interval)
        self._beat()
        self._take_pending()
        self._process = self._situation.processes[0]
        self._thread.start()

    def detach(self) -> None:
        self._observer.close()
        self._timer.cancel()
        self._stopping.set()

    def join(self) -> None:
        self._thread.join()

    def routes(self) -> list[Route]:
        return [Route("/update", self._send_update), Route("/status", self._send_status)]

    async def _send_update(self, request: Request) -> Response:
        """`after` is the id of the last moment that the page has."""
        try:
            after = int(request.query_params.get("after", "0"))
        except ValueError:
            return PlainTextResponse("`after` must be a moment's number", status_code=400)
        with self._lock:
            run = self._history.run("Live", unix_time=self._process.start.unix_time)
        fresh = [moment for moment in run.moments if moment.id > after]
        kept = [moment.id for moment in run.moments]
        return _json(Update(replace(run, moments=fresh), kept, *self._silence()))

    async def _send_status(self, request: Request) -> Response:
        with self._lock:
            moment = self._history.latest()
        verdicts = moment.verdicts()
        silent_for, blocked_at = self._silence()
        if silent_for >= BLOCKED_AFTER:
            sentence = f"It has run nothing for {duration(silent_for)}. The rest is from before."
            verdicts.insert(0, Verdict("alarm", "The app’s event loop is blocked", sentence))
        status = Status(
            unix_time=self._process.start.unix_time + moment.time,
            mode=self._process.start.mode,
            verdicts=verdicts,
            caveats=moment.caveats,
            knots=moment.standing,
            stuck=moment.stuck,
            slow=moment.slow,
            actors=moment.table,
            actors_in_all=moment.actors,
            blocked_at=blocked_at,
            nodes=moment.nodes,
            stores=moment.stores,
            quotas=moment.quotas,
            quotas_omitted=moment.quotas_omitted,
        )
        return _json(status)

    def _silence(self) -> tuple[float, tuple[str, ...]]:
        """For how long the app's loop has run no beat and, if it is blocked, where."""
        silent_for = time.monotonic() - self._beat_at
        frame = sys._current_frames().get(self._loop_thread)
        if silent_for < BLOCKED_AFTER or frame is None:
            return silent_for, ()
        frames = list(traceback.walk_stack(frame))[:_MAX_FRAMES]
        return silent_for, tuple(place(each) for each, _ in reversed(frames))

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
                    self._history.advance(record + self._situation.processes[0].offset)
                    self._history.forget_before(self._situation.now - KEEPS_SECONDS)
                else:
                    self._history.add(record)


def _json(value: msgspec.Struct) -> Response:
    return Response(msgspec.json.encode(value), media_type="application/json")
