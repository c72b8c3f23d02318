"""Waits, the activities that own them, and the domain that both belong to.

An *activity* is a turn, a background task, or a task outside any actor. A *wait* is something that
one of its tasks waits for. An activity owns the table of its waits: a wait is in it from `enlist`
until `delist`. Each kind of wait describes its own part of the wait graph, in `target` and
`describe`.
"""

import asyncio
import itertools
import zlib
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator, MutableMapping
from contextvars import ContextVar
from typing import Any, Protocol
from weakref import WeakValueDictionary

from msgspec import Struct

from unknot.actors.kernel.baggage import Carry
from unknot.actors.kernel.chain import Chain
from unknot.actors.kernel.deadlines import Deadlines
from unknot.actors.kernel.events import DomainEvents, Publish
from unknot.actors.kernel.handlers import Handler
from unknot.actors.kernel.recorder import Recorder, new_mark
from unknot.actors.kernel.stamps import UnixClock
from unknot.core.address import domain_of
from unknot.core.errors import DeadlineExceeded, DeadlockError, UnknotError
from unknot.core.recovery import Edge, Node, NodeId, NodeKind
from unknot.core.spans import Mark, type_of
from unknot.core.tables import remember
from unknot.core.timers import TimerEntry
from unknot.transport.workload import CallKind

Task = asyncio.Task[Any]

_MAX_LABELS_COUNTED = 1024


class Reply(Protocol):
    """Where an outcome goes: a future, a stream's reader, or another domain."""

    def done(self) -> bool: ...

    def set_result(self, result: Any, /) -> None: ...

    def set_exception(self, error: BaseException, /) -> None: ...

    def cancel(self) -> object: ...


class Vertex(Protocol):
    """Something that stands in the wait graph, such as a wait or a mailbox."""

    key: str
    """Its name in the graph, or "" until its domain has given it one."""

    @property
    def home(self) -> "Home | None": ...

    def describe(self, key: str, side: str, graph: "Graph") -> Node | None:
        """The node called `key`. `side` is the key's suffix, such as "#3", or ""."""

    def progress(self) -> int | None:
        """A count that moves when what blocks it changes, or None once nothing waits here."""


class Graph(Protocol):
    """What a vertex may ask of its domain's view while it describes itself."""

    home: "Home"

    def locate(self, vertex: Vertex) -> NodeId | None:
        """None if the vertex cannot be reached from this domain."""

    def edges_to(self, vertices: Iterable[Vertex]) -> tuple[Edge, ...]: ...

    def any_of(self, key: str, address: str, holders: "Collection[Activity]") -> Node:
        """A node that waits for any one of the holders of an actor's slots."""

    def waits_of(
        self, activity: "Activity", task: Task | None, *, whole_turn: bool, ignoring: object = None
    ) -> tuple[Edge, ...]:
        """The edges of `task`, or of the whole turn that it runs, less waits for `ignoring`."""

    def node_for(
        self,
        key: str,
        kind: NodeKind,
        edges: tuple[Edge, ...],
        activity: "Activity",
        method: str = "",
    ) -> Node:
        """A node that carries the activity's names and chain."""


class _WaitDefaults(Struct, eq=False, weakref=True, kw_only=True):
    """The optional fields of a wait. They stand apart so that subclasses can add required ones."""

    key: str = ""
    task: Task | None = None
    """The task that waits."""
    epochs: dict[Any, tuple[tuple[object, ...], int]] | None = None
    joined: bool = False
    """True if the owner waits for it in a way that cannot be read from its tasks."""
    shielded: bool = False
    """True once it has been seen under `asyncio.shield`. It then outlives its owner's failure."""
    repeats: int = 0
    """How many of its owner's waits for the same thing have given way, one after another."""
    expiry: TimerEntry | None = None
    is_cut_off: bool = False
    """True if it is ending because a process is, and not because its waiter has given up."""
    mark: Mark = 0
    """The name of its span, once it needs one."""
    failure: str = ""
    """The class of the error that it has ended with."""


class Wait(_WaitDefaults):
    """Something that a task waits for: a call, a lock, an item of a stream or an outside party."""

    reply: Reply | None
    owner: "Activity | None"
    home: "Home | None"

    @property
    def label(self) -> str:
        """What an error calls it."""
        return "the wait"

    @property
    def started(self) -> bool | None:
        return False

    def is_open(self) -> bool:
        """Whether somebody still waits for its outcome."""
        return self.reply is not None and not self.reply.done()

    def is_done(self) -> bool:
        return not self.is_open()

    def is_for(self, thing: object) -> bool:
        return False

    def is_expected(self) -> bool:
        """Whether it may rightly last for days, so that its turn is never reported as stuck."""
        return False

    def cut_off(self) -> None:
        self.is_cut_off = True

    def was_cut_off(self) -> bool:
        """Whether a run that it waits for should go on without it."""
        return self.is_cut_off or (self.owner is not None and self.owner.is_cut_off)

    def mark_shielded(self) -> None:
        self.shielded = True

    def marked(self) -> Mark:
        self.mark = self.mark or new_mark()
        return self.mark

    def enlist(self) -> None:
        """Become one of the owner's waits."""
        if (owner := self.owner) is not None:
            self.task = asyncio.current_task()
            if owner.waits is None:
                owner.waits = {}
            owner.waits[self] = None
            if owner.gave_way is not None:
                self.repeats = owner.gave_way.get(self.label, 0)

    def delist(self) -> None:
        if (owner := self.owner) is not None and owner.waits:
            owner.waits.pop(self, None)
        self.owner = self.task = None
        if self.epochs is not None:
            self.epochs = None

    def leave(self) -> None:
        """The waiter has its outcome, or has given up."""
        self.cancel()
        self.delist()

    def cancel(self) -> None:
        if self.reply is not None:
            self.reply.cancel()

    def fail(self, error: BaseException) -> None:
        """Give the waiter the error, and cancel whatever it waited for."""
        self.deliver(error)
        self.cancel()

    def expire(self) -> None:
        self.fail(deadline_error(self.label, self.started))

    def deliver(self, error: BaseException) -> bool:
        """Give the waiter the error. False if nobody waits."""
        if self.reply is None or self.reply.done():
            return False
        self.failure = type_of(error)
        if self.owner is not None and isinstance(error, DeadlockError):
            self.owner.count_giving_way(self)
        self.reply.set_exception(error)
        return True

    def locate(self, graph: Graph) -> NodeId | None:
        """Where the node that stands for it is."""
        return graph.locate(self)

    def target(self, graph: Graph) -> NodeId | None:
        """Where its waiter's edge leads, or None if it holds nobody up."""
        return self.locate(graph)

    def describe(self, key: str, side: str, graph: Graph) -> Node | None:
        return None

    def progress(self) -> int | None:
        return 0 if self.is_open() else None


class _ActivityDefaults(Wait, kw_only=True):
    waits: dict[Wait, None] | None = None
    trail: tuple[str, ...] = ()
    gave_way: dict[str, int] | None = None
    """For the label of each wait that has ended in `DeadlockError`, how many rounds have."""
    joins: dict[object, Any] | None = None
    """The vertices that stand for its task groups and the like. The view owns them."""
    issued: MutableMapping[str, Wait] | None = None
    """In a turn of a reentrant actor, the wait that each of the actor's passes was issued for."""


class Activity(_ActivityDefaults):
    """A turn, a background task, or a task outside any actor, with the waits that it owns.

    It is a `Wait` too, since a call and the turn that serves it are one object. Outside any actor
    it has no home and no chain, so each of its calls begins a chain.
    """

    chain: Chain | None
    hops: int
    method: str

    @property
    def address(self) -> str:
        return ""

    @property
    def site(self) -> "Site | None":
        """None unless it runs an actor's code."""
        return None

    def waits_as_expected(self) -> bool:
        return any(wait.is_expected() for wait in self.waits or ())

    def count_giving_way(self, wait: Wait) -> None:
        """Waits that were open side by side count as one round, since none is a retry."""
        rounds = self.gave_way = self.gave_way or {}
        count = max(rounds.get(wait.label, 0), wait.repeats + 1)
        remember(rounds, wait.label, count, _MAX_LABELS_COUNTED)


current_activity: ContextVar[Activity | None] = ContextVar("unknot.activity", default=None)


def ensure_activity() -> Activity:
    """The current activity. Outside any actor this makes one, so the task's waits are recorded."""
    activity = current_activity.get()
    if activity is None:
        activity = Activity(None, None, None, None, 0, "task")
        current_activity.set(activity)
    return activity


def deadline_error(label: str, started: bool | None) -> UnknotError:
    fate = {True: "it was cancelled as it ran", False: "it never started", None: "it was cancelled"}
    return DeadlineExceeded(
        f"{label} did not finish before its deadline, and {fate[started]}. "
        "Allow more time, or ask for less",
        started=started,
    )


class Sender(Protocol):
    """A domain's router, as refs and the kernel see it."""

    home: "Home"

    def send(
        self,
        address: str,
        handler: Handler,
        kind: CallKind,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        reply: Reply | None,
    ) -> Wait:
        """Send a call, or raise why it cannot start. Its waiter must `leave` it in the end."""

    def start_background(
        self, name: str, work: Callable[[], Awaitable[object]], *, awaited: bool = False
    ) -> Task:
        """Run `work` for the domain itself, so that its calls are no turn's.

        A shutdown waits for it only if it is `awaited`.
        """

    def is_closing(self) -> bool:
        """Whether the federation has begun to shut down."""


class WaitObserver(Protocol):
    """A domain's watcher, as the things that are waited for see it."""

    def notice(self, vertex: Vertex, from_turn: bool) -> None:
        """Something has begun to wait at the vertex."""

    def forget(self, vertex: Vertex) -> None:
        """Nothing waits there any more."""


class Site(Struct, frozen=True):
    """What an actor's own code reaches of its domain. Only mailboxes and activities hold it.

    It is made after the domain's parts, and each spawn passes it in.
    """

    router: Sender
    watcher: WaitObserver
    domain: Any
    """The public `Domain`, which only `api/` looks into."""


class Vertices:
    """A domain's table of the vertices that have keys. Only it changes a key.

    A call between domains is made with its key, and is in the border's tables instead.
    """

    def __init__(self, node: str, keys: Iterator[str]) -> None:
        self._prefix = f"{node}:"
        self._keys = keys
        self._known: WeakValueDictionary[str, Vertex] = WeakValueDictionary()

    def new_key(self) -> str:
        """A name for a call or another vertex. Whoever knows it may ask what it waits for."""
        return self._prefix + next(self._keys)

    def publish(self, vertex: Vertex) -> str:
        """Give the vertex a key, so that other domains' waits can lead to it."""
        if not vertex.key:
            vertex.key = self.new_key()
        if self._known.get(vertex.key) is not vertex:  # saves making a weak reference each time
            self._known[vertex.key] = vertex
        return vertex.key

    def withdraw(self, vertex: Vertex) -> None:
        """Take its key away, so that no edge that holds the key leads to it."""
        vertex.key = ""

    def find(self, key: str) -> Vertex | None:
        return self._known.get(key)


class Home:
    """What all the parts of a domain share: its name, time, ids and events. It knows no part."""

    def __init__(
        self,
        node: str,
        federation: object,
        keys: Iterator[str],
        clock: UnixClock,
        carry: Carry,
        publish: Publish,
        recorder: Recorder,
    ) -> None:
        self.name = name = domain_of(node)
        self.node = node
        """The name by which links and the wait graph know it."""
        self.federation = federation
        """A token that its federation's domains share. Other domains share no chain or wait."""
        self.carry = carry
        """The context variables whose values travel with its calls."""
        self.loop = asyncio.get_running_loop()
        self.time = self.loop.time
        self.clock = clock
        self.deadlines = Deadlines(self.loop)
        self.vertices = Vertices(node, keys)
        self.new_key = self.vertices.new_key
        self.events = DomainEvents(name, self.time, publish)
        self.recorder = recorder
        self.halted = True
        """True before the domain has been attached to a transport, and after it has ended."""

    def begin(self, incarnation: str) -> None:
        # Chains, probes and pins of an earlier incarnation must not pass for this one's.
        self.first_id = zlib.crc32(incarnation.encode()) % 2**22 << 40
        self.ids = itertools.count(self.first_id + 1)
        self.halted = False
        self.events.mute(False)

    def halt(self) -> None:
        self.halted = True
        self.events.mute(True)

    def new_chain(self) -> Chain:
        return Chain(next(self.ids), self.node, self.time())
