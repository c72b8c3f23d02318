"""The domains of one process, which move to a standby together. It owns the followers.

A standby's app starts its domains one after another, so it waits at the first and has not named
the rest. Their callers would find no standby, and give up. So a holder's claims list its other
domains, and the standby opens a *follower* for each: a standby that answers callers and counts
silence, but takes nothing until the app asks for that domain.
"""

import asyncio
import contextvars
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Generic, TypeVar

from unknot.core.errors import DomainUnreachable
from unknot.transport.nats.claims import MAX_BESIDE
from unknot.transport.standby import Standby

S = TypeVar("S", bound=Standby)


class _Following:
    def __init__(self, leader: str, task: asyncio.Task[None], seconds: float) -> None:
        self.leader = leader
        """The incarnation of the standby that opened it."""
        self.task = task
        self.timer = task.get_loop().call_later(seconds, self.end)

    def end_after(self, seconds: float) -> None:
        self.timer.cancel()
        self.timer = self.task.get_loop().call_later(seconds, self.end)

    def end(self) -> None:
        if not self.task.cancelling():  # a second cancellation would cut its closing short
            self.task.cancel()


class Household(Generic[S]):
    def __init__(self, open_follower: Callable[[str], Awaitable[S]], seconds: float) -> None:
        """A follower ends `seconds` after it was last listed: the app may never ask for it."""
        self._open_follower = open_follower
        self._seconds = seconds
        self._own: Counter[str] = Counter()
        """How many links and standbys this process has for each name, less its followers."""
        self._following: dict[str, _Following] = {}
        self._ready: dict[str, S] = {}

    def join(self, domain: str) -> None:
        self._own[domain] += 1

    def leave(self, domain: str) -> None:
        self._own -= Counter([domain])

    def beside(self, domain: str) -> list[str]:
        return [name for name in self._own if name != domain][:MAX_BESIDE]

    def follow(self, leader: str, domains: Iterable[str]) -> None:
        for domain in domains:
            if domain in self._following:
                self._following[domain].end_after(self._seconds)
            elif domain not in self._own and len(self._following) < MAX_BESIDE:
                task = asyncio.create_task(self._run(domain), context=contextvars.Context())
                task.add_done_callback(partial(self._forget, domain))
                self._following[domain] = _Following(leader, task, self._seconds)

    def suspect_holders(self, leader: str) -> None:
        """The leader has won its name, so the process that held the others is going too."""
        for domain, follower in self._ready.items():
            if self._following[domain].leader == leader:
                follower.suspect_holder()

    async def take_follower(self, domain: str) -> S | None:
        """The caller must close it."""
        if (following := self._following.get(domain)) is None:
            return None
        following.end()
        if domain in self._ready:
            return self._ready.pop(domain)
        await asyncio.wait([following.task])
        return None

    async def close(self, leader: str) -> None:
        if followers := [each for each in self._following.values() if each.leader == leader]:
            for each in followers:
                each.end()
            await asyncio.wait([each.task for each in followers])

    async def _run(self, domain: str) -> None:
        # Without a login for that domain, or a right to its subjects, this is no standby for it.
        with suppress(ValueError, DomainUnreachable):
            self._ready[domain] = await self._open_follower(domain)
        try:
            await asyncio.Future()
        finally:
            if domain in self._ready:
                await self._ready.pop(domain).close()

    def _forget(self, domain: str, task: object) -> None:
        self._following.pop(domain).timer.cancel()
