"""Metrics. Their only open-ended label is the domain, and that is capped."""

import asyncio
import contextvars
from collections import Counter
from collections.abc import Iterator
from functools import partial
from importlib.metadata import version
from weakref import WeakKeyDictionary

from opentelemetry.metrics import CallbackOptions, Meter, MeterProvider, Observation

from unknot.actors.api.federation import Federation
from unknot.actors.api.support import levels_of
from unknot.core.events import (
    DeadlockBroken,
    DelegationRefused,
    Event,
    ScheduleCancelled,
    ScheduleDelivered,
    ScheduleFailed,
)

MAX_DOMAIN_LABELS = 100
OTHER_DOMAINS = "_other"

_Thinned = ScheduleDelivered | ScheduleCancelled | ScheduleFailed
_SECONDS_BETWEEN_READINGS = 1.0
_PAUSE_PER_ACTOR = 1e-5
"""A reading visits every actor. This keeps it near 1% of the loop's time."""
_BREAK_BUCKETS = [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60]
_LEVELS = {
    "unknot.recoveries.in_progress": ("{recovery}", "Knots that stand, or are being broken"),
    "unknot.recovery.stalled": ("{domain}", "Above 0 for as long as the stall alarm stands"),
    "unknot.mailbox.depth": ("{call}", "Calls queued in all of a domain's mailboxes"),
    "unknot.actors": ("{actor}", "Live actors"),
}


class Instruments:
    """The metrics' instruments.

    A provider has one set, since it would ignore a second's callbacks.
    """

    def __init__(self, meter: Meter) -> None:
        self.levels: dict[object, Counter[tuple[str, str]]] = {}
        """Each federation's last reading. Exporters' threads read these, and never the runtime."""
        self._labels: set[str] = set()
        for name, (unit, meaning) in _LEVELS.items():
            meter.create_observable_gauge(name, [partial(self._observe, name)], unit, meaning)
        self.completed = meter.create_counter(
            "unknot.turns.completed", "{turn}", "Turns that ended"
        )
        self.events = meter.create_counter("unknot.events", "{event}", "Events, by kind")
        self.outcomes = meter.create_counter(
            "unknot.admission.outcomes", "{task}", "Delegations, by what became of them"
        )
        self.time_to_break = meter.create_histogram(
            "unknot.deadlock.time_to_break",
            "s",
            "From the call that closed a knot to the abort of its victim",
            explicit_bucket_boundaries_advisory=_BREAK_BUCKETS,
        )

    def label(self, domain: str) -> str:
        if len(self._labels) < MAX_DOMAIN_LABELS:
            self._labels.add(domain)
        return domain if domain in self._labels else OTHER_DOMAINS

    def _observe(self, name: str, _: CallbackOptions) -> Iterator[Observation]:
        total = Counter[str]()
        for reading in list(self.levels.values()):
            total.update({domain: n for (level, domain), n in reading.items() if level == name})
        return (Observation(value, {"domain": domain}) for domain, value in total.items())


_BY_PROVIDER: WeakKeyDictionary[MeterProvider, Instruments] = WeakKeyDictionary()


def instruments_of(provider: MeterProvider) -> Instruments:
    """The provider's one set of instruments, which is made on first use."""
    if provider not in _BY_PROVIDER:
        _BY_PROVIDER[provider] = Instruments(provider.get_meter("unknot", version("unknot")))
    return _BY_PROVIDER[provider]


class Measures:
    """Feeds one federation's events and levels to the instruments."""

    def __init__(self, federation: Federation, instruments: Instruments) -> None:
        self._federation, self._instruments = federation, instruments
        self._loop = asyncio.get_running_loop()
        self._counted = {domain.name: domain for domain in levels_of(federation)}
        self._unsubscribe = federation.subscribe(self._count)
        self._tick()

    def close(self) -> None:
        self._unsubscribe()
        self._timer.cancel()
        self._read()
        del self._instruments.levels[self]

    def _count(self, event: Event) -> None:
        instruments = self._instruments
        labels = {"domain": instruments.label(event.domain)}
        subject, _, outcome = event.kind.partition(".")
        if subject == "delegation":
            if isinstance(event, DelegationRefused) and event.counters:
                outcome = "countered"
            instruments.outcomes.add(1, {**labels, "outcome": outcome})
        else:
            # Of a flood of these only a few are emitted, and each counts those left out before it.
            omitted = event.omitted if isinstance(event, _Thinned) else 0
            instruments.events.add(1 + omitted, {**labels, "kind": event.kind})
        if isinstance(event, DeadlockBroken):
            instruments.time_to_break.record(event.waiting + event.probing + event.claiming, labels)

    def _tick(self) -> None:
        pause = max(_SECONDS_BETWEEN_READINGS, _PAUSE_PER_ACTOR * self._read())
        self._timer = self._loop.call_later(pause, self._tick, context=contextvars.Context())

    def _read(self) -> int:
        """Returns the number of actors."""
        reading, domains = Counter[tuple[str, str]](), levels_of(self._federation)
        for domain in domains:
            label, before = self._instruments.label(domain.name), self._counted.get(domain.name)
            turns = domain.completed - (before.completed if before else 0)
            self._instruments.completed.add(turns, {"domain": label})
            for ending, tasks in domain.tasks.items():
                if (new := tasks - (before.tasks[ending] if before else 0)) > 0:
                    self._instruments.outcomes.add(new, {"domain": label, "outcome": ending})
            self._counted[domain.name] = domain
            if domain.is_up:
                reading["unknot.recoveries.in_progress", label] += domain.recoveries
                reading["unknot.recovery.stalled", label] += domain.is_stalled
                reading["unknot.mailbox.depth", label] += domain.queued
                reading["unknot.actors", label] += domain.actors
        self._instruments.levels[self] = reading
        return sum(domain.actors for domain in domains)
