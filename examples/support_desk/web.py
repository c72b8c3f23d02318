"""The desk's HTTP routes. They have no logins: put your own in front before you expose them."""

from collections.abc import AsyncIterator
from contextlib import aclosing
from dataclasses import asdict

from bank import Account
from conversation import Conversation
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from unknot import Domain, call_options

REPLY_SECONDS = 120


def make_app(desk: Domain) -> Starlette:
    def conversation(request: Request) -> Conversation:
        try:
            return desk.ref(Conversation, f"desk/chat/{request.path_params['customer']}")
        except ValueError as error:
            raise HTTPException(400, str(error)) from None

    async def say(request: Request) -> Response:
        text = (await request.body()).decode(errors="replace")
        with call_options(timeout=REPLY_SECONDS):
            words = conversation(request).say(text)

        async def body() -> AsyncIterator[str]:
            async with aclosing(words):  # if the customer leaves, the turn is cancelled
                async for each in words:
                    yield each
            yield "\n"

        return StreamingResponse(body(), media_type="text/plain")

    async def refunds(request: Request) -> Response:
        found = await conversation(request).refunds()
        return JSONResponse({name: asdict(refund) for name, refund in found.items()})

    async def decide(request: Request) -> Response:
        name, decision = request.path_params["refund"], request.path_params["decision"]
        if decision not in ("approve", "reject"):
            raise HTTPException(404, "the decision must be approve or reject")
        if (refund := await conversation(request).decide(name, decision == "approve")) is None:
            raise HTTPException(404, "this customer has no such refund")
        return JSONResponse(asdict(refund))

    async def payments(request: Request) -> Response:
        conversation(request)  # checks the name
        account = desk.ref(Account, f"bank/account/{request.path_params['customer']}")
        return JSONResponse([asdict(payment) for payment in await account.payments()])

    return Starlette(
        routes=[
            Route("/{customer}/say", say, methods=["POST"]),
            Route("/{customer}/refunds", refunds),
            Route("/{customer}/refunds/{refund}/{decision}", decide, methods=["POST"]),
            Route("/{customer}/payments", payments),
        ]
    )
