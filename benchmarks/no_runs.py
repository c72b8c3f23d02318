"""An app with no runs, which a release can serve too: `python -m benchmarks.no_runs STORE`.

It prints where its unknot is. Then it answers each line `WORK COUNT` with µs of CPU for a call.
"""

import asyncio
import sys
from time import process_time

import unknot
from benchmarks.durable_peers.unknot import Counter
from benchmarks.harness import check

KEYS = 100


class Plain(unknot.Actor):
    total = 0

    async def add(self) -> int:
        self.total += 1
        return self.total


async def keep_adding(ref, count: int) -> None:
    first = await ref.add()
    check("the last total", [await ref.add() for _ in range(count - 1)][-1], first + count - 1)


async def serve(store: str) -> None:
    async with unknot.Federation(store=store) as federation:
        home, away = await federation.domain("home"), await federation.domain("away")
        await home.host(Counter, "counter")
        await away.spawn(Plain, "plain")
        counters = [home.ref(Counter, f"home/counter/{key}") for key in range(KEYS)]
        refs = {
            "ask": [await home.spawn(Plain, "plain")],
            "across": [home.ref(Plain, "away/plain")],
            "turn": counters[:1],
            "turns": counters,
        }
        print(unknot.__file__, flush=True)
        while line := await asyncio.to_thread(sys.stdin.readline):
            work, count = line.split()
            began = process_time()
            await asyncio.gather(*(keep_adding(ref, int(count)) for ref in refs[work]))
            print(1e6 * (process_time() - began) / int(count) / len(refs[work]), flush=True)


if __name__ == "__main__":
    unknot.run(serve, sys.argv[1])
