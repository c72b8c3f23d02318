"""A foreign A2A agent, written with the SDK alone. A message's first word says what it does."""

import asyncio
from contextlib import asynccontextmanager

from a2a.client import ClientCallContext, ClientConfig, create_client
from a2a.helpers import (
    get_data_parts,
    get_text_parts,
    new_data_part,
    new_message,
    new_task_from_user_message,
    new_text_message,
    new_text_part,
)
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes, create_rest_routes
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from a2a.types import (
    AgentCapabilities,
    AgentCard,
    AgentInterface,
    AgentSkill,
    Role,
    SendMessageRequest,
)
from a2a.utils.errors import InvalidParamsError
from starlette.applications import Starlette

from tests.bridges.foreign import Party, plain_http


class Supplier(AgentExecutor):
    def __init__(self, party):
        self.party = party

    async def execute(self, context, queue):
        word, _, rest = context.get_user_input().partition(" ")
        task = TaskUpdater(queue, context.task_id, context.context_id)
        headers = self.party.onward(context.call_context.state["headers"])
        if word == "hello":
            return await queue.enqueue_event(new_text_message("hello to you"))
        if word == "nonsense":
            raise InvalidParamsError("that makes no sense")
        if word == "dawdle":  # its caller gives up before it learns the task's id
            self.party.log.append("dawdling")
            await asyncio.sleep(0.2)
        if context.current_task is None:
            await queue.enqueue_event(new_task_from_user_message(context.message))
        said = task.new_agent_message([new_text_part(rest or word)])
        if word == "reject":
            return await task.reject(said)
        await task.start_work()
        match word:
            case "ask":
                return await task.requires_input(said)
            case "login":
                return await task.requires_auth(said)
            case "fail":
                return await task.failed(said)
            case "quit":
                return await task.cancel()
            case "say":
                return await task.complete(said)
            case "hang" | "dawdle":
                await task.add_artifact([new_text_part("first")])
                await self.party.hang()
            case "die":
                await self.party.die()
            case "spell":
                for index, letter in enumerate(rest):
                    await task.add_artifact([new_text_part(letter)], "word", append=index > 0)
            case "flood":
                for index in range(int(rest)):
                    await task.add_artifact([new_text_part("x" * 10_000)], "x", append=index > 0)
                await self.party.hang()
            case "relay":
                (call,) = get_data_parts(context.message.parts)
                await task.add_artifact([new_text_part(await relay(rest, call, headers))])
            case _:
                await task.add_artifact(list(context.message.parts))
        await task.complete()

    async def cancel(self, context, queue):
        await TaskUpdater(queue, context.task_id, context.context_id).cancel()


async def relay(url, call, headers):
    """Sends a data part to another agent, and gives the text of its answer or its failure."""
    request = SendMessageRequest(message=new_message([new_data_part(call)], role=Role.ROLE_USER))
    async with plain_http() as http:
        other = await create_client(url, ClientConfig(streaming=False, httpx_client=http))
        context = ClientCallContext(service_parameters=headers)
        (task,) = [each.task async for each in other.send_message(request, context=context)]
    return "".join(get_text_parts((task.artifacts or [task.status.message])[0].parts))


def supplier_app(party, streaming, binding, version):
    card = AgentCard(
        name="Supplier",
        description="Sells lamps.",
        version="1",
        supported_interfaces=[
            AgentInterface(url=party.url, protocol_binding=binding, protocol_version=version)
        ],
        capabilities=AgentCapabilities(streaming=streaming),
        default_input_modes=["text/plain"],
        default_output_modes=["text/plain"],
        skills=[AgentSkill(id="quote", name="Quote", description="Prices an order.", tags=["a"])],
    )
    handler = DefaultRequestHandler(Supplier(party), InMemoryTaskStore(), card)

    @asynccontextmanager
    async def lifespan(_):
        yield
        await handler.aclose()

    routes = [
        *create_agent_card_routes(card),
        *create_jsonrpc_routes(handler, "/", enable_v0_3_compat=True),
        *create_rest_routes(handler),
    ]
    return Starlette(routes=routes, lifespan=lifespan)


@asynccontextmanager
async def open_supplier(
    tokens="pass", *, streaming=True, binding="JSONRPC", version="1.0", wrap=lambda app: app
):
    party = Party(tokens)
    async with party.running(lambda: wrap(supplier_app(party, streaming, binding, version))):
        yield party
