import asyncio
import json

import pytest

from tests.bridges.test_call_backs import Buyer, outcome, outside
from tests.tools.dashboard.test_live import until
from unknot import Federation
from unknot.bridges import calling_out
from unknot.dashboard import serve


@pytest.mark.one_loop
async def test_the_dashboard_draws_the_outside_party():
    async def job():
        async with calling_out("supplier", grace=100) as headers:
            await outside(headers, ref.describe)

    buyer = Buyer()
    buyer.job = job
    async with Federation(shutdown=0) as federation, serve(federation) as url:
        ref = await (await federation.domain("shop")).spawn(lambda: buyer, "buyer")
        turn = asyncio.create_task(outcome(ref.work()))
        await until(url, lambda update: '"(outside)/supplier"' in json.dumps(update))
        turn.cancel()
        await asyncio.wait([turn])
