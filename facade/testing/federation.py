"""A federation whose domains can crash and restart."""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

from unknot.actors.actor import Actor
from unknot.actors.api.domain import Domain
from unknot.actors.api.federation import Federation
from unknot.actors.call import Call, current_turn
from unknot.actors.core import Core
from unknot.actors.shutdown import fail_open_calls, halt
from unknot.policies.recovery.settings import Recovery
from unknot.testing.faults import BadSetUp, Crash
from unknot.testing.loop import SeededLoop
from unknot.testing.network import SimulatedNetwork
from unknot.transport.errors import DomainUnreachable

A = TypeVar("A", bound=Actor)


class _RestartableDomain(Domain):
    """It remembers what a process's set-up code would spawn again."""

    def __init__(self, core: Core) -> None:
        super().__init__(core)
        self.set_up: dict[str, tuple[Callable[[], Actor], dict[str, Any]]] = {}

    async def spawn(self, factory: Callable[[], A], name: str, **settings: Any) -> A:
        ref = await super().spawn(factory, name, **settings)
        if not isinstance(current_turn.get(), Call):
            self.set_up[name] = (factory, settings)
        return ref


class SimulatedFederation(Federation):
    _domain_class = _RestartableDomain

    def __init__(self, recovery: Recovery, network: SimulatedNetwork, loop: SeededLoop) -> None:
        super().__init__(recovery=recovery, transport=network)
        self._hub.new_task = loop.new_task
        self._network = network

    def has_deadlines(self) -> bool:
        return any(core.deadlines.pending() for core in self._cores())

    async def suffer(self, crash: Crash) -> None:
        await asyncio.sleep(crash.at)
        core = self._domains.get(crash.domain)
        if core is None:
            known = ", ".join(self._domains) or "none"
            raise BadSetUp(f"{crash} names no domain that exists by then; there are: {known}")
        if core.halted:
            return
        domain = core.public
        assert isinstance(domain, _RestartableDomain)
        alive = {
            name: how for name, how in domain.set_up.items() if f"{core.name}/{name}" in core.cells
        }
        self._network.unplug(core.name)
        core.halted = True
        fail_open_calls(
            [core],
            lambda call: DomainUnreachable(f"domain {core.name} crashed", started=call.started),
            hooks=True,
        )
        await halt([core])
        if crash.restart_after is None:
            return
        await asyncio.sleep(crash.restart_after)
        await core.attach(self._network)
        # Side by side, since an `on_start` may call an actor that was spawned after it.
        await asyncio.gather(
            *(domain.spawn(factory, name, **how) for name, (factory, how) in alive.items())
        )
