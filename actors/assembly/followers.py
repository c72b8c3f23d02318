"""Stands by for an app's later domains, while the app itself waits at its first.

An app starts its domains one after another, so a standby has not named the rest yet. Their callers
would find no standby, and give up. A *follower* keeps them waiting. It never takes a name.
"""

import asyncio
import contextvars
from collections.abc import Iterable
from contextlib import suppress

import anyio

from unknot.core.errors import DomainUnreachable
from unknot.transport.link import Transport
from unknot.transport.standby import StandbyTransport

_MAX_FOLLOWERS = 64
_PATIENCE = 5
"""How many `dead_after`s a follower outlasts the wait: the app may never start its domain."""


class Followers:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._running: dict[str, tuple[anyio.CancelScope, asyncio.Task[None]]] = {}

    def follow(self, domains: Iterable[str]) -> None:
        """Start a follower for each, or prolong the one that it has."""
        if not isinstance(transport := self._transport, StandbyTransport):
            return
        for domain in domains:
            if domain not in self._running:
                if len(self._running) >= _MAX_FOLLOWERS:
                    continue
                scope = anyio.CancelScope()
                work = self._run(transport, domain, scope)
                task = asyncio.create_task(work, context=contextvars.Context())
                self._running[domain] = scope, task
            until = anyio.current_time() + _PATIENCE * transport.dead_after
            self._running[domain][0].deadline = until

    def end(self, domain: str) -> None:
        if domain in self._running:
            self._running[domain][0].cancel()

    async def close(self) -> None:
        for domain in self._running:
            self.end(domain)
        if self._running:
            await asyncio.wait([task for _, task in self._running.values()])

    async def _run(
        self, transport: StandbyTransport, domain: str, scope: anyio.CancelScope
    ) -> None:
        standby = None
        try:
            with scope:
                # Without a login for that domain, or a right to its subjects, it stays unheard.
                with suppress(ValueError, DomainUnreachable):
                    standby = await transport.stand_by(domain)
                await anyio.sleep_forever()
        finally:
            if standby is not None:
                await standby.close()
            del self._running[domain]
