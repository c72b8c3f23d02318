"""What a bridge may learn of a ref, whose own public names all belong to its handlers."""

import asyncio

from unknot.actors.api.federation import Federation
from unknot.actors.assembly.runtime import Token
from unknot.actors.border.values import annotation_of as annotation_of
from unknot.actors.kernel.handlers import Handler as Handler
from unknot.actors.kernel.handlers import Handlers
from unknot.actors.kernel.handlers import is_protocol as is_protocol
from unknot.actors.kernel.wait import current_activity
from unknot.actors.refs import GroupRef, target_of
from unknot.actors.refs import Ref as Ref
from unknot.actors.refs import UntypedRef as UntypedRef
from unknot.actors.refs import as_ref as as_ref
from unknot.actors.refs import require_ref as require_ref
from unknot.core.address import check_address
from unknot.core.errors import ActorStopped


def ref_behind(method: object, user: str) -> Ref:
    """The ref of `ref.method`, which must reply once. `user` names the caller, for the error."""
    return target_of(method, user)[0]


def ref_from_turn(address: str) -> Ref:
    """A ref that calls as the domain of the running actor."""
    if (activity := current_activity.get()) is None or activity.site is None:
        raise RuntimeError(
            f"outside an actor, an address such as {address} will not do: give a ref"
        )
    check_address(address)
    return UntypedRef(address, activity.site.router, [])


def handlers_behind(ref: Ref) -> Handlers:
    """The handlers of the class that types the ref."""
    return ref.__unknot_handlers__


def addresses_behind(ref: Ref) -> list[str]:
    """The ref's address or, for a group, those of its members."""
    return list(ref.__unknot_members__) if isinstance(ref, GroupRef) else [ref.address]


def loop_of(ref: Ref) -> asyncio.AbstractEventLoop:
    """The event loop on which the ref's calls must be made."""
    return ref.__unknot_router__.home.loop


def require_running(ref: Ref) -> None:
    """Raise `ActorStopped` if the domain that made the ref has ended. Any thread may ask."""
    if ref.__unknot_router__.home.halted:
        raise _shut_down(ref)


def federation_of(ref: Ref) -> Federation:
    """The federation that made the ref."""
    token = ref.__unknot_router__.home.federation
    assert isinstance(token, Token)
    if not isinstance(federation := token.federation(), Federation):
        raise _shut_down(ref)
    return federation


def _shut_down(ref: Ref) -> ActorStopped:
    return ActorStopped(f"{ref.address} takes no more calls: its federation has shut down")
