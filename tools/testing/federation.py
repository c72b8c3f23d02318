"""A federation whose domains can crash and restart."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import cached_property
from typing import Any

from unknot.actors.api.domain import Domain
from unknot.actors.api.federation import Federation
from unknot.actors.api.support import (
    domains_of,
    has_actor,
    is_inside_actor,
    is_up,
    kill,
    make_keys_repeatable,
    revive,
)
from unknot.policies.recovery.settings import Recovery
from unknot.storage.simulated import SimulatedStore
from unknot.testing.faults import BadSetUp, Crash
from unknot.testing.network import SimulatedNetwork

_SetUp = dict[str, tuple[Callable[[], Any], dict[str, Any]]]
"""The factory and the settings of each name."""


class _RestartableDomain(Domain):
    """A domain that remembers what a process's set-up code would spawn and host again."""

    @cached_property
    def set_up(self) -> _SetUp:
        return {}

    @cached_property
    def hosted(self) -> _SetUp:
        return {}

    async def host(self, factory: Callable[[], Any], kind: str, **settings: Any) -> None:
        await super().host(factory, kind, **settings)
        if not is_inside_actor():
            self.hosted[kind] = (factory, settings)

    async def spawn(self, factory: Callable[[], Any], name: str, **settings: Any) -> Any:
        ref = await super().spawn(factory, name, **settings)
        if not is_inside_actor():
            self.set_up[name] = (factory, settings)
        return ref


class SimulatedFederation(Federation):
    """The federation that a scenario gets, on a simulated network and store."""

    _domain_class = _RestartableDomain

    def __init__(
        self, recovery: Recovery, network: SimulatedNetwork, seed: int = 0, **settings: Any
    ) -> None:
        faults = network.faults
        store = SimulatedStore(
            seed=seed,
            delay=faults.store_delay,
            failure=faults.store_failure,
            lost_ack=faults.store_lost_ack,
            until=faults.until,
            shared=False,
        )
        super().__init__(recovery=recovery, transport=network, store=store, **settings)
        self._network = network
        make_keys_repeatable(self)

    async def suffer(self, crash: Crash) -> None:
        """Kill the domain when the crash is due, and restart it if the crash says so."""
        await asyncio.sleep(crash.at)
        every = list(domains_of(self).values())
        if not (named := [each for each in every if each.name == crash.domain]):
            known = ", ".join(dict.fromkeys(each.name for each in every)) or "none"
            raise BadSetUp(f"{crash} names no domain that exists by then; there are: {known}")
        victims = {each: _set_up_again(each) for each in named if is_up(each)}
        self._network.unplug(crash.domain)
        for domain in victims:  # many clients may have the name
            await kill(self, domain)
        if victims and crash.restart_after is not None:
            await asyncio.sleep(crash.restart_after)
            for domain, set_up in victims.items():
                await revive(self, domain, set_up)


def _set_up_again(domain: Domain) -> Callable[[], Awaitable[None]]:
    assert isinstance(domain, _RestartableDomain)
    alive = {name: how for name, how in domain.set_up.items() if has_actor(domain, name)}

    async def set_up() -> None:
        for kind, (factory, how) in list(domain.hosted.items()):
            await domain.host(factory, kind, **how)
        # Side by side, since an `on_start` may call an actor that was spawned after it.
        await asyncio.gather(
            *(domain.spawn(factory, name, **how) for name, (factory, how) in alive.items())
        )

    return set_up
