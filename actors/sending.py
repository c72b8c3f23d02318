"""The one path by which every call is made."""

from asyncio import current_task
from functools import partial
from typing import TYPE_CHECKING, Any

from unknot.actors.call import AT_DOOR, Call, Reply, Turn, chain_of, current_turn, deadline_error
from unknot.actors.chain import (
    TRAIL_LENGTH,
    Chain,
    Options,
    changed_options,
    check_hops,
    current_options,
)
from unknot.actors.handlers import Handler
from unknot.actors.notes import Asked
from unknot.transport.errors import ActorStopped
from unknot.transport.workload import CallKind

if TYPE_CHECKING:
    from unknot.actors.border.outbound import RemoteCall
    from unknot.actors.core import Core
    from unknot.actors.ref import Ref


def send(
    ref: "Ref",
    handler: Handler,
    kind: CallKind,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    reply: Reply | None,
) -> "Call | RemoteCall":
    """Send a call, or raise why it cannot start. A tell gets a `reply` only if it has to wait."""
    domain = ref._home
    turn = current_turn.get()
    options = current_options.get()
    trail: tuple[str, ...] = ()
    cell = domain.cells.get(ref.address)
    # The first two cases are the third with nothing to check, which saves a tenth of a call.
    if turn is None and options is None and domain.hub.plain:
        chain, hops = Chain(next(domain.ids), domain.name, domain.time()), 1
        # In the middle of a busy mailbox, an ask that needs no check is left as a note.
        if (
            cell is not None
            and cell.queue
            and kind == "ask"
            and cell.ordinary
            and cell.queued < cell.plan.mailbox
            and handler.table is cell.handlers.calls
            and not kwargs
            and len(args) in handler.arities
        ):
            cell.queue.append(note := Asked(cell, handler.name, args, chain, reply))  # type: ignore[arg-type]
            cell.queued += 1
            return note  # type: ignore[return-value]  # it has all that a ref's stub uses
    elif (
        turn is not None
        and options is None
        and turn.domain is domain
        and domain.hub.plain
        and (inherited := turn.chain) is not None
        and inherited.deadline is None
        and turn.hops + TRAIL_LENGTH < inherited.max_hops
    ):
        chain, hops = inherited, turn.hops + 1
    elif (tracer := domain.hub.tracer) is not None and (options is None or options.trace is None):
        traced = partial(_send_traced, (ref, handler, kind, args, kwargs, reply))
        return tracer.send(ref.address, handler, kind, reply, traced)
    else:
        domain, chain, hops, trail = _lineage(
            domain, turn, options, f"{ref.address}.{handler.name}"
        )
        cell = domain.cells.get(ref.address)

    call: Call | RemoteCall
    if cell is None:
        call = domain.outbound.send(
            ref.address, handler, kind, args, kwargs, reply, turn, chain, hops, trail, options
        )
    else:
        call = Call(reply, turn, None, domain, chain, hops, cell, kind, handler.name, args, kwargs)
        if options is not None or trail:
            call.trail, call.terms = trail, options.terms if options else None
            cell.accept(call, turn is not None)
        elif handler.table is cell.handlers.calls and not kwargs and len(args) in handler.arities:
            cell.post(call, turn is not None)  # `accept` has passed a call just like this one
        else:
            cell.accept(call, turn is not None)
        if reply is None and call.state == AT_DOOR:
            call.reply = domain.create_future()

    if chain.deadline is not None:
        domain.deadlines.watch(call, chain.deadline)
    if turn is not None:
        if call.reply is None:
            call.owner = None
        else:  # `enlist`, inlined: it is on the path of every nested call
            call.task = current_task(domain.loop)
            if turn.waits is None:
                turn.waits = {}
            turn.waits[call] = None
            if options is not None:
                call.joined = options.joined
    return call


def _send_traced(call: tuple[Any, ...], trace: str) -> "Call | RemoteCall":
    with changed_options(trace=trace):
        return send(*call)


def _lineage(
    domain: "Core", turn: Turn | None, options: Options | None, label: str
) -> tuple["Core", Chain, int, tuple[str, ...]]:
    """The domain that a call is made as, its chain, its hop count and its trail."""
    chain = None
    if turn is not None and (home := turn.domain) is not None and home.hub is domain.hub:
        domain = home
        if options is None or not options.new_chain:
            chain, hops = chain_of(turn), turn.hops + 1
    elif domain.hub.closing:
        raise ActorStopped(f"{label} takes no more calls: its federation has shut down")
    if chain is None:
        chain, hops = domain.new_chain(), 1
    if options is not None:
        chain = options.applied_to(chain, domain.time())
    if chain.deadline is not None and chain.deadline <= domain.time():
        raise deadline_error(label, started=False)
    if hops + TRAIL_LENGTH <= chain.max_hops:
        return domain, chain, hops, ()
    trail = (*turn.trail[1 - TRAIL_LENGTH :], label) if turn is not None and hops > 1 else (label,)
    check_hops(chain, hops, trail)
    return domain, chain, hops, trail
