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

    async def save(self, task: Task, context: ServerCallContext) -> None:
        await super().save(task, context)
        if task.status.state not in TERMINAL_TASK_STATES:
            return
        caller, size = caller_of(context), task.ByteSize()
        sizes = self._sizes[caller]
        self._bytes[caller] += size - sizes.pop(task.id, 0)
        sizes[task.id] = size
        while len(sizes) > MAX_FINISHED_TASKS or self._bytes[caller] > MAX_FINISHED_BYTES:
            oldest, size = sizes.popitem(last=False)
            self._bytes[caller] -= size
            await self.delete(oldest, context)
