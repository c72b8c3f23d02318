"""What a durable turn has done since its last commit. It has no I/O."""

from collections.abc import Callable
from typing import Any, Final

from msgspec import Struct

from unknot.actors.kernel.call import RUNNING, Call
from unknot.actors.kernel.chain import current_options
from unknot.actors.kernel.wait import current_activity
from unknot.core.errors import InvalidCall, StoreError, UnknotError
from unknot.storage.rows import MAX_CHANGE_BYTES, Change, Receipt, ScheduledCall, State

MAX_CALLS_PER_COMMIT: Final = 10_000
UNREAD: Final = object()


class Transaction(Struct, eq=False):
    """The work of one turn, and of the call-backs that join it."""

    turns: dict[Call, Receipt | None] = {}
    """In the order in which they began, each with the receipt that it is to leave."""
    state: Any = UNREAD
    failure: str = ""
    """Why it has been rolled back, if it has. Turns that still run in it can then only fail."""
    is_unstorable: bool = False
    """Whether that is the fault of a value, and so would happen again."""
    is_reader: bool = False
    read_from: bytes | None = None
    """For a reader, the commit that its state is a copy of."""
    added_bytes: int = 0
    on_use: Callable[[], None] | None = None
    """For a run, called whenever its code asks for the state."""
    finish: str | None = None
    """The id of the run's call that the commit ends."""
    forget: bool = False
    receipts: dict[str, Receipt] = {}
    unscheduled: dict[str, None] = {}
    calls: dict[tuple[str, str], ScheduledCall] = {}

    def check(self, what: str, address: str, *, writes: bool) -> Call:
        """The running turn, which must be one of its own. `what` is named in any error."""
        call = current_activity.get()
        if not isinstance(call, Call) or call.state is not RUNNING or call not in self.turns:
            raise outside_turn(what, address)
        if self.failure:
            raise rolled_back(call, self.failure, self.is_unstorable)
        if writes and self.is_reader:
            raise RuntimeError(
                f"{what} cannot be used in {call.label}, which is a reader and so cannot write: "
                "take @reader off, or do this in another handler"
            )
        if writes and call.is_run:
            refuse_in_step(what)
        return call

    def count_bytes(self, count: int) -> None:
        """Refuse at once what could not be written in one commit."""
        if self.added_bytes + count > MAX_CHANGE_BYTES:
            raise InvalidCall(
                f"one commit holds {MAX_CHANGE_BYTES >> 20} MiB of entries and scheduled calls: "
                "`await self.commit()` first"
            )
        self.added_bytes += count

    def schedule(self, call: ScheduledCall) -> None:
        key = ("id", call.id) if call.name is None else ("name", call.name)
        self.calls.pop(key, None)
        if len(self.calls) >= MAX_CALLS_PER_COMMIT:
            raise InvalidCall(
                f"{call.sender} has scheduled {MAX_CALLS_PER_COMMIT:,} calls since its last "
                "commit, which is the limit: `await self.commit()` first"
            )
        self.count_bytes(len(call.payload))
        self.calls[key] = call

    def unschedule(self, name: str) -> None:
        self.unscheduled[name] = None
        self.calls.pop(("name", name), None)

    def forget_all(self) -> None:
        self.forget, self.state = True, UNREAD
        self.calls.clear()
        for key, receipt in self.receipts.items():
            self.receipts[key] = receipt.forgotten()

    def mark_as_begun(self, call: Call) -> None:
        """The call's work so far is part of the next commit, so a repeat must not run."""
        if (receipt := self.turns[call]) is not None:
            self.receipts.setdefault(receipt.key, receipt)

    def beats(self) -> list[ScheduledCall]:
        """The new repeating calls that may be pending already, as each start of an actor asks."""
        calls = () if self.forget else self.calls.values()
        return [
            each
            for each in calls
            if each.repeats and each.name and each.name not in self.unscheduled
        ]

    def removes(self, call: ScheduledCall) -> bool:
        return self.forget or call.name in self.unscheduled or ("name", call.name) in self.calls

    def lender_of(self, call: Call) -> Call | None:
        """An earlier turn that still runs, and so will decide the fate of this one's work."""
        for turn in self.turns:
            if turn is call:
                break
            if turn.state is RUNNING:
                return turn
        return None

    def take_change(self, address: str, revision: int, state: State | None) -> Change | None:
        """All that there is to write, if anything. The transaction goes on from there."""
        self.added_bytes = 0
        if not (self.forget or self.receipts or self.unscheduled or self.calls):
            return None if state is None else Change(address, revision, False, state)
        calls = tuple(self.calls.values())
        names = self.unscheduled | {each.name: None for each in calls if each.name is not None}
        receipts = tuple(self.receipts.values())
        change = Change(address, revision, self.forget, state, receipts, tuple(names), calls)
        change.finish, self.finish = self.finish, None
        self.forget, self.receipts, self.unscheduled, self.calls = False, {}, {}, {}
        return change


def refuse_in_step(what: str) -> None:
    options = current_options.get()
    if options is not None and options.scope is not None and options.scope.is_in_step():
        raise RuntimeError(
            f"{what} cannot be used inside a step, since a replay would not do it again: "
            "return from the step, and then do it"
        )


def rolled_back(call: Call, why: str, is_unstorable: bool = False) -> UnknotError:
    error = StoreError(f"{call.label} was rolled back: {why}", started=True)
    error.arose = "state" if is_unstorable else "call"
    return call.own_error(error)


def outside_turn(what: str, address: str) -> RuntimeError:
    return RuntimeError(
        f"{what} works only inside a turn of {address}: use it in a handler, a hook or a tick, "
        "and from background work call a handler through a ref"
    )
