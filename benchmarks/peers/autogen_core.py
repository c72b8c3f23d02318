"""autogen-core's in-process runtime. A tell is a message published to the agent's own topic.

It runs every message in a task of its own, so an agent's turns overlap.
"""

import asyncio
from contextlib import asynccontextmanager
from dataclasses import dataclass

from autogen_core import AgentId, BaseAgent, SingleThreadedAgentRuntime, TopicId, TypeSubscription

from benchmarks.peers import Contender, Route, follow


@dataclass
class Add:
    amount: int
    slowly: bool = False


@dataclass
class AskOften:
    name: str
    count: int


class Counter(BaseAgent):
    """A `BaseAgent`, which saves the routing that a `RoutedAgent` does."""

    def __init__(self):
        super().__init__("counts")
        self.total = 0

    async def on_message_impl(self, message, ctx):
        if isinstance(message, Route):
            return await follow(
                message, lambda name, rest: self.send_message(rest, AgentId("counter", name))
            )
        if isinstance(message, AskOften):
            other = AgentId("counter", message.name)
            return [await self.send_message(Add(1), other) for _ in range(message.count)]
        if message.slowly:
            await asyncio.sleep(0)
        self.total += message.amount
        return self.total


@asynccontextmanager
async def system():
    runtime = SingleThreadedAgentRuntime()
    await Counter.register(runtime, "counter", Counter)
    await runtime.add_subscription(TypeSubscription("tells", "counter"))
    runtime.start()

    async def spawn(name):
        return runtime, AgentId("counter", name)

    yield spawn
    await runtime.stop_when_idle()
    await runtime.close()


def send(ref, message):
    runtime, agent = ref
    return runtime.send_message(message, agent)


async def tell(ref, count):
    runtime, agent = ref
    topic = TopicId("tells", agent.key)
    for _ in range(count):
        await runtime.publish_message(Add(1), topic)


CONTENDERS = [
    Contender(
        "autogen-core",
        system,
        add=lambda ref, amount: send(ref, Add(amount)),
        add_slowly=lambda ref, amount: send(ref, Add(amount, slowly=True)),
        tell=tell,
        relay=send,
        ask_often=lambda ref, name, count: send(ref, AskOften(name, count)),
    )
]
