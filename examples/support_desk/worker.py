"""One web worker in front of the nodes. It hosts no actor, and needs no store.

Start several with: uvicorn --app-dir examples/support_desk worker:app --workers 2
"""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from starlette.applications import Starlette
from web import make_app

from unknot import Client, Federation
from unknot.transport.nats import NatsTransport


@asynccontextmanager
async def lifespan(_: Starlette) -> AsyncIterator[dict[str, Client]]:
    urls = os.environ.get("UNKNOT_NATS", "nats://127.0.0.1:4222").split()
    async with Federation(transport=NatsTransport(urls)) as federation:
        yield {"web": await federation.client("web")}


app = make_app(lifespan)
