"""Turns a running federation into records: every event, and samples of its waits."""

import asyncio
import contextvars
import heapq
import math
import time
from collections.abc import Callable

from msgspec.structs import replace

from unknot.actors.api.activity import ActorInfo
from unknot.actors.api.federation import Federation
from unknot.actors.api.snapshot import Snapshot, WaitInfo
from unknot.actors.api.support import domains_of, levels_of, recovery_of
from unknot.core.checks import require_positive, require_type
from unknot.core.events import DeadlockDetected, Event, RecoveryStalled, StoreAway, TurnStalled
from unknot.core.quotas import QuotaInfo
from unknot.journal.records import VERSION, Record, Sample, Start
from unknot.policies.recovery.alarm import STALL_IN_TIMEOUTS

DEFAULT_INTERVAL = 0.5
MAX_WAITS = 2000
MAX_RECOVERIES = 500
MAX_KINDS = 100
MAX_QUOTAS = 10
MAX_FAILED = 20
TOP_ACTORS = 25
"""How many actors a sample has of the most backed-up, the busiest, and those with old turns."""

# A snapshot visits every actor and wait. These pauses keep it near 2% of the loop's time. They go
# by size and not by a stopwatch, so that a simulation samples the same on any machine.
_PAUSE_PER_ACTOR = 3e-5
_PAUSE_PER_WAIT = 3e-4
_MAX_EXTRA_SAMPLES = 4
"""Samples for knots and alarms in one interval. Most knots are gone before a regular one."""
_MAX_SKIPPED_SAMPLES = 60


class Observer:
    """A source of one federation's records.

    Calls `sink` on the loop, first with a `Start`, until it is closed or the loop ends.
    """

    def __init__(
        self,
        federation: Federation,
        sink: Callable[[Record], object],
        interval: float = DEFAULT_INTERVAL,
    ) -> None:
        check_settings(federation, interval)
        self._federation, self._sink, self._interval = federation, sink, interval
        self._loop = asyncio.get_running_loop()
        self._last: Sample | None = None
        self._skipped = self._extra = 0
        self._rested_at = 0.0
        mode = recovery_of(federation).mode
        now, unix_time = self._loop.time(), time.time()
        sink(Start(time=now, version=VERSION, unix_time=unix_time, mode=mode, detailed=True))
        self._unsubscribe = federation.subscribe(self._on_event)
        self._tick()
        self._repeat_alarms()

    def close(self) -> None:
        self._unsubscribe()
        self._timer.cancel()
        self._sample(may_skip=False, is_last=True)

    def _repeat_alarms(self) -> None:
        """An alarm is announced once, which may have been before this observer began."""
        for domain in levels_of(self._federation):
            if domain.is_stalled:
                self._sink(
                    RecoveryStalled(
                        time=self._loop.time(),
                        domain=domain.name,
                        in_progress=domain.recoveries,
                        seconds=STALL_IN_TIMEOUTS * recovery_of(self._federation).timeout,
                    )
                )

    def _on_event(self, event: Event) -> None:
        may_sample = self._extra < _MAX_EXTRA_SAMPLES and event.time >= self._rested_at
        if isinstance(event, DeadlockDetected | TurnStalled | StoreAway) and may_sample:
            self._extra += 1
            self._sample(may_skip=False)
        self._sink(event)

    def _tick(self) -> None:
        self._extra = 0
        pause = max(self._interval, self._sample(may_skip=True))
        self._timer = self._loop.call_later(pause, self._tick, context=contextvars.Context())

    def _sample(self, *, may_skip: bool, is_last: bool = False) -> float:
        """Returns the pause that a sample of this size calls for."""
        now, snapshot, last = self._loop.time(), self._federation.snapshot(), self._last
        domains = dict.fromkeys(each.name for each in domains_of(self._federation).values())
        sample = self._last = _as_sample(snapshot, list(domains), now)
        same = last is not None and replace(last, time=now) == sample
        if same and may_skip and self._skipped < _MAX_SKIPPED_SAMPLES:
            self._skipped += 1
        else:
            if last is not None and self._skipped and not same:
                self._sink(last)  # or the change would be spread over the whole quiet time
            self._skipped = 0
            self._sink(replace(sample, last=is_last))
        pause = _PAUSE_PER_ACTOR * snapshot.counters.actors + _PAUSE_PER_WAIT * len(snapshot.waits)
        # A few knots in a small federation may all be sampled; in a large one, only the first.
        self._rested_at = now + pause if pause > self._interval / _MAX_EXTRA_SAMPLES else now
        return pause


def check_settings(federation: Federation, interval: float) -> None:
    """Raise unless these can be given to an `Observer`."""
    require_type("federation", federation, Federation)
    require_positive("interval", interval)


def _as_sample(snapshot: Snapshot, domains: list[str], now: float) -> Sample:
    waits, recoveries = snapshot.waits, snapshot.recoveries[:MAX_RECOVERIES]
    if len(waits) > MAX_WAITS:
        knotted = {address for recovery in recoveries for address in recovery.cycle}

        def dullness(wait: WaitInfo) -> tuple[bool, bool, bool]:
            in_knot = wait.caller in knotted and wait.callee in knotted
            return not in_knot, "/" not in wait.caller, wait.state == "running"

        waits = sorted(waits, key=dullness)[:MAX_WAITS]
    return Sample(
        time=now,
        domains=domains,
        counters=snapshot.counters,
        waits=waits,
        waits_omitted=len(snapshot.waits) - len(waits),
        recoveries=recoveries,
        recoveries_omitted=len(snapshot.recoveries) - len(recoveries),
        executors=snapshot.executors,
        actors=_most_telling(snapshot.actors),
        kinds=heapq.nlargest(MAX_KINDS, snapshot.kinds, lambda kind: (kind.queued, kind.active)),
        stuck=snapshot.stuck,
        stuck_omitted=snapshot.stuck_omitted,
        slow=snapshot.slow,
        stores=snapshot.stores,
        nodes=snapshot.nodes,
        quotas=heapq.nlargest(MAX_QUOTAS, snapshot.quotas, _pressure),
        quotas_omitted=max(0, len(snapshot.quotas) - MAX_QUOTAS),
        failed=snapshot.failed[-MAX_FAILED:],
        failed_omitted=max(0, len(snapshot.failed) - MAX_FAILED),
    )


def _pressure(quota: QuotaInfo) -> tuple[int, float]:
    shares = (quota.used.get(name, 0.0) / limit for name, limit in quota.limits.items())
    return quota.waiting, max(shares, default=0.0)


def _most_telling(actors: list[ActorInfo]) -> list[ActorInfo]:
    """A snapshot has the most backed-up first."""
    if len(actors) <= 3 * TOP_ACTORS:
        return actors
    busiest = heapq.nlargest(TOP_ACTORS, actors, lambda actor: actor.turns_per_second)
    oldest = heapq.nsmallest(TOP_ACTORS, actors, lambda a: math.inf if a.since is None else a.since)
    return list(dict.fromkeys([*actors[:TOP_ACTORS], *busiest, *oldest]))
