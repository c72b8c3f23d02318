"""Recovery with no guard. It exists to show the interlock, and is refused unless `unsafe=True`.

It owns the queue of aborts that wait for the domain actor, which sends one at a time.

Each step is reasonable. The domain actor takes a turn, sends an abort to the victim's domain, waits
for the acknowledgement, and tries again at each timeout. But the abort needs a turn of that
domain's actor, which may be doing the same.
"""

from collections import deque
from functools import partial

from unknot.core.recovery import Abort, Aborted, Claim, Control, Declined, Verdict
from unknot.core.timers import TimerEntry
from unknot.policies.recovery.cases import Case, Phase
from unknot.policies.recovery.effects import AskTurn, EndTurn
from unknot.policies.recovery.mode import Mode, Parts
from unknot.policies.recovery.pins import MAX_CLAIMS, withdraw


class Autonomous(Mode):
    """The mode in which each domain aborts by itself, with no ticket and no coordinator."""

    in_band = True

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self._jobs: deque[tuple[Case, Verdict]] = deque()
        self._in_turn: tuple[Case, Abort] | None = None
        self._retry: TimerEntry | None = None

    def recover(self, case: Case) -> None:
        if len(self._jobs) < MAX_CLAIMS and (verdict := self.decide(case)) is not None:
            self.cases.report(case)
            case.phase = Phase.QUEUED
            self._jobs.append((case, verdict))
            self.env.effects.append(AskTurn())

    def take_turn(self) -> None:
        env = self.env
        if not self._jobs:
            env.effects.append(EndTurn())
            return
        case, verdict = self._jobs.popleft()
        if not self.cases.still_stands(case):
            self._finish(case)
            return
        ticket = (env.clock.tick(), env.domain)
        abort = Abort(next(env.ids), "", ticket, verdict, case.phases(env.now))
        case.phase, case.waiting_for = Phase.ABORTING, (verdict.victim[0],)
        self._in_turn = (case, abort)
        self._send(abort)

    def receive(self, sender: str, message: Control) -> None:
        env = self.env
        match message:
            case Abort():
                env.send(sender, Aborted(message.id, withdraw(env, sender, message)))
            case Aborted() if self._in_turn is not None and self._in_turn[1].id == message.id:
                self._finish(self._in_turn[0])
            case Claim():
                env.send(sender, Declined(message.id, "refused"))

    def reset(self) -> None:
        self._jobs.clear()
        if self._in_turn is not None:
            self._finish(self._in_turn[0])

    def holding_for(self) -> str | None:
        return self._in_turn[1].verdict.victim[0] if self._in_turn is not None else None

    def _send(self, abort: Abort) -> None:
        self.env.send(abort.verdict.victim[0], abort)
        self._retry = self.env.after(self.env.settings.timeout, partial(self._send, abort))

    def _finish(self, case: Case) -> None:
        self.env.timers.cancel(self._retry)
        self._in_turn = None
        case.phase, case.waiting_for = Phase.IDLE, ()
        self.close_case(case)
        self.env.effects.append(EndTurn())
