import pytest

from tests.kills.trial import Trial


@pytest.mark.one_loop
async def test_nothing_confirmed_is_lost_or_applied_twice_when_banks_are_killed(
    nats_server, tmp_path
):
    counts = await Trial(nats_server.url, tmp_path, seed=0).run(kills=4)
    assert (counts["kills"], counts["confirmed transfers"] > 0) == (4, True)
