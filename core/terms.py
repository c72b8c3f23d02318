"""What proposers and executors say to each other: terms, counter-proposals and figures."""

from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from unknot.core.checks import require_count, require_positive

OFFER_SECONDS = 1.0
MAX_TERM = 1e12


def _require_term(name: str, value: float, *, or_zero: bool = False) -> None:
    require_positive(name, value, or_zero=or_zero)
    if value > MAX_TERM:
        raise ValueError(f"{name} must be at most {MAX_TERM:g}, not {value!r}")


class SLA(Struct, frozen=True):
    """What a proposer asks an executor to promise. Times are seconds from when it accepts.

    Args:
        deadline: When the task must be done. It is then cancelled, and raises `DeadlineExceeded`.
            The deadline also binds everything that the task calls.
        latency_p99: 99% of such tasks must finish within this time. A later one is not cancelled.
        error_budget: The share of such tasks that may miss, above 0 and below 1.
        penalty: Charged to the proposer's `Account` for each miss beyond the budget. It is only
            reported, and never reorders work.
        first_item: For a stream, when its first item must be written. A stream that has written
            none by then is cancelled, and raises `DeadlineExceeded`.

    Raises:
        TypeError: A term is not a number.
        ValueError: A term is out of range, or `first_item` is later than `deadline`.

    Example:
        `delegate(model.stream, SLA(deadline=60, first_item=2))`
    """

    deadline: float
    latency_p99: float | None = None
    error_budget: float = 0.01
    penalty: float = 0.0
    first_item: float | None = None

    def __post_init__(self) -> None:
        _require_term("deadline", self.deadline)
        if self.latency_p99 is not None:
            _require_term("latency_p99", self.latency_p99)
        _require_term("error_budget", self.error_budget)
        if self.error_budget >= 1:
            raise ValueError(
                f"error_budget is a share below 1, such as 0.01, not {self.error_budget}"
            )
        _require_term("penalty", self.penalty, or_zero=True)
        if self.first_item is not None:
            _require_term("first_item", self.first_item)
            if self.first_item > self.deadline:
                raise ValueError(
                    f"first_item ({self.first_item:g} s) must not be later than the deadline "
                    f"({self.deadline:g} s), which is for the whole stream"
                )


class ArrivalBound(Struct, frozen=True):
    """How fast a proposer may send tasks under a `contract`. It is a token bucket.

    Args:
        rate: Tasks a second, in the long run.
        burst: The most tasks at once, after a quiet time.

    Raises:
        TypeError: `rate` is not a number, or `burst` is not a whole number.
        ValueError: Either is not above 0.
    """

    rate: float
    burst: int

    def __post_init__(self) -> None:
        _require_term("rate", self.rate)
        require_count("burst", self.burst)


class _Offer(Struct, frozen=True, kw_only=True, tag=True):
    """What every counter-proposal has."""

    expires_in: float = OFFER_SECONDS
    """Seconds for which the offer should hold. It reserves nothing, and is tested when taken."""


class RelaxedDeadline(_Offer, frozen=True):
    """A counter-proposal: the task could be certified if it had more time.

    Attributes:
        deadline: The deadline that would pass, at most twice the one that was asked for.
        latency_p99: The p99 bound that would pass, if the SLA had one.
    """

    deadline: float
    latency_p99: float | None = None

    def __str__(self) -> str:
        return f"allow a deadline of {self.deadline:.3g} s"


class ReducedConcurrency(_Offer, frozen=True):
    """A counter-proposal: the executor could take fewer of this proposer's tasks at once.

    A task that takes it waits at the executor, and is tested when fewer than `limit` are open. Its
    deadline starts when it is accepted.

    Attributes:
        limit: How many of the proposer's tasks may be open at once.
        bound: When a contract is refused, the largest `ArrivalBound` that would fit.
    """

    limit: int
    bound: ArrivalBound | None = None

    def __str__(self) -> str:
        if self.bound is not None:
            return f"ask for {self.bound.rate:.3g} tasks a second in bursts of {self.bound.burst}"
        return f"keep to {self.limit} at once"


class Evictable(_Offer, frozen=True):
    """A counter-proposal: the task may run in an idle slot, with no promise.

    If certified work needs the slot, the task is cancelled and raises `Evicted`. It is offered only
    for the handlers in `Admission(evictable=...)`.
    """

    def __str__(self) -> str:
        return "let it run in an idle slot, where it may be evicted"


Counter = RelaxedDeadline | ReducedConcurrency | Evictable


class Terms(Struct, frozen=True, array_like=True):
    """What makes a call a delegation."""

    sla: SLA
    size: Annotated[float, Meta(ge=0, le=1e300)] | None = None
    contract: int | None = None
    taken: Counter | None = None


class ContractLease(Struct, frozen=True):
    """A contract's number, and the seconds for which it holds unless it is renewed."""

    contract: int
    seconds: float


class ServiceTimes(Struct, frozen=True):
    """How long one method has taken, in seconds."""

    p50: float
    p99: float


class PublishedEnvelope(Struct, frozen=True):
    """How an executor did of late, from `published_envelope`. It trails, and promises nothing.

    Attributes:
        slots: How many turns the executor runs at once.
        window: The seconds that the figures look back over.
        throughput: Tasks finished a second.
        load: The share of the slots' time that those tasks took, from 0 to 1.
        methods: The median and 99th percentile of each method's running time, in seconds.
    """

    slots: int
    window: float
    throughput: float
    load: float
    methods: dict[str, ServiceTimes]


class Account(Struct, omit_defaults=True):
    """How delegations have fared at one executor. A counter that is taken is a second proposal.

    Attributes:
        accepted: Proposals that were accepted.
        refused: Proposals that were refused. Requests that ended so are `refused - taken`.
        countered: The refusals that offered a counter-proposal.
        missed: Accepted tasks that ran out of time, or failed because a delegation inside did.
        evicted: `Evictable` tasks that lost their slot.
        penalty: The sum that was charged for misses beyond the budget.
        taken: The refusals whose counter-proposal was then taken.
        on_time: Accepted tasks that returned a result by their deadline. It is None only in a
            journal from before these were counted.
        failed: Accepted tasks that raised, or that ran out of time with no promise broken.
        cancelled: Accepted tasks that their caller, an operator or a stop ended.
    """

    # A default from a factory is always written. The later fields are left out at their defaults,
    # so that a journal of an earlier release is written back as it was read.
    accepted: int = field(default_factory=int)
    refused: int = field(default_factory=int)
    countered: int = field(default_factory=int)
    missed: int = field(default_factory=int)
    evicted: int = field(default_factory=int)
    penalty: float = field(default_factory=float)
    taken: int = 0
    on_time: int | None = None
    failed: int = 0
    cancelled: int = 0


class ResidualCapacity(Struct, frozen=True):
    """What an executor can still promise, from `residual_capacity`. It falls at each acceptance.

    Attributes:
        slot_seconds: The work that could still be accepted over the `horizon`.
        horizon: Seconds to the last accepted deadline, or `burst_length` if that is longer.
        committed: Slot-seconds of the work that runs or has been accepted.
        contracted: The slots that contracts' rates add up to.
        free_slots: Slots that no running or accepted task needs.
        running: Turns in a slot, plain calls included.
        queued: Accepted tasks that wait for a slot.
        burst_length: How long the asking domain's bursts are estimated to last, in seconds.
        account: How the asking domain's delegations have fared.
    """

    slot_seconds: float
    horizon: float
    committed: float
    contracted: float
    free_slots: int
    running: int
    queued: int
    burst_length: float
    account: Account


TaskEnding = Literal["on_time", "failed", "cancelled"]
"""How an accepted task ended, if it was neither missed nor evicted."""
Basis = Literal["certified", "contract", "cold start", "probe", "evictable"]
