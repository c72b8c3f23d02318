"""Work that holds no slot and that nobody awaits, such as a failed turn's compensations."""

import asyncio
from collections.abc import Awaitable, Callable

from unknot.actors.kernel.patience import PATIENCE_SECONDS, next_pause
from unknot.actors.kernel.tasks import OwnedTask
from unknot.actors.kernel.wait import Activity, Home, Sender, Site
from unknot.core.errors import (
    ActorNotFound,
    ActorStopped,
    CallDenied,
    DeadlockError,
    DomainUnreachable,
    StoreError,
)

Work = Callable[[], Awaitable[object]]

_MAY_PASS = (ActorNotFound, ActorStopped, CallDenied, DomainUnreachable, StoreError)
_LAST_SECONDS = 0.5
"""How long a compensation is kept once a shutdown has begun."""
_LONGEST_PAUSE = 2.0
"""A shutdown waits out a compensation's pause, so that it gets a last try."""


class Background(Activity):
    """The activity of one piece of background work."""

    home: Home
    works_for: str
    actors_site: Site | None

    @property
    def address(self) -> str:
        return self.works_for

    @property
    def site(self) -> Site | None:
        return self.actors_site

    async def run(self, work: Work) -> None:
        task = asyncio.current_task()
        assert isinstance(task, OwnedTask)
        try:
            await work()
        except (asyncio.CancelledError, Exception) as error:
            task.cancel_waits()
            if isinstance(error, asyncio.CancelledError):
                raise
            self.home.events.report_lost(self.address, self.method, error)


async def compensate(router: Sender, address: str, calls: list[Work]) -> None:
    """Newest first. One that cannot start yet holds up those before it."""
    home, left = router.home, list(calls)
    since: float | None = None
    try:
        while left:
            try:
                await left[-1]()
            except Exception as error:
                since = home.time() if since is None else since
                waited = home.time() - since
                patience = _LAST_SECONDS if router.is_closing() else PATIENCE_SECONDS
                if _may_start_later(error) and waited < patience:
                    await asyncio.sleep(next_pause(waited, _LONGEST_PAUSE))
                    continue
                home.events.report_lost(address, "compensate", error)
            left.pop()
            if not router.is_closing():  # in a shutdown they share their last seconds
                since = None
    except asyncio.CancelledError:
        cut = f"the domain shut down before {len(left)} of a turn's compensations had ended"
        home.events.report_lost(address, "compensate", ActorStopped(cut, started=None))
        raise


def _may_start_later(error: Exception) -> bool:
    if isinstance(error, DeadlockError):
        return error.started is False and error.retryable
    return isinstance(error, _MAY_PASS) and error.started is False
