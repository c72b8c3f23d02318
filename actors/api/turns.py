"""What a bridge may learn of the turn that it works for."""

from collections import Counter
from contextlib import AbstractContextManager
from weakref import WeakKeyDictionary

from unknot.actors.kernel.call import Call
from unknot.actors.kernel.chain import changed_options, current_options
from unknot.actors.kernel.wait import current_activity
from unknot.core.errors import InvalidCall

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


def refuse_outside_step(label: str) -> None:
    """Raise `InvalidCall` in a run's own code, which a replay repeats. `label` names the call."""
    options = current_options.get()
    if options is not None and options.scope is not None and not options.scope.is_in_step():
        raise InvalidCall(
            f"{label} was not called: a run would call it again at each replay. Make the call in "
            'a step, as in `await step("ask", client.call, ...)`'
        )


def certain_waits() -> AbstractContextManager[None]:
    """Vouch that the turn waits for this task's calls, by means that the wait graph cannot read."""
    return changed_options(joined=True)
