"""The inside of a domain: its actors, and the parts that serve them."""

import asyncio
import contextvars
import itertools
import zlib
from collections import Counter, OrderedDict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from unknot.actors.admission.office import AdmissionActor
from unknot.actors.border.failures import text_of
from unknot.actors.border.inbound import Inbound
from unknot.actors.border.mailbox import DomainMailbox
from unknot.actors.border.outbound import Outbound
from unknot.actors.border.values import Decoders
from unknot.actors.call import Call, Errand, Task, current_turn
from unknot.actors.cell import Cell
from unknot.actors.chain import Chain
from unknot.actors.deadlines import Deadlines
from unknot.actors.hub import Hub, log
from unknot.actors.outcome import cancel_waits, compensate
from unknot.actors.runner import Runner
from unknot.actors.waits.view import View
from unknot.actors.waits.watcher import Watcher
from unknot.policies.events import CallLost, Event, MessageRefused
from unknot.policies.recovery.settings import check_round_trip
from unknot.transport.errors import ActorNotFound, ActorStopped, DomainUnreachable, UnknotError
from unknot.transport.link import Transport
from unknot.transport.port import Port
from unknot.transport.recovery import Abort, Control
from unknot.transport.workload import (
    Cancel,
    Credit,
    Failure,
    InBand,
    Item,
    Reply,
    Request,
    Workload,
)

if TYPE_CHECKING:
    from unknot.actors.api.domain import Domain

_MAX_REMEMBERED_STOPS = 10_000
_MAX_REFUSALS_PER_SECOND = 10


class Core:
    public: "Domain"
    port: Port
    mailbox: DomainMailbox
    watcher: Watcher

    def __init__(self, hub: Hub, name: str, allow: frozenset[str] | None) -> None:
        self.hub = hub
        self.name = name
        self.loop = asyncio.get_running_loop()
        self.time = self.loop.time
        self.create_future: Callable[[], asyncio.Future[Any]] = self.loop.create_future
        self.cells: dict[str, Cell] = {}
        self.completed = 0
        """Turns that no live cell counts."""
        self.tally: Counter[str] = Counter()
        self.halted = True
        """Not yet attached, or no longer."""
        self.when_displaced: Callable[[str], None] = log.info
        self.errands: dict[Task, None] = {}
        self.compensations: dict[Task, None] = {}
        self.runner = Runner(self)
        self.deadlines = Deadlines(self.loop)
        self.decoders = Decoders(self)
        self.inbound = Inbound(self, allow)
        self.outbound = Outbound(self)
        self.view = View(self)
        self.admission = AdmissionActor(self)
        self._stopped: OrderedDict[str, None] = OrderedDict()
        self._refusals = (0, 0)

    async def attach(self, transport: Transport) -> None:
        """Begin an incarnation. Nothing that the last one knew of recovery carries over."""
        self.port = Port(self)
        self.mailbox = DomainMailbox(self)
        await self.port.attach(transport, self.name)
        link = self.port.link
        # Chains, probes and pins of an earlier incarnation must not pass for this one's.
        self.first_id = zlib.crc32(link.incarnation.encode()) % 2**22 << 40
        self.ids = itertools.count(self.first_id + 1)
        self._id_prefix, self._call_numbers = f"{self.name}:{link.incarnation}:", itertools.count(1)
        self.watcher = Watcher(self)
        self.halted = False
        try:
            check_round_trip(self.hub.recovery, link.round_trip)
        except UnknotError:
            await link.close()
            raise

    def new_call_id(self) -> str:
        return f"{self._id_prefix}{next(self._call_numbers)}"

    def new_chain(self) -> Chain:
        return Chain(next(self.ids), self.name, self.time())

    def internal_call(self, cell: Cell, name: str, body: Callable[[], Awaitable[Any]]) -> Call:
        """A hook or a tick: a turn on a new chain, which nobody awaits."""
        return Call(None, None, None, self, self.new_chain(), 0, cell, "hook", name, (), {}, body)

    def remove(self, cell: Cell) -> None:
        if self.cells.get(cell.address) is cell:
            del self.cells[cell.address]
            self.admission.remove(cell)
            self.completed += cell.completed
            if not self.hub.closing:
                self._stopped[cell.address] = None
                if len(self._stopped) > _MAX_REMEMBERED_STOPS:
                    self._stopped.popitem(last=False)

    def no_such_actor(self, address: str) -> UnknotError:
        if self.halted and not self.hub.closing:
            return DomainUnreachable(f"domain {self.name} is down, so {address} was not called")
        if address in self._stopped or self.hub.closing:
            return ActorStopped(f"{address} has stopped. Spawn it again, or call another actor")
        return ActorNotFound(f"there is no actor at {address}: check the name, or spawn it first")

    def start_errand(self, address: str, name: str, work: Callable[[], Awaitable[object]]) -> Task:
        errand = Errand(None, None, None, self, self.new_chain(), 0, address, name)
        task = self.hub.new_task(
            self._run_errand(errand, work), loop=self.loop, context=contextvars.Context()
        )
        self.errands[task] = None
        task.add_done_callback(self.errands.pop)
        return task

    def start_compensation(self, turn: Call, calls: list[Callable[[], Awaitable[Any]]]) -> None:
        if not self.halted:
            work = partial(compensate, self, turn.address, calls)
            task = self.start_errand(turn.address, "compensate", work)
            self.compensations[task] = None
            task.add_done_callback(self.compensations.pop)

    async def _run_errand(self, errand: Errand, work: Callable[[], Awaitable[object]]) -> None:
        current_turn.set(errand)
        try:
            await work()
        except asyncio.CancelledError:
            cancel_waits(errand)
            raise
        except Exception as error:
            cancel_waits(errand)
            self.report_lost(errand.address, errand.method, error)

    def queued(self) -> int:
        promised = (len(gate.executor.ledger.queue) for gate in self.admission.gates.values())
        return sum(cell.queued for cell in self.cells.values()) + sum(promised)

    def turns_completed(self) -> int:
        return self.completed + sum(cell.completed for cell in self.cells.values())

    def emit(self, event: type[Event], about: Call | None = None, **fields: Any) -> None:
        self.publish(event(time=self.time(), domain=self.name, **fields), about)

    def publish(self, event: Event, about: Call | None = None) -> None:
        if not self.halted:
            self.tally[event.kind] += 1
            if self.hub.tracer is not None:
                self.hub.tracer.event(self, event, about)
            self.hub.publish(event)

    def report_lost(self, address: str, method: str, error: BaseException) -> None:
        if self.halted:
            return
        log.error("%s.%s failed, and nobody awaited it", address, method, exc_info=error)
        name = type(error).__name__
        self.emit(CallLost, address=address, method=method, error_type=name, error=text_of(error))

    def send_quietly(self, peer: str, message: Workload) -> None:
        """For what follows a request. If the peer has gone, it has no use for the message."""
        with suppress(UnknotError):
            self.port.send_work(peer, message)

    def on_workload(self, sender: str, message: Workload) -> None:
        """Only requests and in-band aborts need a turn. The rest never waits for the mailbox."""
        if self.halted:
            return
        # The two common cases come first, and by `type`, since a failed `isinstance` is slow.
        if type(message) is Request:
            if self.mailbox.held:
                self.mailbox.put(sender, message)
            else:
                self.inbound.receive(sender, message)
        elif type(message) is Reply:
            self.outbound.take_reply(sender, message)
        elif isinstance(message, Cancel):
            self.inbound.cancel(sender, message.id)
        elif isinstance(message, Credit):
            self.inbound.credit(sender, message.id, message.taken)
        elif isinstance(message, InBand):
            if isinstance(message.message, Abort):
                self.mailbox.put(sender, message.message)
            else:
                self.watcher.receive(sender, message.message)
        elif isinstance(message, Failure | Item):
            self.outbound.receive(sender, message)

    def on_recovery(self, sender: str, message: Control) -> None:
        if not self.halted:
            self.watcher.receive(sender, message)

    def on_repeat(self, sender: str) -> None:
        self.tally["repeats_dropped"] += 1

    def on_displaced(self, reason: str) -> None:
        self.when_displaced(reason)

    def is_engaged(self, peer: str) -> bool:
        return (
            self.inbound.has_calls_from(peer)
            or self.outbound.has_calls_to(peer)
            or self.admission.has_contract_with(peer)
        )

    def on_peer_lost(self, peer: str, reason: str, *, reached: bool) -> None:
        self.mailbox.peer_lost(peer)
        self.inbound.peer_lost(peer)
        self.admission.peer_lost(peer)
        self.outbound.peer_lost(peer, reason, reached=reached)

    def on_refused(self, sender: str, reason: str) -> None:
        """Every refusal is counted, but a flood of them must not flood the log."""
        self.tally["messages_refused"] += 1
        second, count = self._refusals
        self._refusals = (
            (second, count + 1) if second == int(self.time()) else (int(self.time()), 1)
        )
        if self._refusals[1] <= _MAX_REFUSALS_PER_SECOND:
            self.emit(MessageRefused, sender=sender, reason=reason)
