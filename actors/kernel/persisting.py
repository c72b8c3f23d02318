"""A call that is sent again while its receiver is away. Its key, or its nature, makes that safe."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, Final, TypeVar

from unknot.actors.kernel.chain import Options, changed_options, current_options
from unknot.actors.kernel.handlers import Handler
from unknot.actors.kernel.patience import PATIENCE_SECONDS, next_pause
from unknot.actors.kernel.wait import Sender
from unknot.core.errors import (
    ActorNotFound,
    ActorStopped,
    CallDenied,
    DomainUnreachable,
    RunPaused,
    StoreError,
    UnknotError,
)
from unknot.core.keys import CallKey

T = TypeVar("T")

IN_STEP_SECONDS: Final = 3600.0
"""How long a step's call waits for its receiver. Any other call waits `PATIENCE_SECONDS`."""
_LONGEST_PAUSE: Final = 1.0
_AWAY: Final = (DomainUnreachable, StoreError)
_MOVING: Final = (*_AWAY, ActorStopped)
_NOT_THERE: Final = (ActorNotFound, ActorStopped, CallDenied)
_STEP_OUTLASTS: Final = (*_AWAY, *_NOT_THERE, RunPaused)
"""The next process resumes a paused run, so that must not become a step's outcome."""


class Persistence:
    """The tries of one call.

    A first try that never started is the outcome, as for any other call, with two exceptions. A
    call that `waits` anyway goes on while its actor moves, or the domain or its store is away. And
    a step's call goes on in any case, since a run may be resumed before the rest of the app is up.
    """

    def __init__(self, router: Sender, *, waits: bool = False) -> None:
        options = current_options.get() or Options()
        self._router, self._time = router, router.home.time
        self._scope = options.scope if options.scope and options.scope.is_in_step() else None
        self._waits = waits
        self._may_have_run = False
        self._sent_at = self._time()
        self._deadline = None if options.timeout is None else self._sent_at + options.timeout
        self._failing_since: float | None = None

    def options(self) -> dict[str, Any]:
        """What to change for the next try, so that the tries share one timeout."""
        if self._deadline is None:
            return {}
        return {"timeout": max(0.0, self._deadline - self._time())}

    async def call(self, send: Callable[[], Awaitable[T]], key: CallKey | None) -> T:
        while True:
            try:
                with changed_options(call_key=key, is_persistent=True, **self.options()):
                    return await send()
            except UnknotError as error:
                await self.wait_or_raise(error)

    def succeeded(self) -> None:
        self._failing_since, self._may_have_run = None, True

    async def wait_or_raise(self, error: UnknotError) -> None:
        now, router, scope = self._time(), self._router, self._scope
        self._may_have_run |= error.started is not False
        if self._failing_since is None or now - self._sent_at > PATIENCE_SECONDS / 5:
            self._failing_since = now  # the last try was taken, and was open for a good while
        waited = now - self._failing_since
        if scope is not None:
            goes_on = isinstance(error, _STEP_OUTLASTS) and waited < IN_STEP_SECONDS
        else:
            passing = _AWAY + _NOT_THERE if self._may_have_run else _MOVING if self._waits else ()
            is_leaving = router.is_closing() or router.home.halted
            goes_on = isinstance(error, passing) and waited < PATIENCE_SECONDS and not is_leaving
        if not goes_on or error.arose != "call":
            if self._may_have_run and error.started is False and error.arose == "call" and waited:
                error.started = None
            raise error
        pause = asyncio.sleep(next_pause(waited, _LONGEST_PAUSE))
        await (pause if scope is None else scope.stand_by(pause))
        self._sent_at = self._time()


async def call_with_key(
    router: Sender, address: str, handler: Handler, send: Callable[[], Awaitable[T]]
) -> T:
    """A call from a run, or to a resumable handler. Either can be sent again under one key."""
    options = current_options.get() or Options()
    scope, key = options.scope, options.call_key
    if scope is not None:
        own = scope.key_for(address, handler.name)
        key = key or own
    key = key or CallKey("step", new_id(router))
    call = Persistence(router).call(send, key)
    # A child run carries on by itself, so its parent need not wait for it before a deploy.
    return await (scope.stand_by(call) if scope is not None and handler.keep is not None else call)


def new_id(router: Sender) -> str:
    """A name that no other process will choose, and that a simulation repeats."""
    return router.home.new_key().partition(":")[2]
