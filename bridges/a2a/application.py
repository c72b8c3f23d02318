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
from unknot.bridges.a2a.executor import HEADERS
from unknot.bridges.a2a.messages import text_skill
from unknot.bridges.a2a.parts import MAX_DEPTH
from unknot.bridges.a2a.requests import Requests
from unknot.bridges.a2a.sla import SLA_EXTENSION
from unknot.bridges.a2a.store import CALLER
from unknot.bridges.json_values import measure
from unknot.bridges.outside.gateway import MAX_DOMAINS, Caller, Gateway
from unknot.core.checks import require_type
from unknot.core.errors import CallDenied
from unknot.core.log import log

MAX_REQUEST_BYTES = 4 * 1024**2
MAX_REQUEST_VALUES = 50_000
"""The SDK converts each to protobuf and back in Python, which holds up the loop."""

_ENVELOPE_DEPTH = 5  # the request, its params, the message, its parts, and the part


def app(
    ref: object,
    *,
    hosted: bool = False,
    caller: Caller = "a2a",
    max_domains: int = MAX_DOMAINS,
    text: str | None = None,
    url: str | None = None,
    card: AgentCard | None = None,
) -> Starlette:
    """An A2A agent whose skills are the actor's handlers. Serve it on the federation's loop.

    One task is one call. A data part `{"skill": name, "arguments": {...}}` chooses the handler.
    A task on a `@resumable` handler is its run, and outlives the server. The app's lifespan
    cancels the other open tasks at shutdown. Starlette runs no lifespan of a mounted app, so
    give the outer app `lifespan=agent.router.lifespan_context`.

    Args:
        ref: The actor to serve. A ref typed with a `Protocol` serves only that protocol's handlers.
        hosted: The ref names a hosted kind, as `domain.ref(Chat, "shop/chat")` does. Each caller
            then has an actor of its own for each `contextId`.
        caller: The domain that clients call as. Many processes may share it. It may instead be a
            function from the Starlette request to a domain's name, or to None to deny the call.
        max_domains: How many different names a `caller` function may give.
        text: The handler for a message of plain text, if several can be called with one `str`.
        url: Where clients reach the app, if not where they found its card.
        card: Merged into the card that is made from the actor. A skill in it adds to the skill
            with the same id.

    Raises:
        TypeError: `ref` is no typed ref, or has no handler whose values JSON can carry.
        ValueError: `caller` is no domain's name, or is the name of the actor's own domain; `text`
            names no handler that takes one `str`; `url` is not a whole URL; or `hosted` is given
            with a ref to a key or a group.

    Example:
        agent = unknot.bridges.a2a.app(await shop.spawn(Till, "till"))
        await uvicorn.Server(uvicorn.Config(agent, port=8000)).serve()
    """
    gateway = Gateway(ref, "app", caller, max_domains, hosted=hosted)
    if url is not None:
        require_type("url", url, str)
        if not url.startswith(("http://", "https://")):
            raise ValueError(
                f"url must be whole, such as 'https://example.com/agent/', not {url!r}"
            )
    if card is not None:
        require_type("card", card, AgentCard)
    for_text = text_skill(gateway, text)
    handler = Requests(gateway, for_text, describe(gateway, for_text, url or "/", card))
    lifespan = _Lifespan(handler, gateway.address)
    (rpc,) = create_jsonrpc_routes(handler, "/", _CallerContexts(), enable_v0_3_compat=True)

    async def show_card(request: Request) -> Response:
        here = str(request.url.replace(query="")).removesuffix(AGENT_CARD_WELL_KNOWN_PATH) + "/"
        return JSONResponse(agent_card_to_dict(describe(gateway, for_text, url or here, card)))

    async def answer(request: Request) -> Response:
        lifespan.check(request)
        # A web page may post other types to any address, loopback too, without asking first.
        if not request.headers.get("content-type", "").partition(";")[0].strip().endswith("json"):
            raise HTTPException(415, "send the request with Content-Type: application/json")
        try:
            request.scope[CALLER] = gateway.identify(request)
        except CallDenied as denial:
            raise HTTPException(403, str(denial)) from None
        response: Response = await _refuse_excess(request) or await rpc.endpoint(request)
        if SLA_EXTENSION in get_requested_extensions(
            request.headers.getlist(HTTP_EXTENSION_HEADER)
        ):
            response.headers[HTTP_EXTENSION_HEADER] = SLA_EXTENSION
        return response

    routes = [Route(AGENT_CARD_WELL_KNOWN_PATH, show_card), Route("/", answer, methods=["POST"])]
    return Starlette(routes=routes, lifespan=lifespan.run, max_body_size=MAX_REQUEST_BYTES)


class _Lifespan:
    """Cancels the open tasks at shutdown, and says so if nobody is going to ask for that."""

    def __init__(self, handler: DefaultRequestHandler, address: str) -> None:
        self._handler = handler
        self._address = address
        self._needs_warning = True

    @asynccontextmanager
    async def run(self, _: Starlette) -> AsyncIterator[None]:
        self._needs_warning = False
        try:
            yield
        finally:
            await self._handler.aclose()

    def check(self, request: Request) -> None:
        is_mounted = "app_root_path" in request.scope
        if is_mounted and self._needs_warning:
            self._needs_warning = False
            log.warning(
                "the A2A app of %s is mounted without its lifespan, so its open tasks will run "
                "until the federation ends: give the outer app "
                "lifespan=agent.router.lifespan_context, or enter that in its own lifespan",
                self._address,
            )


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
    """Hands a request's domain and headers on to the executor and the store."""

    def build(self, request: Request) -> ServerCallContext:
        context = super().build(request)
        context.state[CALLER] = request.scope[CALLER]
        context.state[HEADERS] = request.headers.items()
        return context
