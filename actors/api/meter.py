"""Each actor's load, read from the mailboxes when a snapshot is taken. No call pays for it.

The meter owns two earlier readings of the turn counts, from which it works out rates.
"""

from collections.abc import Iterable

from unknot.actors.api.activity import ActorInfo, KindInfo, StoreInfo
from unknot.actors.assembly.runtime import DomainRuntime
from unknot.actors.domain.hosting import HostedKind
from unknot.actors.kernel.mailbox import Mailbox
from unknot.core.address import parse
from unknot.core.events import ScheduleCancelled, ScheduleDelivered, ScheduleFailed

MAX_IDLE = 50
_SECONDS_BETWEEN_READINGS = 2.0
_FATES = ScheduleDelivered, ScheduleCancelled, ScheduleFailed

Owed = tuple[int | None, int | None]
"""How many scheduled calls are pending and dead, if that is known."""

Counts = dict[int | str, int]
"""Turns ended, by a mailbox's serial or a hosted kind's address."""


class Meter:
    def __init__(self) -> None:
        self._older: tuple[float, Counts] = (0.0, {})
        self._newer = self._older

    def start(self, now: float) -> None:
        self._older = self._newer = (now, {})

    def read(self, domains: list[DomainRuntime]) -> tuple[list[ActorInfo], list[KindInfo]]:
        """The most backed-up actors come first. A hosted one is listed only if it has a queue."""
        if not domains:
            return [], []
        now = domains[0].home.time()
        is_due = now - self._newer[0] >= _SECONDS_BETWEEN_READINGS
        counts: Counts = {}
        if is_due:
            self._older, self._newer = self._newer, (now, counts)
        then, before = self._older

        def rate(turns: int) -> float:
            return round(turns / (now - then), 3) if now > then else 0.0

        actors, kinds, idle = [], [], 0
        for domain in domains:
            hosted: dict[str, list[Mailbox]] = {name: [] for name in domain.hosting.kinds}
            for mailbox in domain.directory.mailboxes():
                turns = counts[mailbox.serial] = mailbox.completed + mailbox.guest_turns
                turns -= before.get(mailbox.serial, 0)
                if hosted and (parts := parse(mailbox.address)).key is not None:
                    hosted[parts.kind].append(mailbox)
                    if not mailbox.has_waiting():
                        continue
                elif not turns and mailbox.is_idle() and (idle := idle + 1) > MAX_IDLE:
                    continue
                actors.append(_actor(mailbox, rate(turns)))
            for name, members in hosted.items():
                kind = domain.hosting.kinds[name]
                ended = sum(each.completed + each.guest_turns for each in members)
                turns = counts[kind.prefix] = kind.turns_of_passivated + ended
                turns = max(0, turns - before.get(kind.prefix, 0))
                kinds.append(_kind(kind, members, rate(turns), _owed(domain, name)))
        actors.sort(key=lambda actor: (-actor.queued, -actor.turns_per_second))
        return actors, kinds


def stores(domains: list[DomainRuntime]) -> list[StoreInfo]:
    """Only of domains that have something to report."""
    found = []
    for domain in domains:
        census, away_since = domain.storage.census, domain.storage.away_since
        delivered, cancelled, failed = (census.tallies[each] for each in _FATES)
        info = StoreInfo(
            domain.name, *_owed(domain), away_since, delivered, cancelled, failed, census.letters
        )
        if info != StoreInfo(domain.name, 0, 0, None):
            found.append(info)
    return found


def _owed(domain: DomainRuntime, kind: str | None = None) -> Owed:
    """While the store is away, other processes may have made a 0 untrue."""
    pending, dead = domain.storage.census.counts(kind)
    return (pending, dead) if domain.storage.away_since is None else (pending or None, dead or None)


def _waiting(mailbox: Mailbox) -> int:
    """Calls that wait for a slot, or for room in the mailbox."""
    return sum(1 for _ in mailbox.waiting()) if mailbox.has_waiting() else 0


def _actor(mailbox: Mailbox, rate: float) -> ActorInfo:
    slots = len(mailbox.running), mailbox.concurrency
    return ActorInfo(mailbox.address, rate, *slots, _waiting(mailbox), _since([mailbox]))


def _kind(kind: HostedKind, members: list[Mailbox], rate: float, owed: Owed) -> KindInfo:
    busy = [mailbox for mailbox in members if not mailbox.is_idle()]
    running, queued = sum(len(each.running) for each in busy), sum(map(_waiting, busy))
    load = rate, running, queued, _since(busy)
    return KindInfo(kind.prefix, len(members), *load, *owed)


def _since(mailboxes: Iterable[Mailbox]) -> float | None:
    turns = (turn for mailbox in mailboxes for turn in mailbox.running if turn.started)
    return min((turn.started_at for turn in turns), default=None)
