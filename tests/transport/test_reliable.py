"""The reliable link, alone on a network that loses, repeats and reorders."""

import asyncio
import random

import pytest

from unknot.testing import Faults, Partition
from unknot.testing.network import SimulatedNetwork
from unknot.transport.reliable.session import WINDOW_BYTES

pytestmark = pytest.mark.virtual


class Peer:
    def __init__(self):
        self.work, self.control, self.lost, self.refused = [], [], [], []
        self.replaced = []
        self.repeats = 0
        self.engaged = False

    def on_work(self, sender, frame):
        self.work.append(frame)

    def on_control(self, sender, frame):
        self.control.append(frame)

    def on_peer_lost(self, peer, reason, *, reached):
        self.lost.append((reason, reached))

    def on_peer_replaced(self, peer, reason, *, reached):
        self.replaced.append(reached)

    def on_refused(self, sender, reason):
        self.refused.append(reason)

    def on_repeat(self, sender):
        self.repeats += 1

    def is_engaged(self, peer):
        return self.engaged


class Recorded(SimulatedNetwork):
    def __init__(self, seed=0, max_packet=2**20, **faults):
        super().__init__(Faults(**faults), random.Random(seed), max_packet)
        self.packets = []

    def carry(self, *packet):
        self.packets.append(packet)
        super().carry(*packet)

    async def join(self, name):
        peer = Peer()
        peer.link = await self.attach(name, peer)
        return peer

    async def pair(self):
        return await self.join("a"), await self.join("b")


@pytest.mark.parametrize("seed", range(10))
async def test_frames_of_any_size_arrive_once_and_in_order(seed):
    a, b = await Recorded(seed, 1024, delay=(0, 0.02), loss=0.2, duplicate=0.2).pair()
    rng = random.Random(seed)
    frames = [rng.randbytes(rng.choice((0, 1, 100, 502, 507, 512, 5000))) for _ in range(200)]
    for frame in frames:
        a.link.send_work("b", frame)
        await asyncio.sleep(rng.choice((0, 0, 0.01)))
    await asyncio.sleep(30)
    assert (b.work, a.lost, b.lost, b.refused) == (frames, [], [], [])


async def test_no_packet_is_over_the_wires_limit_and_a_long_control_frame_arrives_whole():
    network = Recorded(max_packet=1024, delay=(0, 0.01))
    a, b = await network.pair()
    notes = [bytes([index]) * size for index, size in enumerate((10, 890, 890, 5000))]
    for index, note in enumerate(notes):
        a.link.send_control("b", note, index)
        a.link.send_work("b", note)
    await asyncio.sleep(1)
    assert (sorted(b.control), b.work) == (notes, notes)
    assert max(len(packet) for *_, packet in network.packets) <= 1024


async def test_unsent_control_frames_of_one_topic_merge():
    a, b = await Recorded().pair()
    for frame in (b"first", b"second"):
        a.link.send_control("b", frame, "topic")
    await asyncio.sleep(1)
    assert b.control == [b"second"]


async def test_a_short_partition_is_ridden_out_and_a_long_one_is_reported_on_both_sides():
    cuts = [Partition(["a"], 1, 3.5), Partition(["a"], 10, 20)]
    a, b = await Recorded(partitions=cuts).pair()
    a.engaged = b.engaged = True
    for second in range(9):
        a.link.send_work("b", bytes([second]))
        await asyncio.sleep(1)
    assert (len(b.work), a.lost) == (9, [])
    await asyncio.sleep(6)
    assert [reached for _, reached in a.lost + b.lost] == [True, True]


async def test_what_is_sent_to_a_peer_long_dead_is_known_not_to_have_arrived():
    network = Recorded()
    a, _ = await network.pair()
    a.link.send_work("b", b"hello")
    await asyncio.sleep(5)
    network.unplug("b")
    a.link.send_work("b", b"again")
    await asyncio.sleep(5)
    assert [reached for _, reached in a.lost] == [False]


async def test_a_restart_while_idle_loses_nothing_and_one_in_mid_call_is_reported():
    network = Recorded()
    a, _ = await network.pair()
    a.link.send_work("b", b"first life")
    await asyncio.sleep(5)
    network.unplug("b")
    second = await network.join("b")
    a.engaged = True
    a.link.send_work("b", b"second life")
    await asyncio.sleep(1)
    assert (second.work, a.lost) == ([b"second life"], [])
    network.unplug("b")
    third = await network.join("b")
    await asyncio.sleep(1)
    assert (third.work, a.lost) == ([], [("it restarted", True)])


async def test_replayed_packets_deliver_nothing_in_this_life_or_the_next():
    network = Recorded()
    a, b = await network.pair()
    a.link.send_work("b", b"once")
    await asyncio.sleep(0.1)
    recording = list(network.packets)
    for life in range(2):
        for packet in recording:
            network.carry(*packet)
        await asyncio.sleep(5)
        assert (b.work, b.repeats) == ([b"once"][life:], 1)
        network.unplug("b")
        b = await network.join("b")


async def test_a_peer_that_acknowledges_nothing_is_sent_no_more_than_the_window():
    network = Recorded(partitions=[Partition(["b"], 0.1)])
    a, _ = await network.pair()
    a.link.send_work("b", b"hello")
    await asyncio.sleep(0.2)
    network.packets.clear()
    for _ in range(100):
        a.link.send_work("b", bytes(500_000))
    await asyncio.sleep(0.01)
    assert WINDOW_BYTES <= sum(len(packet) for *_, packet in network.packets) < WINDOW_BYTES + 2**20


async def test_a_slow_network_is_given_a_large_load_only_once():
    network = Recorded(delay=(0.01, 0.01))
    a, b = await network.pair()
    a.link.send_work("b", b"hello")
    await asyncio.sleep(0.1)
    network.faults = Faults(delay=(1, 1))
    a.link.send_work("b", bytes(3_000_000))
    await asyncio.sleep(10)
    assert (len(b.work), b.repeats, a.lost) == (2, 0, [])


@pytest.mark.parametrize("seed", range(5))
async def test_large_frames_that_are_lost_are_asked_for_again(seed):
    a, b = await Recorded(seed, 50_000, delay=(0, 0.02), loss=0.2, duplicate=0.2).pair()
    frames = [random.Random(number).randbytes(400_000) for number in range(20)]
    for frame in frames:
        a.link.send_work("b", frame)
    await asyncio.sleep(30)
    assert (b.work == frames, a.lost, b.lost, b.refused) == (True, [], [], [])


async def test_a_peer_that_is_given_up_is_not_told_of_a_shutdown():
    a, b = await Recorded().pair()
    a.link.send_work("b", b"hello")
    await asyncio.sleep(0.1)
    a.link.lose("b", "it was too slow")
    await asyncio.sleep(0.1)
    assert b.lost == [("it lost touch with this domain", True)]


async def test_an_idle_link_sets_no_timers_and_closing_tells_the_peer():
    a, b = await Recorded().pair()
    a.link.send_work("b", b"hello")
    await asyncio.sleep(5)
    assert list(asyncio.get_running_loop().timer_callbacks()) == []
    a.link.send_work("b", b"last words")
    await a.link.close()
    await asyncio.sleep(0.01)
    assert (b.work, b.lost) == ([b"hello", b"last words"], [("it has shut down", True)])


@pytest.mark.parametrize("seed", range(20))
async def test_a_handover_is_told_once_and_after_all_that_was_sent(seed):
    network = Recorded(seed, 1024, delay=(0, 0.02), loss=0.2, duplicate=0.2)
    a, b = await network.pair()
    a.link.send_work("b", b"call")
    while not b.work:  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    replies = [bytes([number]) * 700 for number in range(5)]
    for reply in replies:
        b.link.send_work("a", reply)
    a.link.send_work("b", b"too late")
    b.link.leave(to_standby=True)
    await b.link.close()
    assert (a.work, a.replaced, a.lost, b.work) == (replies, [False], [], [b"call"])
    a.link.send_work("b", b"again")
    successor = await network.join("b")
    await asyncio.sleep(3)
    assert (successor.work, a.replaced, a.lost) == ([b"again"], [False], [])


@pytest.mark.parametrize("moment", [0.005, 0.015, 0.025, 0.035])
async def test_a_first_call_that_crosses_a_handover_is_never_left_in_doubt(moment):
    network = Recorded(delay=(0.01, 0.01))
    a, b = await network.pair()
    a.link.send_work("b", b"call")
    await asyncio.sleep(moment)
    b.link.leave(to_standby=True)
    await b.link.close()
    successor = await network.join("b")
    await asyncio.sleep(1)
    assert a.lost == []
    assert (a.replaced, successor.work) in [([False], []), ([], [b"call"])]


async def test_a_greeting_that_overtakes_a_goodbye_loses_no_call():
    """As when a peer wakes from a stall, and reads its two lanes in either order."""
    network = Recorded(delay=(0.01, 0.01))
    a, b = await network.pair()
    a.link.send_work("b", b"before")
    await asyncio.sleep(0.1)
    network.faults = Faults(delay=(0.025, 0.025))
    a.link.lose("b", "it has stalled")
    network.faults = Faults(delay=(0.01, 0.01))
    a.link.send_work("b", b"after")
    await asyncio.sleep(1)
    assert (b.work, a.lost) == ([b"before", b"after"], [("it has stalled", True)])
