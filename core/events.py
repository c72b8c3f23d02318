"""What a federation tells its subscribers. No event holds an argument or a result."""

from typing import ClassVar

from msgspec import Struct

from unknot.core.recovery import Ticket
from unknot.core.terms import Basis


class Event(Struct, frozen=True, kw_only=True, tag_field="kind"):
    """Something that happened in a domain.

    `time` is the event loop's clock, and `domain` the domain that saw it happen.
    """

    time: float
    domain: str

    noteworthy: ClassVar[bool] = False
    """Whether the event is also logged as a warning."""

    @property
    def kind(self) -> str:
        return str(self.__struct_config__.tag)


class DeadlockDetected(Event, frozen=True, tag="deadlock.detected"):
    """The actors of `cycle` wait in a circle. If not `certain`, one of the waits is presumed."""

    cycle: tuple[str, ...]
    methods: tuple[str, ...]
    certain: bool


class DeadlockBroken(Event, frozen=True, tag="deadlock.broken"):
    """A knot was broken.

    The domain that withdrew a victim, at the word of `by`, emits one for it.
    """

    cycle: tuple[str, ...]
    methods: tuple[str, ...]
    ticket: Ticket
    by: str
    call_id: str
    victim: str
    """The `address.method` that was called."""
    retryable: bool
    waiting: float
    probing: float
    claiming: float


class RecoveryEscalated(Event, frozen=True, tag="recovery.escalated"):
    """Recovery cannot go on by itself, for `reason`. An operator may have to abort a call."""

    cycle: tuple[str, ...]
    reason: str

    noteworthy = True


class RecoveryStalled(Event, frozen=True, tag="recovery.stalled"):
    """For `seconds` no recovery here has ended, and the actors concerned have finished nothing."""

    in_progress: int
    seconds: float

    noteworthy = True


class RecoveryInterlocked(Event, frozen=True, tag="recovery.interlocked"):
    """Each of these domains' recoveries waits for the next's. It follows `recovery.stalled`."""

    domains: tuple[str, ...]

    noteworthy = True


class RecoverySlow(Event, frozen=True, tag="recovery.slow"):
    """A round trip came near the recovery timeout, which is now `timeout`."""

    peer: str
    round_trip: float
    timeout: float

    noteworthy = True


class RecoveryThrashing(Event, frozen=True, tag="recovery.thrashing"):
    """Jobs that begin with this method keep ending in `DeadlockError`, and few of them finish.

    The counts are of jobs since the trouble began. The event is repeated while it lasts.
    """

    address: str
    method: str
    victims: int
    finished: int

    noteworthy = True


class TurnStalled(Event, frozen=True, tag="turn.stalled"):
    """Calls have queued for `seconds` behind a turn whose wait cannot be seen into.

    The turn has run for much longer than is usual for its method. `outside` names the outside
    parties that it waits for, if any are known.
    """

    address: str
    method: str
    seconds: float
    outside: tuple[str, ...] = ()
    call_id: str = ""
    queued: int = 0
    awaits_at: str = ""
    """As in a snapshot's stuck turns. Empty for a turn in another process, or in a commit."""
    stack: tuple[str, ...] = ()

    noteworthy = True


class TurnStallEnded(Event, frozen=True, tag="turn.stall_ended"):
    """The turn of an earlier `turn.stalled` has ended or moved on, `seconds` after calls queued."""

    address: str
    method: str
    seconds: float


class OperatorAborted(Event, frozen=True, tag="operator.aborted"):
    """`Federation.abort` is about to fail `call`, which is an `address.method` or another wait."""

    call_id: str
    call: str

    noteworthy = True


class OperatorDrained(Event, frozen=True, tag="operator.drained"):
    """`Federation.drain` is about to fail this domain's open calls."""

    calls: int

    noteworthy = True


class OperatorResent(Event, frozen=True, tag="operator.resent"):
    """`unknot resend` has made a dead letter or a paused run pending. `call` says which."""

    id: str
    call: str

    noteworthy = True


class OperatorCancelled(Event, frozen=True, tag="operator.cancelled"):
    """`unknot cancel` has deleted a dead letter, or ended a paused run. `call` says which."""

    id: str
    call: str

    noteworthy = True


class CallLost(Event, frozen=True, tag="call.lost"):
    """An error that nobody awaited. The log has its traceback."""

    address: str
    method: str
    error_type: str
    error: str


class ActorRestarted(Event, frozen=True, tag="actor.restarted"):
    """The actor was replaced by a new instance after an error of `error_type`."""

    address: str
    error_type: str


class ActorFailed(Event, frozen=True, tag="actor.failed"):
    """The actor passed its restart limit and has stopped."""

    address: str
    error_type: str

    noteworthy = True


class _Delegation(Event, frozen=True):
    """An event about one delegated task."""

    address: str
    method: str
    proposer: str


class DelegationAccepted(_Delegation, frozen=True, tag="delegation.accepted"):
    """The executor took a task.

    Only the bases "certified" and "contract" are promises. `counter` names the one taken.
    """

    deadline: float
    required: float
    certified: float
    basis: Basis
    counter: str | None


class DelegationRefused(_Delegation, frozen=True, tag="delegation.refused"):
    """The executor would not promise the SLA. `counters` names the offers that it made instead."""

    required: float
    certified: float
    reason: str
    counters: tuple[str, ...]


class DelegationMissed(_Delegation, frozen=True, tag="delegation.missed"):
    """An accepted task missed its deadline. If not `started`, it never ran."""

    started: bool
    penalty: float


class DelegationEvicted(_Delegation, frozen=True, tag="delegation.evicted"):
    """A task that was accepted as evictable was cut, since certified work needed its slot."""


class ValueTrimmed(Event, frozen=True, tag="value.trimmed"):
    """Part of a value from another domain did not arrive. Once for each handler and field."""

    address: str
    method: str
    field: str
    """From the parameter's name, or from "return", as in `order.lines[].discount`."""
    reason: str

    noteworthy = True


class MessageRefused(Event, frozen=True, tag="message.refused"):
    """A message from another domain was turned away at the border."""

    sender: str
    reason: str

    noteworthy = True


class _Schedule(Event, frozen=True):
    """An event about a call that `sender` scheduled. A domain emits 10 of a kind in 10 seconds."""

    id: str
    sender: str
    address: str
    method: str
    omitted: int
    """How many events of this kind were left out since the last."""


class ScheduleDelivered(_Schedule, frozen=True, tag="schedule.delivered"):
    """The receiver of a scheduled call, or of one tick of it, has answered."""

    attempts: int


class ScheduleCancelled(_Schedule, frozen=True, tag="schedule.cancelled"):
    """`unschedule` or `forget` has removed a pending call."""


class ScheduleFailed(_Schedule, frozen=True, tag="schedule.failed"):
    """An attempt has failed. The call is tried again, or goes on to its next tick."""

    error: str


class ScheduleDead(Event, frozen=True, tag="schedule.dead"):
    """A call that `sender` scheduled has been given up, and is kept as a dead letter."""

    id: str
    sender: str
    address: str
    method: str
    attempts: int
    error: str

    noteworthy = True


class PausedRun(Event, frozen=True, tag="run.paused"):
    """A run cannot be replayed, so it and the calls behind it wait for the next process."""

    address: str
    method: str
    id: str
    reason: str

    noteworthy = True


class StateLarge(Event, frozen=True, tag="state.large"):
    """A durable actor's state has passed 1 MiB, and each of its turns pays for all of it."""

    address: str
    bytes: int
    field: str
    """The largest."""
    advice: str

    noteworthy = True


class StoreAway(Event, frozen=True, tag="store.away"):
    """The store has stopped working, so durable turns wait or fail."""

    reason: str

    noteworthy = True


class StoreBack(Event, frozen=True, tag="store.back"):
    """The store works again, after `seconds` away."""

    seconds: float

    noteworthy = True


class DomainStandby(Event, frozen=True, tag="domain.standby"):
    """This process waits for the domain's name, and its holder can now hand over to it."""
