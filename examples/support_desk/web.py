"""The desk's HTTP routes. They keep no state, so any process can answer any request.

They have no logins. Put your own in front before you expose them, and let only staff decide.
"""

import json
from collections.abc import AsyncIterator
from contextlib import aclosing, suppress
from dataclasses import asdict
from itertools import count
from pathlib import Path

from conversation import Conversation
from sse_starlette import EventSourceResponse
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import Lifespan

from unknot import InvalidCall, Retracted, Run, RunNotFound, UnknotError, start

MAX_BODY_BYTES = 20_000
RECONNECT_MS = 500


def make_app(lifespan: Lifespan) -> Starlette:
    """`lifespan` gives the client that makes the calls, under the key `web`."""

    def chat_of(request: Request) -> Conversation:
        return request.state.web.ref(Conversation, f"desk/chat/{request.path_params['customer']}")

    def run_of(request: Request) -> Run[None]:
        return Run(chat_of(request).reply, request.path_params["id"])

    async def history(request: Request) -> Response:
        chat, after = chat_of(request), last_event_id(request)

        async def events() -> AsyncIterator[dict]:
            async with aclosing(chat.history(after)) as messages:
                async for offset, lines in messages:
                    yield {"id": str(offset), "data": json.dumps([asdict(each) for each in lines])}

        return event_stream(events())

    async def current_reply(request: Request) -> Response:
        """The id of the reply that is under way, or else the id for the next.

        Ids follow from the history, so every tab finds the same run, and two cannot both start one.
        """
        chat = chat_of(request)
        number = await chat.replies() + 1
        for attempt in count(1):  # a run that was rolled back has used up its id
            run = Run(chat.reply, f"{number}.{attempt}")
            try:
                if (await run.status()).state not in ("failed", "cancelled"):
                    return JSONResponse({"id": run.id, "open": True})
            except RunNotFound:
                return JSONResponse({"id": run.id, "open": False})

    async def say(request: Request) -> Response:
        text = await text_of(request)
        await start(chat_of(request).reply, id=request.path_params["id"])(text)
        return Response(status_code=202)

    async def follow(request: Request) -> Response:
        run, after = run_of(request), last_event_id(request)
        await run.status()  # so that an unknown id gets a 404

        async def events() -> AsyncIterator[dict]:
            async with aclosing(run.follow(after)) as items:
                async for offset, item in items:
                    if isinstance(item, Retracted):  # a crash cut off the step that wrote them
                        yield {"id": str(offset), "event": "retract", "data": list(item.offsets)}
                    else:
                        yield {"id": str(offset), "data": json.dumps(item)}
            yield {"event": "end", "data": (await run.status()).state}

        return event_stream(events())

    async def stop(request: Request) -> Response:
        await run_of(request).cancel()
        return Response(status_code=202)

    async def decide(request: Request) -> Response:
        if (decision := await text_of(request)) not in ("approve", "reject"):
            raise ValueError("the decision must be approve or reject")
        await run_of(request).signal(request.path_params["approval"], decision == "approve")
        return Response(status_code=202)

    async def payments(request: Request) -> Response:
        return JSONResponse([asdict(each) for each in await chat_of(request).payments()])

    # Whatever changes something is a PUT or a DELETE: it is safe to send twice, and another site's
    # page cannot send it.
    routes = [
        Route("/history", history),
        Route("/reply", current_reply),
        Route("/replies/{id}", say, methods=["PUT"]),
        Route("/replies/{id}", follow),
        Route("/replies/{id}", stop, methods=["DELETE"]),
        Route("/replies/{id}/{approval:path}", decide, methods=["PUT"]),
        Route("/payments", payments),
    ]
    page = StaticFiles(directory=Path(__file__).with_name("static"), html=True)
    statuses = {ValueError: 400, RunNotFound: 404, InvalidCall: 409, UnknotError: 503}
    return Starlette(
        routes=[Mount("/chats/{customer}", routes=routes), Mount("/", page)],
        lifespan=lifespan,
        exception_handlers={
            cls: lambda _, error, status=status: PlainTextResponse(str(error), status)
            for cls, status in statuses.items()
        },
    )


def event_stream(events: AsyncIterator[dict]) -> Response:
    """If the actor is away the stream ends, and the browser asks again with `Last-Event-ID`."""

    async def body() -> AsyncIterator[dict]:
        yield {"retry": RECONNECT_MS}
        with suppress(UnknotError):
            async with aclosing(events):
                async for event in events:
                    yield event

    return EventSourceResponse(body())


def last_event_id(request: Request) -> int:
    text = request.headers.get("last-event-id", "0")
    if not text.isdecimal() or len(text) > 18:
        raise ValueError("Last-Event-ID must be the id of an event")
    return int(text)


async def text_of(request: Request) -> str:
    body = b""
    async for chunk in request.stream():
        if len(body := body + chunk) > MAX_BODY_BYTES:
            raise HTTPException(413, f"a message can have at most {MAX_BODY_BYTES:,} bytes")
    if not (text := body.decode("utf-8-sig").strip()):
        raise ValueError("the message is empty")
    return text
