"""The ASGI app: the agent's card, and the SDK's JSON-RPC endpoint."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from a2a.extensions.common import HTTP_EXTENSION_HEADER, get_requested_extensions
from a2a.server.context import ServerCallContext
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.request_handlers.response_helpers import agent_card_to_dict, build_error_response
from a2a.server.routes import DefaultServerCallContextBuilder, create_jsonrpc_routes
from a2a.types import AgentCard
from a2a.utils.constants import AGENT_CARD_WELL_KNOWN_PATH
from a2a.utils.errors import InvalidParamsError
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from unknot.bridges.a2a.card import describe
from unknot.bridges.a2a.executor import Executor, FirstMessages
from unknot.bridges.a2a.messages import MAX_DEPTH, text_skill
from unknot.bridges.a2a.sla import SLA_EXTENSION
from unknot.bridges.a2a.store import CALLER, BoundedTaskStore
from unknot.bridges.outside.entrance import MAX_DOMAINS, Caller, Entrance
from unknot.bridges.outside.skills import measure
from unknot.transport.checks import require_type
from unknot.transport.errors import CallDenied

MAX_REQUEST_BYTES = 4 * 1024**2
MAX_REQUEST_VALUES = 50_000
"""The SDK converts each to protobuf and back in Python, which holds up the loop."""

_ENVELOPE_DEPTH = 5  # the request, its params, the message, its parts, and the part


def app(
    ref: object,
    *,
    caller: Caller = "a2a",
    max_domains: int = MAX_DOMAINS,
    text: str | None = None,
    url: str | None = None,
    card: AgentCard | None = None,
) -> Starlette:
    """An A2A agent whose skills are the actor's handlers. Serve it on the federation's loop.

    Clients call as the domain named `caller`, which is started on first use. It may be a function
    from the HTTP request to a name, or to None for a caller to turn away; it may give up to
    `max_domains` names. `text` names the handler for plain text, if several could take it. `url`
    is where clients reach the app, if not where they found its card. `card` is merged into the
    card that is made from the actor.
    """
    entrance = Entrance(ref, "app", caller, max_domains)
    if url is not None:
        require_type("url", url, str)
        if not url.startswith(("http://", "https://")):
            raise ValueError(
                f"url must be whole, such as 'https://example.com/agent/', not {url!r}"
            )
    if card is not None:
        require_type("card", card, AgentCard)
    for_text = text_skill(entrance, text)
    handler = DefaultRequestHandler(
        Executor(entrance, for_text),
        BoundedTaskStore(),
        describe(entrance, for_text, url or "/", card),
        request_context_builder=FirstMessages(),
    )
    (rpc,) = create_jsonrpc_routes(handler, "/", _CallerContexts(), enable_v0_3_compat=True)

    async def show_card(request: Request) -> Response:
        here = str(request.url.replace(query="")).removesuffix(AGENT_CARD_WELL_KNOWN_PATH) + "/"
        return JSONResponse(agent_card_to_dict(describe(entrance, for_text, url or here, card)))

    async def answer(request: Request) -> Response:
        # A web page may post other types to any address, loopback too, without asking first.
        if not request.headers.get("content-type", "").partition(";")[0].strip().endswith("json"):
            raise HTTPException(415, "send the request with Content-Type: application/json")
        try:
            request.scope[CALLER] = entrance.identify(request)
        except CallDenied as denial:
            raise HTTPException(403, str(denial)) from None
        response: Response = await _refuse_excess(request) or await rpc.endpoint(request)
        if SLA_EXTENSION in get_requested_extensions(
            request.headers.getlist(HTTP_EXTENSION_HEADER)
        ):
            response.headers[HTTP_EXTENSION_HEADER] = SLA_EXTENSION
        return response

    @asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        try:
            yield
        finally:
            await handler.aclose()

    routes = [Route(AGENT_CARD_WELL_KNOWN_PATH, show_card), Route("/", answer, methods=["POST"])]
    return Starlette(routes=routes, lifespan=lifespan, max_body_size=MAX_REQUEST_BYTES)


async def _refuse_excess(request: Request) -> Response | None:
    try:
        body = await request.json()
    except (ValueError, RecursionError):
        return None  # the SDK has an answer for that
    depth, values = measure(body)
    if depth > MAX_DEPTH + _ENVELOPE_DEPTH:
        problem = f"data may be nested {MAX_DEPTH} levels deep: flatten it"
    elif values > MAX_REQUEST_VALUES:
        problem = f"a request may hold {MAX_REQUEST_VALUES:,} values: split it, or send text"
    else:
        return None
    given = body.get("id") if isinstance(body, dict) else None
    request_id = given if isinstance(given, str | int) else None
    return JSONResponse(build_error_response(request_id, InvalidParamsError(problem)))


class _CallerContexts(DefaultServerCallContextBuilder):
    def build(self, request: Request) -> ServerCallContext:
        context = super().build(request)
        context.state[CALLER] = request.scope[CALLER]
        return context
