"""Idempotency keys: every proposal with one key follows one run, and gets its outcome.

A `KeyTable` owns the runs that are open and the outcomes that are kept. The proposals are parked
on their run, which is a call of its own.
"""

import sys
from collections import OrderedDict
from typing import Any

from unknot.actors.border import values
from unknot.actors.kernel.call import BLOCKED, QUEUED, Call
from unknot.actors.kernel.wait import Graph
from unknot.core.errors import UnknotError
from unknot.core.recovery import Node

KEPT_SECONDS = 3600.0
MAX_KEPT = 4096
MAX_KEPT_BYTES = 64 * 1024 * 1024
"""Finished outcomes, for each proposer at each executor. The oldest go first."""

Key = tuple[str, str]
"""A method, and the proposer's own key."""


class SharedRun:
    """The `Reply` of a keyed run. Once started it outlives its callers, who may ask again."""

    run: Call | None = None

    def __init__(self, table: "KeyTable", key: Key) -> None:
        self._table = table
        self.key = key
        self.followers: dict[Call, None] = {}
        self.result: Any = None
        self.error: BaseException | None = None
        self._done = False

    @property
    def started(self) -> bool:
        return self.run is None or self.run.started

    @property
    def status(self) -> str:
        return "queued" if self._is_queued() else "running"

    def describe(self, call: Call, key: str, graph: Graph) -> Node | None:
        if self.run is None or self._is_queued():
            return call.describe_unstarted(key, graph)
        return Node(key, "group", graph.edges_to([self.run]))

    def follow(self, call: Call) -> None:
        self.followers[call] = None
        if self._done:
            self._answer(call)

    def leave(self, call: Call) -> None:
        del self.followers[call]
        if not self.followers and self.run is not None and not self.run.started:
            self.run.cancel()

    def done(self) -> bool:
        return self._done

    def set_result(self, result: Any) -> None:
        self.result = result
        self._finish(keep=True)

    def set_exception(self, error: BaseException) -> None:
        self.error = error
        self._finish(keep=not isinstance(error, UnknotError) or error.started is not False)

    def cancel(self) -> None:
        if not self._done:
            self.set_exception(UnknotError("the run was cancelled", started=False))

    def _is_queued(self) -> bool:
        return self.run is not None and self.run.state in (QUEUED, BLOCKED)

    def _finish(self, *, keep: bool) -> None:
        assert self.run is not None
        now, self.run, self._done = self.run.home.time(), None, True
        self._table.finished(self, now, keep=keep)
        for call in list(self.followers):
            self._answer(call)
        if self.error is not None:
            self.error.__traceback__ = None  # or it would keep the handler's frames for an hour

    def _answer(self, call: Call) -> None:
        if self.error is not None:
            call.deliver(self.error)
        else:
            call.answer(self.result)
        call.cancel()


class KeyTable:
    """One proposer's keys at one executor."""

    def __init__(self) -> None:
        self.open: dict[Key, SharedRun] = {}
        self._kept: OrderedDict[Key, tuple[SharedRun, float, int]] = OrderedDict()
        self._kept_bytes = 0

    def find(self, key: Key, now: float) -> SharedRun | None:
        self._trim(now)
        return self.open.get(key) or (self._kept[key][0] if key in self._kept else None)

    def finished(self, shared: SharedRun, now: float, *, keep: bool) -> None:
        del self.open[shared.key]
        if keep:
            size = _size(shared.result if shared.error is None else shared.error.args)
            self._kept[shared.key] = (shared, now + KEPT_SECONDS, size)
            self._kept_bytes += size
            self._trim(now)

    def _trim(self, now: float) -> None:
        while self._kept:
            _, expires, size = next(iter(self._kept.values()))
            if now < expires and len(self._kept) <= MAX_KEPT and self._kept_bytes <= MAX_KEPT_BYTES:
                return
            self._kept.popitem(last=False)
            self._kept_bytes -= size


def _size(value: object) -> int:
    try:
        return len(values.encode(value))
    except ValueError:  # inside a domain a result can be any object
        return sys.getsizeof(value)
