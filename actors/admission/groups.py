"""Groups: one ref for several actors that can each do the work.

A group is only its list of refs. What is learned of them belongs to the calling domain's
`Balancer`, so every group that the domain makes shares it. A call goes to each member at most once
on the same terms, and moves on only from an attempt that never started.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable
from functools import lru_cache
from typing import Any, TypeVar, cast
from weakref import WeakKeyDictionary

from unknot.actors.admission import attempts
from unknot.actors.admission.reachability import check_member
from unknot.actors.admission.refusals import joint_refusal
from unknot.actors.kernel.handlers import Handler
from unknot.actors.kernel.wait import Home
from unknot.actors.refs import GroupRef, Ref, UntypedRef, as_ref, class_with_stubs
from unknot.core.errors import (
    ActorNotFound,
    ActorStopped,
    CallDenied,
    DeadlineExceeded,
    DomainUnreachable,
    SLALoadAssumptionUncertifiable,
    UnknotError,
)
from unknot.core.keys import CallKey
from unknot.core.terms import Counter, Terms
from unknot.policies.balancing import Balancer

T = TypeVar("T")

MAX_GROUP_SIZE = 1024

_AWAY = (ActorStopped, ActorNotFound, DomainUnreachable, CallDenied)
_balancers: WeakKeyDictionary[Home, Balancer] = WeakKeyDictionary()


def group(refs: Iterable[T]) -> T:
    """A ref that sends each call to one of `refs`, and is typed like them.

        models = group([alpha.ref(Model, "east/model"), alpha.ref(Model, "west/model")])
        answer = await delegate(models.complete, SLA(deadline=30))(prompt)

    It works with calls, `tell`, streams, `delegate` and `tools`. A call goes to the member at which
    this domain has the fewest calls open. If it fails there with `started` False, it moves on to
    another, so nothing that may have run is sent again. Members that are stopping or unreachable
    are passed over, and tried again every few seconds. A delegation is refused only when every
    member that can be reached refuses, and then with the best of their counters. Each member that
    accepts it counts the SLA's times anew, so use `call_options(timeout=...)` to bound the whole.

    Args:
        refs: Up to 1,024 refs of one class. A repeated address counts once, and a group among them
            adds its members.

    Raises:
        TypeError: One is not a ref, or lacks a handler of the first.
        ValueError: There are none, or too many.
    """
    if as_ref(refs) is not None or isinstance(refs, str) or not isinstance(refs, Iterable):
        raise TypeError(f"group takes a list of refs, as in group([first, second]), not {refs!r}")
    members: dict[str, Ref] = {}
    for each in refs:
        if (ref := as_ref(each)) is None:
            raise TypeError(f"group takes refs from spawn() or ref(), not {each!r}")
        members |= ref.__unknot_members__ if isinstance(ref, GroupRef) else {ref.address: ref}
        if len(members) > MAX_GROUP_SIZE:
            raise ValueError(f"a group has at most {MAX_GROUP_SIZE:,} members: make several")
    if not members:
        raise ValueError("a group needs at least one ref")
    handlers = next(iter(members.values())).__unknot_handlers__
    for ref in members.values():
        if isinstance(ref, UntypedRef):
            raise TypeError(
                f"the ref to {ref.address} came with no class, so its handlers are unknown: "
                "annotate the parameter that it came in, or use self.ref(cls, ref.address)"
            )
        own = ref.__unknot_handlers__
        if lacking := [*handlers.calls.keys() - own.calls, *handlers.streams.keys() - own.streams]:
            raise TypeError(
                f"{ref!r} lacks {min(lacking)!r}, which the group's first ref has: give refs of "
                "one class, or type them all with one Protocol"
            )
    return cast(T, _group_class(handlers.cls)(members))


class _Group(GroupRef):
    __slots__ = ()

    async def __unknot_tell__(
        self, handler: Handler, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        await attempts.call(Failover(self, handler.name), handler, "tell", args, kwargs)


class Failover:
    """The course of one call through a group."""

    def __init__(
        self, ref: GroupRef, method: str, terms: Terms | None = None, key: CallKey | None = None
    ) -> None:
        home = ref.__unknot_router__.home
        self._members, self._terms, self._time = ref.__unknot_members__, terms, home.time
        self._label = f"{ref.address}.{method}"
        self._balancer = _balancers.get(home) or _balancers.setdefault(home, Balancer())
        self._key = None if key is None else key.name(home.name, method)
        self._errors: dict[str, UnknotError] = {}
        """Of the members that have been tried on these terms."""
        self._offered_by: dict[Counter, str] = {}
        self._next: str | None = None

    def begin(self) -> tuple[Ref, Terms | None]:
        balancer = self._balancer
        for address, ref in self._members.items():
            if (member := balancer.member(address)).is_unreachable:
                check_member(ref, member)
        holder = self._key_holder()
        self._address = holder or self._next or balancer.choose(self._candidates(), self._key)
        self._member = balancer.open(self._address, self._time())
        self._next, self._has_answered = None, False
        if self._key is not None:
            balancer.open_key(self._key, self._address)
        return self._members[self._address], self._terms

    def answered(self) -> None:
        self._has_answered = True
        self._member.note_present()

    def end(self, error: BaseException | None) -> None:
        member, now = self._member, self._time()
        started = error.started if isinstance(error, UnknotError) else None
        member.open_calls -= 1
        if self._key is not None:
            self._balancer.close_key(
                self._key, self._address, now, may_have_run=started is not False
            )
        gave_up = isinstance(error, asyncio.CancelledError | DeadlineExceeded)
        # An error that says it started is the handler's own, and speaks of some other actor.
        if isinstance(error, _AWAY) and not started:
            member.note_away(now, unreachable=isinstance(error, DomainUnreachable))
        elif not gave_up:
            member.note_present()
        # Silence may as well be a slow handler as a lost domain.
        was_silent = gave_up and started is None and not self._has_answered
        if was_silent or isinstance(error, DomainUnreachable):
            check_member(self._members[self._address], member)

    def go_on(self, error: UnknotError) -> None:
        self._errors[self._address] = error
        holder = self._key_holder()
        if holder in self._errors or (holder is None and not self._candidates()):
            raise self._last_word()

    def take(self, counter: Counter, terms: Terms) -> None:
        self._terms, self._errors, self._next = terms, {}, self._offered_by.get(counter)

    def _key_holder(self) -> str | None:
        return self._key and self._balancer.holder_of(self._key, self._members, self._time())

    def _candidates(self) -> list[str]:
        """Members that are away are tried only if no other has answered at all."""
        now, member = self._time(), self._balancer.member
        untried = [address for address in self._members if address not in self._errors]
        present = [address for address in untried if not member(address).is_away(now)]
        answered = any(not isinstance(error, _AWAY) for error in self._errors.values())
        return present if present or answered else untried

    def _last_word(self) -> UnknotError:
        for error in self._errors.values():
            if isinstance(error, DeadlineExceeded):  # it was accepted, so it is no refusal
                return error
        refusals = {
            address: error
            for address, error in self._errors.items()
            if isinstance(error, SLALoadAssumptionUncertifiable)
        }
        if refusals:
            for address, refusal in refusals.items():
                for counter in refusal.counters:
                    self._offered_by.setdefault(counter, address)
            return joint_refusal(self._label, refusals, len(self._members))
        error = min(self._errors.values(), key=lambda each: isinstance(each, _AWAY))
        if len(self._errors) > 1:
            error.add_note(f"{self._label} tried {len(self._errors)} members, and none took it")
        return error


def _stub(handler: Handler) -> Callable[..., Any]:
    async def call(self: GroupRef, /, *args: Any, **kwargs: Any) -> Any:
        return await attempts.call(Failover(self, handler.name), handler, "ask", args, kwargs)

    def stream(self: GroupRef, /, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        return attempts.stream(Failover(self, handler.name), handler, args, kwargs)

    return stream if handler.streams else call


@lru_cache(maxsize=4096)
def _group_class(cls: type) -> type[GroupRef]:
    return class_with_stubs(cls, _Group, "Group", _stub)
