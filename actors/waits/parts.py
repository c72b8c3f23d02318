"""One task of an activity, as a vertex. Others wait for it as a lock's holder or as a reader."""

from msgspec import Struct

from unknot.actors.kernel.wait import Activity, Graph, Home, Task
from unknot.transport.recovery import Node


class Part(Struct, eq=False, weakref=True):
    owner: Activity | None
    """None once the task has let go."""
    task: Task | None
    ignoring: object = None
    """Its waits for this are left out."""
    key: str = ""

    @property
    def home(self) -> Home | None:
        return self.owner.home if self.owner is not None else None

    def describe(self, key: str, side: str, graph: Graph) -> Node | None:
        if self.owner is None or side:
            return None
        edges = graph.waits_of(self.owner, self.task, whole_turn=False, ignoring=self.ignoring)
        return graph.node_for(key, "task", edges, self.owner)

    def progress(self) -> None:
        """Nothing queues at a part."""
