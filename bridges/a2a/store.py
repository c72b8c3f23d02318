"""The SDK's task store, with each caller's tasks apart and the oldest finished ones forgotten."""

from collections import Counter, OrderedDict, defaultdict

from a2a.server.context import ServerCallContext
from a2a.server.tasks import InMemoryTaskStore
from a2a.types import Task
from a2a.utils.constants import TERMINAL_TASK_STATES

CALLER = "unknot.caller"
"""The key of the caller's domain, in a request's scope and in its call context's state."""

MAX_FINISHED_TASKS = 1024
MAX_FINISHED_BYTES = 64 * 1024**2


def caller_of(context: ServerCallContext) -> str:
    return str(context.state[CALLER])


class BoundedTaskStore(InMemoryTaskStore):
    """Tasks in memory, bounded for each caller so that none can push another's out."""

    def __init__(self) -> None:
        super().__init__(owner_resolver=caller_of)
        self._sizes: defaultdict[str, OrderedDict[str, int]] = defaultdict(OrderedDict)
        self._bytes: Counter[str] = Counter()
        self._open_runs: defaultdict[str, set[str]] = defaultdict(set)

    async def save(self, task: Task, context: ServerCallContext) -> None:
        await super().save(task, context)
        if task.status.state in TERMINAL_TASK_STATES:
            await self._count(task, context)

    async def remember(self, task: Task, context: ServerCallContext) -> None:
        """Keep a run's task for `ListTasks`. Its run has the truth, so it may be forgotten open."""
        await super().save(task, context)
        runs = self._open_runs[caller_of(context)]
        (runs.discard if task.status.state in TERMINAL_TASK_STATES else runs.add)(task.id)
        await self._count(task, context)

    def open_runs(self, context: ServerCallContext) -> list[str]:
        """The ids of the caller's remembered tasks that were open when last seen."""
        return sorted(self._open_runs[caller_of(context)])

    async def _count(self, task: Task, context: ServerCallContext) -> None:
        caller, size = caller_of(context), task.ByteSize()
        sizes = self._sizes[caller]
        self._bytes[caller] += size - sizes.pop(task.id, 0)
        sizes[task.id] = size
        while len(sizes) > MAX_FINISHED_TASKS or self._bytes[caller] > MAX_FINISHED_BYTES:
            oldest, size = sizes.popitem(last=False)
            self._bytes[caller] -= size
            self._open_runs[caller].discard(oldest)
            await self.delete(oldest, context)
