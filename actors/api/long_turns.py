"""Finds the turns that are stuck, and the oldest of the rest, when a snapshot is taken."""

import heapq
from collections import Counter
from collections.abc import Container
from itertools import islice
from typing import cast

from unknot.actors.api.activity import TurnInfo
from unknot.actors.domain.runtime import DomainRuntime
from unknot.actors.kernel.call import Call
from unknot.actors.kernel.mailbox import Mailbox
from unknot.actors.waits.stacks import activity_behind, trace
from unknot.actors.waits.streams import ItemWait, RoomWait

STUCK_AFTER = 120.0
"""With no queue behind it, or with detection off, no `turn.stalled` reports a turn."""
SLOW_AFTER = 5.0
MAX_STUCK = 20
MAX_SLOW = 10
_MAX_NAMED = 5


def long_turns(
    domains: list[DomainRuntime], knotted: Container[str]
) -> tuple[list[TurnInfo], int, list[TurnInfo]]:
    """The stuck, how many more are stuck, and the slow. A turn in a knot is told of as the knot."""
    live = [domain for domain in domains if not domain.home.halted]
    views = {domain.name: domain.view for domain in live}
    stalled = {
        activity_behind(views[name].find(key))[0]
        for domain in live
        for name, key in domain.watcher.detector.stalled_turns()
        if name in views
    }
    stuck: list[tuple[Call, DomainRuntime]] = []
    slow: list[tuple[Call, DomainRuntime]] = []
    for domain in live:
        now = domain.home.time()
        busy = (mailbox for mailbox in domain.directory.mailboxes() if mailbox.running)
        for turn in (turn for mailbox in busy for turn in mailbox.turns() if turn.started):
            age = now - turn.started_at
            # A stream may rightly be open for hours.
            is_overdue = age >= STUCK_AFTER and turn.kind != "stream"
            if turn in stalled or (is_overdue and turn.address not in knotted):
                stuck.append((turn, domain))
            elif age >= SLOW_AFTER and turn.address not in knotted:
                slow.append((turn, domain))
    worst = heapq.nsmallest(
        MAX_STUCK, stuck, key=lambda each: (-_mailbox(each[0]).queued, each[0].started_at)
    )
    oldest = heapq.nsmallest(MAX_SLOW, slow, key=lambda each: each[0].started_at)
    return [_info(*it) for it in worst], len(stuck) - len(worst), [_info(*it) for it in oldest]


def _mailbox(turn: Call) -> Mailbox:
    return cast(Mailbox, turn.mailbox)


def _info(turn: Call, domain: DomainRuntime) -> TurnInfo:
    mailbox, where = _mailbox(turn), trace(turn.runner)
    behind = Counter(
        f"{call.method} from {(call.owner and call.owner.address) or call.caller_domain}"
        for call in mailbox.waiting()
    )
    waits = (wait for wait in turn.waits or () if not isinstance(wait, ItemWait | RoomWait))
    waits_for = dict.fromkeys(wait.label for wait in waits if wait.is_open())
    return TurnInfo(
        call_id=domain.view.key_of(turn),
        address=turn.address,
        method=turn.method,
        since=turn.started_at,
        queued=behind.total(),
        behind=tuple(f"{n:,} × {it}" if n > 1 else it for it, n in behind.most_common(_MAX_NAMED)),
        waits_for=tuple(islice(waits_for, _MAX_NAMED)),
        awaits_at=where.awaits_at,
        stack=where.stack,
    )
