"""Drives a domain's detector: feeds it waits, messages and time, and applies its effects."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from unknot.actors.border.outbound import RemoteCall
from unknot.actors.call import Wait
from unknot.actors.cell import UNWATCHED, WATCHED, Cell
from unknot.actors.deadlines import Timer
from unknot.actors.verdicts import deadlock_error
from unknot.policies.recovery.detector import Detector
from unknot.policies.recovery.effects import (
    AskTurn,
    Effect,
    EndTurn,
    GiveWay,
    Looked,
    Send,
    Withdraw,
)
from unknot.transport.address import DOMAIN_NAME
from unknot.transport.errors import UnknotError
from unknot.transport.recovery import Control
from unknot.transport.workload import InBand

if TYPE_CHECKING:
    from unknot.actors.core import Core

Input = Callable[[float], Iterator[Effect]]


class Watcher:
    def __init__(self, domain: "Core") -> None:
        self._domain = domain
        self.detector = Detector(
            domain.name, domain.hub.recovery, domain.view, domain.port.clock, domain.first_id
        )
        self._detects = self.detector.mode.detects
        self._timer = Timer(domain.loop, self._ring)
        self._inputs: deque[Input] = deque()
        self._now = 0.0
        self._closed = False

    def notice(self, waited_at: Cell | Wait, from_turn: bool) -> None:
        if self._detects:
            key = self._domain.view.key_of(waited_at)
            self._feed(partial(self.detector.notice, key, from_turn=from_turn))

    def forget(self, waited_at: Cell | Wait) -> None:
        if waited_at.key:
            self._feed(partial(self.detector.forget, waited_at.key))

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
        """An effect can cause another input. That waits until the effects before it are applied."""
        if self._closed:
            return
        self._inputs.append(step)
        if len(self._inputs) > 1:
            return
        try:
            while self._inputs:
                self._now = max(self._now, self._domain.time())
                for effect in self._inputs[0](self._now):
                    self._apply(effect)
                self._inputs.popleft()
        finally:
            self._inputs.clear()
            self._timer.set(None if self._closed else self.detector.next_tick())

    def _apply(self, effect: Effect) -> None:
        domain = self._domain
        match effect:
            case Looked(key, watched):
                if isinstance(cell := domain.view.find(key), Cell):
                    cell.watch, cell.looked_at = WATCHED if watched else UNWATCHED, watched
            case Send(peer, message):
                self._send(peer, message)
            case Withdraw(verdict):
                if isinstance(victim := domain.view.find(verdict.victim[1]), Wait):
                    victim.fail(deadlock_error(verdict))
            case GiveWay(verdict):
                call = domain.view.find(verdict.victim[1])
                # The copy of the error on the work lane may have come first.
                if isinstance(call, RemoteCall) and call.key in domain.outbound.calls:
                    call.answer_with(deadlock_error(verdict))
            case AskTurn():
                domain.mailbox.ask_turn()
            case EndTurn():
                domain.mailbox.end_turn()
            case _:
                domain.publish(effect)

    def _send(self, peer: str, message: Control) -> None:
        domain = self._domain
        if not DOMAIN_NAME.fullmatch(peer):  # the name may come from another domain's fragment
            return
        with suppress(UnknotError):  # silence is what the detector expects of a peer that is gone
            if self.detector.mode.in_band:
                size = domain.port.send_work(peer, InBand(message))
            else:
                size = domain.port.send_control(peer, message)
            domain.tally["control_bytes"] += size
            domain.tally["control_messages"] += 1
