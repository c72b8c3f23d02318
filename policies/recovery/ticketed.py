"""Recovery under a ticket: claim the whole knot, abort one wait, release.

This mode owns the domain's attempts, at most one for each case. An abort is sent only while the
attempt holds a pin in every domain of the knot.
"""

from collections import OrderedDict
from functools import partial

from msgspec.structs import replace

from unknot.core.recovery import (
    PRESUMED,
    Abort,
    Aborted,
    Claim,
    Control,
    Declined,
    Granted,
    Node,
    NodeId,
    Release,
    Ticket,
    Verdict,
)
from unknot.core.timers import TimerEntry
from unknot.policies.recovery.backlog import Backlog
from unknot.policies.recovery.cases import Case, Phase
from unknot.policies.recovery.evidence import AbortChecker
from unknot.policies.recovery.graph import Knot, successors
from unknot.policies.recovery.mode import Mode, Parts
from unknot.policies.recovery.obstruction import knots_without
from unknot.policies.recovery.pins import MAX_CLAIMS, PinTable
from unknot.policies.recovery.resend import Resender
from unknot.policies.recovery.settings import LEASE_IN_TIMEOUTS


class Attempt:
    """One try at breaking a knot."""

    resender: Resender
    patience: TimerEntry
    asked_at: float
    """When the domains that it now waits for were first sent their claims."""

    def __init__(self, attempt_id: int, case: Case, ticket: Ticket, verdict: Verdict) -> None:
        self.id = attempt_id
        self.case = case
        self.ticket = ticket
        self.verdict = verdict
        self.claims: dict[str, Claim] = {}
        self.pins: dict[str, str] = {}
        self.queued_at: set[str] = set()
        """Domains that have said that the claim waits there for a younger ticket."""


class Ticketed(Mode):
    """The default mode, in which tickets order the recoveries that overlap."""

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        env = parts.env
        checker = AbortChecker(env, parts.prober, parts.cases)
        self.pins = PinTable(env, checker, parts.trigger.knot_broken)
        self._obstructions = parts.obstructions
        self.attempts: dict[int, Attempt] = {}
        self._backlog = Backlog()
        # Attempts that sent an abort, and until when. A late copy of a grant for one must not be
        # answered with a bare release, which would unpin the caller before it has its error.
        self._aborting_until: OrderedDict[int, float] = OrderedDict()

    def recover(self, case: Case) -> None:
        if (verdict := self.decide(case)) is not None and not self._backlog.defer(case, verdict):
            self.begin(case, verdict)

    def receive(self, sender: str, message: Control) -> None:
        attempt = self.attempts.get(message.id)
        match message:
            case Claim():
                self.pins.claim(sender, message)
            case Abort():
                self.pins.abort(sender, message)
            case Release():
                self.pins.release(sender, message)
            case Granted() if attempt is None:
                if message.id not in self._aborting_until:
                    self.env.send(sender, Release(message.id, message.pin, None))
            case Granted() if attempt is not None and self._awaits_grant(attempt, sender):
                self._granted(attempt, sender, message.pin)
            case Declined() if attempt is not None and self._awaits_grant(attempt, sender):
                self._declined(attempt, sender, message.reason)
            case Aborted() if attempt is not None and self._awaits_ack(attempt, sender):
                self._acknowledged(attempt, message.withdrawn)

    def reset(self) -> None:
        self._backlog.clear()
        for attempt in list(self.attempts.values()):
            self.release(attempt, None)
        self.pins.clear()

    def pin_count(self) -> int:
        return len(self.pins.pins)

    def has_pinned(self, key: str) -> bool:
        return self.pins.holds(key)

    def gave_way(self, victim: NodeId) -> None:
        self.pins.gave_way(victim)

    def patience(self, case: Case) -> float:
        """For how much longer other domains may hold up the recovery of this knot."""
        since = self.cases.recovering_since(case)
        return max(0.0, since + self.env.settings.timeout - self.env.now)

    def begin(self, case: Case, verdict: Verdict) -> None:
        env = self.env
        case.ticket = case.ticket or (env.clock.tick(), env.domain)
        attempt = Attempt(next(env.ids), case, case.ticket, verdict)
        self.attempts[attempt.id] = attempt
        self._backlog.began(case)
        # After `grace` even a presumed wait counts, so a polling turn cannot stay stale for ever.
        loosely = self.cases.is_past_grace(case)
        quoted: dict[str, list[Node]] = {}
        for (domain, _), node in case.knot.nodes.items():
            quoted.setdefault(domain, []).append(_without_epochs(node) if loosely else node)
        domains, timeout, patience = tuple(quoted), env.timeout(quoted), self.patience(case)
        for domain, nodes in quoted.items():
            attempt.claims[domain] = Claim(
                attempt.id, attempt.ticket, tuple(nodes), timeout, domains, patience
            )
        attempt.patience = env.after(
            max(patience, env.settings.timeout / 4), partial(self._lose_patience, attempt)
        )
        case.phase, attempt.asked_at = Phase.CLAIMING, env.now
        attempt.resender = Resender(
            env,
            domains,
            partial(self._send_claims, attempt),
            partial(self._claims_timed_out, attempt),
        )
        self._send_claims(attempt)

    def abort(self, attempt: Attempt) -> None:
        env, case = self.env, attempt.case
        callee = attempt.verdict.victim[0]
        timeout = attempt.claims[callee].timeout
        self._remember_abort(attempt.id, 2 * LEASE_IN_TIMEOUTS * timeout)
        case.phase, case.waiting_for = Phase.ABORTING, (callee,)
        abort = Abort(
            attempt.id,
            attempt.pins[callee],
            attempt.ticket,
            attempt.verdict,
            case.phases(env.now),
            _entries(case.knot),
            case.window,
        )
        send = partial(env.send, callee, abort)
        attempt.resender = Resender(
            env, attempt.claims, send, partial(self._abort_timed_out, attempt)
        )
        send()

    def release(self, attempt: Attempt, verdict: Verdict | None) -> None:
        for domain, pin in attempt.pins.items():
            self.env.send(domain, Release(attempt.id, pin, verdict))
        self.end(attempt)

    def end(self, attempt: Attempt) -> None:
        del self.attempts[attempt.id]
        attempt.resender.stop()
        self.env.timers.cancel(attempt.patience)
        case = attempt.case
        self.leave_case(case)
        self._backlog.ended(case)
        while (deferred := self._backlog.next_after(case)) is not None:
            waiting, verdict = deferred
            if self.cases.still_stands(waiting):
                self.begin(waiting, verdict)
            else:
                self.close_case(waiting)

    def _lose_patience(self, attempt: Attempt) -> None:
        """Give the attempt up if there is a knot without the domains that it waits for."""
        case = attempt.case
        slow = [domain for domain in case.waiting_for if domain != self.env.domain]
        self._obstructions.add(slow)
        if slow and knots_without(case.knot.nodes, slow):
            if case.phase is Phase.ABORTING:
                self.end(attempt)  # the abort may have landed, so the pins must stay
            else:
                self.release(attempt, None)
            self.trigger.probe_soon(case.roots[0])

    def _blame(self, attempt: Attempt, domains: list[str]) -> None:
        if not self.patience(attempt.case):
            self._obstructions.add(domains)

    def _awaits_grant(self, attempt: Attempt, domain: str) -> bool:
        return domain in attempt.claims and domain not in attempt.pins

    def _awaits_ack(self, attempt: Attempt, domain: str) -> bool:
        return attempt.case.phase == Phase.ABORTING and domain == attempt.verdict.victim[0]

    def _send_claims(self, attempt: Attempt) -> None:
        """The domain's own part comes first: a rival that got here already saves the messages."""
        own = self.env.domain
        domains = [domain for domain in attempt.claims if domain not in attempt.pins]
        attempt.case.waiting_for = (own,) if own in domains else tuple(domains)
        for domain in attempt.case.waiting_for:
            self.env.send(domain, attempt.claims[domain])

    def _granted(self, attempt: Attempt, domain: str, pin: str) -> None:
        attempt.pins[domain] = pin
        if len(attempt.pins) == len(attempt.claims):
            attempt.resender.stop()
            self.cases.report(attempt.case)
            self.abort(attempt)
        elif domain == self.env.domain:
            attempt.asked_at = self.env.now
            self._send_claims(attempt)

    def _declined(self, attempt: Attempt, domain: str, reason: str) -> None:
        if reason == "waiting":
            attempt.queued_at.add(domain)
            return
        # The older pin may be one that is kept in place by any of the knot's domains.
        self._blame(attempt, list(attempt.claims) if reason == "outranked" else [domain])
        if reason == "refused":
            self.cases.escalate(attempt.case, f"domain {domain} refuses to take part in recovery")
        self.release(attempt, None)

    def _acknowledged(self, attempt: Attempt, withdrawn: bool) -> None:
        self._blame(attempt, [attempt.verdict.victim[0]])  # a liar may say that it has withdrawn
        if withdrawn:
            self.cases.note_broken(attempt.case.knot)
            self.release(attempt, attempt.verdict)
            self.close_case(attempt.case)
        else:
            self.release(attempt, None)

    def _claims_timed_out(self, attempt: Attempt) -> None:
        answered = attempt.queued_at | attempt.pins.keys() | {self.env.domain}
        silent = [domain for domain in attempt.case.waiting_for if domain not in answered]
        # If our own claim waited behind another, the rest may have been asked a moment ago.
        had_time = self.env.now - attempt.asked_at >= self.env.timeout(attempt.claims) / 2
        if silent and had_time:
            self.cases.escalate(attempt.case, f"no answer from {', '.join(silent)}")
        self.release(attempt, None)

    def _abort_timed_out(self, attempt: Attempt) -> None:
        """The abort may have landed, so the pins must stay until their leases lapse."""
        self.cases.escalate(attempt.case, f"no answer from {attempt.verdict.victim[0]}")
        self.end(attempt)

    def _remember_abort(self, attempt_id: int, seconds: float) -> None:
        table, now = self._aborting_until, self.env.now
        while table and (len(table) >= MAX_CLAIMS or next(iter(table.values())) < now):
            table.popitem(last=False)
        table[attempt_id] = now + seconds


def _entries(knot: Knot) -> tuple[NodeId, ...]:
    """The nodes that are waited for from another domain."""
    edges = ((source, target) for source, node in knot.nodes.items() for target in successors(node))
    return tuple(dict.fromkeys(target for source, target in edges if target[0] != source[0]))


def _without_epochs(node: Node) -> Node:
    return replace(node, edges=tuple(replace(edge, epoch=PRESUMED) for edge in node.edges))
