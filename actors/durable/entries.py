"""Reading a stored log: a range of it, or all that it has and gets.

A `Tail` owns what the followers of one log share, which is its bounds and its recent entries.
"""

import asyncio
from collections import OrderedDict
from collections.abc import AsyncGenerator, AsyncIterator, Iterable
from typing import Final

from unknot.actors.kernel.outcome import with_started
from unknot.core.errors import StoreError, UnknotError
from unknot.storage.rows import PAGE_BYTES, Entry
from unknot.storage.store import Store

_SHARED_BYTES: Final = 8 * PAGE_BYTES
_BYTES_BESIDE_DATA: Final = 200
"""About what an entry takes in memory when it is empty."""
ALL: Final = 2**62
"""An offset that is past the end of any log."""


async def pages(store: Store, address: str, log: str, offsets: range) -> AsyncIterator[list[Entry]]:
    """Every entry at `offsets`. Raises `StoreError` if one has gone."""
    start = offsets.start
    while start < offsets.stop:
        page = await store.entries(address, log, start, offsets.stop)
        if not page or page[-1].offset != start + len(page) - 1:
            raise StoreError(f"entries of the log {log} of {address} have been deleted: read again")
        start += len(page)
        yield page


class Tail:
    """The committed part of one log. A follower that falls behind reads from the store."""

    def __init__(self, store: Store, address: str, name: str, offsets: range) -> None:
        self._store = store
        self._address = address
        self.name = name
        self.offsets = offsets
        self._is_closed = False
        self._error: UnknotError | None = None
        self._followers = 0
        self._shared: OrderedDict[int, Entry] = OrderedDict()
        self._shared_bytes = 0
        self._reading = asyncio.Lock()
        self._changed = asyncio.Event()

    def move(self, name: str, offsets: range, added: Iterable[Entry] = ()) -> None:
        """A commit has changed the log."""
        if name != self.name:
            self._unshare(0)
        self.name, self.offsets = name, offsets
        if self._followers:
            self._share(entry for entry in added if entry.log == name)
            self._wake()

    def close(self, error: UnknotError | None = None) -> None:
        """No more entries come here, so each follower ends, or raises, when it has caught up."""
        self._is_closed, self._error = True, error
        self._wake()

    async def follow(self, after: int) -> AsyncGenerator[Entry]:
        self._followers += 1
        try:
            while True:
                offset = max(after + 1, self.offsets.start)
                if offset >= self.offsets.stop:
                    if self._error is not None:
                        raise with_started(self._error, self._error.started)
                    if self._is_closed:
                        return
                    await self._changed.wait()
                elif (entry := self._shared.get(offset) or await self._read(offset)) is not None:
                    after = offset
                    yield entry
        finally:
            self._followers -= 1
            if not self._followers:
                self._unshare(0)

    async def _read(self, offset: int) -> Entry | None:
        """None if a commit has dropped it meanwhile."""
        async with self._reading:
            name, before = self.name, self.offsets
            if offset not in self._shared and offset in before:
                page = await self._store.entries(self._address, name, offset, before.stop)
                if name == self.name:
                    self._share(page)
                if offset not in self._shared and before is self.offsets:
                    if self._is_closed:  # its entries have been deleted
                        self.offsets = range(before.stop, before.stop)
                        return None
                    await self._changed.wait()  # for the news of the commit that dropped it
            return self._shared.get(offset) if offset in self.offsets else None

    def _share(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            if entry.offset not in self._shared:
                self._shared[entry.offset] = entry
                self._shared_bytes += len(entry.data) + _BYTES_BESIDE_DATA
        self._unshare(_SHARED_BYTES)

    def _unshare(self, down_to: int) -> None:
        while self._shared_bytes > down_to:
            self._shared_bytes -= len(self._shared.popitem(last=False)[1].data) + _BYTES_BESIDE_DATA

    def _wake(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()
