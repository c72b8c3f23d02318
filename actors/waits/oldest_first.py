"""The order of dispatch of an actor that has been in a knot.

First come, first served lets young jobs take the slots that older ones are about to need, so that
they knot with them and give way, again and again. This order serves the oldest chain first. It owns
an index of its mailbox's queue, and steps down when the queue is empty.

Calls from one task still start in order. A task awaits each call before its next, unless the call
is a tell, and what it sends next can be older only if the tell began a chain. So no call starts
ahead of such a tell from the same sender.
"""

import heapq
import itertools
from collections import OrderedDict

from unknot.actors.kernel.call import Call
from unknot.actors.kernel.mailbox import Mailbox

_ANY_TURN = object()

_Entry = tuple[int, str, int, int, Call]


def serve_oldest_first(mailbox: Mailbox) -> None:
    """An actor that has an order already, as for its SLAs, keeps it."""
    if mailbox.order is None and mailbox.has_waiting():
        mailbox.use_order(OldestFirst(mailbox))


class OldestFirst:
    def __init__(self, mailbox: Mailbox) -> None:
        self._mailbox = mailbox
        self._heap: list[_Entry] = []
        """It may still hold calls that have left."""
        self._numbers = itertools.count()
        self._arrivals: dict[Call, int] = {}
        self._tells: dict[object, OrderedDict[Call, None]] = {}
        self._senders: dict[Call, tuple[object, ...]] = {}
        for call in itertools.islice(mailbox.waiting(), mailbox.queued):
            self.add(call)

    def add(self, call: Call) -> None:
        chain = call.chain
        arrival = self._arrivals[call] = next(self._numbers)
        began = call.home.clock.stamp(chain.born)  # rounded alike in every domain
        heapq.heappush(self._heap, (began, chain.origin, chain.id, arrival, call))
        if call.kind == "tell" and call.hops == 1:
            self._senders[call] = (call.sent_by, _ANY_TURN) if call.sent_by else (_sender(call),)
            for sender in self._senders[call]:
                self._tells.setdefault(sender, OrderedDict())[call] = None

    def discard(self, call: Call) -> None:
        del self._arrivals[call]
        for sender in self._senders.pop(call, ()):
            tells = self._tells[sender]
            del tells[call]
            if not tells:
                del self._tells[sender]
        if len(self._heap) > 2 * len(self._arrivals) + 16:
            self._heap = [entry for entry in self._heap if entry[-1] in self._arrivals]
            heapq.heapify(self._heap)
        self._step_down_if_empty()

    def take(self) -> Call:
        while (call := self._heap[0][-1]) not in self._arrivals:
            heapq.heappop(self._heap)
        if tells := self._tells.get(_sender(call)):
            call = min(call, next(iter(tells)), key=self._arrivals.__getitem__)
        self.discard(call)
        return call

    def ended(self, call: Call, error: BaseException | None) -> None:
        """The order does not depend on how turns end."""

    def preempt(self) -> None:
        """It never fails a turn."""

    def _step_down_if_empty(self) -> None:
        if not self._arrivals and self._mailbox.order is self:
            self._mailbox.use_order(None)


def _sender(call: Call) -> object:
    """Where the task is not known, a whole domain, or all of this one's turns, count as one."""
    return call.caller or call.sent_by or call.task or (_ANY_TURN if call.hops > 1 else None)
