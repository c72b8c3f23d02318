"""One task of an activity, as a vertex. Others wait for it as a lock's holder or as a reader."""

from msgspec import Struct

from unknot.actors.kernel.wait import Activity, Graph, Home, Task
from unknot.core.recovery import Node


class TaskPart(Struct, eq=False, weakref=True):
    owner: Activity | None
    """None once the task has let go."""
    task: Task | None
    ignoring: object = None
    """Its waits for this are left out."""
    heirs: tuple[Task, ...] = ()
    """Once `task` has ended, the first of these that has not takes its place."""
    key: str = ""

    @property
    def home(self) -> Home | None:
        return self.owner.home if self.owner is not None else None

    def describe(self, key: str, side: str, graph: Graph) -> Node | None:
        if self.owner is None or side:
            return None
        task = self.task
        if self.heirs and task is not None and task.done():
            task = next((heir for heir in self.heirs if not heir.done()), task)
        # With no task left, any of the activity's others may be the one that takes over.
        is_orphan = task is not None and task.done()
        edges = graph.waits_of(self.owner, task, whole_turn=is_orphan, ignoring=self.ignoring)
        return graph.node_for(key, "task", edges, self.owner)

    def progress(self) -> None:
        """Nothing queues at a part."""
