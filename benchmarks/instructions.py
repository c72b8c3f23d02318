"""Counts the instructions of a quick call, with the dashboard off and on. It needs valgrind.

`python benchmarks/instructions.py` also runs on commits from before there were timelines.
"""

import asyncio
import os
import re
import subprocess
import sys
from contextlib import AsyncExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import unknot
import unknot.dashboard
from unknot import Actor, Federation

CALLS, ROUNDS = 300, 4
SLOWDOWN = 1000
"""Valgrind slows the calls but not the clock, so the runtime's thresholds are stretched."""
KINDS = ("one asker", "20 askers", "through a turn", "between domains")
CASES = [(kind, page) for page in ("off", "on") for kind in KINDS]


class Counter(Actor):
    async def add(self, amount: int) -> int:
        return amount

    async def relay(self, other: "Counter") -> None:
        await other.add(1)


async def calls(kind: str, near: Counter, far: Counter, relay: Counter) -> None:
    async def ask(ref: Counter, count: int) -> None:
        for _ in range(count):
            await ref.add(1)

    if kind == "20 askers":
        await asyncio.gather(*(ask(near, CALLS // 20) for _ in range(20)))
    elif kind == "through a turn":
        for _ in range(CALLS // 2):
            await relay.relay(near)
    else:
        await ask(far if kind == "between domains" else near, CALLS)


async def work() -> None:
    for module in [each for name, each in sys.modules.items() if name.startswith("unknot.")]:
        for threshold in vars(module).keys() & {"SLICE_SECONDS", "YOUNG"}:
            setattr(module, threshold, SLOWDOWN * getattr(module, threshold))
    for page in ("off", "on"):
        async with Federation() as federation, AsyncExitStack() as stack:
            if page == "on":
                await stack.enter_async_context(unknot.dashboard.serve(federation, interval=3600))
            home, away = await federation.domain("home"), await federation.domain("away")
            near, relay = await home.spawn(Counter, "near"), await home.spawn(Counter, "relay")
            if page == "off":
                control = ["callgrind_control", "--instr=on", str(os.getpid())]
                await asyncio.to_thread(subprocess.run, control, check=True, capture_output=True)
            for kind in KINDS:
                for _ in range(ROUNDS):
                    os.getppid()  # callgrind writes its counts at each of these
                    await calls(kind, near, away.ref(Counter, "home/near"), relay)
                    os.getppid()


def main() -> None:
    with TemporaryDirectory() as folder:
        options = ["--instr-atstart=no", "--separate-threads=yes", "--dump-before=getppid"]
        valgrind = ["valgrind", "-q", "--tool=callgrind", f"--callgrind-out-file={folder}/out"]
        command = [*valgrind, *options, sys.executable, __file__, "work"]
        subprocess.run(command, check=True, env=os.environ | {"PYTHONHASHSEED": "0"})
        for index, (kind, page) in enumerate(CASES):
            dumps = (2 * (index * ROUNDS + each + 1) for each in range(ROUNDS))
            texts = (Path(folder, f"out.{dump}-01").read_text() for dump in dumps)
            least = min(int(re.findall(r"^totals: (\d+)", text, re.M)[0]) for text in texts)
            print(f"{kind:<16} dashboard {page:<4}{least / CALLS:>9,.0f}")


if __name__ == "__main__":
    unknot.run(work) if sys.argv[1:] == ["work"] else main()
