"""What a handler can learn about the call that it serves, and spending from that call's budget."""

import asyncio
import hashlib
from collections.abc import Mapping
from functools import partial

from msgspec import Struct

from unknot.actors.border.receipts import text_of_key
from unknot.actors.kernel import baggage
from unknot.actors.kernel.call import Call
from unknot.actors.kernel.chain import current_options
from unknot.actors.kernel.wait import current_activity
from unknot.core.checks import require_positive
from unknot.core.errors import BudgetExceeded
from unknot.policies.budget import MAX_AMOUNT, Budget, Refusal


class CallInfo(Struct, frozen=True):
    """The call that a turn serves, as `current_call()` found it."""

    caller: str
    """The domain that made this call, as the transport vouches for it. All the other fields are
    the caller's word."""
    call_id: str
    """The same as in snapshots, events, the log of a failure and the note on the caller's error."""
    chain_id: str
    """The same for every call of the chain, in every domain."""
    hops: int
    """1 for the first call of a chain."""
    remaining: float | None
    """The seconds until the chain's deadline, or None if it has none."""
    baggage: Mapping[str, str]
    """What `call_options(baggage=...)` has added further up the chain. It is no proof."""
    key: str | None = None
    """In a step, a scheduled call or a call with a key: a text that is the same at each attempt,
    to give an outside API as its idempotency key."""


def current_call() -> CallInfo:
    """The call that the running turn serves. It also works in the turn's tasks and threads.

        if current_call().caller != "accounts":
            raise PermissionError("only accounts may give refunds")

    In a hook or a tick, the caller is the actor's own domain.

    Raises:
        RuntimeError: No turn is running, as in `main` or in work from `start_soon`.
    """
    call = current_activity.get()
    if not isinstance(call, Call):
        raise RuntimeError("current_call() works only inside a handler, a hook or a tick")
    chain = call.chain
    remaining = None if chain.deadline is None else max(0.0, chain.deadline - call.home.time())
    return CallInfo(
        call.caller_domain,
        call.identify(),
        chain.name,
        call.hops,
        remaining,
        baggage.visible(chain.baggage),
        _key_of(call),
    )


def _key_of(call: Call) -> str | None:
    options = current_options.get()
    if options is not None and options.scope is not None:
        return options.scope.call_id()
    if (key := call.call_key) is None:
        return None
    # A caller's text is its own only at this actor, and may be longer than an API allows.
    whole = f"{call.address}\n{call.caller_domain}\n{key.kind}\n{text_of_key(key)}"
    return hashlib.sha256(whole.encode()).hexdigest()[:32]


async def spend(amount: float) -> None:
    """Take `amount` from the budget of the enclosing `call_options` block, or else of the chain.

        await spend(result.usage.total_tokens)

    With no budget it does nothing. If another domain opened the budget, this asks that domain, and
    a spend that is cancelled meanwhile may still be counted.

    Args:
        amount: 0 or more, in the same unit as the budget.

    Raises:
        BudgetExceeded: It does not fit this budget or one around it, and nothing was taken. Or the
            domain that keeps the budget cannot be reached.
        TypeError, ValueError: `amount` is not a number, or is out of range.
    """
    require_amount("amount", amount)
    if (budget := current_budget()) is None:
        return
    if (options := current_options.get()) is not None and options.scope is not None:
        await options.scope.spend(partial(_draw, budget, amount))
    else:
        await _draw(budget, amount)


async def _draw(budget: Budget, amount: float) -> None:
    decided: asyncio.Future[Refusal | None] = asyncio.get_running_loop().create_future()
    plain = int(amount) if isinstance(amount, int) else float(amount)  # numpy's are subclasses
    budget.draw(plain, lambda refusal: None if decided.done() else decided.set_result(refusal))
    if (refusal := await decided) is not None:
        raise BudgetExceeded(refusal.reason, limit=refusal.limit, remaining=refusal.remaining)


def current_budget(*, of_chain: bool = True) -> Budget | None:
    options, activity = current_options.get(), current_activity.get()
    if options is not None and options.budget is not None:
        return options.budget
    chain = activity.chain if activity is not None and of_chain else None
    return None if chain is None else chain.budget


def require_amount(name: str, amount: float) -> None:
    if isinstance(amount, int) and abs(amount) > MAX_AMOUNT:
        raise ValueError(f"{name} must be from 0 to {MAX_AMOUNT:.0e}")
    require_positive(name, amount, or_zero=True)
    if amount > MAX_AMOUNT:
        raise ValueError(f"{name} must be from 0 to {MAX_AMOUNT:.0e}, not {amount!r}")
