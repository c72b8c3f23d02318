"""On the documented server, `gamma` has a login of its own and misuses it."""

import asyncio
import re
from contextlib import asynccontextmanager
from pathlib import Path
from types import SimpleNamespace

import nats
import pytest
from msgspec import msgpack

from tests.actors.puppet import Puppet, Stage
from tests.deploys.test_accounts import CONFIG as ACCOUNTS_CONFIG
from tests.transport.rogue import Rogue, request, until, verdict
from tests.transport.secured import CONFIG, LOGINS, documented_server, url_of
from unknot import (
    SLA,
    Admission,
    ArrivalBound,
    CallDenied,
    DomainUnreachable,
    Federation,
    contract,
    delegate,
)
from unknot.core.lamport import MAX_TIME
from unknot.core.recovery import Claim, Declined, Probe, Release
from unknot.core.terms import Terms
from unknot.transport.link import MAX_FRAME_BYTES
from unknot.transport.nats import NatsTransport
from unknot.transport.reliable import packets
from unknot.transport.workload import Cancel, Credit, ErrorInfo, Failure, Item, Reply

APART = 'publish: ["unknot.gamma.gamma.*", "unknot.beta.gamma.*"]'


@pytest.fixture(scope="module")
def server():
    with documented_server() as server:
        yield server


@asynccontextmanager
async def three_domains(server, allow=None, **settings):
    """`ref` is beta's, to a puppet in alpha."""
    transport = NatsTransport(server.url, credentials=LOGINS, dead_after=20)
    async with Federation(transport=transport, shutdown=0) as federation:
        alpha = await federation.domain("alpha", allow=allow)
        beta, gamma = await federation.domain("beta"), await federation.domain("gamma")
        stage, events = Stage(None), []
        federation.subscribe(events.append)
        await alpha.spawn(lambda: Puppet(stage), "a", **settings)
        yield SimpleNamespace(
            alpha=alpha,
            beta=beta,
            gamma=gamma,
            rogue=Rogue(gamma),
            ref=beta.ref(Puppet, "alpha/a"),
            stage=stage,
            events=events,
            snapshot=federation.snapshot,
            refused=lambda: [(e.sender, e.reason) for e in events if e.kind == "message.refused"],
        )


@asynccontextmanager
async def bare_client(server, user):
    """Yields it, and the errors that the server sends it."""
    errors = []

    async def note(error):
        errors.append(str(error))

    async with await nats.connect(url_of(server, user), error_cb=note) as client:
        yield client, errors


async def start(world, script, state):
    """Beta's call and its id, once it is in that state."""
    call = asyncio.ensure_future(world.ref.run(script))
    await until(lambda: any(wait.state == state for wait in world.snapshot().waits))
    return call, next(wait.call_id for wait in world.snapshot().waits if wait.state == state)


async def test_a_domain_cannot_send_as_another(server):
    async with three_domains(server) as world, bare_client(server, "gamma") as (client, errors):
        for sender in ("beta", "alpha", "*", "beta.gamma", "gamma.beta", "gamma"):
            await client.publish(f"unknot.alpha.{sender}.work", b"nonsense")
        await until(lambda: len(errors) >= 4 and world.refused())
        await world.rogue.catch_up("alpha")
        assert all("permissions violation for publish" in error for error in errors)
        assert [sender for sender, _ in world.refused()] == ["gamma"]

        world.rogue.port.send_work("alpha", request("beta:1:1", "alpha/a", "run", "forged"))
        await world.rogue.ask("alpha", request("gamma:1:1", "alpha/a", "run", "own"))
        assert world.stage.log == ["own"]


async def test_a_login_cannot_run_another_domain(server):
    async with Federation(transport=NatsTransport(url_of(server, "gamma"))) as federation:
        with pytest.raises(DomainUnreachable, match="permissions"):
            await federation.domain("alpha")
        await federation.domain("gamma")


async def test_a_domain_cannot_read_the_traffic_of_others(server):
    async with three_domains(server) as world, bare_client(server, "gamma") as (client, errors):
        subjects = [">", "unknot.>", "unknot.alpha.*.*", "unknot.*.beta.*", "unknot.*.gamma.*"]
        others = [await client.subscribe(subject) for subject in subjects]
        others.append(await client.subscribe("unknot.alpha.beta.work", queue="q"))
        own = await client.subscribe("unknot.gamma.*.work")
        await until(lambda: len(errors) == len(others))
        await client.flush()
        assert await world.ref.run("private") == "private"
        await world.gamma.ref(Puppet, "alpha/a").run("shared")
        assert b"shared" in (await own.next_msg(30)).data
        assert [subscription.pending_msgs for subscription in others] == [0] * len(others)


async def test_a_domain_cannot_pass_allow(server):
    async with three_domains(server, allow=["beta"], admission=Admission()) as world:
        with pytest.raises(CallDenied):
            await world.gamma.ref(Puppet, "alpha/a").run("denied")
        for kind in ("ask", "tell", "stream", "stop", "admission"):
            forged = request(
                "beta:1:1", "alpha/a", "run", "denied", kind=kind, chain={"origin": "beta"}
            )
            assert (await world.rogue.ask("alpha", forged)).error.type_name == "CallDenied"
        await world.ref.run("allowed")
        assert world.stage.log == ["allowed"]


async def test_a_domain_cannot_answer_or_cancel_a_call_that_is_not_its_own(server):
    async with three_domains(server) as world:
        call, key = await start(world, "hold", "running")
        value, error = msgpack.encode("forged"), ErrorInfo("other", "Forged", "")
        for peer in ("alpha", "beta"):
            for forged in Reply(key, value), Item(key, value), Failure(key, error), Cancel(key):
                world.rogue.port.send_work(peer, forged)
            await world.rogue.catch_up(peer)
        assert world.refused() == [("gamma", "it answered a call that was made to alpha")] * 3
        assert (call.done(), world.stage.log) == (False, ["hold"])

        world.beta.__unknot__.peers.port.send_work("alpha", Cancel(key))
        await until(lambda: "cancelled" in world.stage.log)
        world.alpha.__unknot__.peers.port.send_work("beta", Reply(key, value))
        assert await call == "forged"


async def test_a_domain_cannot_give_credit_for_the_stream_of_another(server):
    async with three_domains(server) as world:
        items = world.ref.count(100)
        assert await anext(items) == 0
        await until(lambda: len(world.stage.log) >= 16)
        world.rogue.port.send_work("alpha", Credit(world.snapshot().waits[0].call_id, 16))
        await world.rogue.catch_up("alpha")
        assert len(world.stage.log) <= 17
        assert [item async for item in items] == list(range(1, 100))


async def test_an_abort_needs_a_pin_of_its_own_on_a_call_that_has_not_started(server):
    async with three_domains(server) as world:
        running, running_key = await start(world, "hold", "running")
        queued, key = await start(world, "next", "queued")
        rogue, owner = world.rogue, Rogue(world.beta)
        assert not await rogue.abort("alpha", key, "")
        pin = (await owner.claim("alpha", key)).pin
        assert not await rogue.abort("alpha", key, pin, ticket_of="beta")
        assert await rogue.ask("alpha", Claim(1, (0, "beta"), (), 1.0)) == Declined(1, "refused")
        rogue.port.send_control("alpha", Release(1, pin, verdict("alpha", key)))

        own_pin = (await rogue.claim("alpha", running_key, claim_id=2)).pin
        assert not await rogue.abort("alpha", running_key, own_pin, claim_id=2)
        other_pin = (await rogue.ask("alpha", Claim(3, (0, "gamma"), (), 1000.0))).pin
        assert not await rogue.abort("alpha", key, other_pin, claim_id=3)
        assert (world.snapshot().counters.pins, queued.done()) == (3, False)

        assert not await owner.abort("alpha", key, pin)  # it has the pin, but there is no knot
        owner.port.send_control("alpha", Release(1, pin, None))
        await until(lambda: world.snapshot().counters.pins == 2)
        world.stage.gate.set()
        assert await running == "hold"


async def test_a_domain_cannot_use_renew_or_release_the_contract_of_another(server):
    sla = SLA(60.0)
    async with three_domains(server, admission=Admission()) as world:
        await delegate(world.ref.run, sla)("learn")
        async with contract(world.ref.run, sla, ArrivalBound(0.01, 2)) as run:
            (number,) = signed = world.alpha.__unknot__.admission.executors()[
                "alpha/a"
            ].contracts.signed
            for question in ("renew", "release"):
                forged = request("gamma:1", "alpha/a", question, number, kind="admission")
                assert msgpack.decode((await world.rogue.ask("alpha", forged)).value) is None
            terms = Terms(sla, contract=number)
            await world.rogue.ask("alpha", request("gamma:2", "alpha/a", "run", "x", terms=terms))
            await run("own")
            assert list(signed) == [number]
        accepted = [event for event in world.events if event.kind == "delegation.accepted"]
        assert [(event.proposer, event.basis == "contract") for event in accepted[1:]] == [
            ("gamma", False),
            ("beta", True),
        ]


async def test_a_domain_cannot_read_or_spoil_the_result_under_the_key_of_another(server):
    async with three_domains(server, admission=Admission()) as world:
        ours, theirs = (
            delegate(ref.run, SLA(60.0), key="order-1")
            for ref in (world.ref, world.gamma.ref(Puppet, "alpha/a"))
        )
        assert [await ours("ours"), await theirs("theirs")] == ["ours", "theirs"]
        assert await ours("again") == "ours"


def frame(body, time=0):
    return msgpack.encode([time, body])


async def test_bad_packets_and_frames_are_counted_and_do_no_harm(server, monkeypatch):
    monkeypatch.setattr("unknot.actors.kernel.events._MAX_REFUSALS_PER_SECOND", 1000)
    call, probe = request("gamma:1", "alpha/a", "run", "bad"), Probe(1, 0, (), 0.0)
    beat = packets.Beat(("x", 1), None, 0, True)
    async with three_domains(server) as world:
        link = world.rogue.port.link
        sends = {
            "packet": lambda data: link.wire.send("alpha", "control", data),
            "work": lambda data: link.send_work("alpha", data),
            "control": lambda data: link.send_control("alpha", data, "topic"),
        }
        cases = [
            ("packet", b"", "malformed packet"),
            ("packet", packets.encode(beat)[:-1], "malformed packet"),
            ("packet", msgpack.encode([99, beat]), "version 99"),
            ("packet", packets.encode(packets.Beat(("x" * 65, 1), None, 0, True)), "malformed"),
            ("packet", packets.encode(packets.Data(("x", 1), None, 0, 1, [], False)), "lane"),
            ("packet", packets.encode(packets.ControlPart(1, 5, 2, b"")), "misnumbered"),
            ("packet", packets.encode(packets.ControlBatch([b""] * 500_000)), "malformed packet"),
            ("work", b"\x91" * 100_000, "malformed frame"),
            ("work", frame(probe), "malformed frame on the work lane"),
            ("work", frame(call, time=MAX_TIME + 1), "absurd Lamport time"),
            ("work", bytes(MAX_FRAME_BYTES + 1), "16 MiB"),
            ("control", frame(call), "malformed frame on the control lane"),
            ("control", frame(probe, time=-1), "absurd Lamport time"),
            ("control", frame(Claim(1, (-1, "gamma"), (), 1.0)), "malformed"),
            ("control", frame(Claim(1, (MAX_TIME + 1, "gamma"), (), 1.0)), "malformed"),
            ("control", frame(Probe(1, 0, ("x" * 1001,), 0.0)), "malformed"),
        ]
        for count, (way, data, cause) in enumerate(cases, start=1):
            sends[way](data)
            await until(lambda count=count: len(world.refused()) == count)
            assert (world.refused()[-1][0], cause in world.refused()[-1][1]) == ("gamma", True)
        assert world.snapshot().counters.messages_refused == len(cases)

        sends["work"](frame(request("gamma:2", "alpha/a", "run", "good"), time=MAX_TIME))
        await world.gamma.ref(Puppet, "alpha/a").run("after")
        assert world.stage.log == ["good", "after"]
        assert 0 < world.alpha.__unknot__.peers.port.clock.time < MAX_TIME // 1000


async def test_a_replayed_call_does_not_run_again(server):
    async with three_domains(server) as world, bare_client(server, "alpha") as (tap, _):
        copies = await tap.subscribe("unknot.alpha.beta.work")
        await tap.flush()
        await tap.flush()  # the first can overtake the subscription
        await world.ref.run("once")
        packet = (await copies.next_msg(30)).data
        assert b"once" in packet
        await replay(world, world.beta, packet)
        await replay(world, world.gamma, packet)
        assert await world.ref.run("after") == "after"
        assert world.stage.log == ["once", "after"]
    async with three_domains(server) as world:  # and not after a restart
        await replay(world, world.beta, packet)
        await world.ref.run("after")
        assert world.stage.log == ["after"]


async def replay(world, sender, packet):
    before = world.snapshot().counters.repeats_dropped
    sender.__unknot__.peers.port.link.wire.send("alpha", "work", packet)
    await until(lambda: world.snapshot().counters.repeats_dropped > before)


async def test_odd_senders_and_headers_are_harmless_on_an_open_server(nats_server):
    senders = [b"*", b"\xff\xfe", "\N{SNOWMAN}".encode(), b"-x", b"a:b", b"a/b", b"x" * 1000]
    async with Federation(transport=NatsTransport(nats_server.url)) as federation:
        alpha, beta = await federation.domain("alpha"), await federation.domain("beta")
        await alpha.spawn(lambda: Puppet(Stage(None)), "a")
        _, writer = await asyncio.open_connection("127.0.0.1", nats_server.port)
        writer.write(b'CONNECT {"verbose":false,"headers":true}\r\n')
        for lane in (b"work", b"control"):
            for sender in [*senders, b"alpha"]:
                writer.write(b"PUB unknot.alpha.%s.%s 1\r\nx\r\n" % (sender, lane))
            writer.write(b"HPUB unknot.alpha.x.%s \xff 4 4\r\n\xff\xff\r\n\r\n" % lane)
        expected = 2 * (len(senders) + 2)
        await until(lambda: federation.snapshot().counters.messages_refused == expected)
        writer.close()
        await writer.wait_closed()
        assert await beta.ref(Puppet, "alpha/a").run("after") == "after"


async def test_a_stranger_cannot_have_a_healthy_call_withdrawn(server):
    async with three_domains(server, allow=["beta"]) as world:
        running, _ = await start(world, "hold", "running")
        queued, key = await start(world, "next", "queued")
        pin = (await world.rogue.claim("alpha", key)).pin
        assert not await world.rogue.abort("alpha", key, pin)
        world.stage.gate.set()
        assert (await running, await queued) == ("hold", "next")


async def test_a_stranger_cannot_tell_a_caller_that_its_call_gave_way(server):
    async with three_domains(server) as world:

        @world.stage.script
        async def relay(actor):
            return await actor.ref(Puppet, "beta/b").run("hold")

        await world.beta.spawn(lambda: Puppet(world.stage), "b")
        call, key = await start(world, "relay", "running")
        await until(lambda: "hold" in world.stage.log)
        (inner,) = (wait.call_id for wait in world.snapshot().waits if wait.callee == "beta/b")
        pin = (await world.rogue.claim("alpha", key)).pin
        world.rogue.port.send_control("alpha", Release(1, pin, verdict("beta", inner)))
        await world.rogue.catch_up("alpha")
        world.stage.gate.set()
        assert await call == "hold"


async def test_the_server_can_keep_a_domain_away_from_another():
    with documented_server(CONFIG.replace('publish: "unknot.*.gamma.*"', APART)) as server:
        async with three_domains(server) as world:
            world.rogue.port.send_control("alpha", Probe(1, 0, (), 0.0))
            await until(world.refused)
            assert "forbid publishing to unknot.alpha.gamma.control" in world.refused()[0][1]
            await world.rogue.catch_up("beta")


def test_the_page_quotes_the_configuration_that_is_tested():
    page = (Path(__file__).parents[2] / "docs/deployment.md").read_text(encoding="utf-8")
    accounts, users = re.findall(r"```conf\n(.*?)```", page, flags=re.DOTALL)
    assert " ".join(users.split()) in " ".join(CONFIG.split())
    assert " ".join(accounts.split()) in " ".join(ACCOUNTS_CONFIG.split())
    assert APART in page
