"""Checking another domain's request to withdraw a call.

The checker owns the checks in progress. It believes nothing in an `Abort`: it collects the waits
itself, from the domains that they are in. A request passes only if those waits put the victim in a
knot that the sender is part of. So a liar can harm only calls that really wait on it.
"""

from collections import Counter
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from unknot.core.recovery import Abort, Verdict, Window
from unknot.policies.recovery.cases import CaseTable
from unknot.policies.recovery.environment import Environment
from unknot.policies.recovery.graph import core_of, find_knots
from unknot.policies.recovery.probe import Prober, Search
from unknot.policies.recovery.victim import verdict_on

MAX_CHECKS = 4096
"""How many of one sender's aborts are checked at once. Further ones are refused."""

Done = Callable[[Verdict | None], None]
"""Is given this domain's own verdict on the victim, or None if the request does not pass."""


class AbortChecker:
    """Judges each `Abort` by evidence that this domain collects itself."""

    def __init__(self, env: Environment, prober: Prober, cases: CaseTable) -> None:
        self._env = env
        self._prober = prober
        self._cases = cases
        self._running: Counter[str] = Counter()

    def check(self, sender: str, abort: Abort, done: Done) -> None:
        if self._running[sender] >= MAX_CHECKS:
            done(None)
        else:
            self._running[sender] += 1
            window = abort.window and replace(abort.window, samples=False)
            self._collect(sender, abort, window, done)

    def _collect(self, sender: str, abort: Abort, window: Window | None, done: Done) -> None:
        # The sender's leads let every domain be asked at once. False ones only waste a question.
        leads = [abort.verdict.victim, *abort.leads]
        self._prober.look_up(leads, window, partial(self._review, sender, abort, done))

    def _review(self, sender: str, abort: Abort, done: Done, search: Search, final: bool) -> None:
        verdict = self._verdict(sender, abort, search)
        if verdict is None and not final:
            return
        self._prober.stop(search)
        if verdict is None and search.partial:
            self._collect(sender, abort, None, done)
            return
        self._running -= Counter([sender])
        done(verdict)

    def _verdict(self, sender: str, abort: Abort, search: Search) -> Verdict | None:
        victim = abort.verdict.victim
        knot = next((knot for knot in find_knots(search.graph) if victim in knot.nodes), None)
        if knot is None or sender not in knot.domains():
            return None
        if not knot.certain and not self._cases.has_had_grace(knot):
            return None
        self._cases.note_broken(knot)
        core = core_of(knot)  # the sender may have seen another core
        return verdict_on(core if victim in core.nodes else knot, victim)
