"""Serves a running federation's slow and failed chains."""

import asyncio
import threading
import time
from collections import deque
from typing import Self

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from unknot.actors.api.federation import Federation
from unknot.journal.records import Calls
from unknot.journal.sieve import Sieve
from unknot.journal.timelines import Timelines

_MAX_PENDING = 100


class LiveChains:
    """A context manager, which records while it is entered. The app's loop never waits for it."""

    def __init__(self, federation: Federation, interval: float) -> None:
        self._federation, self._interval = federation, interval
        self._offset = time.time() - asyncio.get_running_loop().time()
        self._timelines = Timelines()
        self._pending: deque[Calls] = deque(maxlen=_MAX_PENDING)
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        self._sieve = Sieve(self._federation, self._put, self._interval)
        return self

    def __exit__(self, *exception: object) -> None:
        self._sieve.close()

    def routes(self) -> list[Route]:
        return [Route("/chains", self._send)]

    async def _send(self, request: Request) -> Response:
        """`id` is a chain's, a call's or a run's."""
        with self._lock:
            self._take_pending()
            report = self._timelines.report(time.time(), request.query_params.get("id", ""))
        return Response(msgspec.json.encode(report), media_type="application/json")

    def _put(self, record: Calls) -> None:
        self._pending.append(record)
        if self._lock.acquire(blocking=False):
            try:
                self._take_pending()
            finally:
                self._lock.release()

    def _take_pending(self) -> None:
        while self._pending:
            self._timelines.add(self._pending.popleft(), 0, self._offset)
