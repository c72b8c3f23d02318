"""A trust domain, as users see it."""

from collections.abc import Callable
from typing import TypeVar, cast

from unknot.actors.actor import Actor
from unknot.actors.admission.gate import Gate
from unknot.actors.call import DONE
from unknot.actors.cell import Cell, Plan
from unknot.actors.core import Core
from unknot.actors.lifecycle import Restart, construct, has_hook
from unknot.actors.ref import make_ref, ref_class, stop
from unknot.policies.admission.settings import Admission
from unknot.transport.address import check_actor_name
from unknot.transport.checks import require_count, require_type
from unknot.transport.errors import ActorStopped

A = TypeVar("A", bound=Actor)
T = TypeVar("T")


class Domain:
    """Actors that trust each other. Get one from `Federation.domain`."""

    def __init__(self, core: Core) -> None:
        self._core = core
        core.public = self

    @property
    def name(self) -> str:
        return self._core.name

    def __repr__(self) -> str:
        return f"<Domain {self.name}>"

    def ref(self, cls: Callable[..., T], address: str) -> T:
        """A ref to `address`, typed as `cls`. Outside a turn it calls as this domain."""
        return cast(T, make_ref(cls, address, self._core))

    async def spawn(
        self,
        factory: Callable[[], A],
        name: str,
        *,
        concurrency: int = 1,
        mailbox: int = 1024,
        reentrant: bool = False,
        restart: Restart | None = None,
        admission: Admission | None = None,
    ) -> A:
        """Start `factory()` at `"domain/name"`, wait for its `on_start`, and return a ref."""
        core = self._core
        if not callable(factory):
            raise TypeError(
                f"spawn takes a class, or a function that makes the actor, not {factory!r}: "
                "pass `MyActor` or `lambda: MyActor(...)`"
            )
        check_actor_name(name)
        require_count("concurrency", concurrency)
        require_count("mailbox", mailbox)
        require_type("reentrant", reentrant, bool)
        if restart is not None:
            require_type("restart", restart, Restart)
        if admission is not None:
            require_type("admission", admission, Admission)
        address = f"{core.name}/{name}"
        if (old := core.cells.get(address)) and old.has_life() and old.life().stopping:
            await stop(old.actor)  # such as a spawn that timed out, and is still unwinding
        if core.halted or core.hub.stopping_actors:
            raise ActorStopped(f"{address} cannot be spawned: its federation has shut down")
        if address in core.cells:
            raise ValueError(f"{address} is already running: choose another name, or stop it first")

        plan = Plan(factory, concurrency, mailbox, reentrant, restart)
        cell = (
            Cell(core, address, plan) if admission is None else Gate(core, address, plan, admission)
        )
        try:
            construct(cell)
            if isinstance(cell, Gate):
                core.admission.register(cell)
        except BaseException:
            cell.life().chores.cancel()
            raise
        core.cells[address] = cell
        if has_hook(cell.actor, "on_start"):
            await _start(cell)
        return cast(A, ref_class(type(cell.actor))(address, core))


async def _start(cell: Cell) -> None:
    started = cell.domain.create_future()
    hook = cell.life().start(started)
    if hook.chain.deadline is not None:
        cell.domain.deadlines.watch(hook, hook.chain.deadline)
    try:
        await started
    except BaseException:
        cell.life().stop()  # nobody gets a ref to it
        raise
    finally:
        if hook.state != DONE:
            hook.cancel()
        hook.delist()
