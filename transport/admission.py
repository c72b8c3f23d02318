"""What proposers and executors say to each other: terms, counter-proposals and figures."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from unknot.transport.checks import require_count, require_positive

MAX_KEY_LENGTH = 256
OFFER_SECONDS = 1.0
MAX_TERM = 1e12


def _require_term(name: str, value: float, *, or_zero: bool = False) -> None:
    require_positive(name, value, or_zero=or_zero)
    if value > MAX_TERM:
        raise ValueError(f"{name} must be at most {MAX_TERM:g}, not {value!r}")


class SLA(Struct, frozen=True):
    """What a proposer asks for. Times are seconds from when the task is accepted.

    At most `error_budget` of such tasks may miss the `deadline`, and each miss beyond that is
    charged at `penalty`. With `latency_p99`, 99% must also finish within that time.
    """

    deadline: float
    latency_p99: float | None = None
    error_budget: float = 0.01
    penalty: float = 0.0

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


class ArrivalBound(Struct, frozen=True):
    """A token bucket: at most `burst` tasks at once, refilled at `rate` tasks a second."""

    rate: float
    burst: int

    def __post_init__(self) -> None:
        _require_term("rate", self.rate)
        require_count("burst", self.burst)


class _Offer(Struct, frozen=True, kw_only=True, tag=True):
    expires_in: float = OFFER_SECONDS
    """An offer holds no capacity, and is tested again when taken. It should pass this long."""


class RelaxedDeadline(_Offer, frozen=True):
    """The task could be certified with this `deadline`, and this `latency_p99` if it had one."""

    deadline: float
    latency_p99: float | None = None

    def __str__(self) -> str:
        return f"allow a deadline of {self.deadline:.3g} s"


class ReducedConcurrency(_Offer, frozen=True):
    """Only `limit` of the proposer's tasks can be certified at once; for a contract, `bound`."""

    limit: int
    bound: ArrivalBound | None = None

    def __str__(self) -> str:
        if self.bound is not None:
            return f"ask for {self.bound.rate:.3g} tasks a second in bursts of {self.bound.burst}"
        return f"keep to {self.limit} at once"


class Evictable(_Offer, frozen=True):
    """The task may run in an idle slot, uncertified, and is cut when certified work needs it."""

    def __str__(self) -> str:
        return "let it run in an idle slot, where it may be evicted"


Counter = RelaxedDeadline | ReducedConcurrency | Evictable


class Terms(Struct, frozen=True, array_like=True):
    """What makes a call a delegation."""

    sla: SLA
    size: Annotated[float, Meta(ge=0, le=1e300)] | None = None
    key: Annotated[str, Meta(max_length=MAX_KEY_LENGTH)] | None = None
    contract: int | None = None
    taken: Counter | None = None


class Lease(Struct, frozen=True):
    contract: int
    seconds: float


class ServiceTimes(Struct, frozen=True):
    p50: float
    p99: float


class PublishedEnvelope(Struct, frozen=True):
    """How the executor did over the last `window` seconds. It trails, and promises nothing."""

    slots: int
    window: float
    throughput: float
    """Tasks finished a second."""
    load: float
    """The share of the slots' time that they took."""
    methods: dict[str, ServiceTimes]


class Account(Struct):
    """How delegations have fared. A refusal that carried a counter counts in `countered` too."""

    accepted: int = 0
    refused: int = 0
    countered: int = 0
    missed: int = 0
    evicted: int = 0
    penalty: float = 0.0


class ResidualCapacity(Struct, frozen=True):
    """What the executor can still promise over the next `horizon` seconds, in slot-seconds."""

    slot_seconds: float
    horizon: float
    committed: float
    """Slot-seconds of the work that runs or has been accepted."""
    contracted: float
    """The slots that contracts' rates add up to."""
    free_slots: int
    running: int
    queued: int
    burst_length: float
    """How long the asking domain's bursts are estimated to last."""
    account: Account
    """The asking domain's."""


Basis = Literal["certified", "contract", "cold start", "probe", "evictable"]
