"""Finds the turns that are stuck, and the oldest of the rest, when a snapshot is taken."""

import heapq
import math
from collections import Counter
from collections.abc import Container, Iterable, Iterator
from itertools import islice
from typing import cast

from unknot.actors.api.activity import THE_STORE, TurnInfo, is_held_up
from unknot.actors.assembly import open_calls
from unknot.actors.assembly.runtime import DomainRuntime
from unknot.actors.border.outbound import RemoteCall
from unknot.actors.kernel.call import Call
from unknot.actors.kernel.wait import Activity, Wait
from unknot.actors.waits.lock import LockWait
from unknot.actors.waits.stacks import activity_behind, trace
from unknot.actors.waits.streams import ItemWait, RoomWait
from unknot.core.log import log
from unknot.policies.recovery.stalls import TIMES_USUAL

STUCK_AFTER = 120.0
"""A turn that has run this long may be stuck, even with no queue behind it or with detection
off."""
SLOW_AFTER = 5.0
MAX_STUCK = 20
MAX_SLOW = 10
_MAX_NAMED = 5
_MAX_FOLLOWED = 64
_FOLLOWING_A_RUN = ("__run_result__", "__run_follow__")


def long_turns(
    domains: list[DomainRuntime], knotted: Container[str]
) -> tuple[list[TurnInfo], int, list[TurnInfo]]:
    """The stuck, how many more are stuck, and the slow. Turns in knots are left out."""
    live = [domain for domain in domains if not domain.home.halted]
    stalled = set(_stalled(live))
    stuck: list[tuple[Call, DomainRuntime]] = []
    slow: list[tuple[Call, DomainRuntime]] = []
    nodes, woke = {domain.home.node: domain for domain in live}, dict[Call, float]()
    for domain in live:
        now = domain.home.time()
        busy = (each for each in domain.directory.mailboxes() if each.running or each.readers)
        for turn in (turn for mailbox in busy for turn in mailbox.turns() if turn.started):
            if turn.aborted_at is not None and now - turn.aborted_at >= open_calls.SECONDS_TO_END:
                stuck += [] if turn.address in knotted else [(turn, domain)]
                continue
            if not turn.mailbox.running:
                continue
            age = turn.age(now)
            is_overdue = _is_overdue(turn, age, domain) and turn.address not in knotted
            if turn in stalled or (is_overdue and now - _woke_at(turn, nodes, woke) >= STUCK_AFTER):
                stuck.append((turn, domain))
            elif age >= SLOW_AFTER and turn.address not in knotted:
                slow.append((turn, domain))
    oldest = heapq.nsmallest(MAX_SLOW, slow, key=lambda each: each[0].started_at)
    return *_worst(stuck), [turn_info(*it) for it in oldest]


def unended(domains: list[DomainRuntime], call_id: str | None) -> tuple[list[TurnInfo], int]:
    """The first turns that still run after an abort or a drain, and how many more do."""
    return _worst(list(open_calls.aborted_turns(domains, call_id)))


def _worst(turns: list[tuple[Call, DomainRuntime]]) -> tuple[list[TurnInfo], int]:
    """The turns that are listed, and how many are left out."""
    worst = heapq.nsmallest(MAX_STUCK, turns, key=lambda each: _rank(each[0]))
    return [turn_info(*it) for it in worst], len(turns) - len(worst)


def warn_of_unended(aborted: list[tuple[Call, DomainRuntime]]) -> None:
    """Log the first of these turns that still run."""
    running = (each for each in aborted if each[0].started and not each[1].home.halted)
    for turn in (turn_info(*each) for each in islice(running, MAX_STUCK)):
        log.warning(
            "the turn of %s.%s (%s) has not ended since an operator failed its call%s. %s",
            turn.address,
            turn.method,
            turn.call_id,
            f", and awaits at {turn.awaits_at}" if turn.awaits_at else "",
            advice_for(cancelled=turn.cancelled),
        )


def advice_for(*, cancelled: bool) -> str:
    """What an operator can do about a turn that still runs after an abort or a drain."""
    if not cancelled:
        return "Its commit is under way and is never interrupted, so it ends when the store answers"
    return (
        "Its clean-up hangs, or it has swallowed the cancellation. Abort it again to interrupt it. "
        "If it outlives that too, only a restart of the process ends it"
    )


def _stalled(domains: list[DomainRuntime]) -> Iterator[Activity | None]:
    """For a stall in another process, the turn here that called it stands in."""
    views = {domain.home.node: domain.view for domain in domains}
    for domain in domains:
        for name, key in domain.watcher.detector.stalled_turns():
            vertex = views.get(name, domain.view).find(key)
            yield vertex.owner if isinstance(vertex, RemoteCall) else activity_behind(vertex)[0]


def _is_overdue(turn: Call, age: float, domain: DomainRuntime) -> bool:
    # A stream may rightly be open for hours, and a run may rightly last for days.
    if age < STUCK_AFTER or turn.kind == "stream" or turn.waits_as_expected():
        return False
    # A child run that is stuck is listed itself, by the process that can tell.
    if turn.is_run and any(map(_is_for_a_run, turn.waits or ())):
        return False
    return age >= TIMES_USUAL * domain.view.history.usual(turn)


def _woke_at(
    turn: Call, nodes: dict[str, DomainRuntime], known: dict[Call, float], depth: int = 0
) -> float:
    """When it, or a turn of this process that it waits behind, last had a right to wait long."""
    if turn not in known:
        known[turn] = turn.home.time() if turn.waits_as_expected() else turn.woke_at or -math.inf
        for wait in turn.waits or ():
            is_here = isinstance(wait, RemoteCall) and wait.peer in nodes
            call = nodes[cast(RemoteCall, wait).peer].inbound.find(wait.key) if is_here else wait
            if isinstance(call, Call) and depth < _MAX_FOLLOWED:
                for other in [call] if call.started else call.mailbox.running:
                    known[turn] = max(known[turn], _woke_at(other, nodes, known, depth + 1))
    return known[turn]


def _is_for_a_run(wait: Wait) -> bool:
    if not isinstance(wait, Call | RemoteCall) or not wait.is_open():
        return False
    handler = (
        wait.handler
        if isinstance(wait, RemoteCall)
        else wait.mailbox.handlers.calls.get(wait.method)
    )
    return wait.method in _FOLLOWING_A_RUN or (handler is not None and handler.keep is not None)


def _rank(turn: Call) -> tuple[bool, int, float]:
    """Causes come first, or the pool that waits behind one could crowd it out of the list."""
    return is_held_up(_waits_for(turn)), -turn.mailbox.queued, turn.started_at


def _waits_for(turn: Call) -> Iterator[str]:
    for wait in turn.waits or ():
        if wait.is_open() and not isinstance(wait, ItemWait | RoomWait):
            yield "a lock" if isinstance(wait, LockWait) else wait.label


def _first_few(names: list[str]) -> tuple[str, ...]:
    """If some are left out, the last says how many."""
    if (more := len(names) - _MAX_NAMED) <= 0:
        return tuple(names)
    return (*names[: _MAX_NAMED - 1], f"{names[_MAX_NAMED - 1]} and {more:,} more")


def by_method_and_caller(calls: Iterable[Call]) -> Counter[str]:
    """Counts calls under such words as "plan from alpha/boss"."""
    return Counter(
        f"{call.method} from {(call.owner and call.owner.address) or call.caller_domain}"
        for call in calls
    )


def turn_info(turn: Call, domain: DomainRuntime) -> TurnInfo:
    mailbox, where = turn.mailbox, trace(turn.runner)
    behind = by_method_and_caller(mailbox.waiting())
    waits_for = dict.fromkeys([THE_STORE] if where.is_in_store else _waits_for(turn))
    return TurnInfo(
        call_id=(open_calls.was_told_to_end(turn) and (turn.key or turn.id))
        or domain.view.key_of(turn),
        address=turn.address,
        method=turn.method,
        since=turn.started_at,
        queued=behind.total(),
        behind=_first_few([f"{n:,} × {it}" if n > 1 else it for it, n in behind.most_common()]),
        waits_for=_first_few(list(waits_for)),
        awaits_at=where.awaits_at,
        stack=where.stack,
        cancelled=turn.cancelled,
    )
