"""`unknot serve`'s options for the live dashboard and the journal."""

import os
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from cyclopts import Parameter

from unknot import Federation
from unknot.cli.output import BadInput, Flag
from unknot.cli.pages import first_bytes, listening, require_dashboard
from unknot.journal import Journal
from unknot.journal.reader import begins_a_journal
from unknot.journal.status import TOKEN_VARIABLE, check_token


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Watching:
    """How to see what the domains do.

    Parameters
    ----------
    dashboard
        Serve the live dashboard on loopback. If UNKNOT_OPERATOR_TOKEN is set, those who have it
        may use `unknot abort` and `unknot drain`.
    dashboard_port
        Its port. Any that is free, unless given.
    journal
        Append events and waits to this file, for `unknot dashboard`.
    """

    dashboard: Flag = False
    dashboard_port: int | None = None
    journal: Path | None = None

    def check(self) -> None:
        if self.dashboard:
            require_dashboard()
        elif self.dashboard_port is not None:
            raise BadInput("--dashboard-port has no effect without --dashboard")

    @asynccontextmanager
    async def watch(
        self, federation: Federation, say: Callable[[str], None]
    ) -> AsyncIterator[None]:
        """Enter it before the federation, so that a shutdown that hangs is seen too."""
        async with AsyncExitStack() as stack:
            url, token = None, os.environ.get(TOKEN_VARIABLE) or None
            if self.dashboard:
                from unknot.dashboard import serve

                with listening():
                    if token is not None:
                        check_token(TOKEN_VARIABLE, token)
                    server = serve(federation, port=self.dashboard_port or 0, operator_token=token)
                    url = await stack.enter_async_context(server)
            if self.journal is not None:
                try:
                    _require_journal(self.journal)
                    await stack.enter_async_context(Journal(federation, self.journal))
                except OSError as error:
                    cause = f"{self.journal}: {error.strerror}"
                    raise BadInput(f"--journal cannot write {cause}") from None
            if url is not None:
                say(f"dashboard at {url}" + (" (abort and drain are on)" if token else ""))
            yield


def _require_journal(path: Path) -> None:
    if not begins_a_journal(first_bytes(path)):
        raise BadInput(f"--journal would append to {path}, which is no journal: name another file")
