"""The one path by which a call is sent, and by which it reaches a mailbox.

`send` gives a call its chain, and hands it to `deliver` or to the border. A call from another
domain joins the same path at `deliver`. The router owns no state.
"""

from asyncio import current_task
from functools import partial
from typing import Any

from msgspec.structs import replace

from unknot.actors.admission.actor import AdmissionActor
from unknot.actors.admission.questions import QUESTIONS
from unknot.actors.border.access import check_actor
from unknot.actors.border.outbound import Outbound
from unknot.actors.border.receipts import attach_key
from unknot.actors.domain.closing import Closing
from unknot.actors.domain.directory import Directory
from unknot.actors.domain.hosting import Hosting
from unknot.actors.domain.spawner import Spawner
from unknot.actors.kernel.background import Work
from unknot.actors.kernel.baggage import with_carried
from unknot.actors.kernel.call import Call
from unknot.actors.kernel.chain import (
    TRAIL_LENGTH,
    Chain,
    Options,
    changed_options,
    check_hops,
    current_options,
    extend_trail,
)
from unknot.actors.kernel.handlers import Handler
from unknot.actors.kernel.mailbox import Mailbox
from unknot.actors.kernel.placement import MOVING, SERVING, SETUP, Placement
from unknot.actors.kernel.recorder import new_mark
from unknot.actors.kernel.reentry import record_pass, with_passes
from unknot.actors.kernel.scheduler import Scheduler
from unknot.actors.kernel.tracer import Tracing
from unknot.actors.kernel.wait import (
    Activity,
    Home,
    Reply,
    Sender,
    Task,
    Wait,
    current_activity,
    deadline_error,
)
from unknot.actors.outside.call_backs import CallBacks
from unknot.actors.refs import untyped_handler
from unknot.actors.waits.joins import is_plainly_awaited
from unknot.actors.waits.shields import is_shielded, remember_if_shielded
from unknot.actors.waits.streams import StreamCall
from unknot.actors.waits.verdicts import self_call_error
from unknot.core.address import parse
from unknot.core.errors import ActorStopped, InvalidCall
from unknot.core.spans import Mark
from unknot.transport.workload import CallKind

STOP = untyped_handler("stop")

_FOR_A_TURN = frozenset({"ask", "tell", "stream"})


class Router:
    def __init__(
        self,
        home: Home,
        placement: Placement,
        directory: Directory,
        spawner: Spawner,
        hosting: Hosting,
        admission: AdmissionActor,
        outbound: Outbound,
        call_backs: CallBacks,
        closing: Closing,
        tracing: Tracing,
        scheduler: Scheduler,
    ) -> None:
        self.home = home
        self.placement = placement
        self.own_domain = home.name if home.node == home.name else None
        """The domain whose actors it calls by reference. A spread domain's are as if remote."""
        self._directory = directory
        self._find = directory.find
        self._spawner = spawner
        self._hosting = hosting
        self._admission = admission
        self._outbound = outbound
        self._call_backs = call_backs
        self._closing = closing
        self._tracing = tracing
        self._scheduler = scheduler

    def send(
        self,
        address: str,
        handler: Handler,
        kind: CallKind,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        reply: Reply | None,
    ) -> Wait:
        """Send a call, or raise why it cannot start. A tell gets a `reply` only if it must wait."""
        home, owner, options = self.home, current_activity.get(), current_options.get()
        if owner is not None and owner.home is not home and (own := _beside(owner, home)):
            return own.send(address, handler, kind, args, kwargs, reply)
        if options is not None and options.incoming is not None and not options.new_chain:
            outgoing = (address, handler, kind, args, kwargs)  # it comes back here with its chain
            return self._call_backs.send(self, outgoing, reply, options.incoming)
        if (
            options is not None
            and options.scope
            and not (options.call_key and options.is_persistent)
        ):
            key = options.scope.key_for(address, handler.name)
            with changed_options(call_key=options.call_key or key, is_persistent=True):
                return self.send(address, handler, kind, args, kwargs, reply)
        if self._tracing.tracer is not None and not _is_traced(options):
            traced = partial(self._send_traced, (address, handler, kind, args, kwargs, reply))
            return self._tracing.send(address, handler.name, kind, reply, traced)

        if owner is None or owner.home is not home:
            if self._closing.begun:
                self._closing.check_open(f"{address}.{handler.name}", None)
            chain, hops = home.new_chain(), 1
        elif owner.chain is None or (options is not None and options.new_chain):
            chain, hops = home.new_chain(), 1
        else:
            chain, hops = owner.chain, owner.hops + 1
            if chain.passes or owner.issued is not None:
                chain = with_passes(owner, chain)
        if options is not None or home.carry:
            chain = self._apply_terms(chain, owner, options)
        if chain.deadline is not None and chain.deadline <= home.time():
            raise deadline_error(f"{address}.{handler.name}", started=False)
        trail: tuple[str, ...] = ()
        if hops + TRAIL_LENGTH > chain.max_hops:
            before = owner.trail if owner is not None and hops > 1 else ()
            trail = extend_trail(before, f"{address}.{handler.name}")
            check_hops(chain, hops, trail)

        is_direct = self.own_domain or (options is not None and options.stays_here)
        mailbox = self._find(address) if is_direct else None
        call: Wait
        if mailbox is None and not (home.halted or self._is_local(address, options)):
            outgoing = (address, handler, kind, args, kwargs)
            call = self._outbound.send(outgoing, reply, owner, chain, hops, trail, options)
        else:
            mailbox = mailbox or self._resolve(address, kind)
            asked = mailbox.handlers.calls.get(handler.name) if kind == "ask" else None
            own_handler = asked or self.handler_for(mailbox, kind, handler.name)  # saves a call
            if kwargs or len(args) not in own_handler.arities:
                own_handler.check_arguments(address, args, kwargs)
            parent: Mark = 0
            sent_by = sent_at = None
            if owner is not None:
                if home.recorder.is_on:
                    if not (parent := owner.mark):
                        parent = owner.mark = new_mark()
                    sent_at = home.time()
                if hops == 1 and kind == "tell":
                    sent_by = current_task()
            # By position, since to set a field by its name adds 1% to the call.
            call = (StreamCall if kind == "stream" else Call)(
                reply, owner, home, chain, hops, handler.name, mailbox, kind, args, kwargs,
                None, "", sent_by, "", parent, sent_at,
            )  # fmt: skip
            if options is not None or trail:
                call.trail, call.terms = trail, options.terms if options else None
                if options is not None and options.call_key is not None:
                    attach_key(call, options.call_key)
                if options is not None and (options.scope or options.born is not None):
                    call.sent_at, call.parent = home.time(), options.step_key() or parent
            if owner is not None and owner in mailbox.running:
                _refuse_if_self_deadlock(mailbox, call)
            self.deliver(mailbox, call, owner is not None)
        if owner is not None:
            self._record_wait(call, owner, options)
            if chain.passes:
                record_pass(owner, chain, call)
        return call

    def start_background(self, name: str, work: Work, *, awaited: bool = False) -> Task:
        home = self.home
        return self._scheduler.start_background(home, home.name, name, work, awaited=awaited)

    def is_closing(self) -> bool:
        return self._closing.begun

    def resolve_inbound(
        self, address: str, kind: CallKind, chain: Chain, sender: str | None = None
    ) -> Mailbox:
        """`sender` is held to the actor's `allow`, before a hosted actor is activated for it."""
        mailbox = self._find(address)
        if mailbox is not None:
            allow = mailbox.allow
        else:
            allow = hosted.options.allow if (hosted := self._hosting.kind_at(address)) else None
        if allow is not None and sender is not None:
            check_actor(sender, address, allow)
        if self._closing.begun and not self._closing.lets_finish(chain):
            raise ActorStopped(f"{address} takes no more calls: its federation is shutting down")
        return mailbox or self._resolve(address, kind)

    def handler_for(self, mailbox: Mailbox, kind: CallKind, method: str) -> Handler:
        handlers = mailbox.handlers
        if kind == "ask" or kind == "tell":
            handler = handlers.calls.get(method)
        elif kind == "stream":
            handler = handlers.streams.get(method)
        elif kind == "admission":
            handlers = QUESTIONS
            handler = handlers.calls.get(method)
        else:
            handler = STOP
        if handler is None and (handler := handlers.questions.get(method)) is None:
            raise InvalidCall(handlers.explain_missing(mailbox.address, method))
        return handler

    def deliver(self, mailbox: Mailbox, call: Call, from_turn: bool) -> None:
        """Hand over a call whose handler and arguments have been checked."""
        if mailbox.desk is not None and self._is_for_desk(mailbox, call, from_turn):
            pass
        elif call.kind in _FOR_A_TURN and call.terms is None:
            if call.kind == "stream" and call.method in mailbox.handlers.readers:
                self._check_not_leaving(call)
            mailbox.post(call, from_turn)
        elif call.kind == "stop":
            self._spawner.lifecycle_of(mailbox).answer_when_stopped(call, from_turn)
        else:
            self._admission.receive(mailbox, call, from_turn)
        if call.chain.deadline is not None:
            self.home.deadlines.watch(call, call.chain.deadline)

    def _is_for_desk(self, mailbox: Mailbox, call: Call, from_turn: bool) -> bool:
        if mailbox.desk is None or call.is_run or call.kind not in _FOR_A_TURN:
            return False
        return mailbox.desk.takes(call, from_turn, self.deliver)

    def _is_local(self, address: str, options: Options | None) -> bool:
        if options is not None and options.stays_here:
            return True
        return parse(address).domain == self.own_domain

    def _check_not_leaving(self, stream: Call) -> None:
        if self.placement.partition_of(stream.address).phase not in (SETUP, SERVING, MOVING):
            raise ActorStopped(
                f"{stream.label} was not opened, since its actor is stopping or moving: read again",
                started=None,
            )

    def _resolve(self, address: str, kind: CallKind) -> Mailbox:
        """For an address of this domain at which no actor runs."""
        if (hosted := self._hosting.kind_at(address)) is None:
            raise self._directory.no_such_actor(address)
        if kind == "stop":
            raise ActorStopped(f"{address} is not active")
        return self._hosting.activate(address, hosted)

    def _apply_terms(self, chain: Chain, owner: Activity | None, options: Options | None) -> Chain:
        """The chain with the caller's options, and its carried variables."""
        home = self.home
        if options is not None:
            above = None if owner is None else owner.chain
            if options.born is not None and (above is None or not chain.is_same(above)):
                chain = replace(chain, born=options.born)
            chain = options.applied_to(chain, home.time())
        if home.carry and (baggage := with_carried(chain.baggage, home.carry)) is not chain.baggage:
            chain = replace(chain, baggage=baggage)
        return chain

    def _record_wait(self, call: Wait, owner: Activity, options: Options | None) -> None:
        if call.reply is None:  # a tell that was taken at once
            call.owner = None
            return
        call.enlist()
        if options is not None:
            call.joined = options.joined
        if owner.home is None:  # any domain may come to ask what such a task waits for
            self.home.vertices.publish(call)
        elif not isinstance(owner, Call) or call.task is not owner.runner:
            # One walk up from the first call of a `gather` finds the shield for all of them.
            is_first = len(owner.waits or ()) == 1
            if (is_shielded if is_first else remember_if_shielded)(call.task):
                call.mark_shielded()

    def _send_traced(self, call: tuple[Any, ...], trace: str, trace_state: str) -> Wait:
        with changed_options(trace=trace, trace_state=trace_state):
            return self.send(*call)


def _beside(owner: Activity, home: Home) -> Sender | None:
    """An activity calls as its own domain, whichever domain of its federation made the ref."""
    if (site := owner.site) is not None and site.router.home.federation is home.federation:
        return site.router
    return None


def _is_traced(options: Options | None) -> bool:
    return options is not None and options.trace is not None


def _refuse_if_self_deadlock(mailbox: Mailbox, call: Call) -> None:
    """A turn that holds the only slot, and waits for a call to its own actor, needs no detector."""
    turn = call.owner
    if mailbox.concurrency > 1 or mailbox.reentrant or call.kind not in ("ask", "stream"):
        return
    if call.method in mailbox.handlers.readers or (call.call_key and call.call_key.kind == "run"):
        return
    assert isinstance(turn, Call)
    mailbox.check_open()
    if is_plainly_awaited(current_task(), by=turn.runner):
        raise self_call_error(turn, call)
