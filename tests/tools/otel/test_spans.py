import asyncio
import json
import sys
from asyncio.subprocess import PIPE

import pytest
from opentelemetry import context
from opentelemetry.propagate import extract
from opentelemetry.trace import SpanKind, StatusCode

from tests.tools.otel import agents
from tests.tools.otel.agents import Agent, Recorder
from tests.world import passes
from unknot import SLA, Admission, Federation, HopLimitExceeded, call_options, delegate, tell
from unknot.actors.kernel.chain import changed_options
from unknot.otel import instrument
from unknot.transport.nats import NatsTransport

HOP = ["call relay", "Agent.relay"]


@pytest.fixture
def recorder():
    return Recorder()


@pytest.fixture
async def world(open_world, recorder):
    async with open_world() as world:
        for name in "abc":
            await world.spawn(Agent, name)
        world.undo = instrument(world.federation, tracer_provider=recorder.provider)
        yield world


async def test_one_trace_follows_a_chain_from_the_callers_own_span(world, recorder):
    with recorder.span("request"):
        await world.ref(Agent, "a").relay([world.address("b"), world.address("c")])
    last = recorder.named("Agent.relay")[0]
    assert recorder.path_to(last) == ["request", *HOP * 3]
    assert len({span.context.trace_id for span in recorder.named()}) == 1
    assert (last.kind, last.attributes["unknot.address"]) == (SpanKind.SERVER, world.address("c"))


async def test_tracestate_follows_the_chain(world, recorder):
    headers = {"traceparent": f"00-{'1' * 32}-{'2' * 16}-01", "tracestate": "ot=th:c,dd=s:2"}
    token = context.attach(extract(headers))
    await world.ref(Agent, "a").relay([world.address("b")])
    context.detach(token)
    states = [span.context.trace_state.to_header() for span in recorder.named()]
    assert states == ["ot=th:c,dd=s:2"] * 4


async def test_each_of_many_queued_calls_and_tells_keeps_its_own_trace(world, recorder):
    ref = world.ref(Agent, "a")

    async def request(number):
        with recorder.span(str(number)):
            await (tell(ref.relay, []) if number % 2 else ref.relay([]))

    await asyncio.gather(*map(request, range(50)))
    await ref.rest(0)
    roots = [recorder.path_to(turn)[0] for turn in recorder.named("Agent.relay")]
    assert roots == [*map(str, range(50))]


async def test_tells_and_streams_stay_in_the_trace_and_a_new_chain_links_to_it(world, recorder):
    await world.ref(Agent, "a").fan_out(world.address("b"))
    (told,), (streamed,) = recorder.named("Agent.relay"), recorder.named("Agent.count")
    assert recorder.path_to(told)[1:] == ["Agent.fan_out", "tell relay", "Agent.relay"]
    assert recorder.path_to(streamed)[1:] == ["Agent.fan_out", "stream count", "Agent.count"]
    (afresh,), (origin,) = recorder.named("call rest"), recorder.named("Agent.fan_out")
    assert afresh.parent is None
    assert [link.context.span_id for link in afresh.links] == [origin.context.span_id]


async def test_an_error_marks_its_spans_with_its_type_and_no_text(world, recorder):
    with pytest.raises(ValueError, match="s3cret"):
        await world.ref(Agent, "a").fail("s3cret")
    with call_options(max_hops=1), pytest.raises(HopLimitExceeded):
        await world.ref(Agent, "a").relay([world.address("b")])
    spans = recorder.named()
    errors = [span.attributes["error.type"] for span in spans]
    assert errors == ["ValueError"] * 2 + ["HopLimitExceeded"] * 3
    assert {span.status.status_code for span in spans} == {StatusCode.ERROR}
    assert not any("s3cret" in span.to_json() for span in spans)


async def test_a_cancelled_call_ends_its_spans(world, recorder):
    call = asyncio.create_task(world.ref(Agent, "a").rest(60))
    await passes()
    call.cancel()
    await passes()
    assert [span.attributes["unknot.cancelled"] for span in recorder.named()] == [True, True]


@pytest.mark.virtual
async def test_a_recovery_is_in_its_victims_trace(world, recorder):
    a, b = world.ref(Agent, "a"), world.ref(Agent, "b")
    await asyncio.gather(a.relay([b.address], 0.1), b.relay([a.address], 0.1))
    (recovery,), (event,) = recorder.named("deadlock.broken"), world.seen("deadlock.broken")
    assert recorder.path_to(recovery) == [*HOP, "call relay", "deadlock.broken"]
    (victim,) = [span for span in recorder.named() if not span.status.is_ok]
    assert victim.attributes["error.type"] == "DeadlockError"
    assert recovery.parent.span_id == victim.context.span_id
    assert recovery.attributes["unknot.cycle"] == event.cycle
    (waiting,) = recorder.named("waiting")
    assert (waiting.end_time - waiting.start_time) / 1e9 == pytest.approx(0.002, rel=0.01)


@pytest.mark.virtual
async def test_each_admission_decision_is_in_its_delegations_trace(world, recorder):
    await world.spawn(Agent, "executor", admission=Admission())
    run = delegate(world.ref(Agent, "executor").rest, SLA(deadline=1.0))

    async def request(name, seconds):
        with recorder.span(name):
            await run(seconds)

    requests = map(request, ["first", "second", "third"], [0.1, 2.0, 0.1])
    await asyncio.gather(*requests, return_exceptions=True)
    await passes()
    decisions = [span for span in recorder.named() if span.name.startswith("delegation.")]
    assert [recorder.path_to(span) for span in decisions] == [
        ["first", "call rest", "delegation.accepted"],
        ["second", "call rest", "delegation.accepted"],
        ["third", "call rest", "delegation.refused"],
        ["second", "call rest", "delegation.missed"],
    ]
    assert "still learning" in decisions[2].attributes["unknot.reason"]


async def test_a_malformed_trace_from_a_peer_begins_a_new_one(world, recorder):
    with changed_options(trace="<b>00-zz"):
        assert await world.ref(Agent, "a").relay([]) == "arrived"
    assert [recorder.path_to(span) for span in recorder.named()] == [["Agent.relay"]]


async def test_it_is_set_up_once_and_can_be_undone(world, recorder):
    with pytest.raises(RuntimeError, match="instrumented already"):
        instrument(world.federation)
    world.undo()
    world.undo()
    instrument(world.federation, traces=False, tracer_provider=recorder.provider)
    await world.ref(Agent, "a").relay([])
    assert recorder.named() == []


async def test_a_trace_crosses_nats_and_a_process_that_is_not_traced(nats_server, recorder):
    child = await asyncio.create_subprocess_exec(
        sys.executable, agents.__file__, nats_server.url, stdin=PIPE, stdout=PIPE
    )
    try:
        assert await child.stdout.readline() == b"ready\n"
        transport = NatsTransport(nats_server.url)
        async with Federation(transport=transport) as here, Federation(transport=transport) as bare:
            await (await bare.domain("middle")).spawn(Agent, "agent")
            near = await (await here.domain("near")).spawn(Agent, "agent", concurrency=2)
            instrument(here, tracer_provider=recorder.provider)
            assert await near.relay(["middle/agent", "far/agent", "near/agent"]) == "arrived"
    finally:
        output, _ = await child.communicate(b"")
    far_trace, far_parent, far_call = json.loads(output)
    (back, first), (outward, _) = recorder.named("Agent.relay"), recorder.named("call relay")
    assert far_trace == first.context.trace_id == back.context.trace_id
    assert (far_parent, far_call) == (outward.context.span_id, back.parent.span_id)
