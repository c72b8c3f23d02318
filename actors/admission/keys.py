"""The receipts that an executor keeps in memory, so that a repeat of a task needs no capacity.

Every proposal with one key follows one `SharedCall`. A durable executor also stores a receipt, and
that answers a repeat which this table does not know.
"""

import sys
from collections import OrderedDict

from unknot.actors.border import receipts, values
from unknot.actors.kernel.call import Call
from unknot.actors.kernel.handlers import Handler
from unknot.actors.kernel.shared import SharedCall
from unknot.core.errors import StoreError, UnknotError, is_retryable_deadlock
from unknot.storage.rows import Receipt

MAX_KEPT = 4096
MAX_KEPT_BYTES = 64 * 1024 * 1024
"""The bounds on the finished outcomes of one proposer at one executor. The oldest go first."""


class MemoryReceipts:
    """One proposer's keys at one executor. An outcome may be any object, so it is not encoded."""

    def __init__(self) -> None:
        self.open: dict[str, SharedCall] = {}
        self._kept: OrderedDict[str, tuple[Receipt, SharedCall, int]] = OrderedDict()
        self._kept_bytes = 0

    def find(self, call: Call, handler: Handler) -> SharedCall | None:
        """The earlier call of which this one is a repeat."""
        now, name = call.home.time(), receipts.name_of(call)
        if name in self._kept:
            earlier, shared, _ = self._kept[name]
            gave_way = is_retryable_deadlock(shared.error)
            is_retry = gave_way and receipts.key_of(call).retries_deadlocks
            if not is_retry and receipts.is_repeat(call, handler, earlier, now):
                return shared
            self._drop(name)
        return self.open.get(name)

    def begin(self, call: Call) -> SharedCall:
        shared = SharedCall(call, self._end, needs_follower=True)
        self.open[receipts.name_of(call)] = shared
        return shared

    def _end(self, shared: SharedCall, call: Call) -> None:
        now, error = call.home.time(), shared.error
        receipt = receipts.receipt_for(call, now, "done")
        del self.open[receipt.key]
        never_started = isinstance(error, UnknotError) and error.started is False
        only_store_knows = isinstance(error, StoreError) and error.started is None
        if never_started or only_store_knows:
            return
        size = _size(shared.result if error is None else error.args)
        self._kept[receipt.key] = receipt, shared, size
        self._kept_bytes += size
        while self._kept:
            oldest = next(iter(self._kept.values()))[0]
            has_room = len(self._kept) <= MAX_KEPT and self._kept_bytes <= MAX_KEPT_BYTES
            if has_room and now < oldest.expires:
                return
            self._drop(oldest.key)

    def _drop(self, name: str) -> None:
        self._kept_bytes -= self._kept.pop(name)[2]


def _size(value: object) -> int:
    try:
        return len(values.encode(value))
    except ValueError:  # inside a domain a result can be any object
        return sys.getsizeof(value)
