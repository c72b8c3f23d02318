"""What the page's scripts are given, as JSON. Times are seconds from the start of a run."""

from typing import Literal

from msgspec import Struct

from unknot.actors.api.activity import NodeInfo, StoreInfo
from unknot.core.quotas import QuotaInfo
from unknot.core.terms import PublishedEnvelope, ResidualCapacity
from unknot.journal.status import Knot, Row, Tone, Turn, Verdict
from unknot.journal.timelines import Chains

Role = Literal["plain", "bystander", "knot", "victim"]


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
    """Who waits for whom at one moment."""

    domains: list[str]
    nodes: list[Node]
    links: list[Link]
    links_omitted: int


class Box(Struct, frozen=True):
    """The rectangle in which a domain is drawn."""

    x: int
    y: int
    width: int
    height: int
    label_below: bool


class Plan(Struct, frozen=True):
    """Where each domain and node of a moment is drawn."""

    boxes: dict[str, Box]
    places: dict[str, tuple[int, int]]


class Requests(Struct, frozen=True):
    """What became of an executor's requests, in the words of `unknot replay`. Each counts once."""

    accepted: int
    refused: int
    countered: int
    """Of the accepted, those that took a counter-offer."""
    missed: int
    on_time: int | None
    """Those that returned a result in time. None if the journal is too old to tell."""
    failed: int = 0
    cancelled: int = 0
    evicted: int = 0


class Executor(Struct, frozen=True):
    """One executor's figures at one moment."""

    address: str
    envelope: PublishedEnvelope
    capacity: ResidualCapacity | None
    """None for a policy that certifies nothing."""
    requests: Requests
    load: float | None = None
    """The work offered so far, as a share of what the slots can do. Only a replay knows it."""
    methods_omitted: int = 0
    """From `envelope`, which has only the slowest."""


class Death(Struct, frozen=True):
    """The times between which a process died. `before` is None if its journal cannot tell."""

    after: float
    before: float | None


class Moment(Struct, frozen=True, kw_only=True):
    """All that the page shows of one instant."""

    id: int
    time: float
    tone: Tone
    headline: str
    sentence: str
    also: list[Verdict] = []
    """What else is wrong, the worst first."""
    death: Death | None = None
    """The page adds its times to the headline."""
    caveats: list[str] = []
    graph: Graph | None = None
    plan: Plan | None = None
    actors: int = 0
    knots: int = 0
    recoveries: int = 0
    broken: int = 0
    completed: int = 0
    standing: list[Knot] = []
    stuck: list[Turn] = []
    slow: list[Turn] = []
    table: list[Row] = []
    nodes: list[NodeInfo] = []
    executors: list[Executor] = []
    stores: list[StoreInfo] = []
    quotas: list[QuotaInfo] = []
    quotas_omitted: int = 0

    def verdicts(self) -> list[Verdict]:
        """The headline's verdict, and then the others."""
        return [Verdict(self.tone, self.headline, self.sentence), *self.also]


class Ticket(Struct, frozen=True):
    """One broken deadlock."""

    time: float
    moment: int
    name: str
    """Empty in a mode that has no tickets."""
    victim: str
    waiting: float
    probing: float
    claiming: float


class Entry(Struct, frozen=True):
    """One line in the list of events. `moment` is what a click shows, if not that of its time."""

    time: float
    kind: str
    domain: str
    text: str
    tone: Tone
    moment: int | None = None


class Mark(Struct, frozen=True):
    """A turning point, such as a kill or a drain. The charts show its label."""

    label: str
    entry: Entry


class Bar(Struct, frozen=True):
    """One bar of the chart of throughput."""

    start: float
    end: float
    per_second: float


class Run(Struct, frozen=True, kw_only=True):
    """One timeline: its moments, events and charts."""

    title: str
    subtitle: str
    unix_time: float | None = None
    """At time 0. None in a simulation."""
    start: float = 0.0
    """Where the charts begin. A live run keeps its knots and marks from before that."""
    moments: list[Moment]
    opens_at: int
    thinned: bool = False
    notes: list[str] = []
    """Caveats that hold for the whole run."""
    alarms: list[tuple[float, float]] = []
    throughput: list[Bar] = []
    marks: list[Mark] = []
    tickets: list[Ticket] = []
    events: list[Entry] = []
    totals: dict[str, int] = {}
    """Events by kind, with those that were thinned out."""
    dropped: int = 0
    chains: Chains | None = None
    """Only in a recording. A live page asks for them itself."""


class Story(Struct, frozen=True):
    """What a reader must know first, set above the runs."""

    headline: str
    paragraphs: list[str]


class Recording(Struct, frozen=True):
    """The runs that a page with no server holds."""

    title: str
    runs: list[Run]
    same_clock: bool = False
    """Whether the runs' sliders move together."""
    story: Story | None = None


class Update(Struct, frozen=True):
    """A live run. Of the moments in `kept`, it holds those that the page does not have yet."""

    run: Run
    kept: list[int]
    silent_for: float
    """Since the app's loop last ran a timer of ours."""
    blocked_at: tuple[str, ...]
