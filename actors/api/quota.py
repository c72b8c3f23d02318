"""A provider's limits as an actor, and reserving from it."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from typing import Any

from msgspec.structs import replace

from unknot.actors.admission.attempts import ask_admission
from unknot.actors.admission.keeper import QuotaInstance
from unknot.actors.api.actor import Actor
from unknot.actors.kernel.blocks import SingleUse
from unknot.actors.kernel.call import Call
from unknot.actors.kernel.persisting import Persistence
from unknot.actors.kernel.wait import current_activity
from unknot.actors.refs import Ref, as_caller, one_actor, require_ref
from unknot.core.checks import require_positive, require_type
from unknot.core.errors import InvalidCall
from unknot.core.quotas import MAX_AMOUNT, MAX_LIMITS, MAX_NAME, MAX_PAUSE, REQUESTS, Granted


class Quota(Actor, QuotaInstance):
    """A provider's limits, such as requests and tokens a minute. Take from it with `reserve`.

        await llm.spawn(lambda: Quota(per=60, requests=500, tokens=2_000_000), "provider")

    It keeps its ledger in the federation's store, so that the next process goes on from it.

    Args:
        per: The window, in seconds.
        limits: The most of each thing that is granted in any window. The names are your own, but
            each reservation takes one of `requests`.

    Raises:
        TypeError, ValueError: There is no limit or more than 16, or a number is out of range.
    """

    def __init__(self, *, per: float, **limits: float) -> None:
        require_positive("per", per)
        if not limits or "tenant" in limits:
            raise ValueError(
                "a Quota needs limits, none of them called `tenant`, as in "
                "Quota(per=60, requests=500, tokens=2_000_000)"
            )
        self.per, self.limits = float(per), _checked(limits, or_zero=False)
        if self.limits.get(REQUESTS, 1) < 1:
            raise ValueError("requests must be at least 1: for a lower rate, give a longer `per`")


class Grant:
    """What `reserve` has granted. Its methods return at once, and work after the block too."""

    def __init__(self, quota: Ref, granted: Granted) -> None:
        self._quota, self._granted = quota, granted

    @property
    def amounts(self) -> Mapping[str, float]:
        """What it counts against each of the quota's limits."""
        return self._granted.amounts

    def settle(self, **used: float) -> None:
        """Say what was really used. The rest is given back, and anything more is owed.

        Raises:
            InvalidCall: The quota has no limit of such a name.
            TypeError, ValueError: An amount is not a number, or is out of range.
        """
        used, before = _checked(used, or_zero=True), self._granted
        if unknown := [name for name in used if name not in before.amounts]:
            raise InvalidCall(
                f"{self._quota.address} has no limit called {unknown[0]!r}, "
                f"only {', '.join(before.amounts)}"
            )
        self._granted = replace(before, amounts=before.amounts | used)
        self._send("settle", before, used)

    def back_off(self, seconds: float) -> None:
        """Report a 429. The quota grants nothing to anyone for this long, and at most for a day."""
        require_positive("seconds", seconds, or_zero=True)
        self._send("back_off", float(min(seconds, MAX_PAUSE)))

    def _send(self, question: str, *args: Any) -> None:
        router = self._quota.__unknot_router__
        if not router.home.halted:
            work = partial(ask_admission, self._quota, question, *args)
            router.start_background(question, work, awaited=True)


def reserve(
    quota: Quota, /, *, tenant: str = "", **amounts: float
) -> AbstractAsyncContextManager[Grant]:
    """Wait until the quota has room for one request and these amounts, and take them.

        async with reserve(provider, tenant="acme", tokens=4_000) as grant:
            reply = await model(...)
            grant.settle(tokens=reply.usage.total_tokens)

    Send the request at once, since its window begins with the grant. A grant that is not settled
    counts in full.

    Args:
        quota: A ref to a `Quota`, in any domain.
        tenant: Who it is for, in at most 200 characters. A domain's tenants share its part fairly.
        amounts: An estimate for each limit. One that is left out is 0 until it is settled.

    Raises:
        SLALoadAssumptionUncertifiable: On entering, if the chain's deadline cannot be met, or the
            queue is full.
        InvalidCall: On entering, if an amount is more than its limit, or there is no such limit.
        TypeError, ValueError: An argument is of the wrong type, or is out of range.
    """
    return reservation(quota, tenant, amounts, is_strict=True)


def reservation(
    quota: object, tenant: str, amounts: Mapping[str, float], *, is_strict: bool
) -> AbstractAsyncContextManager[Grant]:
    """As `reserve`. Unless it `is_strict`, amounts are cut to their limits, or left out."""
    ref = one_actor(require_ref(quota, "reserve"), "reserve")
    require_type("tenant", tenant, str)
    if len(tenant) > MAX_NAME or not tenant.isprintable():
        raise ValueError(f"tenant must be at most {MAX_NAME} printable characters")
    block = _held(ref, str.__str__(tenant), _checked(amounts, or_zero=True), is_strict)
    return SingleUse("reserve(...)", block)


@asynccontextmanager
async def _held(
    quota: Ref, tenant: str, amounts: dict[str, float], is_strict: bool
) -> AsyncIterator[Grant]:
    quota = as_caller(quota)
    ask = partial(ask_admission, quota, "reserve", tenant, amounts, is_strict)
    # A repeat can only count twice, which is the safe side.
    granted = await Persistence(quota.__unknot_router__).call(ask, None)
    if isinstance(turn := current_activity.get(), Call):
        turn.woke_at = turn.home.time()
    try:
        yield Grant(quota, granted)
    finally:
        # Let a settlement or a back-off be sent before the caller's next `reserve`.
        await asyncio.sleep(0)


def _checked(amounts: Mapping[str, float], *, or_zero: bool) -> dict[str, float]:
    if len(amounts) > MAX_LIMITS or any(len(name) > MAX_NAME for name in amounts):
        raise ValueError(f"a quota has at most {MAX_LIMITS} limits, of {MAX_NAME} characters each")
    for name, amount in amounts.items():
        if isinstance(amount, int | float) and amount > MAX_AMOUNT:
            raise ValueError(f"{name} must be at most {MAX_AMOUNT:g}")
        require_positive(name, amount, or_zero=or_zero)
    return {name: float(amount) for name, amount in amounts.items()}
