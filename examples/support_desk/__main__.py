"""A support desk whose replies can be watched and stopped, and survive a crash or a deploy.

It needs `pip install pydantic-ai-slim sse-starlette uvicorn`. Start it, and open the page:

    python examples/support_desk

Reload the page or kill the server in the middle of a reply, and the reply goes on. The model is a
script, so that it runs offline. To use a real one, add `--model openai:gpt-5-mini`.

The agent is in conversation.py, its domains are in domains.py, and its HTTP routes are in web.py.
This file runs them all in one process. node.py and worker.py spread them over many.
"""

import argparse
import signal
import socket
import sys
from contextlib import nullcontext

import pydantic_ai
import uvicorn
from domains import setup
from pydantic_ai.models import Model, infer_model
from script import scripted_model
from web import make_app

import unknot


async def serve(options: argparse.Namespace, model: Model) -> None:
    async with unknot.Federation(store=options.store) as federation:
        with socket.create_server(("127.0.0.1", options.port)) as listener:
            print(f"listening on http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
            await setup(federation, model, options.approval_seconds)
            web = await federation.client("web")
            app = make_app(lambda _: nullcontext({"web": web}))
            # uvicorn raises the signal that stopped it again, which would cut off the open steps.
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, signal.SIG_IGN)
            await uvicorn.Server(uvicorn.Config(app, log_level="warning")).serve([listener])


def main() -> None:
    parser = argparse.ArgumentParser("python examples/support_desk")
    parser.add_argument("--store", default="support_desk.db", help="a file, or a postgresql:// URL")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--model", help="a real model's name, such as openai:gpt-5-mini")
    parser.add_argument("--word-seconds", type=float, default=0.15, help="the script's pace")
    parser.add_argument("--approval-seconds", type=float, default=86_400, help="then it expires")
    options = parser.parse_args()
    pydantic_ai.BANNER_ENABLED = False  # with its banner, it looks online for a newer version
    try:
        model = infer_model(options.model or scripted_model(options.word_seconds))
    except (ImportError, pydantic_ai.UserError) as error:
        sys.exit(f"cannot use {options.model}: {' '.join(str(error).split())}")
    try:
        unknot.run(serve, options, model)
    except (unknot.StoreError, OSError) as error:
        sys.exit(f"cannot start: {error}")
    except KeyboardInterrupt:
        pass


main()
