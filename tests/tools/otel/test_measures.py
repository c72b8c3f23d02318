import asyncio
import re
from pathlib import Path

import pytest
from opentelemetry.exporter.prometheus import PrometheusMetricReader
from opentelemetry.sdk.metrics import MeterProvider
from prometheus_client import REGISTRY

from tests.actors.durable.test_runs import Case
from tests.tools.otel.agents import Agent
from unknot import SLA, Admission, DurableActor, Federation, delegate
from unknot.cli.demo.interlock import play
from unknot.otel import instrument
from unknot.otel.measures import MAX_DOMAIN_LABELS
from unknot.storage.simulated import SimulatedStore

PAGE = Path(__file__).parents[3] / "docs/telemetry.md"


@pytest.fixture
def provider():
    provider = MeterProvider([PrometheusMetricReader()], shutdown_on_exit=False)
    yield provider
    provider.shutdown()


def scrape(name, by="domain"):
    """What Prometheus would see."""
    samples = [sample for family in REGISTRY.collect() for sample in family.samples]
    return {sample.labels[by]: sample.value for sample in samples if sample.name == name}


async def spawn(federation, domain, **settings):
    return await (await federation.domain(domain)).spawn(Agent, "agent", **settings)


@pytest.mark.virtual
async def test_depth_completions_and_time_to_break(provider):
    async with Federation() as federation:
        a, b = await spawn(federation, "a"), await spawn(federation, "b")
        instrument(federation, meter_provider=provider)
        resting = asyncio.gather(*(a.rest(0.4) for _ in range(7)))
        await asyncio.sleep(1.1)
        assert scrape("unknot_mailbox_depth") == {"a": 4, "b": 0}
        assert scrape("unknot_turns_completed_total") == {"a": 2, "b": 0}
        await resting
        await asyncio.gather(a.relay([b.address], 0.1), b.relay([a.address], 0.1))
    assert sum(scrape("unknot_turns_completed_total").values()) == 7 + 3
    assert [*scrape("unknot_deadlock_time_to_break_seconds_sum").values()] == [pytest.approx(0.002)]
    assert scrape("unknot_events_total", by="kind")["deadlock.broken"] == 1
    assert scrape("unknot_mailbox_depth") == {}


@pytest.mark.virtual
async def test_admission_outcomes(provider):
    async with Federation() as federation:
        instrument(federation, meter_provider=provider)
        executor = await spawn(federation, "a", admission=Admission())
        run = delegate(executor.rest, SLA(deadline=1.0))
        await asyncio.gather(run(2.0), run(2.0), run(2.0), return_exceptions=True)
    outcomes = scrape("unknot_admission_outcomes_total", by="outcome")
    assert outcomes == {"accepted": 2, "countered": 1, "missed": 2}


@pytest.mark.virtual
async def test_two_federations_report_together_under_a_bounded_set_of_labels(provider):
    async with Federation() as one, Federation() as other:
        for number in range(150):
            await spawn(one if number % 2 else other, f"d{number}")
        for federation in (one, other):
            instrument(federation, meter_provider=provider)
        actors = scrape("unknot_actors")
    assert (len(actors), sum(actors.values())) == (MAX_DOMAIN_LABELS + 1, 150)


@pytest.mark.parametrize(("mode", "stuck"), [("autonomous", True), ("ticketed", False)])
def test_the_documented_alert_fires_in_the_interlock_alone(provider, mode, stuck):
    (metric,) = re.findall(r"expr: max by \(domain\) \((\w+)\) > 0", PAGE.read_text("utf-8"))
    seen = {}

    def look(seconds):
        seen[seconds] = scrape(metric), scrape("unknot_recoveries_in_progress")

    def observe(federation):
        instrument(federation, traces=False, meter_provider=provider)
        for seconds in (2.5, 600):
            asyncio.get_running_loop().call_later(seconds, look, seconds)

    play(mode, observe)
    assert seen[2.5][0] == {"alpha": 0, "beta": 0, "gamma": 0}
    assert (600 in seen) == stuck
    if stuck:
        assert [set(gauge.values()) for gauge in seen[600]] == [{1}, {2}]


@pytest.mark.virtual
async def test_tasks_that_are_cancelled_or_raise_are_not_on_time(provider):
    async with Federation() as federation:
        instrument(federation, meter_provider=provider)
        executor = await spawn(federation, "a", admission=Admission())
        run = delegate(executor.rest, SLA(deadline=60))
        await run(0.1)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(run(1.0), 0.5)
        with pytest.raises(TypeError):
            await run("no number")
    outcomes = scrape("unknot_admission_outcomes_total", by="outcome")
    assert outcomes == {"accepted": 3, "on_time": 1, "cancelled": 1, "failed": 1}


class Planner(DurableActor[Case]):
    async def plan(self, calls: int) -> None:
        for _ in range(calls):
            self.schedule(self.plan)(0)


@pytest.mark.virtual
async def test_events_that_were_left_out_of_a_flood_are_counted_with_the_next(provider):
    async with Federation(store=SimulatedStore()) as federation:
        instrument(federation, meter_provider=provider)
        planner = await (await federation.domain("a")).spawn(Planner, "planner")
        for calls in (30, 1):
            await planner.plan(calls)
            await asyncio.sleep(30)
    assert scrape("unknot_events_total", by="kind")["schedule.delivered"] == 31
