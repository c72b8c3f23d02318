"""The ways to use a ref besides awaiting its methods, and the options of calls."""

import enum
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractContextManager, suppress
from typing import Any, ParamSpec

from unknot.actors.admission.groups import group as group
from unknot.actors.api.context import current_budget, require_amount
from unknot.actors.api.domain import domain_at
from unknot.actors.domain.lifecycle import Lifecycle
from unknot.actors.domain.router import STOP
from unknot.actors.kernel.baggage import RESERVED, problem_with
from unknot.actors.kernel.call import Call
from unknot.actors.kernel.chain import NO_HOP_LIMIT, changed_options
from unknot.actors.kernel.mailbox import Mailbox
from unknot.actors.kernel.wait import current_activity
from unknot.actors.refs import one_actor, require_ref, send_and_wait, target_of
from unknot.core.checks import require_count, require_positive, require_type
from unknot.core.errors import ActorStopped
from unknot.policies.budget import BudgetAccount

P = ParamSpec("P")


async def tell(method: Callable[P, Awaitable[Any]], /, *args: P.args, **kwargs: P.kwargs) -> None:
    """Send a one-way message, and return once the mailbox has taken it.

        await tell(notebook.add, "a haiku")

    The message is part of the sender's chain, so it inherits the deadline and counts as a hop. An
    exception from its handler is logged, and becomes a `call.lost` event.

    Args:
        method: A ref's method, not yet called.
        args, kwargs: Its arguments.

    Raises:
        UnknotError: The message was not taken, for any reason that a call may not start.
    """
    try:  # `target_of` takes a quarter of a tell's time, and is needed only to explain a mistake
        ref, handler = method.__self__, method.handler  # type: ignore[attr-defined]
    except AttributeError:
        ref, handler = target_of(method, "tell")
    if ref.__unknot_tell__ is not None:
        await ref.__unknot_tell__(handler, args, kwargs)
        return
    wait = ref.__unknot_router__.send(ref.address, handler, "tell", args, kwargs, None)
    if (taken := wait.reply) is None:
        return
    try:
        await taken
    finally:
        if wait.reply is not None:
            wait.cancel()
        wait.delist()


async def stop(ref: object) -> None:
    """Stop an actor: it refuses new calls, finishes those that it has taken, and runs `on_stop`.

    This returns when the actor has stopped, or at once if it had already. An actor that stops
    itself, or a parent of its own, does not wait.

    Args:
        ref: A ref, or the actor itself.

    Raises:
        ActorNotFound: There has been no such actor.
        CallDenied: Its domain does not let the caller's domain stop it.
    """
    target = one_actor(require_ref(ref, "stop"), "stop")
    if (own := _self_or_ancestor(target.address)) is not None:
        own.stop()  # it cannot end before the caller has
        return
    with suppress(ActorStopped):
        await send_and_wait(target.__unknot_router__, target.address, STOP, kind="stop")


def _self_or_ancestor(address: str) -> Lifecycle | None:
    """The actor at `address`, if the running code is its own or one of its descendants'."""
    activity = current_activity.get()
    if activity is None or activity.site is None:
        return None
    domain = domain_at(activity.site).__unknot__
    own = activity.mailbox if isinstance(activity, Call) else None
    if not isinstance(mailbox := own or domain.directory.find(activity.address), Mailbox):
        return None
    return domain.spawner.lifecycle_of(mailbox).ancestor_at(address)


class _Keep(enum.Enum):
    KEEP = "keep"


def call_options(
    *,
    timeout: float | None = None,
    priority: int | None = None,
    max_hops: int | _Keep | None = _Keep.KEEP,
    new_chain: bool = False,
    baggage: Mapping[str, str] | None = None,
    budget: float | None = None,
) -> AbstractContextManager[None]:
    """Set the terms of each call made in the block. They travel down the call's chain.

        with call_options(timeout=5):
            plan = await planner.plan(goal)

    A stream that is made in the block keeps its terms, wherever it is read.

    Args:
        timeout: Seconds for each call, after which it raises `DeadlineExceeded`. It never extends
            the chain's deadline or an outer block's timeout.
        priority: In a deadlock, a call of lower priority gives way first. The default is 0.
        max_hops: The longest that the chain may grow, 128 by default. None lifts the limit.
        new_chain: If True, a call begins a chain of its own and inherits nothing.
        baggage: Pairs of text that are added to the chain's, and that handlers read from
            `current_call().baggage`. A chain holds up to 64 pairs and 8,192 bytes. They are the
            caller's word, and no proof.
        budget: What `spend` may take in all, in the block and in every call that follows from it,
            in the app's own unit. It is part of the chain's budget, and of an outer block's.

    Raises:
        TypeError, ValueError: An option is of the wrong type, or out of range.
    """
    changes: dict[str, Any] = {}
    if timeout is not None:
        require_positive("timeout", timeout, or_zero=True)
        changes["timeout"] = timeout
    if priority is not None:
        require_count("priority", priority, least=-(2**63))
        changes["priority"] = priority
    if max_hops is None:
        changes["max_hops"] = NO_HOP_LIMIT
    elif max_hops is not _Keep.KEEP:
        require_count("max_hops", max_hops)
        changes["max_hops"] = max_hops
    require_type("new_chain", new_chain, bool)
    if new_chain:
        changes["new_chain"] = True
    if baggage is not None:
        changes["baggage"] = _checked_baggage(baggage)
    if budget is not None:
        require_amount("budget", budget)
        changes["budget"] = lambda: BudgetAccount(budget, current_budget(of_chain=not new_chain))
    return changed_options(**changes)


def _checked_baggage(baggage: Mapping[str, str]) -> dict[str, str]:
    require_type("baggage", baggage, Mapping)
    pairs = {}
    for key, value in baggage.items():
        if not (isinstance(key, str) and isinstance(value, str)):
            kinds = f"{key!r:.80} and a {type(value).__name__}"
            raise TypeError(f"baggage takes pairs of text, not {kinds}: use str()")
        if key.startswith(RESERVED):
            raise ValueError(f"baggage keys that begin with {RESERVED!r} are kept for unknot")
        pairs[str.__str__(key)] = str.__str__(value)
    if (problem := problem_with(pairs)) is not None:
        raise ValueError(f"{problem}: pass large values as arguments")
    return pairs
