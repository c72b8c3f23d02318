"""The part of `Actor` that the runtime relies on: its two hooks, and the way to its mailbox."""

from contextvars import ContextVar

from unknot.actors.kernel.mailbox import Mailbox

under_construction: ContextVar[Mailbox | None] = ContextVar("unknot.constructing", default=None)
"""Set while a factory runs, so that `__init__` can already use `self.address` and `self.ref`."""


class Instance:
    __slots__ = ("__unknot__",)
    __unknot__: Mailbox

    async def on_start(self) -> None:
        """Override this to set up. It runs as a turn, before any call.

        If it raises, so does `spawn`. It runs in the same task and context as `on_stop`, so a
        client or task group that it opens can be closed there. It is bound by the deadline of the
        turn that spawns it, but the tasks that it leaves running are not.
        """

    async def on_stop(self) -> None:
        """Override this to tear down. It runs as a turn, after the last call.

        It also runs before a restart replaces this instance, but not if `on_start` failed. An
        exception from it is logged, and becomes a `call.lost` event.
        """


def has_hook(instance: object, hook: str) -> bool:
    return getattr(type(instance), hook) is not getattr(Instance, hook)


def mailbox_of(instance: object) -> Mailbox:
    mailbox: Mailbox | None = getattr(instance, "__unknot__", None) or under_construction.get()
    if mailbox is None:
        raise RuntimeError(
            f"this {type(instance).__name__} was not spawned: "
            "use `await domain.spawn(factory, name)` and call it through the ref"
        )
    return mailbox
