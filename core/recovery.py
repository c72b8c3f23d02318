"""Recovery messages: what detectors say to each other. None of them is ever a workload edge."""

from collections.abc import Collection, Iterator
from itertools import chain, islice
from typing import Annotated, Literal, TypeVar

from msgspec import Meta, Struct

from unknot.core.lamport import MAX_TIME

T = TypeVar("T")

MAX_SECONDS = 1e12
MAX_UNIX_TIME = 2**53
ANY_WIDTH = 2**32
MAX_CLOCK_DIFFERENCE = 30.0
"""Two hosts whose clocks seem further apart than this go by a chain's age, and not by its date. A
delayed message looks like a clock that is behind, so this is well over any usual delay."""

Seconds = Annotated[float, Meta(ge=0, le=MAX_SECONDS)]

UnixTime = Annotated[int, Meta(ge=0, le=MAX_UNIX_TIME)]
"""Microseconds since 1970."""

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
    """A wait for the node called `key` in `domain`."""

    domain: Text
    key: Text
    epoch: int = FIXED
    branch: Text = ""
    """If the edge leads to a race that the waiter is itself in, the key of its own branch there.
    The other branches could cancel the waiter, but it does not wait for them."""


NodeKind = Literal["turn", "queued", "held", "lock", "stop", "slots", "task", "group"]


class Node(Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """One waiter of the wait graph. It holds ids and names, never arguments.

    A `turn` runs and a `task` is a part of one. `queued` (a call), `lock` and `stop` are waits that
    have not begun, and `held` is a call that waits for its partition to move, and may be let in.
    `group` stands for the holders or writers of a lock. `slots` waits for any one of its edges: it
    stands for an actor, or for the first of several tasks to finish.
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
    """How often a call that this turn is making again has ended in a `DeadlockError`."""
    began: UnixTime | None = None
    """When the chain began, in microseconds of Unix time. Unlike its age, it reads the same in
    every domain and at every moment."""
    running: Seconds | None = None
    usual: Seconds = 0.0
    """How long this turn has been `running`, and how long its method usually takes."""
    grace: Seconds | None = None
    """For the presumed edges into and out of this node, it replaces `Recovery.grace`."""
    hops: int = 0
    sampled: bool = False
    """Its one edge stands in for many: see `Window.samples`."""

    @property
    def is_outside(self) -> bool:
        """Whether it stands for a party that is no actor, such as another app's agent."""
        return self.address.startswith("(outside)/")


class Window(Struct, frozen=True, array_like=True, gc=False):
    """The part of each wide node's edges that a probe asks for."""

    width: Annotated[int, Meta(ge=1, le=ANY_WIDTH)] = ANY_WIDTH
    """The most edges that are read of a node which needs all of them. Leaving edges out can hide a
    knot, but cannot show a false one."""
    offset: Annotated[int, Meta(ge=0)] = 0
    samples: bool = False
    """Give one holder of a large pool. If nothing is stuck even then, nothing really is."""

    def rotate(self, items: Collection[T]) -> Iterator[T]:
        """All the items, from the one at which the window starts."""
        start = self.offset % len(items) if len(items) > self.width else 0
        return chain(islice(items, start, None), islice(items, start))


class Step(Struct, frozen=True, array_like=True, gc=False):
    """One actor and method of a cycle."""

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
    """What every recovery message has."""

    id: int
    """The probe or attempt, as numbered by the domain that began it."""


class Probe(_Message, frozen=True):
    """Asks a domain to describe the nodes called `keys`."""

    round: int
    keys: tuple[Text, ...]
    stamp: float
    """The asker's own clock, echoed so that it can time the round trip."""
    window: Window | None = None
    stood: Seconds | None = None
    """If given, the asker offers to hand the search over. Its own waits last changed this long
    ago, so a search that began since then has seen whatever they closed."""


class Fragment(_Message, frozen=True):
    """The answer to a `Probe`: a piece of the wait graph."""

    round: int
    nodes: tuple[Node, ...]
    stamp: float
    taken_over: bool = False
    """The nodes stop short at a wait from which this domain searches itself."""


class Claim(_Message, frozen=True):
    """Asks a domain to pin its nodes of a knot for `ticket`."""

    ticket: Ticket
    nodes: tuple[Node, ...]
    timeout: Seconds
    domains: tuple[Text, ...] = ()
    """All the domains of the knot."""
    patience: Seconds = MAX_SECONDS
    """For how much longer the claim yields to pins that involve any other domain."""


class Granted(_Message, frozen=True):
    """The answer to a `Claim` whose nodes are now pinned."""

    pin: Text


class Declined(_Message, frozen=True):
    """The answer to a `Claim` that got no pin.

    `waiting` is not final: a younger ticket holds a pin, and an answer follows its release.
    """

    reason: Literal["stale", "outranked", "waiting", "refused"]


class Abort(_Message, frozen=True):
    """A request to withdraw a call. The victim's domain checks it against evidence of its own."""

    pin: Text
    ticket: Ticket
    verdict: Verdict
    phases: Phases
    leads: tuple[NodeId, ...] = ()
    """Where the knot enters each domain. With `window`, it tells the check where to look."""
    window: Window | None = None


class Aborted(_Message, frozen=True):
    """The answer to an `Abort`."""

    withdrawn: bool


class Release(_Message, frozen=True):
    """Ends a pin."""

    pin: Text
    verdict: Verdict | None


class TokenRequest(_Message, frozen=True):
    """Asks the coordinator for leave to recover in `domains`."""

    domains: tuple[Text, ...]
    callee: Text
    timeout: Seconds


class TokenAnswer(_Message, frozen=True):
    """The coordinator's answer to a `TokenRequest`."""

    granted: bool


class TokenRelease(_Message, frozen=True):
    """Gives the coordinator's token back."""


class Trace(_Message, frozen=True):
    """Follows stalled recoveries, to find an interlock.

    Each domain actor in `path` holds its turn for an acknowledgement from the next.
    """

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
