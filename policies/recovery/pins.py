"""A domain's side of a recovery: it checks claims, pins waits, and withdraws victims.

The table owns the pins. A pin reserves waits for one ticket, delays no work, and lapses at the end
of its lease. A claim waits only for younger tickets and yields to older ones, so claims cannot wait
for each other in a circle.

A wait has one pin, with one exception: a claim that has run out of patience is granted beside the
pins that involve a domain outside its knot. Otherwise a stranger could keep a knot pinned for ever.
"""

from collections.abc import Callable
from functools import partial
from math import inf

from msgspec import msgpack
from msgspec.structs import replace

from unknot.core.backoff import backoff
from unknot.core.events import DeadlockBroken
from unknot.core.recovery import (
    PRESUMED,
    Abort,
    Aborted,
    Claim,
    Declined,
    Edge,
    Granted,
    Node,
    NodeId,
    Release,
    Verdict,
)
from unknot.core.timers import TimerEntry
from unknot.policies.recovery.effects import GiveWay, LetIn, Withdraw
from unknot.policies.recovery.environment import Environment
from unknot.policies.recovery.evidence import AbortChecker
from unknot.policies.recovery.graph import successors
from unknot.policies.recovery.reading import stands
from unknot.policies.recovery.settings import LEASE_IN_TIMEOUTS, MAX_TIMEOUT_STRETCH

MAX_CLAIMS = 65_536
MAX_CLAIMED_BYTES = 32 * 1024**2
"""What one other domain's claims may come to. At `_CLAIM_COST` each, that is half the table."""

_CLAIM_COST = 1024


def withdraw(env: Environment, sender: str, abort: Abort) -> bool:
    """Fail the victim if it has not started. The effect is applied before any other step."""
    verdict, phases = abort.verdict, abort.phases
    domain, key = verdict.victim
    if domain != env.domain or not is_unstarted(node := env.view.node(key)):
        return False
    if node is not None and node.kind == "held":  # that undoes the knot, and no call need fail
        env.effects.append(LetIn(key))
        return False
    env.emit(
        DeadlockBroken,
        cycle=tuple(step.address for step in verdict.cycle),
        methods=tuple(step.method for step in verdict.cycle),
        ticket=abort.ticket,
        by=sender,
        call_id=key.partition("#")[0],
        victim=str(verdict.target),
        retryable=verdict.retryable,
        waiting=phases.waiting,
        probing=phases.probing,
        claiming=phases.claiming,
    )
    env.effects.append(Withdraw(verdict))
    return True


def is_unstarted(node: Node | None) -> bool:
    """Whether this is a call that has not begun or a wait for a lock, which can be withdrawn."""
    return node is not None and node.kind in ("queued", "held", "lock")


class Pin:
    """A claim on this domain's waits: granted once it has an `id`, and waiting until then."""

    def __init__(self, owner: str, claim: Claim, size: int, now: float) -> None:
        self.owner = owner
        self.size = size
        self.claim = claim
        self.rank = (claim.ticket, claim.id)
        self.id = ""
        self.abort_by = 0.0
        self.patient_until = now + claim.patience
        self.checking = False
        self.victim: NodeId | None = None
        """Set once it is released, if the victim's caller may still be waiting for its error."""
        self.withdrawn: bool | None = None
        self.waiters: dict[Pin, None] = {}
        self.waits_for: Pin | None = None
        self.expiry: TimerEntry | None = None
        self.next_look: TimerEntry | None = None

    def is_among(self, domains: set[str]) -> bool:
        return self.owner in domains and domains.issuperset(self.claim.domains)


class PinTable:
    """A domain's pins, and the claims that wait for them.

    `on_broken` is given the key of each actor here that was in a knot that has had a victim.
    """

    def __init__(
        self, env: Environment, checker: AbortChecker, on_broken: Callable[[str], None]
    ) -> None:
        self._env = env
        self._checker = checker
        self._on_broken = on_broken
        self.pins: dict[tuple[str, int], Pin] = {}
        self._holders: dict[str, dict[str, Pin]] = {}
        """For each key, its pins by their owners."""
        self._claimed: dict[str, int] = {}
        self._awaiting_error: dict[NodeId, Pin] = {}

    def claim(self, sender: str, claim: Claim) -> None:
        env = self._env
        pin = self.pins.get((sender, claim.id))
        if pin is not None:
            env.send(sender, Granted(claim.id, pin.id) if pin.id else Declined(claim.id, "waiting"))
            return
        size = 0 if sender == env.domain else _CLAIM_COST + len(msgpack.encode(claim))
        claimed = self._claimed.get(sender, 0) + size
        is_full = size and (len(self.pins) >= MAX_CLAIMS or claimed > MAX_CLAIMED_BYTES)
        if claim.ticket[1] != sender or is_full:
            env.send(sender, Declined(claim.id, "refused"))
        else:
            pin = self.pins[sender, claim.id] = Pin(sender, claim, size, env.now)
            self._claimed[sender] = claimed
            pin.expiry = env.after(self._timeout(claim), partial(self._drop, pin))
            self._decide(pin)

    def abort(self, sender: str, abort: Abort) -> None:
        env, pin = self._env, self._granted(sender, abort.id, abort.pin)
        if pin is None or pin.withdrawn is not None:
            env.send(sender, Aborted(abort.id, pin is not None and pin.withdrawn is True))
        elif sender == env.domain or not self._may_withdraw(pin, abort):
            self._answer_abort(pin, abort, abort.verdict if sender == env.domain else None)
        elif not pin.checking:
            pin.checking = True
            self._checker.check(sender, abort, partial(self._answer_abort, pin, abort))

    def release(self, sender: str, release: Release) -> None:
        env, pin = self._env, self._granted(sender, release.id, release.pin)
        if pin is None or pin.victim is not None:
            return
        verdict = release.verdict
        if verdict is not None and verdict.victim[0] != env.domain:
            self._note_broken(pin)
            # Only the domain that was called may fail the call. If another has released the pin,
            # it stays until the error has come from there, so that the caller loses no second call.
            if sender != verdict.victim[0]:
                pin.victim = verdict.victim
                self._awaiting_error[verdict.victim] = pin
                env.after(0, partial(self._drop_once_told, pin, verdict.victim, 0.0))
                return
            if self._has_caller(pin, verdict.victim):
                env.effects.append(GiveWay(verdict))
        # Claims that waited are judged afresh, so only after the effect above has been applied.
        env.after(0, partial(self._drop, pin))

    def gave_way(self, victim: NodeId) -> None:
        if (pin := self._awaiting_error.get(victim)) is not None:
            self._drop(pin)

    def holds(self, key: str) -> bool:
        return key in self._holders

    def has_foreign_pin(self) -> bool:
        return any(pin.id and pin.owner != self._env.domain for pin in self.pins.values())

    def clear(self) -> None:
        for pin in self.pins.values():
            self._env.timers.cancel(pin.expiry)
            self._env.timers.cancel(pin.next_look)
        self.pins.clear()
        self._holders.clear()
        self._claimed.clear()
        self._awaiting_error.clear()

    def _granted(self, owner: str, attempt: int, pin_id: str) -> Pin | None:
        pin = self.pins.get((owner, attempt))
        return pin if pin is not None and pin.id and pin.id == pin_id else None

    def _timeout(self, claim: Claim) -> float:
        return min(claim.timeout, MAX_TIMEOUT_STRETCH * self._env.settings.timeout)

    def _may_withdraw(self, pin: Pin, abort: Abort) -> bool:
        domain, key = abort.verdict.victim
        return (
            domain == self._env.domain
            # Past `abort_by`, pins in other domains could lapse before the error gets there.
            and self._env.now <= pin.abort_by
            and self._holders.get(key, {}).get(pin.owner) is pin
            and is_unstarted(self._env.view.node(key))
        )

    def _answer_abort(self, pin: Pin, abort: Abort, verdict: Verdict | None) -> None:
        pin.withdrawn = (
            verdict is not None
            and self._may_withdraw(pin, abort)
            and withdraw(self._env, pin.owner, replace(abort, verdict=verdict))
        )
        if pin.withdrawn:
            self._note_broken(pin)
        self._env.send(pin.owner, Aborted(abort.id, pin.withdrawn))

    def _note_broken(self, pin: Pin) -> None:
        """A release is only its sender's word, so the pinned waits must at least be blocked."""
        nodes, own = pin.claim.nodes, self._env.domain
        keys = {node.key for node in nodes}
        if all(
            node.edges and all(edge.domain != own or edge.key in keys for edge in node.edges)
            for node in nodes
        ):
            for node in nodes:
                if node.kind in ("slots", "lock"):
                    self._on_broken(node.key)

    def _has_caller(self, pin: Pin, victim: NodeId) -> bool:
        """Whether one of the pinned waits still waits for the victim."""
        edges = (Edge(*victim, PRESUMED),)
        callers = (node for node in pin.claim.nodes if victim in successors(node))
        return any(stands(self._env.view, replace(node, edges=edges)) for node in callers)

    def _drop_once_told(self, pin: Pin, victim: NodeId, gap: float) -> None:
        """It keeps looking, since the caller may stop waiting before any error comes."""
        env = self._env
        if self._is_live(pin) and self._has_caller(pin, victim):
            gap = backoff(gap, env.settings.scan_interval, least=env.settings.probe_after)
            pin.next_look = env.after(gap, partial(self._drop_once_told, pin, victim, gap))
        else:
            self._drop(pin)

    def _rivals(self, pin: Pin) -> list[Pin]:
        holders = (self._holders.get(node.key, {}).values() for node in pin.claim.nodes)
        rivals = list(dict.fromkeys(rival for each in holders for rival in each))
        if self._env.now < pin.patient_until:
            return rivals
        domains = set(pin.claim.domains)
        return [rival for rival in rivals if rival.is_among(domains)]

    def _decide(self, pin: Pin) -> None:
        env, claim = self._env, pin.claim
        self._stop_waiting(pin)
        rivals = self._rivals(pin)
        # Rivals first, which saves reading the waits for a claim that cannot be granted yet.
        if any(rival.rank < pin.rank for rival in rivals):
            self._drop(pin)
            env.send(pin.owner, Declined(claim.id, "outranked"))
        elif rivals:
            pin.waits_for = rivals[0]
            rivals[0].waiters[pin] = None
            if env.now < pin.patient_until < inf:
                pin.next_look = env.timers.at(pin.patient_until, partial(self._decide, pin))
        elif all(stands(env.view, node) for node in claim.nodes):
            self._grant(pin)
        else:
            self._drop(pin)
            env.send(pin.owner, Declined(claim.id, "stale"))

    def _grant(self, pin: Pin) -> None:
        env, timeout = self._env, self._timeout(pin.claim)
        pin.id = str(next(env.ids))
        pin.abort_by = env.now + timeout
        env.timers.cancel(pin.expiry)
        pin.expiry = env.after(LEASE_IN_TIMEOUTS * timeout, partial(self._drop, pin))
        for node in pin.claim.nodes:
            self._holders.setdefault(node.key, {})[pin.owner] = pin
        env.send(pin.owner, Granted(pin.claim.id, pin.id))

    def _is_live(self, pin: Pin) -> bool:
        return self.pins.get((pin.owner, pin.claim.id)) is pin

    def _stop_waiting(self, pin: Pin) -> None:
        self._env.timers.cancel(pin.next_look)
        if pin.waits_for is not None:
            pin.waits_for.waiters.pop(pin, None)
        pin.waits_for = pin.next_look = None

    def _drop(self, pin: Pin) -> None:
        if not self._is_live(pin):
            return
        del self.pins[pin.owner, pin.claim.id]
        if left := self._claimed.pop(pin.owner, 0) - pin.size:
            self._claimed[pin.owner] = left
        self._env.timers.cancel(pin.expiry)
        self._stop_waiting(pin)
        if pin.victim is not None and self._awaiting_error.get(pin.victim) is pin:
            del self._awaiting_error[pin.victim]
        for node in pin.claim.nodes:
            if (holders := self._holders.get(node.key, {})).get(pin.owner) is pin:
                del holders[pin.owner]
                if not holders:
                    del self._holders[node.key]
        for waiter in sorted(pin.waiters, key=lambda waiter: waiter.rank):
            if self._is_live(waiter):
                self._decide(waiter)
