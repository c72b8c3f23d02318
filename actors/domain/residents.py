"""The actors that a spread domain's `setup` spawns. Each runs only at the owner of its address."""

import asyncio
from collections.abc import Collection
from functools import partial
from typing import Final

from unknot.actors.domain.directory import Directory
from unknot.actors.domain.lifecycle import Factory
from unknot.actors.domain.spawner import Spawner, SpawnOptions
from unknot.actors.kernel.placement import SERVING, SETUP, Partition, Placement
from unknot.actors.kernel.scheduler import Scheduler
from unknot.actors.kernel.wait import Home, current_activity
from unknot.core.backoff import backoff
from unknot.core.shares import partition_of

_FIRST_RETRY: Final = 0.25
_LONGEST_RETRY: Final = 30.0


class Residents:
    def __init__(
        self,
        home: Home,
        placement: Placement,
        directory: Directory,
        spawner: Spawner,
        scheduler: Scheduler,
    ) -> None:
        self._home = home
        self._placement = placement
        self._directory = directory
        self._spawner = spawner
        self._scheduler = scheduler
        self._declared: dict[str, tuple[Factory, SpawnOptions]] = {}

    async def declare(
        self, address: str, factory: Factory, options: SpawnOptions, parent: object
    ) -> type:
        """Spawn it if it is this node's, and return its class."""
        activity = current_activity.get()
        if not self._placement.is_in_setup or (activity is not None and activity.home is not None):
            raise ValueError(
                f"{address} cannot be spawned here: domain {self._home.name} is spread, so every "
                "node must know of it. Spawn it in `setup`, or host its kind"
            )
        if parent is not None:
            raise ValueError(
                f"{address} cannot have a parent: domain {self._home.name} is spread, so the two "
                "may be in different processes"
            )
        if address in self._declared:
            raise ValueError(f"{address} is already running: choose another name")
        self._declared[address] = factory, options
        try:
            if self._placement.owns(address):
                return type((await self._spawner.spawn(address, factory, options, None)).actor)
            # Only an instance tells what a function makes. No hook of this one runs.
            sample = self._spawner.create(address, factory, options)
            self._spawner.lifecycle_of(sample).end()
            return type(sample.actor)
        except BaseException:
            del self._declared[address]
            raise

    def clear(self) -> None:
        self._declared.clear()

    def start_in(self, partitions: Collection[int]) -> None:
        """Their mailboxes exist at once, so that calls queue behind `on_start`."""
        for address in self._declared:
            if partition_of(address) in partitions:
                self._start(address, self._placement.partition_of(address), _FIRST_RETRY)

    def _start(self, address: str, partition: Partition, pause: float) -> None:
        try:
            made = self._spawner.create(address, *self._declared[address])
            starting = self._spawner.begin(made)
        except Exception as error:
            (starting := self._home.loop.create_future()).set_exception(error)
        work = partial(self._see_through, address, partition, starting, pause)
        self._scheduler.start_background(self._home, address, "spawn", work)

    async def _see_through(
        self, address: str, partition: Partition, starting: "asyncio.Future[None]", pause: float
    ) -> None:
        """Nobody awaits this spawn, so one that fails is reported and tried again."""
        try:
            await starting
        except Exception as error:
            self._home.events.report_lost(address, "on_start", error)
            await asyncio.sleep(pause)
            if partition.phase in (SETUP, SERVING) and self._directory.find(address) is None:
                self._start(address, partition, backoff(pause, _LONGEST_RETRY))
