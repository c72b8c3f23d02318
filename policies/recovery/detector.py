"""One domain's detector: give it what happened and the time, and it says what to do.

It owns the parts of detection and recovery, and passes each input to the right one. None of them
awaits, reads a clock or sends: they read waits through a `WaitView` and return effects.
"""

from collections import deque
from collections.abc import Iterator

from unknot.core.events import RecoveryEscalated
from unknot.core.lamport import LamportClock
from unknot.core.recovery import Control, Fragment, NodeId, Probe, Trace
from unknot.core.tables import remember
from unknot.policies.recovery.alarm import Alarm
from unknot.policies.recovery.autonomous import Autonomous
from unknot.policies.recovery.cases import Case, CaseTable
from unknot.policies.recovery.coordinated import Coordinated
from unknot.policies.recovery.effects import Effect, Send, WaitView
from unknot.policies.recovery.environment import Environment
from unknot.policies.recovery.graph import Knot, split, successors
from unknot.policies.recovery.mode import Detect, Mode, Off, Parts
from unknot.policies.recovery.obstruction import Obstructions
from unknot.policies.recovery.probe import Prober, Search
from unknot.policies.recovery.reading import fragment
from unknot.policies.recovery.settings import ModeName, Recovery
from unknot.policies.recovery.stalls import Stalls
from unknot.policies.recovery.ticketed import Ticketed
from unknot.policies.recovery.trigger import Suspect, Trigger

_MODES: dict[ModeName, type[Mode]] = {
    "ticketed": Ticketed,
    "coordinated": Coordinated,
    "detect": Detect,
    "off": Off,
    "autonomous": Autonomous,
}

_MAX_SILENT_PEERS = 1024


class Detector:
    """One domain's detection and recovery.

    Each input returns an iterator of effects, to be applied one by one as they are yielded.

    So the detector reads the view again only after the domain has acted on what it said.
    """

    def __init__(
        self,
        domain: str,
        settings: Recovery,
        view: WaitView,
        clock: LamportClock,
        first_id: int = 1,
    ) -> None:
        self._env = env = Environment(domain, settings, view, clock, first_id)
        self._trigger = Trigger(
            env, self._request_probe, self._on_free, self._is_recovering, self._is_pinned
        )
        self._prober = Prober(env, self._trigger, self._review)
        self._cases = CaseTable(env, self._trigger)
        self._obstructions = Obstructions(env)
        parts = Parts(env, self._cases, self._trigger, self._prober, self._obstructions)
        self.mode = _MODES[settings.mode](parts)
        self._alarm = Alarm(env, self._cases, self.mode)
        self._stalls = Stalls(env, self._prober)
        self._silent: dict[str, None] = {}

    def notice(self, key: str, now: float, *, from_turn: bool) -> Iterator[Effect]:
        """Something has begun to wait at `key`."""
        self._env.now = now
        self._trigger.notice(key, from_turn=from_turn)
        return self._effects()

    def forget(self, key: str, now: float) -> Iterator[Effect]:
        """Nothing waits at `key` any more."""
        self._env.now = now
        self._trigger.forget(key)
        return self._effects()

    def receive(self, sender: str, message: Control, now: float) -> Iterator[Effect]:
        self._env.now = now
        self._silent.pop(sender, None)
        self._dispatch(sender, message)
        return self._effects(run_due=True)

    def gave_way(self, victim: NodeId, now: float) -> Iterator[Effect]:
        """A call to another domain has ended in a `DeadlockError` on the work lane."""
        self._env.now = now
        self.mode.gave_way(victim)
        return self._effects()

    def take_turn(self, now: float) -> Iterator[Effect]:
        """The domain actor's turn that `AskTurn` asked for has come."""
        self._env.now = now
        self.mode.take_turn()
        return self._effects(run_due=True)

    def tick(self, now: float) -> Iterator[Effect]:
        self._env.now = now
        return self._effects(run_due=True)

    def reset(self, now: float) -> Iterator[Effect]:
        """Abandon every recovery."""
        self._env.now = now
        self.mode.reset()
        for case in list(self._cases.by_id.values()):
            self._cases.close(case)
        return self._effects(run_due=True)

    def next_tick(self) -> float | None:
        return self._env.timers.next_time()

    def is_stalled(self) -> bool:
        return self._alarm.is_raised()

    def recoveries(self) -> list[Case]:
        return self._cases.standing()

    def stalled_turns(self) -> list[NodeId]:
        """The turns of each `turn.stalled` from this domain that has not ended."""
        return self._stalls.turns()

    def _effects(self, *, run_due: bool = False) -> Iterator[Effect]:
        env = self._env
        to_self: deque[Control] = deque()
        while True:
            effects, env.effects = env.effects, []
            for effect in effects:
                if isinstance(effect, Send) and effect.peer == env.domain:
                    to_self.append(effect.message)
                else:
                    yield effect
            if to_self:
                self._dispatch(env.domain, to_self.popleft())
            elif run_due and (due := self.next_tick()) is not None and due <= env.now:
                env.timers.run_due(env.now)
            else:
                self._alarm.watch()
                return

    def _dispatch(self, sender: str, message: Control) -> None:
        if isinstance(message, Probe):
            self._prober.answer(sender, message)
        elif isinstance(message, Fragment):
            self._prober.collect(sender, message)
        elif isinstance(message, Trace):
            self._alarm.trace(message)
        else:
            self.mode.receive(sender, message)

    def _review(self, search: Search, final: bool) -> None:
        env = self._env
        for knot in self._knots_of(search):
            search.found_knot |= knot.certain
            if (case := self._cases.record(knot, search)) is not None:
                search.found_knot |= self._cases.is_past_grace(case)
                if case.confirmed:
                    self._cases.report(case)
                self.mode.recover(case)
                if not case.phase and case.opened == env.now:
                    self._trigger.probe_soon(case.roots[0])  # to confirm it
        if final and not search.must_widen():
            self._conclude(search)

    def _knots_of(self, search: Search) -> Iterator[Knot]:
        for knot in self._obstructions.knots_in(search.graph):
            # One victim often dissolves even a large knot, so the first is chosen from all of it.
            own = (key for domain, key in knot.nodes if domain == self._env.domain)
            yield from split(knot) if any(map(self._trigger.is_recurring, own)) else [knot]

    def _conclude(self, search: Search) -> None:
        env = self._env
        self._escalate_silence(search)
        self._stalls.review(search)
        rooted = (case for suspect in search.roots for case in self._cases.rooted_at(suspect.key))
        for case in dict.fromkeys(rooted):
            unseen = case.last_seen < search.began and search.is_complete()
            if not case.phase and (unseen or not self._cases.still_stands(case)):
                self._cases.close(case)
        wasted = (search.round > 0 or search.sampled) and not search.found_knot
        for suspect in search.roots:
            if search.handed_over:
                suspect.quiet_until = env.now + env.settings.timeout
            self._trigger.probed(suspect, env.now - search.began, wasted=wasted)

    def _request_probe(self, suspect: Suspect) -> None:
        self._prober.request(suspect)

    def _on_free(self, key: str) -> None:
        self._stalls.queue_emptied(key)
        for case in self._cases.rooted_at(key):
            if not case.phase:
                self._cases.close(case)

    def _is_recovering(self, key: str) -> bool:
        cases = self._cases.rooted_at(key)
        return bool(cases) and all(case.phase for case in cases)

    def _is_pinned(self, key: str) -> bool:
        return self.mode.has_pinned(key)

    def _still_awaited(self, search: Search) -> list[str]:
        """The silent peers, less those whose calls have since ended or gone to another node."""
        env, suspects = self._env, self._trigger.suspects
        if not any(root.key in suspects for root in search.roots):
            return []
        own = tuple(key for domain, key in search.graph if domain == env.domain)
        nodes = [node for (domain, _), node in search.graph.items() if domain != env.domain]
        nodes += fragment(env.view, env.domain, own, set(), search.window)
        awaited = {peer for node in nodes for peer, _ in successors(node)}
        return [peer for peer in search.silent() if peer in awaited]

    def _escalate_silence(self, search: Search) -> None:
        for peer in self._still_awaited(search) if search.unanswered else ():
            if peer not in self._silent:
                remember(self._silent, peer, None, _MAX_SILENT_PEERS)
                reason = f"no answer from {peer}, so a knot through it cannot be seen or broken"
                self._env.emit(RecoveryEscalated, cycle=(), reason=reason)
