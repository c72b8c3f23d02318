"""A scheduled call's arguments and baggage, from the turn that makes it to the router.

The arguments are encoded once, when they are scheduled, and only their receiver decodes them. So
sending needs none of the sender's classes, and no active sender. This owns no state.
"""

from functools import lru_cache
from typing import Any

from msgspec import msgpack

from unknot.actors.border import values
from unknot.actors.border.refs import DomainRefs
from unknot.actors.domain.router import Router
from unknot.actors.durable.scheduled import Payload, payload_of
from unknot.actors.kernel.baggage import checked, set_carried, with_carried
from unknot.actors.kernel.call import Call
from unknot.actors.kernel.chain import changed_options, current_options
from unknot.actors.kernel.handlers import Handler
from unknot.actors.kernel.wait import Home
from unknot.actors.refs import untyped_handler
from unknot.core.errors import InvalidCall
from unknot.core.keys import CallKey
from unknot.storage.rows import ScheduledCall
from unknot.transport.link import MAX_MESSAGE_BYTES

_untyped = lru_cache(maxsize=1024)(untyped_handler)


class Delivery:
    def __init__(
        self, home: Home, router: Router, refs: DomainRefs, decoders: values.Decoders
    ) -> None:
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
        baggage = with_carried(baggage, self._home.carry)
        try:
            encoded = [values.encode(value) for value in args]
            named = {name: values.encode(value) for name, value in kwargs.items()}
            payload = msgpack.encode(Payload(1, encoded, named, dict(baggage)))
            if len(payload) > MAX_MESSAGE_BYTES:
                raise ValueError(values.too_large(len(payload)))
        except ValueError as error:
            problem = f"the call to {address}.{handler.name} was not scheduled: {error}"
            raise InvalidCall(problem) from None
        self._decoders.arguments(self._refs, handler, address, encoded, named)
        return payload

    async def send(self, call: ScheduledCall) -> None:
        """Run it in a task of its own. It returns when the receiver's turn has."""
        home, router, payload = self._home, self._router, payload_of(call)
        if router.placement.node_of(call.target) == router.placement.node:
            mailbox = router.resolve_inbound(call.target, "ask", home.new_chain())
            handler = router.handler_for(mailbox, "ask", call.method)
            args, kwargs = self._decoders.arguments(
                self._refs, handler, call.target, payload.args, payload.kwargs
            )
        else:
            handler = _untyped(call.method)
            args = [values.Encoded(data, self._refs) for data in payload.args]
            kwargs = {at: values.Encoded(data, self._refs) for at, data in payload.kwargs.items()}
        set_carried(payload.baggage, home.carry)  # or this task's own values would replace them
        reply = home.loop.create_future()
        key = CallKey("call", call.id, tick=call.due, has_failed=bool(call.error))
        with changed_options(call_key=key, baggage=payload.baggage):
            wait = router.send(call.target, handler, "ask", tuple(args), kwargs, reply)
        try:
            await reply
        finally:
            wait.leave()
