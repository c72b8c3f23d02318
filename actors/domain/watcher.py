"""Drives a domain's detector: feeds it waits, messages and time, and applies its effects.

It owns the detector and its timer. Inputs are handled one at a time: an input that an effect
causes waits until the effects before it have been applied.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial

from unknot.actors.border.inbound import HeldCall
from unknot.actors.border.mailbox import DomainMailbox
from unknot.actors.border.outbound import Outbound
from unknot.actors.kernel.chain import Chain
from unknot.actors.kernel.deadlines import Timer
from unknot.actors.kernel.mailbox import Mailbox
from unknot.actors.kernel.wait import Activity, Vertex, Wait
from unknot.actors.waits.oldest_first import serve_oldest_first
from unknot.actors.waits.stacks import with_stack
from unknot.actors.waits.verdicts import deadlock_error
from unknot.actors.waits.view import View
from unknot.core.address import NODE_NAME
from unknot.core.errors import UnknotError
from unknot.core.events import DeadlockBroken, Event, RecoveryEscalated, TurnStalled
from unknot.core.recovery import Control, NodeId
from unknot.policies.recovery.detector import Detector
from unknot.policies.recovery.effects import (
    AskTurn,
    Contended,
    Effect,
    EndTurn,
    GiveWay,
    LetIn,
    Looked,
    Send,
    Withdraw,
)
from unknot.policies.recovery.settings import Recovery
from unknot.transport.port import Port
from unknot.transport.workload import InBand

Input = Callable[[float], Iterator[Effect]]


class Watcher:
    """A domain's detector and its timer. Each incarnation gets a new detector."""

    def __init__(
        self,
        view: View,
        settings: Recovery,
        port: Port,
        mailbox: DomainMailbox,
        outbound: Outbound,
        mailbox_at: Callable[[str], Mailbox | None],
        local_views: Iterable[View],
    ) -> None:
        home = self._home = view.home
        self._view = view
        self._port = port
        self._settings = settings
        self._mailbox = mailbox
        self._outbound = outbound
        self._mailbox_at = mailbox_at
        self._local_views = local_views
        self._timer = Timer(home.loop, self._ring)
        self._inputs: deque[Input] = deque()
        self._now = 0.0
        self._closed = True
        self._detects = False

    def begin(self) -> None:
        """The port has been attached."""
        home, clock = self._home, self._port.clock
        self.detector = Detector(home.node, self._settings, self._view, clock, home.first_id)
        self._detects = self.detector.mode.detects
        self._closed = False

    def notice(self, vertex: Vertex, from_turn: bool) -> None:
        if self._detects:
            key = self._home.vertices.publish(vertex)
            self._feed(partial(self.detector.notice, key, from_turn=from_turn))

    def forget(self, vertex: Vertex) -> None:
        if vertex.key:
            self._feed(partial(self.detector.forget, vertex.key))

    def gave_way(self, victim: NodeId) -> None:
        """A call to another domain has ended in `DeadlockError`."""
        self._feed(partial(self.detector.gave_way, victim))

    def receive(self, sender: str, message: Control) -> None:
        self._feed(partial(self.detector.receive, sender, message))

    def reset(self) -> None:
        self._feed(self.detector.reset)

    def close(self) -> None:
        self._closed = True
        self._timer.set(None)

    def _ring(self, now: float) -> None:
        self._now = max(self._now, now)
        self._feed(self.detector.tick)

    def _feed(self, step: Input) -> None:
        if self._closed:
            return
        self._inputs.append(step)
        if len(self._inputs) > 1:
            return
        try:
            while self._inputs:
                self._now = max(self._now, self._home.time())
                self._view.keep_readings(True)
                for effect in self._inputs[0](self._now):
                    self._apply(effect)
                    self._view.keep_readings(True)
                self._inputs.popleft()
        finally:
            self._inputs.clear()
            self._view.keep_readings(False)
            self._timer.set(None if self._closed else self.detector.next_tick())

    def _apply(self, effect: Effect) -> None:
        match effect:
            case Looked(key, watched):
                if isinstance(mailbox := self._view.find(key), Mailbox):
                    mailbox.mark_looked_at(still_watched=watched)
            case Contended(key):
                if isinstance(mailbox := self._view.find(key), Mailbox):
                    serve_oldest_first(mailbox)
            case Send(peer, message):
                self._send(peer, message)
            case Withdraw(verdict):
                if isinstance(victim := self._view.find(verdict.victim[1]), Wait):
                    victim.fail(deadlock_error(verdict))
            case LetIn(key):
                if isinstance(held := self._view.find(key), HeldCall):
                    held.let_in()
            case GiveWay(verdict):
                # The copy of the error on the work lane may have come first.
                found = self._view.find(verdict.victim[1])
                if found is not None and (call := self._outbound.calls.get(found.key)) is not None:
                    call.answer_with(deadlock_error(verdict))
                    self.gave_way((call.peer, call.key))
            case AskTurn():
                self._mailbox.ask_turn(partial(self._feed, self.detector.take_turn))
            case EndTurn():
                self._mailbox.end_turn()
            case TurnStalled():
                self._home.events.publish(with_stack(effect, self._local_views))
            case _:
                self._home.events.publish(effect, self._chain_behind(effect))

    def _chain_behind(self, event: Event) -> Chain | None:
        """The chain in whose trace the event belongs."""
        about: object = None
        if isinstance(event, DeadlockBroken):
            about = self._view.find(event.call_id)
            if isinstance(about, Wait) and not isinstance(about, Activity):
                about = about.owner
        elif isinstance(event, RecoveryEscalated):
            mailboxes = filter(None, map(self._mailbox_at, event.cycle))
            about = next((turn for mailbox in mailboxes for turn in mailbox.running), None)
        return about.chain if isinstance(about, Activity) else None

    def _send(self, peer: str, message: Control) -> None:
        if not NODE_NAME.fullmatch(peer):  # the name may come from another domain's fragment
            return
        with suppress(UnknotError):  # silence is what the detector expects of a peer that is gone
            if self.detector.mode.in_band:
                size = self._port.send_work(peer, InBand(message))
            else:
                size = self._port.send_control(peer, message)
            self._home.events.count("control_bytes", size)
            self._home.events.count("control_messages")
