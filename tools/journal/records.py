"""What a journal holds, one record a line. Times are the loop's clock, as in events."""

from typing import Any

from msgspec import Struct

from unknot import events
from unknot.actors.api.activity import ActorInfo, KindInfo, NodeInfo, StoreInfo, TurnInfo
from unknot.actors.api.snapshot import Counters, ExecutorInfo, FailedActor, RecoveryInfo, WaitInfo
from unknot.core.quotas import QuotaInfo
from unknot.core.spans import Span

VERSION = 1
MAX_LINE_BYTES = 16 * 1024 * 1024


class _Record(Struct, frozen=True, kw_only=True, tag_field="kind", omit_defaults=True):
    """What every record that is not an event has."""

    time: float


class Start(_Record, frozen=True, tag="journal.start"):
    """The record that begins a run. A file holds one for each time that it was opened."""

    version: int
    unix_time: float
    """The wall clock at `time`, by which the runs of several processes are lined up."""
    mode: str
    detailed: bool = False
    """Whether its samples have the fields with defaults. The first release wrote none of them."""
    heartbeat: float | None = None
    """The seconds after which a silent run writes an `Alive`, if it does."""


class Sample(_Record, frozen=True, tag="journal.sample"):
    """A snapshot, which stands until the next."""

    domains: list[str]
    counters: Counters
    waits: list[WaitInfo]
    waits_omitted: int
    recoveries: list[RecoveryInfo]
    recoveries_omitted: int
    executors: list[ExecutorInfo]
    actors: list[ActorInfo] = []
    """The busiest, the most backed-up, and those with the oldest turns."""
    kinds: list[KindInfo] = []
    stuck: list[TurnInfo] = []
    stuck_omitted: int = 0
    slow: list[TurnInfo] = []
    stores: list[StoreInfo] = []
    nodes: list[NodeInfo] = []
    quotas: list[QuotaInfo] = []
    """Those with the most waiters, and then the fullest."""
    quotas_omitted: int = 0
    failed: list[FailedActor] = []
    """The latest."""
    failed_omitted: int = 0
    last: bool = False
    """The run was closed in good order. One that was killed has no such sample."""


class Dropped(_Record, frozen=True, tag="journal.dropped"):
    """A gap in the journal: `count` records before this one are missing."""

    count: int


class Alive(_Record, frozen=True, tag="journal.alive"):
    """The process has nothing to record, or its loop is blocked, but it has not died."""


class Calls(_Record, frozen=True, tag="journal.calls"):
    """More of some slow or failed chains. A span may follow an earlier one with its mark."""

    spans: list[Span]
    thinned_at: float | None = None
    """The end of the last stretch in which so many calls ended that some got no span."""
    omitted: int = 0
    """How many other slow or failed chains of this stretch are left out."""


Record = Start | Sample | Dropped | Alive | Calls | events.Event

_EVENTS = [getattr(events, name) for name in events.__all__]
KINDS: dict[Any, Any] = {
    cls.__struct_config__.tag: cls
    for cls in (Start, Sample, Dropped, Alive, Calls, *_EVENTS)
    if cls is not events.Event
}
