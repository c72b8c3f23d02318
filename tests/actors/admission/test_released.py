"""Streams and groups, with an executor of the last release."""

import pytest

from tests.released.test_side_by_side import old_and_new
from unknot import SLA, InvalidCall, delegate, group, residual_capacity

pytestmark = pytest.mark.one_loop


async def test_what_it_cannot_honour_is_refused_by_name_and_a_group_moves_on(nats_server):
    async with old_and_new(nats_server) as new:
        old = new.worker("old", "executor")
        for sla, need in [(SLA(30), "a delegated stream"), (SLA(30, first_item=9), "first_item")]:
            with pytest.raises(InvalidCall, match=f"cannot honour.*{need}") as refusal:
                await anext(delegate(old.count, sla)(3))
            assert refusal.value.started is False
        pool = group([old, new.worker("new", "executor")])
        for _ in range(4):
            assert [each async for each in delegate(pool.count, SLA(30))(3)] == [0, 1, 2]
        for number in range(4):
            assert await delegate(pool.run, SLA(30))(number) == number
        assert (await residual_capacity(old)).account.accepted == 2
