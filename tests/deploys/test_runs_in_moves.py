"""Calls that wait for a run while its actor moves to a standby."""

import asyncio
from dataclasses import dataclass

import pytest

from tests.deploys.test_standby import open_site
from unknot import DurableActor, once, resumable, sleep, start, step
from unknot.actors.refs import UntypedRef

pytestmark = pytest.mark.virtual


@dataclass
class Tally:
    count: int = 0


class Job(DurableActor[Tally]):
    @resumable
    async def run(self) -> int:
        await step("work", asyncio.sleep, 1)
        await sleep(1)
        self.state.count += 1
        return self.state.count


async def started(ref, key):
    return await (await start(ref.run, id=key)()).result()


CALLS = {
    "plain": lambda ref, key: ref.run(),
    "once": lambda ref, key: once(ref.run, key=key)(),
    "untyped": lambda ref, key: UntypedRef(ref.address, ref.__unknot_router__, []).run(),
    "start": started,
}


@pytest.mark.parametrize("how", CALLS)
@pytest.mark.parametrize("moves_at", [0.0005, 0.0015, 0.5, 1.5])
async def test_a_move_fails_no_call_and_runs_none_twice(how, moves_at):
    async with open_site() as site:
        for process in ("old", "new"):
            await site.start(process, before_spawning=lambda domain: domain.host(Job, "job"))
        ref = site.client.ref(Job, "shop/job/1")
        calls = [asyncio.ensure_future(CALLS[how](ref, key)) for key in "ab"]
        await asyncio.sleep(moves_at)
        await site.stop("old")
        assert sorted(await asyncio.gather(*calls)) == [1, 2]
        assert await ref.run() == 3
