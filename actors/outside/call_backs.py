"""Calls that come from outside with tokens, from when they ask for their chain until they end.

`CallBacks` owns a domain's table of them, and what it knows of the domains that tokens name. A
call-back is in the table until its caller leaves it. It joins at most one wait: that of the newest
live token.
"""

import contextvars
from collections import Counter
from collections.abc import Callable
from typing import Final, cast

from msgspec.structs import replace

from unknot.actors.border.budgets import Budgets
from unknot.actors.border.chains import read_chain
from unknot.actors.border.outbound import Outgoing
from unknot.actors.kernel.call import BLOCKED, Call
from unknot.actors.kernel.chain import DEFAULT_MAX_HOPS, Chain, Incoming, Options, current_options
from unknot.actors.kernel.wait import (
    Activity,
    Graph,
    Home,
    Reply,
    Sender,
    Wait,
    current_activity,
    deadline_error,
)
from unknot.actors.outside.waits import MAX_CALL_BACKS
from unknot.actors.waits.streams import Inlet, Source
from unknot.core.errors import CallDenied, DomainUnreachable, UnknotError
from unknot.core.recovery import Edge, Node, NodeId
from unknot.core.tables import remember
from unknot.transport.outside import MAX_TOKENS, OUTSIDE, issuer_of
from unknot.transport.workload import (
    Dismiss,
    JoinChain,
    Joined,
    Joining,
    Leave,
    NotJoined,
)

_MAX_ISSUERS_REMEMBERED: Final = 1024


class CallBack(Activity):
    """A call from outside, which is sent once the domains of its tokens have answered.

    To its caller it is the call. To the call it is the caller, as a turn on the chain would be.
    """

    home: Home
    reply: Reply
    table: "CallBacks"
    router: Sender
    outgoing: Outgoing
    incoming: Incoming
    context: contextvars.Context
    unanswered: dict[str, int] = {}  # noqa: RUF012 - msgspec makes one for each
    """The domains that it still waits for, each with the rank of its newest token."""
    joined_at: str = ""
    """The domain of the wait that it has joined, until that dismisses it."""
    token: str = ""
    party: str = ""
    call: Wait | None = None

    @property
    def address(self) -> str:
        return self.party and f"{OUTSIDE}/{self.party}"

    @property
    def label(self) -> str:
        return f"{self.outgoing[0]}.{self.method}"

    @property
    def started(self) -> bool | None:
        return self.call is not None and self.call.started

    def rank(self, token: str) -> int:
        return self.incoming.tokens.index(token) if token else MAX_TOKENS

    def is_ready(self) -> bool:
        """Whether it is unsent, and no answer can still bring a newer token than it has."""
        is_best = all(rank > self.rank(self.token) for rank in self.unanswered.values())
        return is_best and self.call is None and self.is_open()

    def expire(self) -> None:
        self.table.stop_asking(self)

    def fail(self, error: BaseException) -> None:
        super().fail(self.call.truthful(error) if isinstance(self.call, Call) else error)

    def cancel(self) -> None:
        self.reply.cancel()
        if self.call is not None and self.call.reply is not None:  # a tell that was taken has none
            self.call.leave()
        self.table.remove(self)

    def credit(self, taken: int) -> None:
        cast(Source, self.call).credit(taken)

    def locate(self, graph: Graph) -> NodeId | None:
        return None if self.call is None else self.call.locate(graph)

    def target(self, graph: Graph) -> NodeId | None:
        return None if self.call is None else self.call.target(graph)

    def describe(self, key: str, side: str, graph: Graph) -> Node | None:
        """The link from the outside party to the call."""
        if side or not self.is_open() or (call := self.locate(graph)) is None:
            return None
        next_item = f"#{self.reply.received}" if isinstance(self.reply, Inlet) else ""
        return Node(key, "group", (Edge(call[0], call[1] + next_item),))


class CallBacks:
    def __init__(
        self,
        home: Home,
        budgets: Budgets,
        send: Callable[[str, Joining], bool],
        patience: float,
        check_open: Callable[[str, Chain | None], None],
    ) -> None:
        """`send` gives False if there is no such domain. `check_open` raises during shutdown."""
        self._home = home
        self._budgets = budgets
        self._send = send
        self._patience = patience
        self._check_open = check_open
        self._open: dict[str, CallBack] = {}
        self._peers: Counter[str] = Counter()
        self._answers: dict[str, bool] = {}
        """For each domain that has been asked, whether it has ever answered."""

    def send(
        self, router: Sender, outgoing: Outgoing, reply: Reply | None, incoming: Incoming
    ) -> Wait:
        """Like the router's `send`, for a call that is made in a `called_back` block."""
        home, owner, context = self._home, current_activity.get(), contextvars.copy_context()
        if incoming.is_given_up:  # its tokens are dead by now, but a retry must not run afresh
            raise _given_up(f"{outgoing[0]}.{outgoing[1].name}", started=False)
        issuers: dict[str, list[str]] = {}
        for token in incoming.tokens:
            if (issuer := issuer_of(token)) is not None:
                issuers.setdefault(issuer, []).append(token)
        if not issuers:
            context.run(_apply, incoming, None, 0, "", home.time())
            return context.run(router.send, *outgoing, reply)
        reply = reply or home.loop.create_future()
        call_back = CallBack(
            reply, owner, home, None, 0, outgoing[1].name, self, router, outgoing, incoming, context
        )
        key = home.vertices.publish(call_back)
        self._open[key] = call_back
        for issuer, tokens in issuers.items():
            # Another app's domain never answers. It is still asked, in case it is ours after all.
            is_asked = self._send(issuer, JoinChain(key, tuple(tokens)))
            if is_asked and self._answers.get(issuer, True):
                call_back.unanswered[issuer] = call_back.rank(tokens[0])
        patience = self._patience
        if incoming.deadline is not None:
            patience = min(patience, (incoming.deadline - home.time()) / 2)
        home.deadlines.watch(call_back, home.time() + patience)
        call_back.enlist()
        self._send_if_ready(call_back)
        return call_back

    def take_answer(self, sender: str, message: Joined | NotJoined) -> None:
        self._remember(sender, has_answered=True)
        call_back = self._open.get(message.id)
        if call_back is None or not call_back.is_open():
            if isinstance(message, Joined):
                self._send(sender, Leave(message.id))
            return
        call_back.unanswered.pop(sender, None)
        if isinstance(message, Joined):
            self._consider(call_back, sender, message)
        elif message.is_full and call_back.call is None:
            call_back.fail(
                CallDenied(
                    f"the chain that {call_back.label} would join has {MAX_CALL_BACKS:,} "
                    "call-backs open, which is the limit: let some finish first"
                )
            )
        self._send_if_ready(call_back)

    def dismiss(self, sender: str, message: Dismiss) -> None:
        call_back = self._open.get(message.id)
        if call_back is None or call_back.joined_at != sender:
            return
        self._part(call_back)
        label, started = call_back.label, call_back.started
        call_back.incoming.is_given_up |= message.ending != "returned"
        if message.ending == "expired":
            call_back.fail(deadline_error(label, started))
        elif message.ending == "failed":
            call_back.fail(_given_up(label, started))

    def stop_asking(self, call_back: CallBack) -> None:
        for issuer in call_back.unanswered:
            self._remember(issuer, has_answered=False)
        call_back.unanswered.clear()
        self._send_if_ready(call_back)

    def remove(self, call_back: CallBack) -> None:
        if self._open.pop(call_back.key, None) is not None:
            self._home.deadlines.forget(call_back)
            self._leave(call_back)

    def has_joined(self, peer: str) -> bool:
        return peer in self._peers

    def peer_lost(self, peer: str) -> None:
        for call_back in list(self._open.values()):
            if call_back.joined_at == peer:
                self._part(call_back)
                call_back.incoming.is_given_up = True
                cause = f"{call_back.label} was cancelled: domain {peer}, whose chain it had joined"
                call_back.fail(DomainUnreachable(f"{cause}, is lost", started=call_back.started))
            elif call_back.unanswered.pop(peer, None) is not None:
                self._send_if_ready(call_back)

    def _consider(self, call_back: CallBack, sender: str, offer: Joined) -> None:
        is_ours = offer.token in call_back.incoming.tokens and issuer_of(offer.token) == sender
        if not is_ours or call_back.rank(offer.token) > call_back.rank(call_back.token):
            self._send(sender, Leave(offer.id))
            return
        self._leave(call_back)
        call_back.joined_at, call_back.token, call_back.party = sender, offer.token, offer.party
        self._peers[sender] += 1
        if call_back.call is not None:
            # The call has gone on a new chain, but a knot through it can still be broken, and it
            # can still be cancelled with the wait.
            return
        call_back.hops, call_back.trail = offer.hops, offer.trail
        try:
            call_back.chain = read_chain(offer.chain, self._home, self._budgets, self._home.time())
        except UnknotError as error:
            call_back.fail(error)

    def _send_if_ready(self, call_back: CallBack) -> None:
        if not call_back.is_ready():
            return
        self._home.deadlines.forget(call_back)
        call_back.unanswered.clear()
        try:
            self._check_open(call_back.label, call_back.chain)
            call = call_back.call = call_back.context.run(self._send_call, call_back)
        except UnknotError as error:
            call_back.fail(error)
            return
        if isinstance(call, Call) and call.kind == "tell" and call.state is not BLOCKED:
            call.acknowledge()
            call.delist()

    def _send_call(self, call_back: CallBack) -> Wait:
        now = self._home.time()
        _apply(call_back.incoming, call_back.chain, call_back.hops, call_back.token, now)
        current_activity.set(call_back)
        return call_back.router.send(*call_back.outgoing, call_back.reply)

    def _leave(self, call_back: CallBack) -> None:
        if call_back.joined_at:
            self._send(call_back.joined_at, Leave(call_back.key))
            self._part(call_back)

    def _part(self, call_back: CallBack) -> None:
        self._peers -= Counter([call_back.joined_at])
        call_back.joined_at = ""

    def _remember(self, issuer: str, *, has_answered: bool) -> None:
        has_ever = has_answered or self._answers.get(issuer, False)
        remember(self._answers, issuer, has_ever, _MAX_ISSUERS_REMEMBERED)


def _given_up(label: str, started: bool | None) -> CallDenied:
    cause = f"{label} was cancelled, since the chain that it joined has been given up"
    return CallDenied(cause, started=started)


def _apply(incoming: Incoming, chain: Chain | None, hops: int, used: str, now: float) -> None:
    """Turn what came from outside into the options of one call, on `chain` or else on a new one."""
    options = current_options.get() or Options()
    timeout, max_hops = options.timeout, options.max_hops
    if incoming.deadline is not None:
        left = incoming.deadline - now
        timeout = left if timeout is None else min(timeout, left)
    if incoming.hops is not None:
        own = max_hops or (DEFAULT_MAX_HOPS if chain is None else chain.max_hops)
        max_hops = min(own, hops + incoming.hops)
    tokens = dict.fromkeys([*incoming.tokens, *(() if chain is None else chain.tokens)])
    tokens.pop(used, None)
    current_options.set(
        replace(
            options,
            incoming=None,
            new_chain=chain is None,
            timeout=timeout,
            max_hops=max_hops,
            budget=(chain and chain.budget) or options.budget,
            tokens=tuple(tokens)[:MAX_TOKENS],
        )
    )
