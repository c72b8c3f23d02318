"""Owns a run's events: the counts of all, and a bounded choice of them to list.

An event about a knot keeps the situation of its instant, so that a click always shows that knot.
"""

from collections import Counter, defaultdict, deque
from dataclasses import dataclass

from unknot.core.tables import remember
from unknot.dashboard import wording
from unknot.dashboard.moments import KnotEvent, describe
from unknot.dashboard.situation import Situation
from unknot.dashboard.thinning import Thinned
from unknot.dashboard.view import Entry, Moment, Ticket
from unknot.events import DeadlockBroken, Event
from unknot.journal.phrases import clipped, counted

LATEST_BREAKS, DISTINCT_BREAKS = 50, 200
_LATEST_OF_A_KIND, _OTHERS_OF_A_KIND = 10, 50


@dataclass
class _Sighting:
    """A knot's event, with the situation around it.

    A flood of knots pushes most out before anyone looks, so it is drawn only when asked for.
    """

    number: int
    time: float
    event: KnotEvent
    has_tickets: bool
    scene: Situation | Moment

    def moment(self) -> Moment:
        if isinstance(self.scene, Situation):
            self.scene = describe(self.scene, self.number, about=self.event)
        return self.scene


class _Sightings:
    """The sightings that are kept.

    The latest, and the first of each cycle. Past its limit, the cycle longest unseen goes.
    """

    def __init__(self, latest: int, distinct: int) -> None:
        self._latest: deque[_Sighting] = deque(maxlen=latest)
        self._firsts: dict[frozenset[str], _Sighting] = {}
        self._distinct = distinct

    def add(self, sighting: _Sighting) -> None:
        self._latest.append(sighting)
        members = frozenset(sighting.event.cycle)
        remember(self._firsts, members, self._firsts.get(members, sighting), self._distinct)

    def kept(self) -> dict[int, _Sighting]:
        return {each.number: each for each in (*self._firsts.values(), *self._latest)}


class Logbook:
    """The counts of a run's events, and those that the page lists."""

    def __init__(self) -> None:
        self.totals: Counter[str] = Counter()
        self.dropped = 0
        self._knots: dict[str, _Sightings] = {}
        self._thinned: dict[str, Thinned[Entry]] = defaultdict(lambda: Thinned(_OTHERS_OF_A_KIND))
        self._latest: dict[str, deque[tuple[Event, float, int | None]]] = defaultdict(
            lambda: deque(maxlen=_LATEST_OF_A_KIND)
        )

    def add(self, event: Event, time: float, moment: int | None = None) -> None:
        """`moment` is the one that a click should show, for as long as it is kept."""
        self.totals[event.kind] += 1
        self._thinned[event.kind].offer(time, (), lambda: wording.entry(event, time, moment))
        self._latest[event.kind].append((event, time, moment))

    def add_knot(self, event: KnotEvent, number: int, situation: Situation, mode: str) -> None:
        """`number` becomes the id of the moment that shows it."""
        self.totals[event.kind] += 1
        if event.kind not in self._knots:
            self._knots[event.kind] = (
                _Sightings(LATEST_BREAKS, DISTINCT_BREAKS)
                if isinstance(event, DeadlockBroken)
                else _Sightings(_LATEST_OF_A_KIND, _OTHERS_OF_A_KIND)
            )
        sighting = _Sighting(number, situation.now, event, mode == "ticketed", situation.frozen())
        self._knots[event.kind].add(sighting)

    def add_gap(self, count: int, time: float) -> None:
        self.dropped += count
        text = f"{counted(count, 'record is', 'records are')} missing here"
        gap = Entry(time, "journal.dropped", "", text, "warning")
        self.totals[gap.kind] += 1
        self._thinned[gap.kind].offer(time, (count,), lambda: gap)

    def moments(self) -> list[Moment]:
        return [each.moment() for each in self._sightings()]

    def tickets(self) -> list[Ticket]:
        return [
            Ticket(
                each.time,
                each.number,
                clipped("{} · {}".format(*event.ticket)) if each.has_tickets else "",
                clipped(event.victim),
                event.waiting,
                event.probing,
                event.claiming,
            )
            for each in self._sightings()
            if isinstance(event := each.event, DeadlockBroken)
        ]

    def entries(self) -> list[Entry]:
        entries = Counter(wording.entry(s.event, s.time, s.number) for s in self._sightings())
        for kind, kept in self._thinned.items():
            latest = (wording.entry(*each) for each in self._latest[kind])
            entries += Counter(kept) | Counter(latest)
        return sorted(entries.elements(), key=lambda entry: entry.time)

    def _sightings(self) -> list[_Sighting]:
        kept = (sighting for each in self._knots.values() for sighting in each.kept().values())
        return sorted(kept, key=lambda sighting: sighting.number)
