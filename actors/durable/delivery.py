"""A scheduled call's arguments and baggage, from the turn that makes it to the router.

The arguments are encoded once, when they are scheduled, and only their receiver decodes them. So
sending needs none of the sender's classes, and no active sender. This owns no state.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from msgspec import msgpack

from unknot.actors.border import values
from unknot.actors.border.budgets import Budgets
from unknot.actors.border.refs import DomainRefs
from unknot.actors.domain.router import Router
from unknot.actors.durable.scheduled import Origin, Payload, payload_of
from unknot.actors.kernel.baggage import Baggage, checked, set_carried, with_carried
from unknot.actors.kernel.call import Call
from unknot.actors.kernel.chain import Chain, changed_options, current_options
from unknot.actors.kernel.handlers import Handler
from unknot.actors.kernel.wait import Home
from unknot.actors.refs import send_and_wait, untyped_handler
from unknot.core.address import parse
from unknot.core.errors import InvalidCall
from unknot.core.keys import CallKey
from unknot.policies.budget import BudgetAccount
from unknot.storage.rows import RUNS, ScheduledCall
from unknot.transport.link import MAX_MESSAGE_BYTES

_untyped = lru_cache(maxsize=1024)(untyped_handler)


class Delivery:
    def __init__(
        self,
        home: Home,
        router: Router,
        refs: DomainRefs,
        decoders: values.Decoders,
        budgets: Budgets,
    ) -> None:
        self._budgets = budgets
        self._home = home
        self._router = router
        self._decoders = decoders
        self._refs = refs

    def payload_for(
        self,
        turn: Call,
        address: str,
        handler: Handler,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> bytes:
        """Raises `InvalidCall` now for what the receiver would refuse later."""
        options, baggage = current_options.get(), turn.chain.baggage
        if options is not None and options.baggage:
            baggage = checked({**baggage, **options.baggage})
        return self._payload(
            address, handler, args, kwargs, with_carried(baggage, self._home.carry)
        )

    def payload_of_call(self, call: Call, handler: Handler, origin: Origin) -> bytes:
        """For a call that has arrived, and is to be stored."""
        return self._payload(
            call.address, handler, call.args, call.kwargs, call.chain.baggage, origin
        )

    def origin_of(self, call: Call, chain: Chain, now: float) -> Origin:
        """`now` is by the domain's clock."""
        lead = now - self._home.time()
        deadline = None if chain.deadline is None else chain.deadline + lead
        budget = None if chain.budget is None else self._budgets.export(chain.budget)
        terms = (deadline, chain.priority, chain.max_hops, chain.trace, budget)
        return Origin(call.caller, call.hops, (chain.origin, chain.id), chain.born + lead, *terms)

    def chain_of(self, call: ScheduledCall, now: float) -> Chain:
        payload, lead = payload_of(call), now - self._home.time()
        origin = payload.origin
        assert origin is not None
        return Chain(
            id=origin.chain[1],
            origin=origin.chain[0],
            born=origin.began - lead,
            priority=origin.priority,
            deadline=None if origin.deadline is None else origin.deadline - lead,
            max_hops=origin.max_hops,
            trace=origin.trace,
            baggage=payload.baggage,
            budget=origin.outer_budget and self._budgets.resolve(*origin.outer_budget),
        )

    def arguments_of(
        self, call: ScheduledCall, handler: Handler
    ) -> tuple[list[Any], dict[str, Any]]:
        """Raises `InvalidCall` if they do not fit."""
        payload, address = payload_of(call), call.sender if call.target == RUNS else call.target
        return self._decoders.arguments(self._refs, handler, address, payload.args, payload.kwargs)

    def share(self, budget: BudgetAccount) -> None:
        """Make a run's budget known by its name again, for the calls that it had made."""
        self._budgets.export(budget)

    def _payload(
        self,
        address: str,
        handler: Handler,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        baggage: Baggage,
        origin: Origin | None = None,
    ) -> bytes:
        try:
            encoded = [values.encode(value) for value in args]
            named = {name: values.encode(value) for name, value in kwargs.items()}
            payload = msgpack.encode(Payload(1, encoded, named, dict(baggage), origin))
            if len(payload) > MAX_MESSAGE_BYTES:
                raise ValueError(values.too_large(len(payload)))
        except ValueError as error:
            what = "scheduled" if origin is None else "stored"
            problem = f"the call to {address}.{handler.name} was not {what}: {error}"
            raise InvalidCall(problem) from None
        self._decoders.arguments(self._refs, handler, address, encoded, named)
        return payload

    async def send(self, call: ScheduledCall) -> None:
        """Run it in a task of its own. It returns when the receiver's turn has."""
        home, router, payload = self._home, self._router, payload_of(call)
        stays_here = call.target == call.sender
        if stays_here or parse(call.target).domain == router.own_domain:
            mailbox = router.resolve_inbound(call.target, "ask", home.new_chain())
            handler = router.handler_for(mailbox, "ask", call.method)
            args, kwargs = self.arguments_of(call, handler)
        else:
            handler = _untyped(call.method)
            args = [values.Encoded(data) for data in payload.args]
            kwargs = {at: values.Encoded(data) for at, data in payload.kwargs.items()}
        set_carried(payload.baggage, home.carry)  # or this task's own values would replace them
        reply = home.loop.create_future()
        key = CallKey("call", call.id, tick=call.due, has_failed=bool(call.error))
        with changed_options(call_key=key, baggage=payload.baggage, stays_here=stays_here):
            wait = router.send(call.target, handler, "ask", tuple(args), kwargs, reply)
        if payload.origin is not None and isinstance(wait, Call):
            wait.caller = payload.origin.caller  # it is a tell that was kept for later
        try:
            await reply
        finally:
            wait.leave()

    async def wake(self, call: ScheduledCall) -> None:
        """Have the actor of a run's call activated, which resumes the run."""
        with changed_options(stays_here=True):
            await send_and_wait(self._router, call.sender, _untyped("__run_wake__"), (call.id,))

    async def cancel_paused(self, call: ScheduledCall) -> bool:
        """Have the actor of a run's call cancel it, on any node. False if it is not paused."""
        handler = _untyped("__run_drop__")
        return await send_and_wait(self._router, call.sender, handler, (call.id,)) is True
