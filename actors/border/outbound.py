"""Calls from this domain to others, from the request until what answers it."""

from typing import TYPE_CHECKING, Any

from unknot.actors.border import failures, values
from unknot.actors.call import DONE, RUNNING, Reply, Turn, Wait, deadline_error
from unknot.actors.chain import NO_HOP_LIMIT, Chain, Options
from unknot.actors.handlers import Handler
from unknot.actors.streams import Inlet
from unknot.transport import workload
from unknot.transport.errors import DomainUnreachable, InvalidCall
from unknot.transport.link import MAX_MESSAGE_BYTES
from unknot.transport.workload import STREAM_WINDOW, CallKind, Cancel, Credit, Request

if TYPE_CHECKING:
    from unknot.actors.core import Core

_MAX_ARGUMENTS = 1024
_VALUED = ("ask", "admission")


class RemoteCall(Wait):
    domain: "Core"
    peer: str
    address: str
    handler: Handler
    kind: CallKind
    state: int = RUNNING

    @property
    def method(self) -> str:
        return self.handler.name

    @property
    def label(self) -> str:
        return f"{self.address}.{self.handler.name}"

    @property
    def started(self) -> bool | None:
        return True if isinstance(self.reply, Inlet) and self.reply.received else None

    def cancel(self) -> None:
        if self.reply is not None:
            self.reply.cancel()
        if self.state != DONE:
            self.close()
            self.domain.send_quietly(self.peer, Cancel(self.key))

    def expire(self) -> None:
        self.fail(deadline_error(self.label, self.started))

    def answer_with(self, error: BaseException) -> None:
        """The callee has finished with the call, so it needs no cancel."""
        self.close()
        self.deliver(error)

    def refuse_reply(self, why: str) -> None:
        declared = f"{self.handler.cls.__name__}.{self.method}{self.handler.signature}"
        problem = f"the reply of {self.label} was refused: {why}. The ref says {declared}"
        self.fail(InvalidCall(problem, started=True))

    def credit(self, taken: int) -> None:
        self.domain.send_quietly(self.peer, Credit(self.key, taken))

    def close(self) -> None:
        self.state = DONE
        del self.domain.outbound.calls[self.key]
        if self.expiry is not None:
            self.domain.deadlines.forget(self)


class Outbound:
    def __init__(self, domain: "Core") -> None:
        self._domain = domain
        self.calls: dict[str, RemoteCall] = {}

    def send(
        self,
        address: str,
        handler: Handler,
        kind: CallKind,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        reply: Reply | None,
        turn: Turn | None,
        chain: Chain,
        hops: int,
        trail: tuple[str, ...],
        options: Options | None,
    ) -> RemoteCall:
        domain = self._domain
        peer = address.partition("/")[0]
        if peer == domain.name or domain.halted:
            raise domain.no_such_actor(address)
        named: dict[str, bytes]
        try:
            if len(args) == 1 and not kwargs:  # one value needs no sum of sizes
                encoded, named = [values.encode(args[0])], {}
            else:
                encoded, named = _encode_arguments(args, kwargs)
        except ValueError as error:
            raise InvalidCall(
                f"the call to {address}.{handler.name} was not sent: {error}"
            ) from None
        key = domain.new_call_id()
        now = domain.time()
        request = Request(
            key,
            kind,
            address,
            handler.name,
            encoded,
            named,
            turn is not None,
            chain.id,
            chain.origin,
            min(now - chain.born, 1e12) if now > chain.born else 0.0,
            chain.priority,
            None if chain.deadline is None else min(max(0.0, chain.deadline - now), 1e12),
            None if chain.max_hops == NO_HOP_LIMIT else chain.max_hops,
            hops,
            trail,
            None if options is None else options.terms,
            chain.trace,
        )
        domain.port.send_call(peer, request)
        if reply is None:
            reply = domain.create_future()
        call = RemoteCall(reply, turn, None, domain, peer, address, handler, kind)
        call.key, self.calls[key] = key, call
        return call

    def take_reply(self, sender: str, message: workload.Reply) -> None:
        call = self._answered(sender, message.id)
        if call is None or (reply := call.reply) is None or reply.done():
            return
        result = None
        if call.kind in _VALUED:
            try:
                result = self._domain.decoders.decode(call.handler, "return", message.value)
            except ValueError as error:
                call.refuse_reply(str(error))
                return
        call.close()
        reply.set_result(result)

    def receive(self, sender: str, message: workload.Failure | workload.Item) -> None:
        call = self._answered(sender, message.id)
        if call is None or (reply := call.reply) is None:
            return
        if isinstance(message, workload.Failure):
            call.answer_with(failures.revive(message.error, call.label))
        elif not isinstance(reply, Inlet) or reply.received - reply.acknowledged >= STREAM_WINDOW:
            call.refuse_reply("it sent an item that was not asked for")
        elif not reply.done():
            try:
                reply.push(self._domain.decoders.decode(call.handler, "return", message.value))
            except ValueError as error:
                call.refuse_reply(str(error))

    def has_calls_to(self, peer: str) -> bool:
        return any(call.peer == peer for call in self.calls.values())

    def peer_lost(self, peer: str, reason: str, *, reached: bool) -> None:
        for call in [call for call in self.calls.values() if call.peer == peer]:
            started = call.started if reached else False
            fate = "never started:" if started is False else "may have run. If that is safe,"
            call.answer_with(
                DomainUnreachable(
                    f"domain {peer} is unreachable: {reason}. {call.label} {fate} "
                    "send it again when the domain is back",
                    started=started,
                )
            )

    def _answered(self, sender: str, call_id: str) -> RemoteCall | None:
        """None also if the call was cancelled here, or has been failed by a release."""
        call = self.calls.get(call_id)
        if call is None or call.peer == sender:
            return call
        self._domain.on_refused(sender, f"it answered a call that was made to {call.peer}")
        return None


def _encode_arguments(
    args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[list[bytes], dict[str, bytes]]:
    encoded = list(map(values.encode, args))
    size = sum(map(len, encoded))
    named = {}
    for name, value in kwargs.items():
        named[name] = values.encode(value)
        size += len(named[name]) + len(name.encode())
    if size > MAX_MESSAGE_BYTES:
        raise ValueError(values.too_large(size))
    if len(args) + len(kwargs) > _MAX_ARGUMENTS:
        raise ValueError(f"it has over {_MAX_ARGUMENTS} arguments: pass a list")
    return encoded, named
