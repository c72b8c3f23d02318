"""Tasks and what became of them, as parallel arrays: some 40 bytes a task."""

from array import array
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec import Struct

from unknot import SLA, ArrivalBound

MAX_TASKS = 5_000_000
MAX_NAMES = 256
"""The most proposers in a trace, and the most methods."""
MAX_SECONDS = 60 * 86_400.0
"""The longest trace or deadline. A float clock must still tell nanoseconds apart at their sum."""

ON_TIME, MISSED, REFUSED = range(3)

Advance = Callable[[int], object]
"""Is told how many more tasks have been offered."""
ADVANCE_EVERY = 1024


class BadTrace(ValueError):
    """A trace that cannot be replayed. The message names the cause and the fix."""


class Agreement(Struct, frozen=True):
    """A contract that a proposer asks for at `signs_at`, and uses for all its later tasks."""

    proposer: int
    method: int
    sla: SLA
    bound: ArrivalBound
    signs_at: float


@dataclass
class Trace:
    """Tasks, as parallel arrays.

    Times are seconds. A workload is in order of arrival, and has every deadline.
    """

    proposers: list[str] = field(default_factory=list)
    methods: list[str] = field(default_factory=list)
    arrival: "array[float]" = field(default_factory=lambda: array("d"))
    service: "array[float]" = field(default_factory=lambda: array("d"))
    size: "array[float]" = field(default_factory=lambda: array("d"))
    """NaN where there is no hint."""
    deadline: "array[float]" = field(default_factory=lambda: array("d"))
    """From the arrival. NaN until one is drawn."""
    proposer: "array[int]" = field(default_factory=lambda: array("H"))
    method: "array[int]" = field(default_factory=lambda: array("H"))
    agreement: Agreement | None = None

    def __len__(self) -> int:
        return len(self.arrival)

    def add(
        self,
        arrival: float,
        service: float,
        size: float,
        deadline: float,
        proposer: int,
        method: int,
    ) -> None:
        if len(self.arrival) >= MAX_TASKS:
            raise BadTrace(f"a replay takes at most {MAX_TASKS:,} tasks: use a shorter stretch")
        self.arrival.append(arrival)
        self.service.append(service)
        self.size.append(size)
        self.deadline.append(deadline)
        self.proposer.append(proposer)
        self.method.append(method)

    def sort(self) -> None:
        order = sorted(range(len(self)), key=self.arrival.__getitem__)
        for name in ("arrival", "service", "size", "deadline", "proposer", "method"):
            column = getattr(self, name)
            setattr(self, name, array(column.typecode, map(column.__getitem__, order)))

    def mean_service_by_method(self) -> list[float]:
        work, count = [0.0] * len(self.methods), [0] * len(self.methods)
        for method, service in zip(self.method, self.service, strict=True):
            work[method] += service
            count[method] += 1
        return [total / max(1, tasks) for total, tasks in zip(work, count, strict=True)]


@dataclass
class Skipped:
    """The bad rows that were left out."""

    count: int = 0
    first: str = ""
    """Its file, line and cause."""


@dataclass(frozen=True)
class RecordedTrace:
    """The files' rows as they stand, on their own clock."""

    trace: Trace
    files: list[range]
    in_tokens: bool
    """The service times come from tokens, so only their proportions mean anything."""
    skipped: Skipped = field(default_factory=Skipped)

    def load(self, slots: int) -> float | None:
        """As recorded. Tokens have none, and nor do tasks that all arrive at once."""
        span = max(self.trace.arrival) - min(self.trace.arrival)
        return None if self.in_tokens or not span else sum(self.trace.service) / (slots * span)


def token_cost(input_tokens: float, output_tokens: float) -> float:
    """The seconds that a request with these tokens is taken to need, before scaling to a load."""
    return 0.25 + input_tokens / 5000 + output_tokens / 50


class Outcomes:
    """What one policy did with each task of a trace."""

    def __init__(self, trace: Trace) -> None:
        self.fate = bytearray([REFUSED]) * len(trace)
        self.countered = bytearray(len(trace))
        """1 where the task was accepted with a relaxed deadline, by which its fate is judged."""
        self.ended = array("d", trace.arrival)
        """When it finished, was dropped or was refused."""
