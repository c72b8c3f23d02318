"""Drives a domain's detector: feeds it waits, messages and time, and applies its effects.

It owns the detector and its timer. Inputs are handled one at a time: an input that an effect
causes waits until the effects before it have been applied.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Protocol

from unknot.actors.kernel.chain import Chain
from unknot.actors.kernel.deadlines import Timer
from unknot.actors.kernel.mailbox import Mailbox
from unknot.actors.kernel.wait import Activity, Vertex, Wait
from unknot.actors.waits.oldest_first import serve_oldest_first
from unknot.actors.waits.stacks import with_stack
from unknot.actors.waits.verdicts import deadlock_error
from unknot.actors.waits.view import View
from unknot.policies.events import DeadlockBroken, Event, RecoveryEscalated, TurnStalled
from unknot.policies.recovery.detector import Detector
from unknot.policies.recovery.effects import (
    AskTurn,
    Contended,
    Effect,
    EndTurn,
    GiveWay,
    Looked,
    Send,
    Withdraw,
)
from unknot.policies.recovery.settings import Recovery
from unknot.transport.address import DOMAIN_NAME
from unknot.transport.errors import UnknotError
from unknot.transport.port import Port
from unknot.transport.recovery import Control, NodeId
from unknot.transport.workload import InBand

Input = Callable[[float], Iterator[Effect]]


class Border(Protocol):
    """What recovery may ask of the domain's border."""

    def ask_turn(self) -> None: ...

    def end_turn(self) -> None: ...

    def give_way(self, key: str, error: UnknotError) -> None:
        """Fail a call to another domain, which has withdrawn it."""


class Watcher:
    """It serves one incarnation of its domain. Nothing that it knows carries over to the next."""

    def __init__(
        self,
        view: View,
        settings: Recovery,
        port: Port,
        border: Border,
        mailbox_at: Callable[[str], Mailbox | None],
        local_views: Callable[[], Iterable[View]],
    ) -> None:
        home = self._home = view.home
        self._view = view
        self._port = port
        self._border = border
        self._mailbox_at = mailbox_at
        self._local_views = local_views
        self.detector = Detector(home.name, settings, view, port.clock, home.first_id)
        self._detects = self.detector.mode.detects
        self._timer = Timer(home.loop, self._ring)
        self._inputs: deque[Input] = deque()
        self._now = 0.0
        self._closed = False

    def publish(self, vertex: Vertex) -> str:
        return self._view.key_of(vertex)

    def notice(self, vertex: Vertex, from_turn: bool) -> None:
        if self._detects:
            self._feed(partial(self.detector.notice, self.publish(vertex), from_turn=from_turn))

    def forget(self, vertex: Vertex) -> None:
        if vertex.key:
            self._feed(partial(self.detector.forget, vertex.key))

    def gave_way(self, victim: NodeId) -> None:
        self._feed(partial(self.detector.gave_way, victim))

    def receive(self, sender: str, message: Control) -> None:
        self._feed(partial(self.detector.receive, sender, message))

    def take_turn(self) -> None:
        self._feed(self.detector.take_turn)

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
            case GiveWay(verdict):
                if (call := self._view.find(verdict.victim[1])) is not None:
                    self._border.give_way(call.key, deadlock_error(verdict))
            case AskTurn():
                self._border.ask_turn()
            case EndTurn():
                self._border.end_turn()
            case TurnStalled():
                self._home.events.publish(with_stack(effect, self._local_views()))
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
        if not DOMAIN_NAME.fullmatch(peer):  # the name may come from another domain's fragment
            return
        with suppress(UnknotError):  # silence is what the detector expects of a peer that is gone
            if self.detector.mode.in_band:
                size = self._port.send_work(peer, InBand(message))
            else:
                size = self._port.send_control(peer, message)
            self._home.events.count("control_bytes", size)
            self._home.events.count("control_messages")
