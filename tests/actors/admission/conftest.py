import pytest

from tests.actors.admission.bench import open_bench


@pytest.fixture
async def bench(open_world):
    async with open_bench(open_world) as bench:
        yield bench
