"""Recovery messages: what detectors say to each other. None of them is ever a workload edge."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from unknot.transport.clock import MAX_TIME

MAX_SECONDS = 1e12

Seconds = Annotated[float, Meta(ge=0, le=MAX_SECONDS)]

Text = Annotated[str, Meta(max_length=1000)]
"""A name or key. It ends up in logs and errors, and is well over any that a request may hold."""

Ticket = tuple[Annotated[int, Meta(ge=0, le=MAX_TIME)], Text]
"""A Lamport time and the domain that issued it. The lower ticket is the older."""

NodeId = tuple[Text, Text]
"""A domain and a key in it."""

ChainId = tuple[Text, int]
"""The domain in which a chain began, and its number there."""

PRESUMED = 0
"""The epoch of an edge whose waiter may never look at the result."""
FIXED = 1
"""The epoch of a certain edge that, once gone, cannot come back."""


class Edge(Struct, frozen=True, array_like=True, gc=False):
    domain: Text
    key: Text
    epoch: int = FIXED


NodeKind = Literal["turn", "queued", "lock", "stop", "slots", "task", "group"]


class Node(Struct, frozen=True, array_like=True, gc=False):
    """One waiter of the wait graph. It holds ids and names, never arguments.

    A `turn` runs and a `task` is a part of one. `queued` (a call), `lock` and `stop` are waits that
    have not begun. `slots` stands for an actor, and `group` for the holders or writers of a lock.
    """

    key: Text
    kind: NodeKind
    edges: tuple[Edge, ...]
    address: Text = ""
    method: Text = ""
    chain: ChainId | None = None
    priority: int = 0
    chain_age: Seconds = 0.0
    gave_way: int = 0
    """How many times this turn has been handed a `DeadlockError`."""


class Step(Struct, frozen=True, array_like=True, gc=False):
    address: Text
    method: Text

    def __str__(self) -> str:
        return f"{self.address}.{self.method}"


class Verdict(Struct, frozen=True, array_like=True, gc=False):
    """Which wait gives way, and the cycle that its caller is told about."""

    victim: NodeId
    target: Step
    cycle: tuple[Step, ...]
    retryable: bool


class Phases(Struct, frozen=True, array_like=True, gc=False):
    """How long a recovery took before its abort was sent."""

    waiting: Seconds
    probing: Seconds
    claiming: Seconds


class _Message(Struct, frozen=True, array_like=True, tag=True, gc=False):
    id: int
    """The probe or attempt, as numbered by the domain that began it."""


class Probe(_Message, frozen=True):
    round: int
    keys: tuple[Text, ...]
    stamp: float
    """The asker's own clock, echoed so that it can time the round trip."""


class Fragment(_Message, frozen=True):
    round: int
    nodes: tuple[Node, ...]
    stamp: float


class Claim(_Message, frozen=True):
    ticket: Ticket
    nodes: tuple[Node, ...]
    timeout: Seconds


class Granted(_Message, frozen=True):
    pin: Text


class Declined(_Message, frozen=True):
    """`waiting` is not final: a younger ticket holds a pin, and an answer follows its release."""

    reason: Literal["stale", "outranked", "waiting", "refused"]


class Abort(_Message, frozen=True):
    pin: Text
    ticket: Ticket
    verdict: Verdict
    phases: Phases


class Aborted(_Message, frozen=True):
    withdrawn: bool


class Release(_Message, frozen=True):
    pin: Text
    verdict: Verdict | None


class TokenRequest(_Message, frozen=True):
    domains: tuple[Text, ...]
    callee: Text
    timeout: Seconds


class TokenAnswer(_Message, frozen=True):
    granted: bool


class TokenRelease(_Message, frozen=True):
    pass


class Trace(_Message, frozen=True):
    """Each domain actor in `path` holds its turn for an acknowledgement from the next."""

    path: tuple[Text, ...]


Control = (
    Probe
    | Fragment
    | Claim
    | Granted
    | Declined
    | Abort
    | Aborted
    | Release
    | TokenRequest
    | TokenAnswer
    | TokenRelease
    | Trace
)
