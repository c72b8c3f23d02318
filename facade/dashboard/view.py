"""What the page's scripts are given, as JSON. Times are seconds from the start of a run."""

from typing import Literal

from msgspec import Struct

from unknot.transport.admission import Account, PublishedEnvelope, ResidualCapacity

Role = Literal["plain", "bystander", "knot", "victim"]
Tone = Literal["calm", "good", "warning", "alarm"]


class Node(Struct, frozen=True):
    """An actor, a crowd of them, a domain's callers outside any actor, or its recoveries."""

    id: str
    domain: str
    kind: Literal["actor", "crowd", "callers", "recovery"]
    role: Role
    label: str
    detail: str
    hint: str


class Link(Struct, frozen=True):
    """All the waits of one node for another."""

    source: str
    target: str
    role: Role | Literal["recovery", "interlock"]
    presumed: bool
    label: str
    hint: str


class Graph(Struct, frozen=True):
    domains: list[str]
    nodes: list[Node]
    links: list[Link]
    links_omitted: int


class Box(Struct, frozen=True):
    x: int
    y: int
    width: int
    height: int
    label_below: bool


class Plan(Struct, frozen=True):
    """Where each domain and node of a scene is drawn."""

    boxes: dict[str, Box]
    places: dict[str, tuple[int, int]]


class Executor(Struct, frozen=True):
    address: str
    envelope: PublishedEnvelope
    capacity: ResidualCapacity | None
    """None for a policy that certifies nothing."""
    account: Account


class Moment(Struct, frozen=True, kw_only=True):
    id: int
    time: float
    tone: Tone
    headline: str
    sentence: str
    caveats: list[str] = []
    graph: Graph | None = None
    scene: int = 0
    actors: int = 0
    knots: int = 0
    recoveries: int = 0
    broken: int = 0
    completed: int = 0
    executors: list[Executor] = []


class Ticket(Struct, frozen=True):
    time: float
    moment: int
    name: str
    victim: str
    waiting: float
    probing: float
    claiming: float


class Entry(Struct, frozen=True):
    """One line in the list of events."""

    time: float
    kind: str
    domain: str
    text: str
    tone: Tone


class Run(Struct, frozen=True, kw_only=True):
    title: str
    subtitle: str
    unix_time: float | None = None
    """At time 0. None in a simulation."""
    moments: list[Moment]
    opens_at: int
    thinned: bool = False
    plans: dict[int, Plan] = {}
    alarms: list[tuple[float, float]] = []
    tickets: list[Ticket] = []
    events: list[Entry] = []
    totals: dict[str, int] = {}
    """Events by kind, with those that were thinned out."""
    dropped: int = 0


class Recording(Struct, frozen=True):
    title: str
    runs: list[Run]
    same_clock: bool = False
    """Whether the runs' sliders move together."""


class Update(Struct, frozen=True):
    """A live run. Of the moments in `kept`, it holds those that the page does not have yet."""

    run: Run
    kept: list[int]
    silent_for: float
    """Since the app's loop last ran a timer of ours."""
