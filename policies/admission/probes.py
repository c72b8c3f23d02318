"""Owns the pace of probes: tasks that are let in although their history says they would miss.

An estimate that refused everything would never learn better. So a pause between probes always ends
within five minutes. It ends sooner after a short trouble, or once the refused tasks have paid for
one more miss.

A task counts as *tried* if a probe like it has failed. After two failures in one pause, all tried
tasks wait for the pause to end. Untried tasks do not, so hopeless tasks cannot keep them out.
"""

import math
from collections import deque
from collections.abc import Iterable

from msgspec import Struct

from unknot.policies.admission.jobs import Job
from unknot.policies.admission.service import OWN_ESTIMATE_FROM, Durations, estimate
from unknot.policies.admission.trouble import LONGEST_PAUSE

SHARE_OF_BUDGET = 0.5
"""How much of an error budget may be spent on probes."""

_LEAST_PAUSE = 30.0
_HEAD_START = 20.0
"""How much sooner the tasks that are likeliest to be on time get the next probe."""
_UNTRIED_TASKS_WAIT = 30.0
"""The longest that a running probe holds up an untried task of another size."""
_FAILURES_KEPT = 16
_NEARLY = 0.99
_FAR_MORE_TIME = 2.0
_FAR_SMALLER_IN_CLASSES = 3
_FRESH_RUNS, _FRESH_FOR = 5, 180.0


class _Run(Struct, frozen=True):
    """A finished run, as evidence of whether a probe is worth trying."""

    size: int
    seconds: float
    counts_until: float
    allowed: float
    """The time that the run was allowed if it was a probe, or else 0."""

    def speaks_against(self, size: int, allowed: float) -> bool:
        """A run says nothing of a smaller task, or of one that has more time than the run took."""
        return self.size <= size and self.seconds >= _NEARLY * allowed

    def is_like(self, size: int, allowed: float) -> bool:
        """Whether a task is neither far smaller than this run, nor has far more time."""
        return (
            size > self.size - _FAR_SMALLER_IN_CLASSES and allowed < _FAR_MORE_TIME * self.seconds
        )

    def had_far_more_time(self, size: int, allowed: float) -> bool:
        return self.size <= size and self.allowed >= _FAR_MORE_TIME * allowed


class Probes:
    """One method's recent probes, which decide when the next may be let in."""

    def __init__(self) -> None:
        self._latest: dict[int | None, _Run] = {}
        """By size class."""
        self._failed: list[_Run] = []
        """The easiest probes that have failed, oldest first. None speaks against another."""
        self._last_two_failed: deque[_Run] = deque(maxlen=2)
        self._all_paused_until = -math.inf
        self._misses_earned = 0.0
        self._others_ended: dict[int | None, deque[float]] = {}
        """When the last few runs that were not probes ended, by size class."""

    def note_run(
        self, size: int | None, seconds: float, now: float, *, probe_had: float | None, missed: bool
    ) -> None:
        """`probe_had` is the time that the run was allowed, or None if it was no probe."""
        began = now - seconds
        run = _Run(size or 0, seconds, _pause_ends(began, now), probe_had or 0.0)
        self._latest[size] = run
        if probe_had is None:
            for key in (None,) if size is None else (None, size):
                self._others_ended.setdefault(key, deque(maxlen=_FRESH_RUNS)).append(now)
        elif missed:
            self._note_failure(run, began)
        else:
            self._failed = [each for each in self._failed if each.counts_until > now]

    def note_refusal(self, budget: float) -> None:
        self._misses_earned += SHARE_OF_BUDGET * budget
        if self._misses_earned >= 1:
            self._misses_earned = 0.0
            self._latest.clear()
            self._failed.clear()
            self._last_two_failed.clear()
            self._all_paused_until = -math.inf

    def next_at(
        self, job: Job, allowed: float, history: Durations, running: Iterable[Job], now: float
    ) -> float:
        """When `job` may be a probe. It has `allowed` seconds, and is judged by `history`."""
        assert job.promise is not None
        size, usually_fits = job.size or 0, history.mean <= allowed
        was_tried = any(run.is_like(size, allowed) for run in self._failed)
        times = [self._paused_until(size, allowed, usually_fits=usually_fits)]
        if was_tried:
            times.append(self._shared_pause(size, allowed))
        if job.promise.caution.margin > 1 and usually_fits:
            has_own_history = job.kind.count >= OWN_ESTIMATE_FROM
            times.append(self._needless_until(job.size if has_own_history else None))
        if max(times) >= now:
            failures = self._last_two_failed if was_tried else ()
            slow = _NEARLY * min([allowed, *(run.seconds for run in failures)])
            times = [min(max(times), history.wary_until(slow))]
        seems_slow = not usually_fits or job.pool.latest >= allowed
        for other in running:
            if other.kind is job.kind and not _may_never_end(other, allowed, now):
                times.append(_holds_up_its_kind_until(other, now))
            elif seems_slow and other.pool is job.pool:
                times.append(_holds_up_other_sizes_until(other, now, were_tried=was_tried))
        return max(times)

    def _needless_until(self, size: int | None) -> float:
        """While other runs keep a history fresh, a probe would teach nothing more."""
        ended = self._others_ended.get(size) or deque()
        return ended[0] + _FRESH_FOR if len(ended) == _FRESH_RUNS else -math.inf

    def _paused_until(self, size: int, allowed: float, *, usually_fits: bool) -> float:
        """Where a mean run does not fit either, the latest run counts like a failed probe."""
        runs = [*self._failed, *self._last_two_failed]
        if not usually_fits:
            runs += self._latest.values()
        against = (run.counts_until for run in runs if run.speaks_against(size, allowed))
        return max(against, default=-math.inf)

    def _shared_pause(self, size: int, allowed: float) -> float:
        """When a tried task may be a probe again. Those likeliest to be on time go first."""
        until = self._all_paused_until
        if easier := [run for run in self._failed if run.had_far_more_time(size, allowed)]:
            return max(until, easier[-1].counts_until) + 2 * _HEAD_START
        just_tried = any(run.is_like(size, allowed) for run in self._last_two_failed)
        return until + _HEAD_START if just_tried else until

    def _note_failure(self, run: _Run, began: float) -> None:
        if self._last_two_failed and began < (until := self._last_two_failed[-1].counts_until):
            self._all_paused_until = until
        self._last_two_failed.append(run)
        kept = [each for each in self._failed if not run.speaks_against(each.size, each.seconds)]
        if not any(each.speaks_against(run.size, run.seconds) for each in kept):
            self._failed = [*kept, run][-_FAILURES_KEPT:]
        self._misses_earned = max(min(self._misses_earned, 1.0) - 1, -_FAILURES_KEPT)


def _pause_ends(run_began: float, run_ended: float) -> float:
    return max(run_began + LONGEST_PAUSE, run_ended + _LEAST_PAUSE)


def _may_never_end(job: Job, allowed: float, now: float) -> bool:
    """A run that has outlasted all others must not hold up probes."""
    return job.worked(now) > estimate(job.pool, job.kind).quantile(1.0) + allowed


def _holds_up_its_kind_until(job: Job, now: float) -> float:
    """A running task teaches as much as a probe of its kind would."""
    ends = now + job.remaining(now)
    if job.promise is None or now < job.promise.ends_by:
        return ends
    return _pause_ends(now - job.worked(now), ends)


def _holds_up_other_sizes_until(job: Job, now: float, *, were_tried: bool) -> float:
    if job.promise is None or job.promise.basis != "probe":
        return -math.inf
    began, ends_by = now - job.worked(now), job.promise.ends_by
    if not were_tried:
        return min(ends_by, began + _UNTRIED_TASKS_WAIT)
    # A probe that is past its p99 bound has failed, though it is not counted until it ends.
    return min(ends_by if now < ends_by else math.inf, began + LONGEST_PAUSE)
