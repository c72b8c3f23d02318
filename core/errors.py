"""The errors that a call can end in."""

from collections.abc import Iterable
from typing import Literal, Self

from unknot.core.terms import Counter


class UnknotError(RuntimeError):
    """The root of unknot's errors.

    `started` is False when the call just made never began, so it is safe to send again; True when
    it ran; and None when that is unknown.
    """

    def __init__(self, message: str = "", *, started: bool | None = False) -> None:
        # Not `super()`: since 3.14 that is OSError's for `DeadlineExceeded`, which drops the text.
        BaseException.__init__(self, message)
        self.started = started
        self.arose: Literal["call", "handler", "state", "operator"] = "call"
        """Where a scheduled call went wrong, which decides whether it is sent again."""


class DeadlockError(UnknotError):
    """This call gave way so that others could finish.

    `cycle` holds the addresses in the order in which they waited, from the actor that this call
    was for. `retryable` is False when one chain made the whole knot, and so would make it again.
    """

    def __init__(
        self,
        message: str = "",
        *,
        cycle: Iterable[str] = (),
        retryable: bool = True,
        started: bool | None = False,
    ) -> None:
        super().__init__(message, started=started)
        self.cycle = tuple(cycle)
        self.retryable = retryable


class DeadlineExceeded(UnknotError, TimeoutError):
    """The chain's time ran out."""

    def __new__(cls, *args: object, **kwargs: object) -> Self:
        # An instance is laid out as an OSError, which the inherited `__new__` refuses to make.
        return TimeoutError.__new__(cls)


class HopLimitExceeded(UnknotError):
    """The chain grew longer than `max_hops`."""


class BudgetExceeded(UnknotError):
    """`spend` took nothing: the amount did not fit the chain's budget, or that was out of reach.

    `limit` is the budget that refused it, and `remaining` what that had left. Both are None if the
    domain that keeps the budget could not say.
    """

    def __init__(
        self,
        message: str = "",
        *,
        limit: float | None = None,
        remaining: float | None = None,
        started: bool | None = False,
    ) -> None:
        super().__init__(message, started=started)
        self.limit = limit
        self.remaining = remaining


class ActorNotFound(UnknotError):
    """There is no such actor or domain."""


class ActorStopped(UnknotError):
    """The actor has stopped, or is stopping."""


class DomainUnreachable(UnknotError):
    """The link to the domain, or the domain itself, is lost."""


class CallDenied(UnknotError):
    """The callee's domain does not take this call from the caller's domain."""


class InvalidCall(UnknotError):
    """There is no such handler, or a value is of the wrong type, too large or too deep."""


class AlreadyRan(InvalidCall):
    """A call with this key has taken effect, but has no reply to give, so its repeat ran nothing.

    It ran only in part, or its reply has been forgotten or no longer fits the handler.
    """

    def __init__(self, message: str = "", *, started: bool | None = True) -> None:
        super().__init__(message, started=started)


class RemoteError(UnknotError):
    """A handler raised an exception that cannot arrive as itself; `type_name` names its class."""

    def __init__(
        self, message: str = "", *, type_name: str = "", started: bool | None = True
    ) -> None:
        super().__init__(message, started=started)
        self.type_name = type_name


class SLALoadAssumptionUncertifiable(UnknotError):
    """The executor refused a task or contract, since it could not keep the promise.

    `required` and `certified` are slot-seconds. `counters` are what it could promise instead.
    """

    def __init__(
        self,
        message: str = "",
        *,
        required: float = 0.0,
        certified: float = 0.0,
        retry_after: float = 0.0,
        counters: Iterable[Counter] = (),
        started: bool | None = False,
    ) -> None:
        super().__init__(message, started=started)
        self.required = required
        self.certified = certified
        self.retry_after = retry_after
        self.counters = tuple(counters)


class Evicted(UnknotError):
    """A task that was taken as `Evictable` was cut, because certified work needed its slot."""


class RecoveryInterlockError(UnknotError):
    """A recovery, or a setting for it, could leave recoveries waiting on each other."""


class StoreError(UnknotError):
    """The store could not be opened, read or written, or what it holds does not fit the code.

    After a failed commit `started` is True and the turn was rolled back. If it is None, the store
    could not be asked whether it kept the commit: send the call again only through `once`.
    """


class RunCancelled(UnknotError):
    """The run was cancelled. Its handler may catch this, take more steps, and return."""

    def __init__(self, message: str = "", *, started: bool | None = True) -> None:
        super().__init__(message, started=started)


class RunPaused(UnknotError):
    """A run of the actor is paused, since its replay differs or it keeps ending its process."""


class RunNotFound(UnknotError):
    """The calling domain has no run of this id at this handler."""


def first_leaf(error: BaseException) -> BaseException:
    """The error itself or, of a group, its first member that is no group."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


def is_retryable_deadlock(error: BaseException | None, address: str | None = None) -> bool:
    """Whether a call only gave way in deadlocks, none of which the actor at `address` was in."""
    if isinstance(error, ExceptionGroup):
        return all(is_retryable_deadlock(each, address) for each in error.exceptions)
    return isinstance(error, DeadlockError) and error.retryable and address not in error.cycle
