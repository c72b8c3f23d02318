"""A buyer calls a supplier's A2A agent, which calls the buyer back.

The supplier knows nothing of unknot. It only passes the `baggage` header on, as a service with
OpenTelemetry's instrumentation does by itself. That is enough to break the knot and stop the loop.
"""

import asyncio
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import uvicorn
from a2a.client import ClientCallContext, create_client
from a2a.helpers import get_stream_response_text, new_data_message, new_text_message
from a2a.server.agent_execution import AgentExecutor, RequestContext
from a2a.server.events import EventQueue
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes
from a2a.server.tasks import InMemoryTaskStore
from a2a.types import AgentCard, AgentInterface, AgentSkill, Role, SendMessageRequest
from starlette.applications import Starlette

import unknot
from unknot import Actor, Federation, call_options
from unknot.bridges import a2a
from unknot.events import DeadlockBroken, Event


class Buyer(Actor):
    def __init__(self, supplier: a2a.ForeignAgent) -> None:
        self.supplier = supplier
        self.rounds = 0

    async def order(self, me: str) -> str:
        return (await self.supplier.call(f"{me} limit")).text

    async def limit(self, me: str) -> str:
        return "up to 500 euros"

    async def haggle(self, me: str) -> str:
        self.rounds += 1
        print(f"  the buyer haggles, round {self.rounds}")
        return (await self.supplier.call(f"{me} haggle")).text


class Supplier(AgentExecutor):
    """The other company's agent. Told a URL and a skill, it calls that and reports the answer."""

    async def execute(self, context: RequestContext, event_queue: EventQueue) -> None:
        url, skill = context.get_user_input().split()
        message = new_data_message({"skill": skill, "arguments": {"me": url}}, role=Role.ROLE_USER)
        baggage = context.call_context.state["headers"].get("baggage", "")
        passed_on = ClientCallContext(service_parameters={"baggage": baggage}, timeout=60)
        async with await create_client(url) as buyer:
            events = buyer.send_message(SendMessageRequest(message=message), context=passed_on)
            answer = "".join([get_stream_response_text(event) async for event in events])
        await event_queue.enqueue_event(new_text_message(answer))

    async def cancel(self, context: RequestContext, event_queue: EventQueue) -> None:
        pass


def supplier_app(url: str) -> Starlette:
    card = AgentCard(
        name="Supplier",
        description="Sells lamps.",
        version="1",
        supported_interfaces=[
            AgentInterface(url=url, protocol_binding="JSONRPC", protocol_version="1.0")
        ],
        capabilities={"streaming": True},
        default_input_modes=["text/plain"],
        default_output_modes=["text/plain"],
        skills=[AgentSkill(id="sell", name="Sell", description="Takes an order.", tags=["lamps"])],
    )
    handler = DefaultRequestHandler(Supplier(), InMemoryTaskStore(), card)

    @asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        yield
        await handler.aclose()

    routes = [*create_agent_card_routes(card), *create_jsonrpc_routes(handler, "/")]
    return Starlette(routes=routes, lifespan=lifespan)


@asynccontextmanager
async def serving(make_app: Callable[[str], Starlette]) -> AsyncIterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        http = uvicorn.Server(uvicorn.Config(make_app(url), log_level="error"))
        task = asyncio.create_task(http.serve([listener]))
        try:
            yield url
        finally:
            http.should_exit = True
            await task


def show(event: Event) -> None:
    if isinstance(event, DeadlockBroken):
        print(f"  {event.kind}: {' -> '.join(map(str, event.cycle))}")


async def main() -> None:
    async with (
        Federation() as federation,
        serving(supplier_app) as supplier_url,
        a2a.client(supplier_url, name="supplier", grace=0.2) as supplier,
    ):
        federation.subscribe(show)
        shop = await federation.domain("shop", allow=["a2a"])
        buyer = await shop.spawn(lambda: Buyer(supplier), "buyer")
        patient = await shop.spawn(lambda: Buyer(supplier), "patient", reentrant=True)
        async with (
            serving(lambda _: a2a.app(buyer)) as buyer_url,
            serving(lambda _: a2a.app(patient)) as patient_url,
        ):
            print("The supplier asks the buyer, who is waiting for the supplier:")
            print(f"  the supplier was told: {await buyer.order(buyer_url)}")

            print("A reentrant buyer takes the call, since it belongs to its own chain:")
            print(f"  the supplier was told: {await patient.order(patient_url)}")

            print("Each answers the other with a new call, under max_hops=6:")
            with call_options(max_hops=6):
                print(f"  the supplier was told: {await patient.haggle(patient_url)}")


unknot.run(main)
