"""What the facade may use of the runtime, besides the public classes. None of it is public."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from msgspec import Struct

from unknot.actors.admission.groups import group
from unknot.actors.admission.proposing import (
    Accept,
    delegate,
)
from unknot.actors.api.actor import Actor
from unknot.actors.api.domain import Domain
from unknot.actors.api.federation import Federation
from unknot.actors.api.outside import joining, waiting_outside
from unknot.actors.assembly import startup
from unknot.actors.assembly.open_calls import fail_open_calls
from unknot.actors.assembly.runtime import Token
from unknot.actors.assembly.shutdown import halt
from unknot.actors.border import failures
from unknot.actors.border.values import annotation_of
from unknot.actors.durable.scheduled import is_too_old, payload_of, resent
from unknot.actors.kernel.call import Call
from unknot.actors.kernel.chain import changed_options
from unknot.actors.kernel.deadlines import Timer
from unknot.actors.kernel.handlers import Handler, Handlers, is_protocol
from unknot.actors.kernel.patience import next_pause
from unknot.actors.kernel.stamps import random_keys
from unknot.actors.kernel.wait import Home, current_activity
from unknot.actors.refs import GroupRef, Ref, UntypedRef, as_ref, require_ref, target_of
from unknot.core.checks import require_plain
from unknot.core.errors import ActorStopped, DomainUnreachable
from unknot.core.log import log, text_of
from unknot.core.tracing import Tracer
from unknot.policies.recovery.settings import Recovery
from unknot.storage.rows import ScheduledCall
from unknot.values import MAX_DEPTH, is_model, to_json

__all__ = [
    "MAX_DEPTH",
    "Accept",
    "Actor",
    "Call",
    "Handler",
    "Ref",
    "UntypedRef",
    "annotation_of",
    "as_ref",
    "changed_options",
    "delegate",
    "failures",
    "group",
    "is_model",
    "is_protocol",
    "joining",
    "log",
    "next_pause",
    "require_plain",
    "require_ref",
    "target_of",
    "text_of",
    "waiting_outside",
]


def current_turn() -> Call | None:
    activity = current_activity.get()
    return activity if isinstance(activity, Call) else None


def handlers_behind(ref: Ref) -> Handlers:
    return ref.__unknot_handlers__


def addresses_behind(ref: Ref) -> list[str]:
    return list(ref.__unknot_members__) if isinstance(ref, GroupRef) else [ref.address]


def home_of(ref: Ref) -> Home:
    return ref.__unknot_router__.home


def federation_of(ref: Ref) -> Federation:
    token = home_of(ref).federation
    assert isinstance(token, Token)
    if not isinstance(federation := token.federation(), Federation):
        raise ActorStopped(f"{ref.address} takes no more calls: its federation has shut down")
    return federation


def domains_of(federation: Federation) -> dict[str, Domain]:
    domains = federation.__unknot__.domains
    return {name: runtime.site.domain for name, runtime in domains.items()}


def standby_app(federation: Federation) -> AbstractContextManager[None]:
    return startup.standby_app(federation.__unknot__)


def is_closing(federation: Federation) -> bool:
    return federation.__unknot__.closing.begun


def recovery_of(federation: Federation) -> Recovery:
    return federation.__unknot__.recovery


def set_tracer(federation: Federation, tracer: Tracer | None) -> None:
    federation.__unknot__.tracing.tracer = tracer


def call_at_exit(federation: Federation, callback: Callable[[], object]) -> None:
    """Call it once the federation's domains have ended."""
    federation.__unknot__.resources.callback(callback)


class DomainLevels(Struct, frozen=True):
    name: str
    is_up: bool
    actors: int
    completed: int
    queued: int
    recoveries: int
    is_stalled: bool


def levels_of(federation: Federation) -> list[DomainLevels]:
    """Each domain's figures. This visits every actor, but costs far less than a snapshot."""
    levels = []
    for name, runtime in federation.__unknot__.domains.items():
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
    return any(each.home.deadlines.pending() for each in federation.__unknot__.domains.values())


def is_inside_actor() -> bool:
    """In a turn or in background work."""
    activity = current_activity.get()
    return activity is not None and activity.home is not None


def is_up(domain: Domain) -> bool:
    return not domain.__unknot__.home.halted


def has_actor(domain: Domain, name: str) -> bool:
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


async def revive(domain: Domain) -> None:
    """Begin a new incarnation of a domain that was killed. It has no actors."""
    await domain.__unknot__.attach()


def make_keys_repeatable(federation: Federation) -> None:
    """Give calls the same ids in every run. Call it before the first domain is made."""
    federation.__unknot__.keys = random_keys(b"simulation")
