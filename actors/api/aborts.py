"""An abort and a drain that wait to see whether their turns end, for the operator's commands."""

import asyncio
from typing import NamedTuple

from unknot.actors.api.activity import TurnInfo
from unknot.actors.api.federation import Federation
from unknot.actors.api.long_turns import unended
from unknot.actors.assembly import open_calls

_LOOKS = 20


class Outcome(NamedTuple):
    """What came of an abort."""

    was_found: bool
    """Whether the call was open, or its turn was still running."""
    is_remote: bool
    """Whether its callee is in another process, so that its turn cannot be seen from here."""
    unended: list[TurnInfo]


async def abort(federation: Federation, call_id: str) -> Outcome:
    domains = list(federation.__unknot__.domains.values())
    nodes = {domain.home.node for domain in domains}
    sent = (domain.outbound.calls.get(call_id) for domain in domains)
    is_remote = any(call is not None and call.peer not in nodes for call in sent)
    turn = open_calls.turn_of(domains, call_id)
    was_open = await federation.abort(call_id)
    left = [] if turn is None else (await _wait(federation, call_id))[0]
    return Outcome(was_open or turn is not None, is_remote, left)


async def drain(federation: Federation) -> tuple[list[TurnInfo], int]:
    """The first turns that have not ended, and how many more there are."""
    await federation.drain()
    return await _wait(federation, None)


async def _wait(federation: Federation, call_id: str | None) -> tuple[list[TurnInfo], int]:
    domains = federation.__unknot__.domains
    for _ in range(_LOOKS):
        if not any(open_calls.aborted_turns(list(domains.values()), call_id)):
            break
        await asyncio.sleep(open_calls.SECONDS_TO_END / _LOOKS)
    return unended(list(domains.values()), call_id)
