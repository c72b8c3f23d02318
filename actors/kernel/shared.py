"""A call whose outcome other calls wait for.

The followers are parked, and each is a vertex of the wait graph with an edge to the shared call, so
a knot through one is found like any other.
"""

from collections.abc import Callable
from typing import Any

from unknot.actors.kernel.call import BLOCKED, QUEUED, Call
from unknot.actors.kernel.wait import Graph
from unknot.core.errors import UnknotError
from unknot.core.recovery import Node


class SharedCall:
    """The `Reply` of one call, and the `Parking` of its followers.

    `call` is a copy of `first` that is nobody's wait, and its maker sends it to the mailbox. Once
    started it outlives its followers, and one that comes after its end is answered at once.

    Args:
        on_end: Called when the outcome is known, before the followers hear it.
        needs_follower: The call is withdrawn if its last follower leaves before it has started.
    """

    def __init__(
        self, first: Call, on_end: Callable[["SharedCall", Call], None], *, needs_follower: bool
    ) -> None:
        self.call: Call | None = first.copy_for(self)
        """None once it has ended."""
        self.result: Any = None
        self.error: BaseException | None = None
        self._followers: dict[Call, None] = {}
        self._on_end, self._needs_follower = on_end, needs_follower

    def follow(self, call: Call) -> None:
        """Give the outcome to a call that its mailbox has parked on this."""
        self._followers[call] = None
        if self.done():
            self._answer(call)

    # What the followers ask.

    @property
    def started(self) -> bool:
        return self.call is None or self.call.started

    @property
    def status(self) -> str:
        return "queued" if self._is_queued() else "running"

    def describe(self, call: Call, key: str, graph: Graph) -> Node | None:
        if self.call is None or self._is_queued():
            return call.describe_unstarted(key, graph)
        return Node(key, "group", graph.edges_to([self.call]))

    def leave(self, call: Call) -> None:
        del self._followers[call]
        if self._needs_follower and not self._followers and self.call and not self.call.started:
            self.call.cancel()

    # What the shared call reports.

    def done(self) -> bool:
        return self.call is None

    def set_result(self, result: Any) -> None:
        self.result = result
        self._end()

    def set_exception(self, error: BaseException) -> None:
        self.error = error
        self._end()
        error.__traceback__ = None  # or a kept outcome would keep the handler's frames

    def cancel(self) -> None:
        if not self.done():
            self.set_exception(UnknotError("the call was cancelled", started=False))

    def _is_queued(self) -> bool:
        return self.call is not None and self.call.state in (QUEUED, BLOCKED)

    def _end(self) -> None:
        ended, self.call = self.call, None
        assert ended is not None
        self._on_end(self, ended)
        for call in list(self._followers):
            self._answer(call)

    def _answer(self, call: Call) -> None:
        if self.error is not None:
            call.deliver(self.error)
        else:
            call.answer(self.result)
        call.cancel()
