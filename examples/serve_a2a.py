"""Serve an actor as an A2A agent on loopback, and call it with the official client."""

import asyncio
import socket
from collections.abc import AsyncIterator

import uvicorn
from a2a.client import create_client
from a2a.helpers import get_stream_response_text, new_data_message, new_text_message
from a2a.types import Message, Role, SendMessageRequest, TaskState

import unknot
from unknot import Actor, Admission, Federation
from unknot.bridges.a2a import SLA_EXTENSION, app


class Guide(Actor):
    """Plans city trips."""

    async def tour(self, city: str) -> AsyncIterator[str]:
        """The stops of a walk, one at a time."""
        for stop in ("market", "castle"):
            await asyncio.sleep(0.1)
            yield f"the {stop} of {city}"

    async def book(self, city: str, people: int) -> str:
        """Books the walk."""
        return f"booked {city} for {people}"


async def send(url: str, message: Message) -> None:
    async with await create_client(url) as client:
        async for event in client.send_message(SendMessageRequest(message=message)):
            if text := get_stream_response_text(event):
                print(text)
        print(TaskState.Name(event.status_update.status.state))


async def call(url: str) -> None:
    await send(url, new_text_message("Lisbon", role=Role.ROLE_USER))  # only `tour` takes one text

    booking = {"skill": "book", "arguments": {"city": "Lisbon", "people": 2}}
    message = new_data_message(booking, role=Role.ROLE_USER)
    message.metadata[SLA_EXTENSION] = {"deadline": 30}
    await send(url, message)


async def main() -> None:
    async with Federation() as federation:
        travel = await federation.domain("travel", allow=["a2a"])  # clients call as domain "a2a"
        guide = await travel.spawn(Guide, "guide", admission=Admission())

        http = uvicorn.Server(uvicorn.Config(app(guide), log_level="error"))
        with socket.create_server(("127.0.0.1", 0)) as listener:
            serving = asyncio.create_task(http.serve([listener]))
            try:
                await call(f"http://127.0.0.1:{listener.getsockname()[1]}")
            finally:
                http.should_exit = True
                await serving


unknot.run(main)
