"""Times calls between two domains. It also runs on the last release, so uses only public names.

Each line of input names a value and a number of calls. The answer is the microseconds for one.
"""

import sys
from dataclasses import dataclass
from datetime import UTC, datetime
from time import perf_counter

import uvloop

import unknot


@dataclass
class Line:
    count: int
    item: str
    price: float


PLAIN_VALUES = {
    "an int": (int, 1),
    "a dict of two strings": (dict[str, str], {"role": "user", "content": "Hello"}),
    "nested JSON of 140 values": (
        dict,
        {"turns": [{"role": "user", "n": n, "scores": [1, 2.0, None]} for n in range(20)]},
    ),
    "1,000 ints": (list[int], list(range(1000))),
    "1,000 strings": (list[str], [str(n) for n in range(1000)]),
}
VALUES = PLAIN_VALUES | {
    "a tuple": (tuple[int, str], (1, "tea")),
    "a datetime": (datetime, datetime(2026, 1, 2, tzinfo=UTC)),
    "a dataclass": (Line, Line(1, "tea", 2.5)),
    "100 dataclasses": (list[Line], [Line(n, "tea", 2.5) for n in range(100)]),
}


def mirror_of(annotation: object) -> type:
    async def echo(self, value):
        return value

    echo.__annotations__ = {"value": annotation, "return": annotation}
    return type("Mirror", (unknot.Actor,), {"echo": echo})


async def main() -> None:
    async with unknot.Federation() as federation:
        home, away = await federation.domain("home"), await federation.domain("away")
        mirrors = {}
        for number, (name, (annotation, _)) in enumerate(VALUES.items()):
            spawned = await home.spawn(cls := mirror_of(annotation), f"mirror-{number}")
            mirrors[name] = away.ref(cls, spawned.address)
        print(unknot.__file__, flush=True)
        for line in sys.stdin:
            name, _, count = line.rpartition(" ")
            value, began = VALUES[name][1], perf_counter()
            for _ in range(int(count)):
                reply = await mirrors[name].echo(value)
            seconds = perf_counter() - began
            print(1e6 * seconds / int(count) if reply == value else "changed", flush=True)


if __name__ == "__main__":
    uvloop.run(main())
