"""Recovery for a link with one lane: aborts travel with the workload, under a coordinator's token.

Claims and pins are as with tickets. This mode owns the cases that wait for a token. A domain asks
for one token at a time, and its actor holds no turn while it asks.
"""

from functools import partial

from unknot.core.backoff import backoff
from unknot.core.recovery import Control, TokenAnswer, TokenRelease, TokenRequest, Verdict
from unknot.core.timers import TimerEntry
from unknot.policies.recovery.cases import Case, Phase
from unknot.policies.recovery.coordinator import TokenServer
from unknot.policies.recovery.effects import AskTurn, EndTurn
from unknot.policies.recovery.mode import Parts
from unknot.policies.recovery.resend import Resender
from unknot.policies.recovery.settings import DEFAULT_COORDINATOR
from unknot.policies.recovery.ticketed import Attempt, Ticketed


class Coordinated(Ticketed):
    """The ticketed mode, with a coordinator's token around each abort."""

    in_band = True

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        env = parts.env
        self._coordinator = env.settings.coordinator or DEFAULT_COORDINATOR
        self._server = TokenServer(env) if env.domain == self._coordinator else None
        self._waiting: dict[Case, Verdict] = {}
        self._token = 0
        """The id of the token that is asked for or held."""
        self._asking: Resender | None = None
        self._next_ask: TimerEntry | None = None
        self._ask_gap = env.settings.probe_after
        self._under_token: Case | None = None
        self._needs_turn: Attempt | None = None
        self._in_turn: Attempt | None = None

    def recover(self, case: Case) -> None:
        if (verdict := self.decide(case)) is None:
            return
        if len(case.knot.domains()) == 1:  # no domain actor will wait for another
            self.begin(case, verdict)
            return
        self.cases.recovering_since(case)  # waiting for the token uses up patience too
        case.phase, case.waiting_for = Phase.ASKING, (self._coordinator,)
        self._waiting[case] = verdict
        if not self._token and self._next_ask is None:
            self._ask()

    def receive(self, sender: str, message: Control) -> None:
        match message:
            case TokenRequest() if self._server is not None:
                self._server.request(sender, message)
            case TokenRelease() if self._server is not None:
                self._server.release(sender, message.id)
            case TokenAnswer() if sender == self._coordinator:
                self._answered(message)
            case _:
                super().receive(sender, message)

    def reset(self) -> None:
        self._stop_waiting()
        super().reset()
        if self._server is not None:
            self._server.clear()

    def pin_count(self) -> int:
        return super().pin_count() + (len(self._server.tokens) if self._server else 0)

    def holding_for(self) -> str | None:
        return self._in_turn.verdict.victim[0] if self._in_turn is not None else None

    def abort(self, attempt: Attempt) -> None:
        if attempt.verdict.victim[0] == self.env.domain:
            super().abort(attempt)
        else:
            self._needs_turn = attempt
            self.env.effects.append(AskTurn())

    def take_turn(self) -> None:
        attempt, self._needs_turn = self._needs_turn, None
        # A coordinator that restarts forgets its tokens, so two domains may both hold one. But a
        # domain that waits for this one has pinned it first. Giving up the turn while another's
        # pin is here therefore keeps the waits free of cycles.
        if attempt is not None and not self.pins.has_foreign_pin():
            self._in_turn = attempt
            super().abort(attempt)
            return
        self.env.effects.append(EndTurn())
        if attempt is not None and self.patience(attempt.case):
            self.release(attempt, None)
        elif attempt is not None:
            # The pin may be a stranger's. An abort that is sent with no turn held blocks nobody.
            super().abort(attempt)

    def end(self, attempt: Attempt) -> None:
        super().end(attempt)
        if attempt is self._needs_turn:
            self._needs_turn = None
        if attempt is self._in_turn:
            self._in_turn = None
            self.env.effects.append(EndTurn())
        if attempt.case is self._under_token:
            self.env.send(self._coordinator, TokenRelease(self._token))
            self._under_token, self._token = None, 0
            self._ask()

    def _ask(self) -> None:
        env = self.env
        self._next_ask = None
        while self._waiting:
            case, verdict = next(iter(self._waiting.items()))
            if self.cases.still_stands(case):
                self._token = next(env.ids)
                domains = tuple(case.knot.domains())
                peers = (self._coordinator, *domains)
                request = TokenRequest(self._token, domains, verdict.victim[0], env.timeout(peers))
                send = partial(env.send, self._coordinator, request)
                self._asking = Resender(env, peers, send, self._unreachable)
                send()
                return
            del self._waiting[case]
            self.leave_case(case)

    def _answered(self, answer: TokenAnswer) -> None:
        env = self.env
        if answer.id != self._token:
            if answer.granted:
                env.send(self._coordinator, TokenRelease(answer.id))
            return
        if self._asking is None:
            return
        self._asking.stop()
        self._asking = None
        if answer.granted:
            self._ask_gap = env.settings.probe_after
            case = self._under_token = next(iter(self._waiting))
            self.begin(case, self._waiting.pop(case))
        else:
            self._token = 0
            self._next_ask = env.after(self._ask_gap, self._ask)
            self._ask_gap = backoff(self._ask_gap, env.settings.scan_interval)

    def _unreachable(self) -> None:
        for case in self._waiting:
            if self.cases.still_stands(case):
                reason = f"the coordinator ({self._coordinator}) does not answer"
                self.cases.escalate(case, reason)
        self._stop_waiting()

    def _stop_waiting(self) -> None:
        if self._asking is not None:
            self._asking.stop()
            self._asking, self._token = None, 0
        self.env.timers.cancel(self._next_ask)
        self._next_ask = None
        waiting, self._waiting = self._waiting, {}
        for case in waiting:
            self.leave_case(case)
