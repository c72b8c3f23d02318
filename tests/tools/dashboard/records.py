"""Records for journals that a test writes itself."""

from msgspec.structs import replace

from unknot.actors.api.snapshot import Counters
from unknot.events import DeadlockBroken
from unknot.journal.records import Sample, Start

ZERO = Counters(*[0] * 11)


def start(time=0.0, unix_time=1e9, **fields):
    return Start(time=time, version=1, unix_time=unix_time, mode="ticketed", **fields)


def sample(time, domains=("a",), waits=(), recoveries=(), completed=0, **fields):
    return Sample(
        time=time,
        domains=list(domains),
        counters=replace(ZERO, completed=completed),
        waits=list(waits),
        waits_omitted=0,
        recoveries=list(recoveries),
        recoveries_omitted=0,
        executors=[],
        **fields,
    )


def broken(time, *cycle):
    return DeadlockBroken(
        time=time,
        domain="a",
        cycle=cycle,
        methods=("ask",) * len(cycle),
        ticket=(1, "a"),
        by="a",
        call_id="a:1",
        victim=f"{cycle[0]}.answer",
        retryable=True,
        waiting=0.002,
        probing=0.001,
        claiming=0.001,
    )
