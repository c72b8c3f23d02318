"""Which calls to a reentrant actor are call-backs, and whose slots they run in.

Each call that a turn of a reentrant actor makes gets a *pass*, which travels with all that follows
from that call. A call that brings the pass back while the first call is open is a call-back. A pass
is a random name that stands for nothing else, and only the actor that issued it can read it.
"""

from weakref import WeakValueDictionary

from msgspec.structs import replace

from unknot.actors.kernel.call import RUNNING, Call
from unknot.actors.kernel.chain import Chain
from unknot.actors.kernel.wait import Activity, Wait
from unknot.transport.workload import MAX_PASSES


def with_passes(owner: Activity, chain: Chain) -> Chain:
    """The chain for a call that `owner` makes. Once that call exists, `record_pass` must follow."""
    # Nobody waits for a tell's turn, or for one that has outlived its call.
    passes = chain.passes if owner.is_open() else ()
    if (issued := owner.issued) is not None and owner.home is not None:
        others = (each for each in passes if each not in issued)
        passes = (*others, owner.home.new_key())[-MAX_PASSES:]
    return chain if passes is chain.passes else replace(chain, passes=passes)


def record_pass(owner: Activity, chain: Chain, wait: Wait) -> None:
    if owner.issued is not None and chain.passes:
        owner.issued[chain.passes[-1]] = wait


class Reentry:
    """The turns of one reentrant actor, and the passes that they have issued."""

    __slots__ = ("_issued", "slots")

    def __init__(self) -> None:
        self._issued: WeakValueDictionary[str, Wait] = WeakValueDictionary()
        self.slots: dict[Call, dict[Call, None]] = {}
        """For each turn, all the turns in its slot, oldest first. The oldest holds the slot."""

    def lender_for(self, call: Call) -> Call | None:
        """The running turn whose open call this one is, or follows from."""
        if call.kind in ("tell", "hook") or call.is_shared:  # it may outlive any caller
            return None
        waits = filter(None, map(self._issued.get, call.chain.passes))
        for turn in (call.owner, *(wait.owner for wait in waits if wait.is_open())):
            if not isinstance(turn, Call) or turn not in self.slots:
                continue
            # A replay would not bring a call-back again, so none enters a run.
            if turn.state is RUNNING and not turn.is_run and turn.chain.is_same(call.chain):
                return turn
        return None

    def enter(self, turn: Call, lender: Call | None) -> None:
        sharing = self.slots[turn] = {} if lender is None else self.slots[lender]
        sharing[turn] = None
        turn.issued = self._issued

    def leave(self, turn: Call) -> Call | None:
        """Returns the oldest turn that is left in its slot."""
        sharing = self.slots.pop(turn)
        del sharing[turn]
        turn.issued = None
        return next(iter(sharing), None)
