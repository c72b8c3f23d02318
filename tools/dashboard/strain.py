"""What only a series of samples shows: queues that stay long, and the share that is refused."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from unknot.actors.api.activity import ActorInfo, KindInfo
from unknot.actors.api.snapshot import ExecutorInfo
from unknot.core.address import parse
from unknot.journal.records import Sample

LONG_QUEUE = 10
"""The fewest calls in a long queue.

It must also be over twice the turns that run, and take `LONG_WAIT` to clear.
"""
LONG_WAIT = 3.0
"""The least seconds that a long queue takes to clear.

It must also stay long for that time, since a rate trails the start of a burst.
"""
REFUSALS_COUNT_FOR = 60.0


class Queue(NamedTuple):
    """The calls that wait for one actor, or for the actors of a hosted kind."""

    address: str
    calls: int
    turns_per_second: float


class Decided(NamedTuple):
    """The requests that an executor or a quota has taken or refused."""

    requests: int
    refused: int


Totals = dict[str, Decided]


@dataclass(frozen=True)
class Strain:
    """One process's strain. It never changes, so a copy of a situation can share it."""

    _long: dict[str, tuple[float, Queue]] = field(default_factory=dict)
    """Each long queue, and since when it has been so."""
    _totals: tuple[tuple[float, Totals], ...] = ()
    """At most one a second. The first is the last one that is too old to count."""

    def after(self, sample: Sample, executors: Iterable[ExecutorInfo]) -> "Strain":
        executors, now = list(executors), sample.time
        long = {
            queue.address: (self._long.get(queue.address, (now,))[0], queue)
            for queue in _long_queues(sample, executors)
        }
        totals = {each.address: _decided(each) for each in executors}
        for quota in sample.quotas:
            totals[quota.address] = Decided(quota.granted + quota.refused, quota.refused)
        kept = self._since(now)
        if kept and sample.quotas_omitted:
            # One that was left out of the samples is not new, so its past must not count as recent.
            unseen = {each.address for each in sample.quotas}.difference(kept[0][1])
            first = kept[0][1] | {address: totals[address] for address in unseen}
            kept = ((kept[0][0], first), *kept[1:])
        if kept and kept[-1][1] == totals:
            return Strain(long, kept)
        if len(kept) > 1 and now - kept[-1][0] < 1.0:
            kept, now = kept[:-1], kept[-1][0]
        return Strain(long, (*kept, (now, totals)))

    def backed_up(self, now: float) -> list[Queue]:
        """The queues that have stayed long. A hosted kind stands for its actors."""
        lasting = {at: it for at, (since, it) in self._long.items() if now - since >= LONG_WAIT}
        return [it for at, it in lasting.items() if kind_of(at) not in lasting]

    def decided(self, now: float) -> Totals:
        """The requests of the last minute, by address."""
        if not (kept := self._since(now)):
            return {}
        recent = {}
        for address, total in kept[-1][1].items():
            before = kept[0][1].get(address, Decided(0, 0))
            if total.requests < before.requests:  # it has been spawned again
                before = Decided(0, 0)
            recent[address] = Decided(
                total.requests - before.requests, max(0, total.refused - before.refused)
            )
        return recent

    def _since(self, now: float) -> tuple[tuple[float, Totals], ...]:
        too_old = sum(time <= now - REFUSALS_COUNT_FOR for time, _ in self._totals)
        return self._totals[max(0, too_old - 1) :]


def kind_of(address: str) -> str | None:
    """The address of a hosted actor's kind."""
    parts = parse(address)
    return None if parts.key is None else f"{parts.domain}/{parts.kind}"


def _decided(executor: ExecutorInfo) -> Decided:
    account = executor.capacity.account
    refused = account.refused - account.taken
    return Decided(account.accepted + refused, refused)


def _long_queues(sample: Sample, executors: list[ExecutorInfo]) -> Iterator[Queue]:
    """Tasks that an executor has accepted wait by its own plan, so they are left out."""
    promised = {each.address: each.capacity.queued for each in executors}
    rows: list[ActorInfo | KindInfo] = [*sample.actors, *sample.kinds]
    for row in rows:
        calls = row.queued - promised.get(row.address, 0)
        if calls >= max(LONG_QUEUE, 2 * row.running + 1, LONG_WAIT * row.turns_per_second):
            yield Queue(row.address, calls, row.turns_per_second)
