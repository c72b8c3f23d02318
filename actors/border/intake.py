"""When other domains' calls are let in: not during `setup`, and not while the domain hands over.

It owns that phase. `Inbound` keeps the calls that are held meanwhile, in their order of arrival.

Holding a call can close a circle: the work that must end first waits, through other domains, for
a call that is held. So that work sends `Needed` along its waits, and every domain passes it on
through its wait graph. A domain that is leaving runs a held call that it reaches. A domain in
`setup` may not, and fails the call as the victim of a deadlock.
"""

import asyncio
import contextvars
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Final, Literal, Protocol

from unknot.actors.border.inbound import Inbound, RemoteReply
from unknot.actors.border.outbound import Outbound
from unknot.actors.border.peers import Peers
from unknot.actors.kernel.call import BLOCKED, QUEUED, Call
from unknot.actors.kernel.chain import Chain
from unknot.actors.kernel.wait import Home, Wait
from unknot.actors.waits.view import View
from unknot.core.errors import ActorStopped, DeadlockError, DomainUnreachable
from unknot.core.recovery import NodeId
from unknot.transport.standby import HandoverLink
from unknot.transport.workload import MAX_NEEDED_KEYS, Needed

Phase = Literal["open", "setup", "leaving"]

_LOOK_SECONDS: Final[dict[Phase, float]] = {"leaving": 0.02, "setup": 1.0}
_MAX_SEARCHES: Final = 64


class Outside(Protocol):
    """A domain's waits on outside parties, and its call-backs that have joined such waits."""

    def chains(self) -> Iterable[Chain]: ...

    def awaited(self) -> Iterable[tuple[NodeId, Wait]]: ...

    def is_awaited_by(self, peer: str, key: str) -> bool: ...


class Intake:
    def __init__(
        self,
        home: Home,
        peers: Peers,
        inbound: Inbound,
        outbound: Outbound,
        outside: Outside,
        view: View,
    ) -> None:
        self.must_hold: Callable[[str], bool] | None = None
        """None while it is open. Otherwise it says whether a sender's new call must be held."""
        self._view = view
        self._home = home
        self._peers = peers
        self._inbound = inbound
        self._outbound = outbound
        self._outside = outside
        self._phase: Phase = "open"
        self._exempt: Container[str] = ()
        self._leaving_with: Sequence[Intake] = ()
        self._look: asyncio.TimerHandle | None = None
        self._open_at_last_look: set[NodeId] = set()
        self._own_search = ""
        self._visited: OrderedDict[str, set[str]] = OrderedDict()
        self._opened = asyncio.Event()
        self._opened.set()

    def hold_for_setup(self, exempt: Container[str]) -> None:
        self._opened.clear()
        self._enter("setup", exempt)

    def open(self) -> None:
        if self._phase == "setup":
            self._enter("open")
            self._opened.set()
            for reply in self._held():
                self._inbound.let_in(reply)

    async def until_open(self) -> None:
        await self._opened.wait()

    def is_holding(self) -> bool:
        return self._phase != "open"

    def has_standby(self) -> bool:
        link = self._peers.port.link
        return isinstance(link, HandoverLink) and link.has_standby()

    def hold_for_successor(self, leaving_with: Sequence["Intake"]) -> None:
        """Hold new calls, and those that are queued. `leaving_with` has this domain's own too."""
        if self._phase != "open":  # it never served, so it has nothing to finish
            return
        self._leaving_with = leaving_with
        self._enter("leaving")
        self._inbound.hold_again(self._can_be_handed_back())
        self._look_later()

    def chains_away(self) -> set[tuple[str, int]]:
        """The chains that this domain waits for, in other domains or outside the federation."""
        requests = (call.request for call in self._outbound.calls.values())
        outside = {(chain.origin, chain.id) for chain in self._outside.chains()}
        return outside | {(request.chain.origin, request.chain.id) for request in requests}

    def leave(self, *, to_standby: bool) -> None:
        """Answer all that is open, and tell the peers that whatever else they sent never ran."""
        self._enter("open")
        for reply in list(self._inbound.replies()):
            label = f"{reply.request.address}.{reply.request.method}"
            if not reply.held:
                lost = f"{label} may have run: its domain shut down before it was answered"
                reply.set_exception(DomainUnreachable(lost, started=None))
            elif to_standby:  # its caller sends it there when the link has left
                reply.cancel()
            else:
                reply.set_exception(
                    ActorStopped(f"{label} never ran: its domain shut down. Send it again")
                )
        if isinstance(link := self._peers.port.link, HandoverLink):
            link.leave(to_standby=to_standby)

    def abandon(self, reason: str) -> None:
        if isinstance(link := self._peers.port.link, HandoverLink):
            link.abandon(reason)

    def receive(self, sender: str, needed: Needed) -> None:
        visited = self._visited.setdefault(needed.search, set())
        if len(self._visited) > _MAX_SEARCHES:
            self._visited.popitem(last=False)
        stack = [key for key in needed.keys if self._is_shared_with(sender, key)]
        reached, onward = set(), []
        while stack:
            if (key := stack.pop()) in visited:
                continue
            if reply := self._inbound.held(key) or self._inbound.held(key.rpartition("#")[0]):
                visited.add(key)
                reached.add(reply)
            elif (node := self._view.node(key)) is not None:
                visited.add(key)
                stack += [edge.key for edge in node.edges if edge.domain == self._home.name]
                onward += [(e.domain, e.key) for e in node.edges if e.domain != self._home.name]
        if self._phase == "leaving":
            self._let_in(reached)
        elif needed.search == self._own_search:
            for reply in reached:
                reply.set_exception(self._setup_deadlock(reply))
        elif reached:  # they wait for this domain's `setup`, and so for all that it waits for
            onward += [place for place, wait in self._awaited() if _may_delay_setup(wait)]
        self._send(needed.search, onward)

    def _enter(self, phase: Phase, exempt: Container[str] = ()) -> None:
        self._phase, self._exempt = phase, exempt
        self.must_hold = None if phase == "open" else self._must_hold
        if self._look is not None:
            self._look.cancel()
            self._look = None

    def _must_hold(self, sender: str) -> bool:
        self._look_later()
        return sender not in self._exempt

    def _held(self) -> list[RemoteReply]:
        return [reply for reply in self._inbound.replies() if reply.held]

    def _can_be_handed_back(self) -> list[RemoteReply]:
        """The queued calls, less those that were promised or must start before one that stays.

        A tell that was taken stays, since its sender has forgotten it.
        """
        queued = {
            reply.call: reply
            for reply in self._inbound.replies()
            if reply.call is not None and reply.call.state in (QUEUED, BLOCKED)
        }
        for mailbox in dict.fromkeys(call.mailbox for call in queued):
            stay: set[str] = set()
            for call in reversed(list(mailbox.waiting())):
                if call.caller in stay or call not in queued or call.terms is not None:
                    stay.add(call.caller)
                    queued.pop(call, None)
        return list(queued.values())

    def _let_in(self, needed: set[RemoteReply]) -> None:
        """Each sender's earlier calls to the same actor go too, so that none is overtaken."""
        queues, chosen = set(), []
        for reply in reversed(self._held()) if needed else ():
            if reply in needed:
                queues.add((reply.peer, reply.request.address))
            if (reply.peer, reply.request.address) in queues:
                chosen.append(reply)
        for reply in reversed(chosen):
            self._inbound.let_in(reply)

    def _look_later(self) -> None:
        if self._look is None:
            self._look = self._home.loop.call_later(
                _LOOK_SECONDS[self._phase], self._look_for_circles, context=contextvars.Context()
            )

    def _look_for_circles(self) -> None:
        self._look = None
        # A caller outside any turn counts too: its own domain's handover or `setup` waits for it.
        if not (held := self._held()):
            return
        self._look_later()
        awaited = self._awaited()
        places = [place for place, _ in awaited]
        if self._phase == "leaving":
            # A call-back needs no search.
            chains = {chain for each in self._leaving_with for chain in each.chains_away()}
            self._let_in(
                {r for r in held if (r.request.chain.origin, r.request.chain.id) in chains}
            )
        else:
            slow, self._open_at_last_look = self._open_at_last_look, set(places)
            places = [at for at, wait in awaited if at in slow and _may_delay_setup(wait)]
        self._own_search = self._home.new_key()
        self._send(self._own_search, places)

    def _awaited(self) -> list[tuple[NodeId, Wait]]:
        calls = self._outbound.calls.values()
        return [*(((call.peer, call.key), call) for call in calls), *self._outside.awaited()]

    def _send(self, search: str, places: Iterable[tuple[str, str]]) -> None:
        keys_at = defaultdict(list)
        for peer, key in places:
            keys_at[peer].append(key)
        for peer, keys in keys_at.items():
            for start in range(0, len(keys), MAX_NEEDED_KEYS):
                self._peers.send_quietly(
                    peer, Needed(search, keys[start : start + MAX_NEEDED_KEYS])
                )

    def _is_shared_with(self, peer: str, key: str) -> bool:
        """A peer may only speak of its calls, its streams, and the call-backs that it awaits."""
        if self._outside.is_awaited_by(peer, key):
            return True
        stream = self._outbound.calls.get(key[: max(map(key.rfind, "#@!"))])
        return key.startswith(f"{peer}:") or (stream is not None and stream.peer == peer)

    def _setup_deadlock(self, reply: RemoteReply) -> DeadlockError:
        request = reply.request
        return DeadlockError(
            f"{request.address}.{request.method} never started: domain {self._home.name} takes no "
            "calls until its `setup` returns, and that waits for this one. Send it again, or make "
            "the call in `setup` after `federation.domain` has returned",
            cycle=(request.address,),
        )


def _may_delay_setup(wait: Wait) -> bool:
    """`setup` does not wait for a timer's tick or for a background task."""
    owner = wait.owner
    if isinstance(owner, Call):
        return owner.kind != "hook" or owner.method == "on_start"
    return owner is None or owner.home is None
