"""Traces that are ready to replay: recordings scaled to a load, and two that are made up."""

import math
import random
from array import array
from collections.abc import Iterator

from unknot import SLA, ArrivalBound
from unknot.replay.trace import MAX_SECONDS, Agreement, BadTrace, RecordedTrace, Trace, token_cost

DEFAULT_LOAD = 0.85
DEADLINE_FACTORS = (5, 10, 20)
MEAN_SERVICE = 8.0
"""The mean seconds that a made-up task takes."""

_LEAST_DEADLINE = 1e-6
_ON_SECONDS, _OFF_SECONDS = 533.0, 1600.0
_STEADY_SHARE, _BURSTY_PROPOSERS = 0.4, 3
_INPUT_MEDIAN, _INPUT_SIGMA = 1000.0, 1.0
_OUTPUT_MEDIAN, _OUTPUT_SIGMA = 150.0, 0.7
_SLOW_SECONDS, _SLOW_EVERY = 600.0, 1800.0
_CALM_SHARE, _FLOOD_FACTOR = 0.3, 5.0
_CONTRACT_HEADROOM, _CONTRACT_DEADLINE_FACTOR = 1.5, 10


def from_recording(recording: RecordedTrace, slots: int, load: float | None, seed: int) -> Trace:
    """A recording as a workload.

    Tokens are scaled to the load. Durations are kept, and a load changes the clock's pace.
    """
    trace = recording.trace
    start = min(trace.arrival)
    span, pace = max(trace.arrival) - start, 1.0
    if span <= 0:
        raise BadTrace("every task arrives at the same time, so there is no load to replay")
    if recording.in_tokens:
        mean = (load or DEFAULT_LOAD) * slots * span / len(trace)
        for rows in recording.files:
            scale = mean * len(rows) / sum(trace.service[rows.start : rows.stop])
            for row in rows:
                trace.service[row] *= scale
    elif not any(trace.service):
        raise BadTrace("every duration is 0, so there is no load to replay")
    elif load is not None:
        pace = sum(trace.service) / (load * slots * span)
    if span * pace > MAX_SECONDS:
        raise BadTrace(
            f"the arrivals span {span * pace / 86_400:,.0f} days, and the limit is "
            f"{MAX_SECONDS / 86_400:g}: check that they share one clock, and --time-unit and --load"
        )
    trace.arrival = array("d", ((arrival - start) * pace for arrival in trace.arrival))
    return _completed(trace, random.Random(seed))


def bursts(slots: int, load: float, seed: int, seconds: float = 86_400.0) -> Trace:
    """One Poisson proposer, and three that are on for a quarter of the time."""
    rng, rate = random.Random(seed), load * slots / MEAN_SERVICE
    trace = Trace(["steady", *(f"bursty-{n + 1}" for n in range(_BURSTY_PROPOSERS))], ["generate"])
    _add_poisson(trace, rng, 0, _STEADY_SHARE * rate, 0.0, seconds)
    on_share = _ON_SECONDS / (_ON_SECONDS + _OFF_SECONDS)
    on_rate = (1 - _STEADY_SHARE) / _BURSTY_PROPOSERS * rate / on_share
    for proposer in range(1, len(trace.proposers)):
        for start, end in _on_periods(rng, on_share, seconds):
            _add_poisson(trace, rng, proposer, on_rate, start, end)
    return _completed(trace, rng)


def flood(slots: int, load: float, seed: int, seconds: float = 3600.0) -> Trace:
    """A workload of two proposers.

    A calm proposer signs a contract. After a sixth of the time another offers 5 × the load.
    """
    rng, rate = random.Random(seed), load * slots / MEAN_SERVICE
    trace = Trace(["calm", "flood"], ["generate"])
    calm_rate, begins = _CALM_SHARE * rate, seconds / 6
    sla = SLA(deadline=_CONTRACT_DEADLINE_FACTOR * MEAN_SERVICE)
    _add_poisson(trace, rng, 0, calm_rate, 0.0, seconds, sla.deadline)
    _add_poisson(trace, rng, 1, _FLOOD_FACTOR * rate, begins, seconds)
    bound = ArrivalBound(rate=_CONTRACT_HEADROOM * calm_rate, burst=slots)
    trace.agreement = Agreement(0, 0, sla, bound, signs_at=begins / 2)
    return _completed(trace, rng)


def slow_down(trace: Trace) -> None:
    """Double the service time of the tasks that arrive in the last 10 minutes of each half hour."""
    for task, arrival in enumerate(trace.arrival):
        if arrival % _SLOW_EVERY >= _SLOW_EVERY - _SLOW_SECONDS:
            trace.service[task] *= 2


def _on_periods(rng: random.Random, on_share: float, end: float) -> Iterator[tuple[float, float]]:
    now, on = 0.0, rng.random() < on_share
    while now < end:
        until = now + rng.expovariate(1 / (_ON_SECONDS if on else _OFF_SECONDS))
        if on:
            yield now, min(until, end)
        now, on = until, not on


def _add_poisson(
    trace: Trace,
    rng: random.Random,
    proposer: int,
    rate: float,
    now: float,
    end: float,
    deadline: float = math.nan,
) -> None:
    scale = MEAN_SERVICE / token_cost(
        _INPUT_MEDIAN * math.exp(_INPUT_SIGMA**2 / 2),
        _OUTPUT_MEDIAN * math.exp(_OUTPUT_SIGMA**2 / 2),
    )
    while (now := now + rng.expovariate(rate)) < end:
        size = _INPUT_MEDIAN * rng.lognormvariate(0, _INPUT_SIGMA)
        output = _OUTPUT_MEDIAN * rng.lognormvariate(0, _OUTPUT_SIGMA)
        trace.add(now, scale * token_cost(size, output), size, deadline, proposer, 0)


def _completed(trace: Trace, rng: random.Random) -> Trace:
    if not len(trace):
        raise BadTrace("no task arrives in that time: raise --hours or --load")
    trace.sort()
    means = trace.mean_service_by_method()
    for task, method in enumerate(trace.method):
        if math.isnan(trace.deadline[task]):
            drawn = rng.choice(DEADLINE_FACTORS) * means[method]
            trace.deadline[task] = min(MAX_SECONDS, max(_LEAST_DEADLINE, drawn))
    return trace
