"""One domain's part of the store: it owns the domain's lease and writer, its outbox and its counts.

Each incarnation of the domain gets new ones. The lease is taken before any call can arrive, and is
given back only after the last turn, unless the domain dies first.
"""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator, Callable
from datetime import datetime
from functools import lru_cache, partial
from typing import Any, Final

from msgspec.structs import replace

from unknot.actors.admission.actor import AdmissionActor
from unknot.actors.admission.keeper import QuotaInstance
from unknot.actors.border import values as border
from unknot.actors.domain.lifecycle import Factory
from unknot.actors.domain.spawner import Spawner
from unknot.actors.durable.census import Census
from unknot.actors.durable.delivery import Delivery
from unknot.actors.durable.ledgers import MemoryLedgers, StoredLedgers
from unknot.actors.durable.outbox import Outbox
from unknot.actors.durable.runs.desk import Desk
from unknot.actors.durable.scheduled import on_calendar
from unknot.actors.durable.state import DurableInstance, state_type_of
from unknot.actors.durable.transactions import ActorTransactions
from unknot.actors.kernel.call import Call
from unknot.actors.kernel.handlers import Handler, handlers_of
from unknot.actors.kernel.mailbox import Mailbox
from unknot.actors.kernel.placement import Partition, Placement
from unknot.actors.kernel.scheduler import Scheduler
from unknot.actors.kernel.wait import Home
from unknot.core.errors import InvalidCall, StoreError
from unknot.core.events import StateLarge, StoreAway, StoreBack
from unknot.storage.lease import NodeLease
from unknot.storage.rows import PAGE_ROWS, Change, ScheduledCall, State
from unknot.storage.store import LEASE_SECONDS, Store
from unknot.storage.writer import Writer
from unknot.transport.link import Transport
from unknot.transport.port import Port
from unknot.transport.standby import HandoverLink, StandbyTransport
from unknot.values import Codec, Refs, Unfit, field_sizes

_LOOK_SECONDS: Final = 1.0
_PURGE_ROWS: Final = 1000
_MAX_LARGE: Final = 1000


@lru_cache(maxsize=4096)
def _reply_codec(handler: Handler) -> Codec:
    try:
        return Codec(border.annotation_of(handler, "return"))
    except Exception as error:
        raise Unfit(f"its return annotation cannot be checked: {error}") from None


class DomainStorage:
    """A domain's part of the store. With no store, it only refuses durable actors."""

    writer: Writer
    _outbox: Outbox

    def __init__(
        self,
        store: Store | None,
        transport: Transport,
        placement: Placement,
        home: Home,
        scheduler: Scheduler,
        port: Port,
        refs: Refs,
        delivery: Delivery,
        spawner: Spawner,
        admission: AdmissionActor,
        on_lost: Callable[[str], None],
    ) -> None:
        self.store = store
        self._placement = placement
        self.lease_seconds = LEASE_SECONDS
        if isinstance(transport, StandbyTransport):  # a failover takes about one lease
            self.lease_seconds = min(LEASE_SECONDS, transport.dead_after + 1)
        self.refs = refs
        self.delivery = delivery
        self.census = Census(home, is_empty=store is None or not self._starts_at_once(store))
        self.away_since: float | None = None
        """By the loop's clock."""
        self._home = home
        self._scheduler = scheduler
        self._port = port
        self._spawner = spawner
        self._admission = admission
        self._unstored = MemoryLedgers(home)
        self._on_lost = on_lost
        self._has_had_actors = False
        self._large: set[str] = set()

    # The domain's life.

    def new_lease(self) -> NodeLease | None:
        if (store := self.store) is None:
            return None
        seconds = self.lease_seconds if store.is_shared else math.inf
        lease = NodeLease(
            store,
            self._home.node,
            seconds=seconds,
            before_renewal=self._step_aside,
            on_lost=lambda error: self._on_lost(f"{error}, so this process must stop"),
        )
        self.writer = Writer(lease, self._placement.owns if self._placement.is_spread else None)
        self.writer.on_written = self.census.on_written
        self._placement.is_certain = lease.is_certain
        return lease

    def start(self) -> None:
        # A simulation always has a store, so it pays for one only once a durable actor is made.
        store = self.store
        if store is None or not (self._starts_at_once(store) or self._has_had_actors):
            return
        name, start = self._home.name, partial(self._scheduler.start_background, self._home)
        after_look = None if store.is_shared else partial(self._after_look, store)
        self.census.forget()
        self._outbox = Outbox(
            self._home,
            self._scheduler,
            self.writer,
            self._placement,
            self.delivery,
            self.census,
            after_look,
        )
        start(name, "store", self.writer.run)
        start(name, "outbox", self._outbox.run)
        if store.is_shared:
            start(name, "store", partial(self.census.keep_reading, store))
            start(name, "store", partial(self._keep_tidy, store))
            start(name, "store", partial(self._watch_for_outages, store))

    def _starts_at_once(self, store: Store) -> bool:
        return store.is_shared or self._placement.is_spread

    def on_partitions_arrived(self, partitions: frozenset[int]) -> None:
        self._outbox.adopt(partitions)

    async def _step_aside(self) -> None:
        """An owner that is cut off from its peers lets its lease lapse, once, for a standby."""
        if isinstance(link := self._port.link, HandoverLink):
            await link.step_aside(2 * self.lease_seconds)

    async def release(self) -> None:
        if self.store is not None:
            await self.writer.flush()
            await self.writer.lease.release()

    # Its actors.

    def check(self, cls: type, concurrency: int) -> None:
        """Raise if `cls` is durable and cannot run here."""
        if not issubclass(cls, DurableInstance):
            if resumables := handlers_of(cls).resumables:
                raise TypeError(
                    f"{cls.__name__}.{resumables[0]} is @resumable, so its runs need a store: "
                    f"write `class {cls.__name__}(DurableActor[State])`"
                )
            return
        if self.store is None:
            raise ValueError(
                f"{cls.__name__} is durable, and its federation has no store: write "
                "Federation(store='app.db'), or run `unknot serve --store app.db`"
            )
        if concurrency > 1:
            raise ValueError(
                f"{cls.__name__} is durable, so it runs one turn at a time: leave out "
                "`concurrency`, and spread the load over more keys"
            )
        state_type_of(cls).blank(self.refs)

    def adopt(self, mailbox: Mailbox, factory: Factory) -> None:
        cls = type(mailbox.actor)
        self.check(cls, mailbox.concurrency)
        needs_store = issubclass(cls, DurableInstance | QuotaInstance)
        if needs_store and self.store and not self._has_had_actors:
            self._has_had_actors = True
            if not self._starts_at_once(self.store):
                self.start()
        if issubclass(cls, QuotaInstance):
            ledgers = StoredLedgers(self.writer) if self.store else self._unstored
            self._admission.register_quota(mailbox, ledgers)
        if issubclass(cls, DurableInstance):
            renew = partial(self._renew, mailbox, factory)
            transactions = ActorTransactions(mailbox, state_type_of(cls), self, renew)
            mailbox.transactions = transactions
            if mailbox.handlers.resumables:
                mailbox.desk = Desk(mailbox, transactions, self)

    def now(self) -> float:
        return self.writer.lease.clock.now()

    def calendar_lead(self) -> float:
        return self.writer.lease.clock.calendar_lead()

    def epoch(self, address: str) -> int:
        """It rises with each owner of the address."""
        return self._placement.partition_of(address).epoch or self.writer.lease.row.epoch

    def partition_of(self, address: str) -> Partition:
        return self._placement.partition_of(address)

    def decode_reply(self, handler: Handler, data: bytes) -> Any:
        return _reply_codec(handler).decode(data, self.refs)

    def _renew(self, mailbox: Mailbox, factory: Factory) -> None:
        self._spawner.lifecycle_of(mailbox).renew(factory)

    # Scheduled calls.

    def new_call(
        self,
        sender: str,
        name: str | None,
        target: str,
        handler: Handler,
        payload: bytes,
        after: float | datetime,
        every: float | None,
        calendar: tuple[str, str] | None = None,
    ) -> ScheduledCall:
        clock = self.writer.lease.clock
        now = clock.now()
        if isinstance(after, datetime):
            # No earlier than now, or it would overtake a call that is already on its way.
            due, delay = max(clock.time_of(after), now), after.timestamp()
        else:
            due, delay = now + after, float(after)
        call_id = self._outbox.new_id(self.epoch(sender))
        every = None if every is None else float(every)
        call = ScheduledCall(
            *(call_id, sender, name, target, handler.name, payload, due, every, due),
            reminder=bool(delay or every),
            delay=delay,
        )
        if calendar is None:
            return call
        call = replace(call, cron=calendar[0], zone=calendar[1])
        return on_calendar(call, now, clock.calendar_lead())

    def keep_for_later(self, tell: Call) -> None:
        """Store a tell that cannot run here as a message from its actor to itself."""
        address, handler = tell.address, tell.mailbox.handlers.calls[tell.method]
        report = partial(self._home.events.report_lost, address, tell.method)
        try:
            origin = self.delivery.origin_of(tell, tell.chain, self.now())
            payload = self.delivery.payload_of_call(tell, handler, origin)
        except InvalidCall as error:
            report(error)
            return
        call = self.new_call(address, None, address, handler, payload, 0, None)
        outcome = self.writer.commit(Change(address, schedule=(call,)))
        outcome.add_done_callback(lambda done: (failure := done.result()) and report(failure))
        outcome.add_done_callback(lambda _: self.on_calls_changed(call.due))

    def on_calls_changed(self, earliest_due: float) -> None:
        self._outbox.expect(earliest_due)

    def on_changed_by_operator(self, sender: str, *, is_pending: bool) -> None:
        """One of the sender's dead letters is pending again, or gone."""
        self.census.on_letter_gone(sender, is_pending=is_pending)
        self.on_calls_changed(-math.inf)

    def on_large_state(self, state: State) -> None:
        """Say so once for each actor, and for a bounded number of them."""
        if state.address not in self._large and len(self._large) < _MAX_LARGE:
            self._large.add(state.address)
            sizes = field_sizes(state.data)
            field = max(sizes, key=sizes.__getitem__, default="")
            advice = f"each turn encodes all of it: keep {field} in a Log"
            self._home.events.emit(
                StateLarge, address=state.address, bytes=len(state.data), field=field, advice=advice
            )

    async def keys(self, kind: str, prefix: str) -> AsyncIterator[str]:
        if (store := self.store) is None:
            raise ValueError("keys are kept in a store: write Federation(store='app.db')")
        head = f"{self._home.name}/{kind}/"
        # No address holds the last code point, which is not printable.
        start, before = head + prefix, head + prefix + "\U0010ffff"
        while page := await store.addresses(start, before, PAGE_ROWS):
            for address in page:
                yield address[len(head) :]
            start = page[-1] + "\x01"  # the least text after it that a store can hold

    # Upkeep.

    async def _keep_tidy(self, store: Store) -> None:
        while True:
            await self._tidy(store)
            await asyncio.sleep(_LOOK_SECONDS)

    async def _after_look(self, store: Store) -> None:
        await self.census.read(store)
        await self._tidy(store)

    async def _tidy(self, store: Store) -> None:
        now = self.now()
        if 0 in self._placement.owned:  # two nodes' purges would lock each other out
            with contextlib.suppress(StoreError):
                while await store.purge(self._home.name, now, _PURGE_ROWS) == _PURGE_ROWS:
                    pass

    async def _watch_for_outages(self, store: Store) -> None:
        """A task of its own, since one that uses the store may be kept waiting by the outage."""
        home = self._home
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            if store.away is not None and self.away_since is None:
                self.away_since = home.time()
                home.events.emit(StoreAway, reason=store.away)
            elif store.away is None and self.away_since is not None:
                home.events.emit(StoreBack, seconds=home.time() - self.away_since)
                self.away_since = None
