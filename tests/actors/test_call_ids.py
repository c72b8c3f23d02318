import itertools

from tests.actors.cast import Cast, outcomes
from tests.world import World, passes


async def ids_of_calls():
    async with World(across=True) as world:
        cast = Cast(world)
        (a,) = await cast.spawn("a")
        cast.scripts["hold"] = lambda me: passes(200)
        calls = outcomes(*(a.run("hold") for _ in range(20)))
        await passes()
        ids = {wait.call_id.partition(":")[2] for wait in world.federation.snapshot().waits}
        await calls
        return {int(each, 16) for each in ids}


async def test_a_calls_id_says_nothing_of_any_other():
    ids = sorted([*await ids_of_calls(), *await ids_of_calls()])
    assert len(ids) == 40
    assert min(later - earlier for earlier, later in itertools.pairwise(ids)) > 2**40
