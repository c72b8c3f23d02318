"""A support desk whose conversations and pending refunds survive a crash or a deploy.

It needs `pip install pydantic-ai-slim starlette uvicorn`. Start it, and talk to it:

    python examples/support_desk
    curl localhost:8000/ann/say -d 'Please refund $25 for order A17'
    curl localhost:8000/ann/refunds/R1/approve -X POST
    curl localhost:8000/ann/payments

Kill it at any point and start it again: no exchange whose reply has ended is lost, and a refund is
paid once. It runs offline on a scripted model. To use a real one, add `--model openai:gpt-5-mini`.
"""

import argparse
import socket
import sys

import pydantic_ai
import uvicorn
from bank import Account
from conversation import Conversation
from pydantic_ai.models import Model, infer_model
from script import SCRIPTED
from web import make_app

import unknot


async def serve(options: argparse.Namespace, model: Model) -> None:
    # In real life the bank would have a process and a store of its own, with the same code.
    async with unknot.Federation(store=options.store) as federation:
        bank = await federation.domain("bank", allow=["desk"])
        desk = await federation.domain("desk", allow=["bank"])
        await bank.host(Account, "account")
        await desk.host(lambda: Conversation(model, options.approval_seconds), "chat", idle=600)
        with socket.create_server(("127.0.0.1", options.port)) as listener:
            print(f"listening on http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
            config = uvicorn.Config(make_app(desk), log_level="warning")
            await uvicorn.Server(config).serve([listener])


def main() -> None:
    parser = argparse.ArgumentParser("python examples/support_desk")
    parser.add_argument("--store", default="support_desk.db", help="a file, or a postgresql:// URL")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--model", help="a real model's name, such as openai:gpt-5-mini")
    parser.add_argument("--approval-seconds", type=float, default=86_400, help="then it expires")
    options = parser.parse_args()
    pydantic_ai.BANNER_ENABLED = False  # with its banner, it looks online for a newer version
    try:
        model = infer_model(options.model) if options.model else SCRIPTED
    except (ImportError, pydantic_ai.UserError) as error:
        sys.exit(f"cannot use {options.model}: {' '.join(str(error).split())}")
    try:
        unknot.run(serve, options, model)
    except (unknot.StoreError, OSError) as error:
        sys.exit(f"cannot start: {error}")
    except KeyboardInterrupt:
        pass


main()
