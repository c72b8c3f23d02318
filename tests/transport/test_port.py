"""A domain refuses bad frames, says why, and keeps serving."""

import random

import pytest
from msgspec.msgpack import encode

from tests.actors.puppet import Stage
from tests.world import World, passes
from unknot.core.recovery import Granted
from unknot.transport.inprocess import InProcessTransport
from unknot.transport.link import MAX_FRAME_BYTES
from unknot.transport.port import Port
from unknot.transport.workload import Cancel, ChainInfo, Request


class Peer:
    def __init__(self):
        self.received = []

    def on_workload(self, sender, message):
        self.received.append(message)

    def on_peer_lost(self, *args, **kwargs): ...

    on_recovery = on_refused = on_workload
    on_repeat = on_asked = is_engaged = on_peer_lost


def frame(body, time=0):
    return encode((time, body))


def request(call_id="peer:1"):
    chain = ChainInfo(1, "peer", 0.0, 0, 0, None, 128)
    return Request(call_id, "ask", "home/a", "run", [encode("x")], {}, False, chain, 1, ())


async def connect(transport):
    port = Port()
    await port.attach(transport, "peer", peer := Peer())
    return port, peer


BAD_FRAMES = {
    "empty": ("work", b"", "malformed"),
    "cut short": ("work", frame(request())[:-3], "malformed"),
    "deep": ("control", b"\x91" * 100_000, "malformed"),
    "recovery as work": ("work", frame(Granted(1, "pin")), "work lane"),
    "work as recovery": ("control", frame(request()), "control lane"),
    "clock": ("work", frame(request(), time=2**60), "Lamport"),
    "large": ("work", bytes(MAX_FRAME_BYTES + 1), "16 MiB"),
    "another's id": ("work", frame(request("home:1")), "not its own"),
}


@pytest.mark.parametrize("name", BAD_FRAMES)
async def test_a_bad_frame_is_refused(name):
    lane, data, reason = BAD_FRAMES[name]
    async with World(across=False, transport=(transport := InProcessTransport())) as world:
        stage = Stage(world)
        await stage.spawn("a")
        port, peer = await connect(transport)
        if lane == "work":
            port.link.send_work("home", data)
        else:
            port.link.send_control("home", data, None)
        port.send_work("home", request())
        await passes()
        [refusal] = world.seen("message.refused")
        assert (refusal.sender, reason in refusal.reason) == ("peer", True)
        assert (stage.log, [reply.value for reply in peer.received]) == (["x"], [encode("x")])


async def test_damaged_requests_neither_stop_the_domain_nor_flood_its_log(caplog):
    async with World(across=False, transport=(transport := InProcessTransport())) as world:
        await Stage(world).spawn("a")
        port, peer = await connect(transport)
        rng = random.Random(0)
        for index in range(3000):
            data = bytearray(frame(request(f"peer:{index}")))
            data[rng.randrange(len(data))] = rng.randrange(256)
            port.link.send_work("home", bytes(data))
        port.send_work("home", request("peer:last"))
        await passes(200)
        assert [each.value for each in peer.received if each.id == "peer:last"] == [encode("x")]
        assert len(caplog.records) < 100 < world.federation.snapshot().counters.messages_refused


async def test_a_message_cannot_be_sent_on_the_wrong_lane():
    port, _ = await connect(InProcessTransport())
    with pytest.raises(TypeError, match="control lane"):
        port.send_work("peer", Granted(1, "pin"))
    with pytest.raises(TypeError, match="work lane"):
        port.send_control("peer", Cancel("peer:1"))
