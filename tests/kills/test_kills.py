import pytest

from tests.kills.runs import Runs
from tests.kills.transfers import Transfers


@pytest.mark.one_loop
async def test_nothing_confirmed_is_lost_or_applied_twice_when_banks_are_killed(
    nats_server, tmp_path
):
    counts = await Transfers(nats_server.url, tmp_path, seed=0).run(kills=4)
    assert (counts["kills"], counts["confirmed transfers"] > 0) == (4, True)


@pytest.mark.one_loop
@pytest.mark.parametrize("store", ["sqlite", "postgres"])
async def test_runs_end_as_they_would_have_when_labs_are_killed(
    nats_server, tmp_path, store, request
):
    url = None
    if store == "postgres":
        server = request.getfixturevalue("postgres_server")
        url = server.url(server.empty_database())
    counts = await Runs(nats_server.url, tmp_path, seed=0, store=url).run(kills=2)
    assert (counts["kills"], counts["runs"] > 0) == (2, True)
