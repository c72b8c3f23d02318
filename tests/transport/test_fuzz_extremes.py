"""Well-formed messages with extreme values, and floods of them."""

import asyncio
import gc
import logging
import random
import tracemalloc
from contextlib import asynccontextmanager, contextmanager

import pytest

from tests.transport.rogue import Rogue, request, until
from tests.transport.test_fuzz import check_that_they_serve, spawn_actors
from unknot import Federation
from unknot.core.recovery import MAX_SECONDS, Claim, Declined, Fragment, Granted, Node
from unknot.policies.recovery import pins
from unknot.testing import Faults
from unknot.testing.network import SimulatedNetwork
from unknot.transport.reliable import packets
from unknot.transport.reliable.session import WINDOW_BYTES, WINDOW_PACKETS

pytestmark = pytest.mark.virtual


@asynccontextmanager
async def beside_a_rogue():
    network = SimulatedNetwork(Faults(), random.Random(0))
    async with Federation(transport=network) as federation:
        alpha, beta, odd = [await federation.domain(name) for name in ("alpha", "beta", "odd")]
        await spawn_actors(alpha)
        await spawn_actors(beta)
        yield federation, alpha, beta, Rogue(odd)
        await check_that_they_serve(federation, alpha, beta)


@contextmanager
def keeping_less_than(limit):
    tracemalloc.start()
    try:
        yield
        gc.collect()
        assert tracemalloc.get_traced_memory()[0] < limit
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "changes",
    [
        {"id": "odd:1#2"},
        {"id": "odd:@!" + "x" * 294},
        {"chain": {"origin": "\N{SNOWMAN}" * 300, "id": 2**64 - 1}},
        {"chain": {"priority": -(2**63)}},
        {"chain": {"priority": 2**64 - 1}},
        {"from_turn": False},
        {"chain": {"timeout": MAX_SECONDS, "max_hops": 2**64 - 1}},
        {"chain": {"max_hops": 3}, "trail": ("x",) * 64},
        {"chain": {"age": MAX_SECONDS}},
    ],
    ids=lambda changes: "-".join(changes.get("chain", changes)),
)
async def test_a_knot_that_an_extreme_request_began_is_broken(changes):
    async with beside_a_rogue() as (federation, _, _, rogue):
        path = ["beta/agent", "alpha/agent"]
        answer = await rogue.ask("alpha", request("odd:1", "alpha/agent", "relay", path, **changes))
        assert answer.error.type_name == "DeadlockError"
        assert federation.snapshot().counters.messages_refused == 0


async def test_a_false_round_trip_lengthens_no_other_domains_timeout():
    async with beside_a_rogue() as (federation, alpha, beta, rogue):
        rogue.port.send_control("alpha", Fragment(1, 1, (), -1e300))
        env = alpha.__unknot__.watcher.detector._env
        await until(lambda: env.timeout(["odd"]) > env.settings.timeout)
        await check_that_they_serve(federation, alpha, beta)
        assert env.timeout(["beta"]) == env.settings.timeout


async def test_one_domain_cannot_fill_the_table_of_pins(monkeypatch):
    monkeypatch.setattr(pins, "MAX_CLAIMS", pins.MAX_CLAIMS // 256)
    monkeypatch.setattr(pins, "MAX_CLAIMED_BYTES", pins.MAX_CLAIMED_BYTES // 256)
    async with beside_a_rogue() as (federation, alpha, beta, rogue):
        for number in range(pins.MAX_CLAIMS):
            answer = await rogue.ask("alpha", Claim(number, (1, "odd"), (), MAX_SECONDS))
        assert answer == Declined(number, "refused")
        await check_that_they_serve(federation, alpha, beta)
        await asyncio.sleep(41)  # the longest lease
        assert isinstance(await rogue.ask("alpha", Claim(number, (1, "odd"), (), 1.0)), Granted)


@pytest.mark.parametrize("timeout", [0.0, MAX_SECONDS])
async def test_claims_that_wait_or_lapse_take_bounded_memory(monkeypatch, timeout):
    monkeypatch.setattr(pins, "MAX_CLAIMED_BYTES", 2**20)
    async with beside_a_rogue() as (_, alpha, _, rogue):
        key = alpha.__unknot__.view.key_of(alpha.__unknot__.directory.find("alpha/pool"))
        node = Node(key, "slots", (), "x" * 1000)
        assert isinstance(await rogue.ask("alpha", Claim(0, (9, "odd"), (node,), 99.0)), Granted)
        with keeping_less_than(2 * pins.MAX_CLAIMED_BYTES):
            for number in range(1, 60):  # older, so each waits for the first
                rogue.port.send_control("alpha", Claim(number, (1, "odd"), (node,) * 100, timeout))
                await asyncio.sleep(0.001)


@pytest.mark.parametrize(
    "frames",
    [
        pytest.param([bytes(2**17)], id="large"),
        pytest.param([b""] * 2**14, id="empty"),
    ],
)
async def test_packets_out_of_order_take_bounded_memory(frames, caplog):
    caplog.set_level(logging.ERROR)
    async with beside_a_rogue() as (_, _, _, rogue):
        await rogue.catch_up("alpha")
        link = rogue.port.link
        session = link._sessions["alpha"]
        with keeping_less_than(3 * WINDOW_BYTES):
            for seq in range(10, WINDOW_PACKETS // 2):
                early = packets.Data(session.mine, session._theirs, 0, seq, frames, False)
                link.send("alpha", "work", early)
                await asyncio.sleep(0)
