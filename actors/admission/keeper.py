"""How the admission actor handles the messages for one quota.

A `Keeper` owns the quota's policy and the calls that are parked on it. No call is answered before
the ledger that counts it has been saved, so a restart forgets no grant. Nothing is granted while a
save is under way, and all that has come meanwhile shares the next one.
"""

import asyncio
import contextvars
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Protocol

from unknot.actors.admission.refusals import quota_refusal
from unknot.actors.kernel.call import Call
from unknot.actors.kernel.instance import Instance
from unknot.actors.kernel.mailbox import Mailbox
from unknot.actors.kernel.outcome import with_started
from unknot.actors.kernel.wait import Graph
from unknot.core.errors import ActorStopped, InvalidCall, StoreError
from unknot.core.quotas import REQUESTS, Granted
from unknot.policies.quota.decisions import QuotaPolicy, Refusal, Saved
from unknot.policies.quota.lanes import Request


class QuotaInstance(Instance):
    """The part of `Quota` that the runtime relies on."""

    __slots__ = ()
    per: float
    limits: Mapping[str, float]


class Ledgers(Protocol):
    """Where a domain keeps its quotas' ledgers."""

    async def load(self, address: str) -> tuple[Saved, float] | None:
        """The ledger, and how long ago it was saved. Raises `StoreError`."""

    def save(
        self, address: str, ledger: Saved, seconds: float, then: Callable[[StoreError | None], None]
    ) -> None:
        """Keep it for at least `seconds`. `then` is called in a later pass of the loop."""


class Keeper:
    """One quota's policy and its waiting calls.

    It is also what those calls are parked on. They lead nowhere in the wait graph.
    """

    started = False
    status = "quota"

    def __init__(
        self, mailbox: Mailbox, ledgers: Ledgers, post: Callable[[Callable[[], None]], None]
    ) -> None:
        """`post` has the admission actor run a function as one of its messages."""
        self.policy = QuotaPolicy(mailbox.actor.per, mailbox.actor.limits)
        self.is_loaded = False
        self._mailbox = mailbox
        self._home = mailbox.home
        self._ledgers = ledgers
        self._post = post
        self._early: dict[Call, list[object]] = {}
        """The calls that came before the ledger was loaded, with their arguments."""
        self._waiting: dict[Call, Request] = {}
        self._unsaved: dict[Call, Granted | None] = {}
        self._saving: dict[Call, Granted | None] | None = None
        self._needs_saving = False
        self._is_closed = False
        self._timer: asyncio.Handle | None = None
        self._loading: asyncio.Task[object] | None = None
        self._start_loading()

    def take(self, call: Call) -> None:
        """One of the `Questions` that are for a quota. A refusal comes as the call's outcome."""
        arguments = list(call.args)
        self._mailbox.park(call, self)
        if self.is_loaded:
            self._decide(call, arguments)
            self._serve()
        else:
            self._early[call] = arguments
            self._start_loading()

    def close(self) -> None:
        self._is_closed = True
        self._wake_at(None)
        if self._loading is not None:
            self._loading.cancel()
        for call in self._mailbox.parked():
            if call.parking is self:
                gone = f"the quota at {call.address} has stopped. Spawn it, and reserve again"
                call.fail(ActorStopped(gone))

    def leave(self, call: Call) -> None:
        self._post(partial(self._forget, call))

    def describe(self, call: Call, key: str, graph: Graph) -> None:
        return None

    def _decide(self, call: Call, arguments: list[object]) -> None:
        policy, now, domain = self.policy, self._home.time(), call.caller_domain
        match call.method, arguments:
            case "reserve", [str(tenant), dict(amounts), bool(is_strict)]:
                if is_strict and (problem := _misfit(amounts, policy.limits)):
                    call.fail(InvalidCall(f"{call.address} can never grant this: {problem}"))
                    return
                asked = policy.amounts_of({REQUESTS: 1.0} | amounts)
                asked = list(map(min, asked, policy.limits.values()))
                deadline = math.inf if call.chain.deadline is None else call.chain.deadline
                request, refusal = policy.arrive(call, (domain, tenant), asked, now, deadline)
                self._waiting[call] = request
                if refusal is not None:
                    self._refuse(refusal)
                return
            case "settle", [Granted() as granted, dict(used)]:
                self._settle(domain, granted, granted.amounts | used)
            case "back_off", [float(seconds)]:
                for refusal in policy.back_off(seconds, now):
                    self._refuse(refusal)
            case _:
                call.fail(InvalidCall(f"{call.address} is a quota: use `reserve`"))
                return
        self._unsaved[call], self._needs_saving = None, True

    def _settle(self, domain: str, granted: Granted, used: Mapping[str, float]) -> None:
        amounts = self.policy.amounts_of(granted.amounts), self.policy.amounts_of(used)
        self.policy.settle((domain, granted.tenant), granted.slot, *amounts, self._home.time())

    def _refuse(self, refusal: Refusal) -> None:
        call = refusal.owner
        del self._waiting[call]
        left = 0.0 if call.chain.deadline is None else call.chain.deadline - self._home.time()
        call.fail(quota_refusal(call.address, refusal, max(0.0, left)))

    def _forget(self, call: Call) -> None:
        """Its caller has gone, or has its outcome."""
        self._early.pop(call, None)
        self._unsaved.pop(call, None)
        if (granted := (self._saving or {}).pop(call, None)) is not None:
            self._settle(call.caller_domain, granted, {})
        if (request := self._waiting.pop(call, None)) is not None:
            self.policy.leave(request)
            # Not at once: when many are cut off together, the rest must not be granted.
            self._wake_at(self._home.time())
        if self._mailbox.supervisor is not None and not self._is_closed:
            self._mailbox.supervisor.on_rest()

    def _serve(self) -> None:
        if self._saving is not None or self._is_closed:
            return
        policy, now = self.policy, self._home.time()
        granted, again = policy.grant(now)
        self._wake_at(again)
        for request, slot in granted:
            call = request.owner
            del self._waiting[call]
            amounts = dict(zip(policy.limits, request.amounts, strict=True))
            self._unsaved[call] = Granted(request.tenant.name, slot, amounts)
        if granted or self._needs_saving:
            self._saving, self._unsaved, self._needs_saving = self._unsaved, {}, False
            self._ledgers.save(
                self._mailbox.address,
                policy.save(now),
                policy.matters_for(now),
                lambda failure: self._post(partial(self._on_saved, now, failure)),
            )

    def _on_saved(self, began: float, failure: StoreError | None) -> None:
        calls, now, ledger = self._saving or {}, self._home.time(), self.policy.ledger
        # What was saved says that these grants were made when the save began.
        self._needs_saving |= ledger.is_unsent and now - began > ledger.margin / 2
        self.policy.sent(now)
        for call, granted in list(calls.items()):
            if failure is not None:
                call.fail(with_started(failure, granted is None))
            elif call.is_open():
                del calls[call]
                call.answer(granted)
            call.cancel()
        self._post(self._after_saving)

    def _after_saving(self) -> None:
        self._saving = None
        self._serve()

    def _wake_at(self, when: float | None) -> None:
        """Serve again at that time, or never.

        It uses the loop's own timer. A simulation ignores a `Timer`, and would report a hang.
        """
        if self._timer is not None:
            self._timer.cancel()
        self._timer = None
        if when is not None and not self._is_closed:
            self._timer = self._home.loop.call_at(when, self._ring, context=contextvars.Context())

    def _ring(self) -> None:
        self._timer = None
        self._post(self._serve)

    def _start_loading(self) -> None:
        if self._loading is None:
            self._loading = self._mailbox.site.router.start_background("quota", self._load)

    async def _load(self) -> None:
        try:
            found = await self._ledgers.load(self._mailbox.address)
        except StoreError as error:
            for call in list(self._early):
                call.fail(with_started(error, False))
        else:
            self._post(partial(self._on_loaded, found))
        self._loading = None

    def _on_loaded(self, found: tuple[Saved, float] | None) -> None:
        if found is not None:
            self.policy.restore(found[0], self._home.time() - found[1])
        self.is_loaded = True
        early, self._early = self._early, {}
        for call, arguments in early.items():
            self._decide(call, arguments)
        self._serve()


def _misfit(amounts: dict[str, float], limits: Mapping[str, float]) -> str:
    for name, amount in amounts.items():
        if name not in limits:
            return f"it has no limit called {name!r}, only {', '.join(limits)}"
        if amount > limits[name]:
            return f"{amount:,.10g} {name} is more than its limit of {limits[name]:,.10g}"
    return ""
