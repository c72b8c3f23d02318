"""What a bridge may learn of the turn that it works for."""

from collections import Counter
from contextlib import AbstractContextManager
from weakref import WeakKeyDictionary

from unknot.actors.kernel.call import Call
from unknot.actors.kernel.chain import changed_options
from unknot.actors.kernel.wait import current_activity

_counts: WeakKeyDictionary[Call, Counter[str]] = WeakKeyDictionary()


class Turn:
    """A view of a running turn, which cannot change its call."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self.hops = call.hops

    @property
    def counts(self) -> Counter[str]:
        """The bridges' own tallies, which every view of this turn shares."""
        return _counts.setdefault(self._call, Counter())

    def is_cancelled(self) -> bool:
        return self._call.cancelled

    def has_time_left(self) -> bool:
        call, deadline = self._call, self._call.chain.deadline
        return not call.expired and (deadline is None or call.home.time() < deadline)


def current_turn() -> Turn | None:
    """The turn that this task or thread works for, if there is one."""
    activity = current_activity.get()
    return Turn(activity) if isinstance(activity, Call) else None


def certain_waits() -> AbstractContextManager[None]:
    """Vouch that the turn waits for this task's calls, by means that the wait graph cannot read."""
    return changed_options(joined=True)
