"""The proposer's side: delegations, contracts, and an executor's two figures."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from typing import Any, ParamSpec, TypeVar, cast, overload

import anyio
from msgspec.structs import replace

from unknot.actors.admission import attempts
from unknot.actors.admission.attempts import OneActor, ask_admission
from unknot.actors.admission.negotiation import Accept
from unknot.actors.admission.refusals import misfit
from unknot.actors.admission.wrappers import function_of, with_key
from unknot.actors.kernel.blocks import SingleUse
from unknot.actors.kernel.chain import changed_options
from unknot.actors.kernel.handlers import Handler
from unknot.actors.refs import (
    Ref,
    as_caller,
    method_of,
    one_actor,
    require_ref,
    target_of,
)
from unknot.core.checks import require_plain, require_positive, require_type
from unknot.core.errors import DeadlineExceeded, SLALoadAssumptionUncertifiable, UnknotError
from unknot.core.log import log
from unknot.core.terms import (
    SLA,
    ArrivalBound,
    ContractLease,
    PublishedEnvelope,
    ReducedConcurrency,
    ResidualCapacity,
    Terms,
)

__all__ = ["Accept", "contract", "delegate", "published_envelope", "residual_capacity"]

P = ParamSpec("P")
R = TypeVar("R")

_MAX_SIZE = 1e300
_RELEASE_SECONDS = 1.0
_LONGEST_RENEWAL_GAP = 5.0
"""The longest between two renewals, which also find out that an executor has dropped the
contract."""
_LAPSED = "the contract with %s is not in force, so its tasks may be refused until it is: %s"


@overload
def delegate(
    method: Callable[P, Awaitable[R]],
    sla: SLA,
    *,
    size: float | None = None,
    key: str | None = None,
    accept: Accept | None = None,
) -> Callable[P, Coroutine[Any, Any, R]]: ...


@overload
def delegate(
    method: Callable[P, AsyncIterator[R]],
    sla: SLA,
    *,
    size: float | None = None,
    accept: Accept | None = None,
) -> Callable[P, AsyncIterator[R]]: ...


def delegate(
    method: Callable[..., Any],
    sla: SLA,
    *,
    size: float | None = None,
    key: str | None = None,
    accept: Accept | None = None,
) -> Callable[..., Any]:
    """A function like `method` whose calls are accepted only if `sla` can be certified.

        summarise = delegate(summariser.run, SLA(deadline=5.0))
        summary = await summarise(text)

        async for word in delegate(model.stream, SLA(deadline=60, first_item=2))(prompt):
            print(word)

    Args:
        method: A method of a ref to an actor that was spawned with `admission=`, or of a `group`
            of them. It may be a stream, or come from `once` or `retrying`.
        sla: What each call asks for.
        size: A hint of cost, such as a prompt's length.
        key: A repeat of the key by the same domain joins the first run, and gets its outcome.
            A durable executor stores its reply. A stream takes no key.
        accept: On a refusal it is shown each counter-proposal in turn, and takes one by returning
            True.

    The function raises `SLALoadAssumptionUncertifiable` if the task is refused, `DeadlineExceeded`
    if it is accepted and late, `Evicted` if it was taken as evictable and cut, and whatever a plain
    call may raise. A stream raises a refusal at its first read, before any item.

    Raises:
        TypeError, ValueError: An argument is of the wrong type, or does not suit the handler.
    """
    inner = method_of(method, "delegate", or_stream=True)
    require_type("sla", sla, SLA)
    if size is not None:
        require_positive("size", size, or_zero=True)
        size = float(min(size, _MAX_SIZE))
    elif inner.terms is not None:
        size = inner.terms.size
    if key is not None:
        inner = with_key(inner, "task", key)
    if accept is not None:
        require_plain("accept", accept)
    if problem := misfit(sla, inner.key, streams=inner.handler.streams):
        raise ValueError(f"{inner.label} cannot be delegated so: {problem}")
    return function_of(replace(inner, terms=Terms(sla, size), accept=accept or inner.accept))


async def published_envelope(ref: object) -> PublishedEnvelope:
    """How the executor at `ref` has done of late. It trails, and admission never reads it.

    Raises `InvalidCall` if the actor was not spawned with `admission=`.
    """
    executor = one_actor(require_ref(ref, "published_envelope"), "published_envelope")
    return cast(PublishedEnvelope, await ask_admission(executor, "envelope"))


async def residual_capacity(ref: object) -> ResidualCapacity:
    """What the executor at `ref` can still promise the calling domain.

    Raises `InvalidCall` if the actor was not spawned with `admission=`.
    """
    executor = one_actor(require_ref(ref, "residual_capacity"), "residual_capacity")
    return cast(ResidualCapacity, await ask_admission(executor, "capacity"))


def contract(
    method: Callable[P, Awaitable[R]],
    sla: SLA,
    bound: ArrivalBound,
    *,
    accept: Accept | None = None,
) -> AbstractAsyncContextManager[Callable[P, Coroutine[Any, Any, R]]]:
    """Reserve capacity until the block ends, and yield a function like `method` that uses it.

        async with contract(summariser.run, sla, ArrivalBound(rate=2, burst=5)) as summarise:
            summary = await summarise(text)

    An outage or a respawn voids the contract until it can be signed again. That is tried every
    5 s, and a failure is logged.

    Args:
        method: A method of a ref to an actor that was spawned with `admission=`.
        sla: What each task asks for.
        bound: Tasks within it are always accepted. Those beyond it take the ordinary test.
        accept: If the contract is refused, it may take the smaller bound that is offered.

    Raises:
        SLALoadAssumptionUncertifiable: On entering, if the executor refuses the contract.
    """
    ref, handler = target_of(method, "contract")
    one_actor(ref, "contract")
    require_type("sla", sla, SLA)
    require_type("bound", bound, ArrivalBound)
    if accept is not None:
        require_plain("accept", accept)
    return SingleUse("contract(...)", _Holder(ref, handler, sla, bound).held(accept))


class _Holder:
    """The proposer's side of one contract: it signs, renews and releases it."""

    _lease: ContractLease

    def __init__(self, ref: Ref, handler: Handler, sla: SLA, bound: ArrivalBound) -> None:
        self._ref, self._handler, self._sla, self._bound = ref, handler, sla, bound

    @asynccontextmanager
    async def held(self, accept: Accept | None) -> AsyncIterator[Callable[..., Any]]:
        # The contract belongs to a domain, and is renewed and released outside any turn.
        self._own_ref = as_caller(self._ref)
        router = self._own_ref.__unknot_router__
        home = router.home
        self._number = next(home.ids)
        try:
            await self._sign(accept)
        except (asyncio.CancelledError, DeadlineExceeded):  # it may have been signed all the same
            if not home.halted:
                router.start_background("contract", self._release)
            raise
        renewing = router.start_background("contract", self._renew)
        try:
            yield self._run
        finally:
            renewing.cancel()
            releasing = router.start_background("contract", self._release)
            with anyio.CancelScope(shield=True):
                await asyncio.wait([renewing, releasing])

    async def _run(self, /, *args: Any, **kwargs: Any) -> Any:
        terms = Terms(self._sla, contract=self._lease.contract)
        return await attempts.call(OneActor(self._ref, terms), self._handler, "ask", args, kwargs)

    async def _sign(self, accept: Accept | None) -> None:
        try:
            self._lease = await ask_admission(
                self._own_ref, "sign", self._number, self._handler.name, self._sla, self._bound
            )
        except SLALoadAssumptionUncertifiable as refusal:
            for offer in refusal.counters:
                bound = offer.bound if isinstance(offer, ReducedConcurrency) else None
                if bound and accept and accept(offer):
                    self._bound = bound
                    return await self._sign(None)
            raise

    async def _renew(self) -> None:
        label, in_force = f"{self._ref.address}.{self._handler.name}", True
        while True:
            await asyncio.sleep(min(max(1.0, self._lease.seconds / 3), _LONGEST_RENEWAL_GAP))
            try:
                if lease := await ask_admission(self._own_ref, "renew", self._lease.contract):
                    self._lease = lease
                else:
                    await self._sign(None)
            except UnknotError as error:
                if in_force:
                    log.warning(_LAPSED, label, error)
                in_force = False
            else:
                if not in_force:
                    log.info("the contract with %s is in force again", label)
                in_force = True

    async def _release(self) -> None:
        with suppress(UnknotError), changed_options(timeout=_RELEASE_SECONDS):  # or else it lapses
            await ask_admission(self._own_ref, "release", self._number)
