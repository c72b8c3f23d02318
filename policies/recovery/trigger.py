"""When a wait has stood long enough to be worth a probe.

The trigger owns the suspects and their timers. While a suspect's wait lasts, it is looked at once
in each `scan_interval` or more often.
"""

import math
from collections.abc import Callable
from functools import partial

from unknot.core.backoff import backoff
from unknot.core.tables import remember
from unknot.core.timers import TimerEntry
from unknot.policies.recovery.effects import Contended, Looked
from unknot.policies.recovery.environment import Environment

# A busy, healthy actor would cost a probe for every call. So probes that send messages or enter a
# large pool, and find nothing, draw on an allowance that is refilled by one each `scan_interval`.
# Repeats for the same wait leave a reserve, so that the call that closes a knot is probed at once.
_ALLOWANCE = 12
_RESERVE = 4
_MAX_REMEMBERED_ACTORS = 4096
# An actor that has wasted a whole allowance without its queue ever emptying is saturated. If its
# turns are short, it is probed only when one lasts this much longer than its recent longest.
_UNUSUAL = 1.5
_MEMORY = 0.98
# Where there has been a knot, there will probably be another. For this many seconds after one is
# broken, its actors' probes need no allowance.
_RECURRENCE = 60.0
_HAND_OVER_FOR_LEASES = 2
# A queue that has moved on or emptied at every look is looked at less often: one more `probe_after`
# apart for every few such looks in a row, up to a limit.
_LOOKS_PER_STEP = 4
_LONGEST_STEP = 8
# An actor that ends this many turns in each `probe_after` is flooded, and gets the longest step at
# once. Reaching it step by step would cost a short burst several percent of its throughput.
_FLOOD_TURNS = 8


class Suspect:
    """An actor with calls queued, or a wait for a lock or for a stop."""

    def __init__(self, key: str, progress: int | None, now: float, overdue_at: float) -> None:
        self.key = key
        self.progress = progress
        self.standing_since = now
        self.changed_at = now
        """When something last happened here that could have closed a knot."""
        self.fresh = True
        self.from_turn = False
        """Only a waiter that holds a slot or a lock can be on a cycle."""
        self.gap = 0.0
        self.brisk_looks = 0
        """How many looks in a row have found that the queue had moved on or emptied."""
        self.wasted_probes = 0
        self.longest_stand = 0.0
        self.probing = False
        self.overdue = False
        self.overdue_at = overdue_at
        """When to look for a stalled turn, unless the wait has moved by then."""
        self.probed_at = -math.inf
        self.quiet_until = -math.inf
        """Another domain has taken the search over, so only a change here needs a probe."""
        self.recovering_since: float | None = None
        """When the first attempt began that has not got this wait moving."""
        self.next_look: TimerEntry | None = None


class Trigger:
    """Follows a domain's suspects, and decides when each is probed."""

    def __init__(
        self,
        env: Environment,
        probe: Callable[[Suspect], None],
        on_free: Callable[[str], None],
        is_recovering: Callable[[str], bool],
        is_pinned: Callable[[str], bool],
    ) -> None:
        self._env = env
        self._probe = probe
        self._on_free = on_free
        self._is_recovering = is_recovering
        self._is_pinned = is_pinned
        self.suspects: dict[str, Suspect] = {}
        self._refilled_at: dict[str, float] = {}
        self._knotted_at: dict[str, float] = {}
        self._emptied: dict[str, tuple[float, Suspect]] = {}
        """When a look last found each queue empty, and what was known of it then."""

    def notice(self, key: str, *, from_turn: bool) -> None:
        """Something has begun to wait at `key`."""
        env = self._env
        progress = env.view.progress(key)
        suspect = self.suspects.get(key)
        if suspect is None:
            suspect = Suspect(key, progress, env.now, env.now + env.stall_after)
            self.suspects[key] = suspect
            emptied_at, earlier = self._emptied.pop(key, (-math.inf, suspect))
            if env.now - emptied_at <= _LONGEST_STEP * env.settings.probe_after:
                self._allow_for_flood(earlier, progress)
                suspect.brisk_looks = earlier.brisk_looks
        elif progress != suspect.progress:
            self._start_over(suspect, progress)
        suspect.from_turn |= from_turn
        suspect.changed_at = env.now
        suspect.fresh = True
        self._look_soon(suspect, self._steps(suspect))

    def forget(self, key: str) -> None:
        if (suspect := self.suspects.pop(key, None)) is not None:
            self._env.timers.cancel(suspect.next_look)
            self._env.effects.append(Looked(key, watched=False))
            self._on_free(key)

    def probe_soon(self, key: str) -> None:
        """A knot here has changed, so look again without the back-off."""
        if (suspect := self.suspects.get(key)) is not None:
            suspect.fresh = True
            self._look_soon(suspect)

    def knot_broken(self, key: str) -> None:
        """The actor at `key` was in a knot that has just had a victim."""
        remember(self._knotted_at, key, self._env.now, _MAX_REMEMBERED_ACTORS)
        self._env.effects.append(Contended(key))

    def is_recurring(self, key: str) -> bool:
        return self._env.now - self._knotted_at.get(key, -math.inf) < _RECURRENCE

    def may_search_narrowly(self, suspect: Suspect) -> bool:
        """A scan reads everything, so a knot that windows keep missing is still found."""
        is_scan = suspect.overdue or self._is_scanning(suspect)
        return not is_scan and self.is_recurring(suspect.key)

    def may_hand_over(self, suspect: Suspect) -> bool:
        """A wait that lasts is searched to the end, in case the other domain does nothing."""
        stood = self._env.now - suspect.standing_since
        return not suspect.overdue and stood < _HAND_OVER_FOR_LEASES * self._env.lease

    def take_over(self, key: str, stood: float) -> bool:
        """Whether this domain will search from `key`, or has within the last `stood` seconds."""
        suspect = self.suspects.get(key)
        if suspect is None or not suspect.from_turn:
            return False
        suspect.changed_at = max(suspect.changed_at, self._env.now - stood)
        if suspect.probed_at < self._env.now - stood:
            suspect.fresh = True
            if not suspect.probing:
                self._look_soon(suspect)
        return True

    def probed(self, suspect: Suspect, took: float, *, wasted: bool) -> None:
        suspect.probing = False
        if wasted and not self._is_scanning(suspect):
            self._charge(suspect.key)
            suspect.wasted_probes += 1
        if self.suspects.get(suspect.key) is suspect:
            # Or probes of a large graph would run end to end, and starve the work that they watch.
            suspect.gap = max(suspect.gap, took)
            self._back_off(suspect)

    def still_due(self, suspect: Suspect) -> bool:
        """The probe that it had to wait for may have found its knot."""
        if suspect.overdue or self._is_scanning(suspect) or not self._is_pinned(suspect.key):
            suspect.probed_at = self._env.now
            return True
        suspect.fresh = True
        self.probed(suspect, 0.0, wasted=False)
        return False

    def _look(self, suspect: Suspect) -> None:
        env = self._env
        suspect.next_look = None
        progress = env.view.progress(suspect.key)
        moved = progress != suspect.progress
        suspect.brisk_looks = suspect.brisk_looks + 1 if moved else 0
        if progress is None:
            if len(self._emptied) >= _MAX_REMEMBERED_ACTORS:
                self._emptied.clear()
            self._emptied[suspect.key] = (env.now, suspect)
            self.forget(suspect.key)
            return
        if moved:
            self._allow_for_flood(suspect, progress)
            self._start_over(suspect, progress)
        if moved and suspect.from_turn:
            # That look covers any arrival until then, which saves a busy actor half its notices.
            self._look_soon(suspect, self._steps(suspect))
            return
        env.effects.append(Looked(suspect.key, watched=True))
        if moved:
            self._back_off(suspect)
            return
        if suspect.probing and not suspect.fresh:
            return
        suspect.overdue = env.now >= suspect.overdue_at
        may_probe = suspect.from_turn and self._may_probe(suspect)
        # The view is asked last, since it may have to look at every holder of a large pool.
        if may_probe and not env.view.is_blocked(suspect.key):
            # Back off faster: a call that would close a knot from here gets a look of its own.
            may_probe, suspect.gap = False, 4 * suspect.gap
        if suspect.overdue or may_probe:
            suspect.fresh = False
            suspect.probing = True
            self._probe(suspect)
        else:
            self._back_off(suspect)

    def _start_over(self, suspect: Suspect, progress: int | None) -> None:
        stood = self._env.now - suspect.standing_since
        suspect.longest_stand = max(stood, _MEMORY * suspect.longest_stand)
        suspect.progress = progress
        suspect.standing_since = suspect.changed_at = self._env.now
        suspect.fresh = True
        suspect.overdue_at = self._env.now + self._env.stall_after
        suspect.recovering_since = None

    def _allow_for_flood(self, suspect: Suspect, progress: int | None) -> None:
        if suspect.from_turn and progress is not None and suspect.progress is not None:
            periods = (self._env.now - suspect.standing_since) / self._env.settings.probe_after
            if progress - suspect.progress >= _FLOOD_TURNS * max(1.0, periods):
                suspect.brisk_looks = _LOOKS_PER_STEP * _LONGEST_STEP

    def _steps(self, suspect: Suspect) -> int:
        if not suspect.from_turn:  # no waiter could be on a cycle, so there is no hurry
            return _LONGEST_STEP
        if suspect.brisk_looks < _LOOKS_PER_STEP or self.is_recurring(suspect.key):
            return 1
        return min(1 + suspect.brisk_looks // _LOOKS_PER_STEP, _LONGEST_STEP)

    def _look_soon(self, suspect: Suspect, steps: int = 1) -> None:
        settings = self._env.settings
        suspect.gap = settings.probe_after
        self._look_by(suspect, self._env.now + min(steps * suspect.gap, settings.scan_interval))

    def _back_off(self, suspect: Suspect) -> None:
        now, scan = self._env.now, self._env.settings.scan_interval
        # With no waiter that could be on a cycle, there is only a stall to watch for.
        suspect.gap = backoff(suspect.gap, scan) if suspect.from_turn else scan
        if suspect.gap < scan:
            self._look_by(suspect, now + suspect.gap)
        else:  # long waits share the beat of one scan, and so one probe
            self._look_by(suspect, (math.floor(now / scan + 0.001) + 1) * scan)

    def _look_by(self, suspect: Suspect, when: float) -> None:
        if suspect.next_look is None or when < suspect.next_look.when:
            self._env.timers.cancel(suspect.next_look)
            suspect.next_look = self._env.timers.at(when, partial(self._look, suspect))

    def _spent(self, key: str) -> float:
        now = self._env.now
        return max(0.0, self._refilled_at.get(key, now) - now) / self._env.settings.scan_interval

    def _may_probe(self, suspect: Suspect) -> bool:
        if self._is_being_recovered(suspect):
            return False
        if not suspect.fresh and self._env.now < suspect.quiet_until:
            return False
        if self._is_scanning(suspect) or self.is_recurring(suspect.key):
            return True
        allowed = _ALLOWANCE - (1 if suspect.fresh else _RESERVE)
        return self._spent(suspect.key) <= allowed and not self._is_usual(suspect)

    def _is_usual(self, suspect: Suspect) -> bool:
        usual, stood = _UNUSUAL * suspect.longest_stand, self._env.now - suspect.standing_since
        saturated = suspect.wasted_probes >= _ALLOWANCE
        return saturated and stood < usual < self._env.settings.scan_interval

    def _is_being_recovered(self, suspect: Suspect) -> bool:
        """Leaving a knot to the attempt that is on it saves most of its probes."""
        if self._is_recovering(suspect.key):
            # An attempt that has no pin yet can hang, so a new arrival still gets its scan.
            wants_scan = suspect.fresh and self._is_scanning(suspect)
            return self._is_pinned(suspect.key) or not wants_scan
        # Another domain's pin may be a stranger's, so it puts off no scan.
        return self._is_pinned(suspect.key) and not self._is_scanning(suspect)

    def _is_scanning(self, suspect: Suspect) -> bool:
        """Probes at the slowest pace need no allowance."""
        return suspect.gap >= self._env.settings.scan_interval

    def _charge(self, key: str) -> None:
        spent = min(self._spent(key) + 1, _ALLOWANCE)
        if len(self._refilled_at) >= _MAX_REMEMBERED_ACTORS:
            self._refilled_at.clear()
        self._refilled_at[key] = self._env.now + spent * self._env.settings.scan_interval
