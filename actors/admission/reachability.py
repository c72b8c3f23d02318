"""Finds out in the background whether a member of a group can be reached.

A lost domain takes seconds to be found out. A call with less time than that would fail without
teaching the group anything, so no call is used for it.
"""

import asyncio
from functools import partial

from unknot.actors.admission.attempts import ask_admission
from unknot.actors.refs import Ref
from unknot.core.address import parse
from unknot.core.errors import DomainUnreachable, UnknotError
from unknot.policies.balancing import Member

_MAX_TRIES = 32
"""How often one check asks. After that, the group's next call begins another."""


def check_member(ref: Ref, member: Member) -> None:
    """Ask its domain until that answers, unless a check is under way."""
    home = ref.__unknot_router__.home
    is_remote = parse(ref.address).domain != home.node
    if is_remote and not (member.is_being_checked or home.halted):
        member.is_being_checked = True
        task = ref.__unknot_router__.start_background("group", partial(_check, ref, member))
        task.add_done_callback(lambda _: setattr(member, "is_being_checked", False))


async def _check(ref: Ref, member: Member) -> None:
    time = ref.__unknot_router__.home.time
    for _ in range(_MAX_TRIES):
        if await _answers(ref):
            if member.is_unreachable:
                member.note_present()
            return
        member.note_tried(time())
        member.note_away(time(), unreachable=True)
        await asyncio.sleep(member.pause)


async def _answers(ref: Ref) -> bool:
    """The question needs no slot. Any answer will do, even that the actor is no executor."""
    try:
        await ask_admission(ref, "envelope")
    except UnknotError as error:
        return not isinstance(error, DomainUnreachable)
    return True
