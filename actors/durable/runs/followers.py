"""A call that waits for a run, and its place in the wait graph."""

from typing import Literal, Protocol

from unknot.actors.durable.runs.states import ARRIVING, QUEUED, State
from unknot.actors.kernel.call import Call
from unknot.actors.kernel.outcome import with_started
from unknot.actors.kernel.wait import Graph
from unknot.core.errors import (
    UnknotError,
)
from unknot.core.recovery import Node


class Followed(Protocol):
    """What a follower needs of its run."""

    state: State
    turn: Call | None
    followers: dict["Follower", None]

    def on_owner_left(self, call: Call) -> None: ...


class Follower:
    """The `Parking` of a call that waits for a run: until it is stored, or until it has ended.

    A caller that `owns` the run made it with a plain call, and so cancels it by leaving.
    """

    def __init__(
        self, call: Call, run: Followed, mode: Literal["starts", "owns", "watches"]
    ) -> None:
        self.call, self.run, self.mode = call, run, mode
        run.followers[self] = None

    @property
    def started(self) -> bool:
        return self.run.state not in (ARRIVING, QUEUED)

    @property
    def status(self) -> str:
        return "running" if self.started else "queued"

    def describe(self, call: Call, key: str, graph: Graph) -> Node | None:
        turn = self.run.turn
        if self.mode == "starts" or turn is None or not call.is_open():
            return None
        if not turn.started:
            return call.describe_unstarted(key, graph)
        if self.mode == "watches":  # it can give way, and the run goes on
            return graph.node_for(key, "queued", graph.edges_to([turn]), call)
        return Node(key, "group", graph.edges_to([turn]))

    def leave(self, call: Call) -> None:
        call.site.watcher.forget(call)
        if self.run.followers.pop(self, True) is None and self.mode == "owns":
            self.run.on_owner_left(call)

    def can_be_handed_back(self) -> bool:
        """Whether its request, if it is sent to the next owner, joins the same run there.

        A call with a key needs no such help, since its caller sends it again.
        """
        return self.mode == "owns" and bool(self.call.caller) and self.call.call_key is None

    def move_to(self, run: Followed) -> None:
        del self.run.followers[self]
        self.run, run.followers[self] = run, None

    def answer(self, result: object, error: BaseException | None = None) -> None:
        self.run.followers.pop(self, None)
        if error is None:
            self.call.answer(result)
        else:
            self.call.deliver(
                with_started(error, error.started) if isinstance(error, UnknotError) else error
            )
        self.call.cancel()
