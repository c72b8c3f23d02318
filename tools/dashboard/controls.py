"""The routes by which an operator looks an actor up, ends calls, or resends them.

They act only on a request that has the operator's token, and never on one from a web page.
"""

import asyncio
import hmac
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

from msgspec import to_builtins
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from unknot.actors.api import aborts, lookup
from unknot.actors.api.activity import TurnInfo
from unknot.actors.api.federation import Federation
from unknot.actors.api.support import nodes_of, owner_of
from unknot.core.errors import UnknotError
from unknot.dashboard.moments import aged
from unknot.journal.phrases import clipped, listed
from unknot.journal.status import TOKEN_VARIABLE, Aborted, Drained, Turn, check_token

T = TypeVar("T")

SECONDS_TO_BEGIN = 10.0
SECONDS_TO_REMEDY = 15.0
_MAX_SEARCH = 1000


class Controls:
    """The operator's routes. Make it on the app's loop. Its routes run on the server's."""

    def __init__(self, federation: Federation, token: str | None) -> None:
        if token is not None:
            check_token("operator_token", token)
        self._federation, self._token = federation, token
        self._loop = asyncio.get_running_loop()

    def routes(self) -> list[Route]:
        return [
            Route("/abort", self._abort, methods=["POST"]),
            Route("/drain", self._drain, methods=["POST"]),
            Route("/resend", self._resend, methods=["POST"]),
            Route("/cancel", self._cancel, methods=["POST"]),
            Route("/lookup", self._look_up),
        ]

    async def _look_up(self, request: Request) -> Response:
        """It changes nothing and shows no value, so like the page it needs no token."""
        text = request.query_params.get("address", "")
        if not text.strip() or len(text) > _MAX_SEARCH:
            raise HTTPException(
                400, f"give an address, or up to {_MAX_SEARCH:,} characters of words"
            )
        found = await self._run(partial(lookup.look_up, self._federation, text))
        return JSONResponse(to_builtins(found))

    async def _resend(self, request: Request) -> Response:
        force = request.query_params.get("force") == "true"
        return await self._remedy(request, partial(lookup.resend, self._federation, force=force))

    async def _cancel(self, request: Request) -> Response:
        return await self._remedy(request, partial(lookup.cancel, self._federation))

    async def _remedy(
        self, request: Request, action: Callable[[str], Awaitable[lookup.Remedy]]
    ) -> Response:
        self._authorise(request)
        if not (call_id := request.query_params.get("id")):
            raise HTTPException(400, f"name the dead letter, as in {request.url.path}?id=ID")
        try:
            outcome = await self._run(lambda: asyncio.wait_for(action(call_id), SECONDS_TO_REMEDY))
        except (UnknotError, TimeoutError) as error:
            why = str(error) or f"no answer came in {SECONDS_TO_REMEDY:g} s"
            raise HTTPException(503, f"it may not have been done, so look again: {why}") from None
        return JSONResponse(to_builtins(lookup.Remedied(outcome)))

    async def _abort(self, request: Request) -> Response:
        self._authorise(request)
        call_id = request.query_params.get("call_id")
        if not call_id:
            raise HTTPException(400, "name the call, as in /abort?call_id=ID")

        async def abort() -> Aborted:
            outcome = await aborts.abort(self._federation, call_id)
            if outcome.was_found:
                return Aborted(True, "", outcome.is_remote, self._aged(outcome.unended))
            return Aborted(False, clipped(self._whereabouts(call_id)))

        return JSONResponse(to_builtins(await self._run(abort)))

    async def _drain(self, request: Request) -> Response:
        self._authorise(request)

        async def drain() -> Drained:
            unended, omitted = await aborts.drain(self._federation)
            return Drained(True, self._other_nodes(), self._aged(unended), omitted)

        return JSONResponse(to_builtins(await self._run(drain)))

    def _aged(self, turns: list[TurnInfo]) -> list[Turn]:
        return [aged(turn, self._loop.time()) for turn in turns]

    def _other_nodes(self) -> list[str]:
        return [each.node for each in nodes_of(self._federation) if not each.here]

    def _whereabouts(self, subject: str) -> str:
        """A call's id begins with the node that made it, which has it for as long as it is open."""
        others, maker = self._other_nodes(), subject.partition(":")[0]
        if "/" in maker and (owner := owner_of(self._federation, subject)) is not None:
            who = f"Node {owner}" if owner in others else "This node"
            return f"That is an address, not a call id. {who} has it, and its `ps` gives the ids."
        if maker in others:
            return f"Node {maker} made it: abort it there."
        if others and maker not in (each.node for each in nodes_of(self._federation)):
            return f"It may be open on another node: {listed(others)}."
        return ""

    def _authorise(self, request: Request) -> None:
        # A browser adds these to every POST, and no page can take them off.
        if "origin" in request.headers or "sec-fetch-site" in request.headers:
            raise HTTPException(403, "a web page may not change the app: use the unknot command")
        if self._token is None:
            raise HTTPException(
                403,
                f"the app was started without an operator's token: set {TOKEN_VARIABLE} for "
                "`unknot serve`, or pass operator_token to `unknot.dashboard.serve`",
            )
        given = request.headers.get("authorization", "")
        if not hmac.compare_digest(given.encode(), f"Bearer {self._token}".encode()):
            raise HTTPException(
                401, "that is not the app's operator's token", {"WWW-Authenticate": "Bearer"}
            )

    async def _run(self, action: Callable[[], Awaitable[T]]) -> T:
        """An action that a blocked loop has not begun in time never runs, so a refusal is true."""
        begun: Future[None] = Future()

        async def act() -> T:
            if not begun.set_running_or_notify_cancel():
                raise asyncio.CancelledError
            return await action()

        result = asyncio.wrap_future(asyncio.run_coroutine_threadsafe(act(), self._loop))
        await asyncio.wait([result], timeout=SECONDS_TO_BEGIN)
        if begun.cancel():
            raise HTTPException(503, "the app's event loop is blocked, so nothing was done")
        return await result
