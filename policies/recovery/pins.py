"""A domain's side of a recovery: it checks claims, pins waits, and withdraws victims.

The table owns the pins. A pin reserves waits for one ticket, delays no work, and lapses at the end
of its lease. A wait has at most one pin. A claim waits only for younger tickets and yields to older
ones, so claims cannot wait for each other in a circle.
"""

from functools import partial

from msgspec import msgpack

from unknot.policies.events import DeadlockBroken
from unknot.policies.recovery.effects import GiveWay, WaitView, Withdraw
from unknot.policies.recovery.environment import Environment
from unknot.policies.recovery.settings import LEASE_IN_TIMEOUTS, MAX_TIMEOUT_STRETCH
from unknot.policies.timers import TimerEntry
from unknot.transport.recovery import (
    PRESUMED,
    Abort,
    Aborted,
    Claim,
    Declined,
    Granted,
    Node,
    Release,
)

MAX_CLAIMS = 65_536
MAX_CLAIMED_BYTES = 32 * 1024**2
"""What one other domain's claims may come to. At `_CLAIM_COST` each, that is half the table."""

_CLAIM_COST = 1024


def stands(view: WaitView, quoted: Node, *, epochs: bool = True) -> bool:
    """Whether the quoted waits have held without a break since they were read.

    Only the quoted edges count: a turn in a knot may be busy with other calls all the while.
    """
    current = view.node(quoted.key)
    if current is None or current.kind != quoted.kind:
        return False
    if quoted.kind == "slots" and len(current.edges) != len(quoted.edges):
        return False
    found = {(edge.domain, edge.key): edge.epoch for edge in current.edges}
    return all(
        (epoch := found.get((edge.domain, edge.key))) is not None
        and (epoch == edge.epoch or edge.epoch == PRESUMED or not epochs)
        for edge in quoted.edges
    )


def withdraw(env: Environment, sender: str, abort: Abort) -> bool:
    """Fail the victim if it has not started. The effect is applied before any other step."""
    verdict, phases = abort.verdict, abort.phases
    domain, key = verdict.victim
    if domain != env.domain or not is_unstarted(env.view.node(key)):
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
    return node is not None and node.kind in ("queued", "lock")


class Pin:
    """A claim on this domain's waits: granted once it has an `id`, and waiting until then."""

    def __init__(self, owner: str, claim: Claim, size: int) -> None:
        self.owner = owner
        self.size = size
        self.claim = claim
        self.rank = (claim.ticket, claim.id)
        self.id = ""
        self.abort_by = 0.0
        self.withdrawn: bool | None = None
        self.waiters: dict[Pin, None] = {}
        self.waits_for: Pin | None = None
        self.expiry: TimerEntry | None = None


class PinTable:
    def __init__(self, env: Environment) -> None:
        self._env = env
        self.pins: dict[tuple[str, int], Pin] = {}
        self._holder: dict[str, Pin] = {}
        self._claimed: dict[str, int] = {}

    def claim(self, sender: str, claim: Claim) -> None:
        env = self._env
        pin = self.pins.get((sender, claim.id))
        if pin is not None:
            env.send(sender, Granted(claim.id, pin.id) if pin.id else Declined(claim.id, "waiting"))
            return
        size = 0 if sender == env.domain else _CLAIM_COST + len(msgpack.encode(claim))
        claimed = self._claimed.get(sender, 0) + size
        if claim.ticket[1] != sender or len(self.pins) >= MAX_CLAIMS or claimed > MAX_CLAIMED_BYTES:
            env.send(sender, Declined(claim.id, "refused"))
        else:
            pin = self.pins[sender, claim.id] = Pin(sender, claim, size)
            self._claimed[sender] = claimed
            pin.expiry = env.after(self._timeout(claim), partial(self._drop, pin))
            self._decide(pin)

    def abort(self, sender: str, abort: Abort) -> None:
        pin = self._granted(sender, abort.id, abort.pin)
        if pin is not None and pin.withdrawn is None:
            # Past `abort_by`, pins in other domains could lapse before the error gets there.
            pin.withdrawn = (
                self._env.now <= pin.abort_by
                and self._holder.get(abort.verdict.victim[1]) is pin
                and withdraw(self._env, sender, abort)
            )
        self._env.send(sender, Aborted(abort.id, pin is not None and pin.withdrawn is True))

    def release(self, sender: str, release: Release) -> None:
        pin = self._granted(sender, release.id, release.pin)
        if pin is None:
            return
        if (verdict := release.verdict) is not None and verdict.victim[0] != self._env.domain:
            edges = (edge for node in pin.claim.nodes for edge in node.edges)
            if any((edge.domain, edge.key) == verdict.victim for edge in edges):
                self._env.effects.append(GiveWay(verdict))
        # Claims that waited are judged afresh, so only after the caller has its error.
        self._env.after(0, partial(self._drop, pin))

    def holds(self, key: str) -> bool:
        return key in self._holder

    def has_foreign_pin(self) -> bool:
        return any(pin.id and pin.owner != self._env.domain for pin in self.pins.values())

    def clear(self) -> None:
        for pin in self.pins.values():
            self._env.timers.cancel(pin.expiry)
        self.pins.clear()
        self._holder.clear()
        self._claimed.clear()

    def _granted(self, owner: str, attempt: int, pin_id: str) -> Pin | None:
        pin = self.pins.get((owner, attempt))
        return pin if pin is not None and pin.id and pin.id == pin_id else None

    def _timeout(self, claim: Claim) -> float:
        return min(claim.timeout, MAX_TIMEOUT_STRETCH * self._env.settings.timeout)

    def _rivals(self, claim: Claim) -> list[Pin]:
        return [self._holder[node.key] for node in claim.nodes if node.key in self._holder]

    def _decide(self, pin: Pin) -> None:
        env, claim = self._env, pin.claim
        rivals = self._rivals(claim)
        # Rivals first, which saves reading the waits for a claim that cannot be granted yet.
        if any(rival.rank < pin.rank for rival in rivals):
            self._drop(pin)
            env.send(pin.owner, Declined(claim.id, "outranked"))
        elif rivals:
            pin.waits_for = rivals[0]
            rivals[0].waiters[pin] = None
        elif all(stands(env.view, node) for node in claim.nodes):
            self._grant(pin)
        else:
            self._drop(pin)
            env.send(pin.owner, Declined(claim.id, "stale"))

    def _grant(self, pin: Pin) -> None:
        env, timeout = self._env, self._timeout(pin.claim)
        pin.id, pin.waits_for = str(next(env.ids)), None
        pin.abort_by = env.now + timeout
        env.timers.cancel(pin.expiry)
        pin.expiry = env.after(LEASE_IN_TIMEOUTS * timeout, partial(self._drop, pin))
        self._holder.update((node.key, pin) for node in pin.claim.nodes)
        env.send(pin.owner, Granted(pin.claim.id, pin.id))

    def _is_live(self, pin: Pin) -> bool:
        return self.pins.get((pin.owner, pin.claim.id)) is pin

    def _drop(self, pin: Pin) -> None:
        if not self._is_live(pin):
            return
        del self.pins[pin.owner, pin.claim.id]
        if left := self._claimed.pop(pin.owner, 0) - pin.size:
            self._claimed[pin.owner] = left
        self._env.timers.cancel(pin.expiry)
        if pin.waits_for is not None:  # or a claim that has lapsed would be kept, uncounted
            pin.waits_for.waiters.pop(pin, None)
        for node in pin.claim.nodes:
            if self._holder.get(node.key) is pin:
                del self._holder[node.key]
        for waiter in sorted(pin.waiters, key=lambda waiter: waiter.rank):
            if self._is_live(waiter):
                self._decide(waiter)
