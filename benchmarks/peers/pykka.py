"""pykka, a thread for each actor, through `ask` and `tell`, which save its proxies' work.

Askers await its futures. That lets 100 of them send before any blocks, with no thread each.
"""

import asyncio
import time
from contextlib import asynccontextmanager, suppress

import pykka

from benchmarks.peers import ARRIVED, THINK_SECONDS, Contender, Route


class Counter(pykka.ThreadingActor):
    use_daemon_thread = True  # a deadlocked thread cannot be stopped

    def __init__(self, others):
        super().__init__()
        self.others = others
        self.total = 0

    def on_receive(self, message):
        kind, argument = message
        if kind == "relay":
            return self.follow(argument)
        if kind == "ask_often":
            other = self.others[argument[0]]
            return [other.ask(("add", 1)) for _ in range(argument[1])]
        if kind == "add_slowly":
            time.sleep(0)
        self.total += argument
        return self.total

    def follow(self, route):
        """There are no tasks here, so `get_all` stands for either use of `gather`."""
        if not route.names:
            return ARRIVED
        time.sleep(THINK_SECONDS)
        calls = [(route.names[0], Route(route.names[1:]))]
        if route.beside:
            calls.append((route.beside, Route()))
        futures = [self.others[name].ask(("relay", rest), block=False) for name, rest in calls]
        try:
            return next(iter(pykka.get_all(futures)))
        except Exception as error:
            return type(error).__name__


@asynccontextmanager
async def system():
    refs = {}

    async def spawn(name):
        refs[name] = Counter.start(refs)
        return refs[name]

    yield spawn
    for ref in refs.values():
        ref.stop()


async def tell(ref, count):
    for _ in range(count):
        ref.tell(("add", 1))


async def relay(ref, route):
    future = ref.ask(("relay", route), block=False)
    while True:  # awaiting the future would block the loop, and a hang could not be timed out
        with suppress(pykka.Timeout):
            return future.get(timeout=0)
        await asyncio.sleep(THINK_SECONDS)


CONTENDERS = [
    Contender(
        "pykka",
        system,
        add=lambda ref, amount: ref.ask(("add", amount), block=False),
        add_slowly=lambda ref, amount: ref.ask(("add_slowly", amount), block=False),
        tell=tell,
        relay=relay,
        ask_often=lambda ref, name, count: ref.ask(("ask_often", (name, count)), block=False),
        threaded=True,
    )
]
