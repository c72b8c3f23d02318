"""What the tools and bridges may do with a federation besides its methods. None is public."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager
from typing import Any, Literal, get_args

from msgspec import Struct

from unknot.actors.api import snapshot
from unknot.actors.api.activity import NodeInfo
from unknot.actors.api.domain import Domain
from unknot.actors.api.federation import Federation
from unknot.actors.assembly import startup
from unknot.actors.assembly.open_calls import fail_open_calls
from unknot.actors.assembly.shutdown import halt
from unknot.actors.durable.scheduled import is_too_old, payload_of, resent
from unknot.actors.kernel.deadlines import Timer
from unknot.actors.kernel.stamps import random_keys
from unknot.actors.kernel.wait import current_activity
from unknot.core.address import parse
from unknot.core.errors import DomainUnreachable
from unknot.core.shares import partition_of
from unknot.core.terms import TaskEnding
from unknot.core.tracing import Tracer
from unknot.policies.recovery.settings import Recovery
from unknot.storage.rows import ScheduledCall
from unknot.values import to_json


def domains_of(federation: Federation) -> dict[str, Domain]:
    """This process's running domains, by name."""
    domains = federation.__unknot__.domains
    return {name: runtime.site.domain for name, runtime in domains.items()}


def nodes_of(federation: Federation) -> list[NodeInfo]:
    """A snapshot's `nodes`, without the cost of the rest."""
    return snapshot.nodes(list(federation.__unknot__.domains.values()))


def owner_of(federation: Federation, address: str) -> str | None:
    """The node that has this address. None unless its domain is spread, and runs here."""
    runtime = federation.__unknot__.domains.get(parse(address).domain)
    if runtime is None or not (shares := runtime.placement.shares).members:
        return None
    return shares.owner(partition_of(address))


def app_mode(
    federation: Federation, mode: Literal["standby", "spread"]
) -> AbstractContextManager[None]:
    """A block in which every new domain has this option, as under `unknot serve --standby`."""
    return startup.app_mode(federation.__unknot__, mode)


async def until_dealt(federation: Federation) -> None:
    """After `app_mode`: return when the other nodes can know that these are ready for a share."""
    for runtime in list(federation.__unknot__.domains.values()):
        if runtime.membership is not None:
            await runtime.membership.until_dealt()


def is_cut_off(federation: Federation) -> bool:
    """Whether a spread domain's node here answers no calls, for want of its link or its store."""
    for runtime in federation.__unknot__.domains.values():
        has_link = runtime.intake.is_connected()
        if runtime.placement.is_spread and not (has_link and runtime.placement.is_certain()):
            return True
    return False


def is_closing(federation: Federation) -> bool:
    """Whether its shutdown has begun."""
    return federation.__unknot__.closing.begun


def recovery_of(federation: Federation) -> Recovery:
    """The settings of recovery that it runs with."""
    return federation.__unknot__.recovery


def set_tracer(federation: Federation, tracer: Tracer | None) -> None:
    """Show its work to `tracer` from now on, or to none."""
    federation.__unknot__.tracing.tracer = tracer


def call_at_exit(federation: Federation, callback: Callable[[], object]) -> None:
    """Call `callback` once the federation's domains have ended."""
    federation.__unknot__.resources.callback(callback)


class DomainLevels(Struct, frozen=True):
    """One domain's figures at this instant, for metrics and journals."""

    name: str
    is_up: bool
    actors: int
    completed: int
    queued: int
    recoveries: int
    is_stalled: bool
    tasks: dict[TaskEnding, int]
    """The accepted tasks that have ended so, at all its executors."""


def levels_of(federation: Federation) -> list[DomainLevels]:
    """Each domain's figures. This visits every actor, but costs far less than a snapshot."""
    levels = []
    for name, runtime in federation.__unknot__.domains.items():
        if name != runtime.name:  # a client hosts nothing, and has a new name in each process
            continue
        directory, detector = runtime.directory, runtime.watcher.detector
        is_up = not runtime.home.halted
        levels.append(
            DomainLevels(
                name,
                is_up,
                len(directory),
                directory.turns_completed(),
                directory.calls_queued(),
                len(detector.recoveries()) if is_up else 0,
                is_up and detector.is_stalled(),
                {it: runtime.home.events.counts[f"task.{it}"] for it in get_args(TaskEnding)},
            )
        )
    return levels


# For `unknot store`.


def arguments_of(call: ScheduledCall) -> tuple[list[Any], dict[str, Any]]:
    """A stored call's positional and named arguments, as JSON values."""
    payload = payload_of(call)
    named = {name: to_json(data) for name, data in payload.kwargs.items()}
    return [to_json(data) for data in payload.args], named


def revived(call: ScheduledCall, now: float, *, force: bool) -> ScheduledCall | None:
    """A dead letter made pending again. None if its receiver may have forgotten that it ran."""
    return resent(call, now) if force or not is_too_old(call, now) else None


# For simulations.


def is_runtime_timer(owner: object) -> bool:
    """Whether a loop timer's callback belongs to the runtime, and not to the app."""
    return isinstance(owner, Timer)


def has_deadlines(federation: Federation) -> bool:
    """Whether some open call will expire."""
    return any(each.home.deadlines.pending() for each in federation.__unknot__.domains.values())


def is_inside_actor() -> bool:
    """Whether this code runs in a turn or in background work."""
    activity = current_activity.get()
    return activity is not None and activity.home is not None


def is_up(domain: Domain) -> bool:
    """Whether the domain is running, and has not been killed."""
    return not domain.__unknot__.home.halted


def has_actor(domain: Domain, name: str) -> bool:
    """Whether an actor of that name is in the domain now."""
    return domain.__unknot__.directory.find(f"{domain.name}/{name}") is not None


async def kill(federation: Federation, domain: Domain) -> None:
    """End the domain as the death of its process would: with no hook and no event."""
    runtime = domain.__unknot__
    runtime.home.halt()
    fail_open_calls(
        [runtime],
        lambda call: DomainUnreachable(f"domain {domain.name} crashed", started=call.started),
        hooks=True,
    )
    await halt([runtime], federation.__unknot__.scheduler, runtime.home)


async def revive(
    federation: Federation, domain: Domain, setup: Callable[[], Awaitable[object]] | None = None
) -> None:
    """Begin a new incarnation of a domain that was killed. It has only what `setup` gives it."""
    await startup.start(federation.__unknot__, domain.__unknot__, standby=False, setup=setup)


def make_keys_repeatable(federation: Federation) -> None:
    """Give calls the same ids in every run. Call it before the first domain is made."""
    federation.__unknot__.keys = random_keys(b"simulation")
