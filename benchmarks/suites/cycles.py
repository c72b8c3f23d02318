"""What each framework does, with its default settings, when actors wait on each other."""

import asyncio
from collections.abc import Iterator

import uvloop

from benchmarks import peers
from benchmarks.harness import Finding, Table, check
from benchmarks.peers import ARRIVED, BETWEEN_DOMAINS, UNKNOT, Contender, Route

HANGS, COMPLETES = "hangs", "completes"
PATIENCE_SECONDS = 0.3

Calls = dict[str, Route]  # made all at once, each to the actor that it is keyed by

NO_CYCLE: Calls = {"a": Route(("b",), beside="c")}
CYCLES: dict[str, Calls] = {
    "call-back": {"a": Route(("b", "a"))},
    "crossing calls": {"a": Route(("b",)), "b": Route(("a",))},
    "gather of calls": {"a": Route(("b", "a"), beside="c")},
    "gather of coroutines": {"a": Route(("b", "a"), beside="c", in_task=True)},
}


async def replies(contender: Contender, calls: Calls, patience: float) -> list[str]:
    async with contender.system() as spawn:
        refs = {name: await spawn(name) for name in "abc"}
        made = [asyncio.ensure_future(contender.relay(refs[name], calls[name])) for name in calls]
        _, waiting = await asyncio.wait(made, timeout=patience)
        if waiting:
            # Peers log the calls that are abandoned here.
            asyncio.get_running_loop().set_exception_handler(lambda loop, context: None)
            for call in waiting:
                call.cancel()
            await asyncio.wait(waiting, timeout=patience)
            raise TimeoutError  # skips an orderly stop, which might hang as well
        return [call.result() for call in made]


def outcome(contender: Contender, calls: Calls, patience: float) -> str:
    try:
        errors = set(uvloop.run(replies(contender, calls, patience))) - {ARRIVED}
    except TimeoutError:
        return HANGS
    return ", ".join(sorted(errors)) or COMPLETES


def run(quick: bool) -> Iterator[Finding]:
    modules, skipped = peers.installed()
    yield from skipped
    rows = {}
    for contender in (each for module in modules.values() for each in module):
        if contender.name != BETWEEN_DOMAINS:  # its actors share a domain too
            # Without this control, a faulty adapter would pass for a framework that hangs.
            check(f"{contender.name} with no cycle", outcome(contender, NO_CYCLE, 10), COMPLETES)
            rows[contender.name] = [
                outcome(contender, calls, PATIENCE_SECONDS) for calls in CYCLES.values()
            ]
    check("unknot's outcomes", rows[UNKNOT], ["DeadlockError"] * len(CYCLES))
    title = f"A cycle of calls (hangs: no answer in {PATIENCE_SECONDS} s)"
    yield Table("cycles", title, list(CYCLES), rows)
