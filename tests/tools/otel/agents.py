"""Actors, and a tracer that keeps its spans. As a script, it runs one domain over NATS."""

import asyncio
import json
import sys
from collections.abc import AsyncIterator

from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import unknot
from unknot import Actor, DeadlockError, Federation, call_options, tell
from unknot.otel import instrument
from unknot.transport.nats import NatsTransport


class Agent(Actor):
    async def relay(self, route: list[str], seconds: float = 0.0) -> str:
        await asyncio.sleep(seconds)
        try:
            return await self.ref(Agent, route[0]).relay(route[1:]) if route else "arrived"
        except DeadlockError:
            return "gave way"

    async def fan_out(self, peer: str) -> None:
        other = self.ref(Agent, peer)
        await tell(other.relay, [])
        assert [number async for number in other.count()] == [1, 2]
        with call_options(new_chain=True):
            await other.rest(0)

    async def count(self) -> AsyncIterator[int]:
        yield 1
        yield 2

    async def rest(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def fail(self, secret: str) -> None:
        raise ValueError(secret)


class Recorder:
    def __init__(self):
        self._exporter = InMemorySpanExporter()
        self.provider = TracerProvider(shutdown_on_exit=False)
        self.provider.add_span_processor(SimpleSpanProcessor(self._exporter))
        self.span = self.provider.get_tracer("test").start_as_current_span

    def named(self, name=None):
        return [span for span in self._exporter.get_finished_spans() if name in (None, span.name)]

    def path_to(self, span):
        """The names from the root of its trace down to it."""
        by_id = {each.context.span_id: each for each in self.named()}
        above = self.path_to(by_id[span.parent.span_id]) if span.parent else []
        return [*above, span.name]


async def serve(url):
    recorder = Recorder()
    async with Federation(transport=NatsTransport(url)) as federation:
        await (await federation.domain("far")).spawn(Agent, "agent")
        instrument(federation, tracer_provider=recorder.provider)
        print("ready", flush=True)
        await asyncio.to_thread(sys.stdin.read)
    (turn,) = recorder.named("Agent.relay")
    (call,) = recorder.named("call relay")
    print(json.dumps([turn.context.trace_id, turn.parent.span_id, call.context.span_id]))


if __name__ == "__main__":
    unknot.run(serve, sys.argv[1])
