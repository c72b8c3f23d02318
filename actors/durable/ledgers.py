"""Keeps quotas' ledgers beyond their actors: in the store, or with none, in the process.

A stored ledger is a receipt at the quota's address, so it is purged when it no longer matters.
"""

import contextvars
from collections.abc import Callable
from typing import Final

from msgspec import msgpack

from unknot.actors.kernel.wait import Home
from unknot.core.errors import StoreError
from unknot.policies.quota.decisions import Saved
from unknot.storage.rows import Change, Receipt
from unknot.storage.writer import Writer

_KEY: Final = "quota"
_decode: Final = msgpack.Decoder(tuple[Saved, float]).decode

Then = Callable[[StoreError | None], None]


class StoredLedgers:
    """The ledgers of a domain that has a store."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._now = writer.lease.clock.now

    async def load(self, address: str) -> tuple[Saved, float] | None:
        await self._writer.flush(address)
        if (receipt := await self._writer.store.receipt(address, _KEY)) is None:
            return None
        ledger, saved_at = _decode(receipt.reply)
        return ledger, max(0.0, self._now() - saved_at)

    def save(self, address: str, ledger: Saved, seconds: float, then: Then) -> None:
        now = self._now()
        receipt = Receipt(address, _KEY, "", msgpack.encode((ledger, now)), now + seconds)
        outcome = self._writer.commit(Change(address, receipts=(receipt,)))
        outcome.add_done_callback(lambda done: then(done.result()), context=contextvars.Context())


class MemoryLedgers:
    """The ledgers of a domain with no store. They are lost with the process."""

    def __init__(self, home: Home) -> None:
        self._home = home
        self._kept: dict[str, tuple[Saved, float, float]] = {}
        """Each ledger, when it was saved and when it expires. The oldest save comes first."""

    async def load(self, address: str) -> tuple[Saved, float] | None:
        found = self._kept.get(address)
        return found and (found[0], self._home.time() - found[1])

    def save(self, address: str, ledger: Saved, seconds: float, then: Then) -> None:
        kept, now = self._kept, self._home.time()
        kept.pop(address, None)
        kept[address] = ledger, now, now + seconds
        while kept[oldest := next(iter(kept))][2] < now:
            del kept[oldest]
        self._home.loop.call_soon(then, None, context=contextvars.Context())
