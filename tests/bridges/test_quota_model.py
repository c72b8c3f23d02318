"""Real pydantic-ai agents under a quota. Time is virtual."""

import asyncio

import pytest
from pydantic_ai import Agent
from pydantic_ai.exceptions import ModelHTTPError
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.usage import RequestUsage

from tests.bridges.test_durability import answering, play
from tests.world import passes
from unknot import BudgetExceeded, Federation, Quota, call_options
from unknot.actors.api.refs import federation_of
from unknot.bridges.pydantic_ai import Durability, QuotaModel

USAGE = RequestUsage(input_tokens=300, output_tokens=50)


def now():
    return asyncio.get_running_loop().time()


async def answer(messages, info):
    return ModelResponse([TextPart(f"at {now():.0f}")], usage=USAGE)


@pytest.fixture
async def llm():
    async with Federation() as federation:
        yield await federation.domain("llm")


async def report_of(quota):
    await passes()
    return federation_of(quota).snapshot().quotas[0]


@pytest.mark.virtual
async def test_it_estimates_waits_settles_and_spends(llm):
    limits = {"requests": 2, "input_tokens": 9000, "output_tokens": 2000, "images": 1}
    quota, during = await llm.spawn(lambda: Quota(per=60, **limits), "provider"), []

    async def model(messages, info):
        during.append((await report_of(quota)).used)
        return await answer(messages, info)

    agent = Agent(QuotaModel(FunctionModel(model), quota, tenant=lambda: "acme"))
    with call_options(budget=1000):
        assert (await agent.run("word " * 800, model_settings={"max_tokens": 99})).output == "at 0"
        assert (during[0]["output_tokens"], during[0]["images"]) == (99, 0)
        assert during[0]["input_tokens"] == pytest.approx(1000, rel=0.25)
        (tenant,) = (await report_of(quota)).tenants
        assert (tenant.tenant, [*tenant.used.values()]) == ("acme", [1, 300, 50, 0])
        await agent.run("two")
        with pytest.raises(BudgetExceeded):
            await agent.run("three")
    assert now() == pytest.approx(60.5)


@pytest.mark.virtual
async def test_an_estimate_above_the_limit_takes_the_whole_of_it(llm):
    quota = await llm.spawn(lambda: Quota(per=60, tokens=500), "provider")
    agent = Agent(QuotaModel(FunctionModel(answer), quota))
    assert [(await agent.run("hello")).output for _ in range(2)] == ["at 0", "at 60"]


@pytest.mark.virtual
async def test_a_stream_is_settled_only_if_it_is_read_to_its_end(llm):
    async def words(messages, info):
        for _ in range(5):
            yield "word "

    quota = await llm.spawn(lambda: Quota(per=60, tokens=10_000), "provider")
    agent = Agent(QuotaModel(FunctionModel(stream_function=words), quota))
    async with agent.run_stream("hello") as whole:
        await whole.get_output()
    assert (await report_of(quota)).used == {"tokens": whole.usage.total_tokens}
    async with agent.run_stream("hello"):
        pass
    assert (await report_of(quota)).used["tokens"] > 1024


@pytest.mark.virtual
@pytest.mark.parametrize(("headers", "pause"), [({"Retry-After": "17"}, 17), (None, 5)])
async def test_a_429_pauses_the_quota_and_a_fallback_still_sees_it(llm, headers, pause):
    async def refuse(messages, info):
        raise ModelHTTPError(429, "busy", headers=headers)

    quota = await llm.spawn(lambda: Quota(per=60, requests=100), "provider")
    agent = Agent(FallbackModel(QuotaModel(FunctionModel(refuse), quota), FunctionModel(answer)))
    assert [(await agent.run("hello")).output for _ in range(2)] == ["at 0", f"at {pause}"]


@pytest.mark.virtual
async def test_an_address_outside_any_actor_says_what_to_give(llm):
    with pytest.raises(RuntimeError, match="give a ref"):
        await Agent(QuotaModel(FunctionModel(answer), "llm/provider")).run("hello")


def test_in_a_run_a_replayed_request_reserves_nothing():
    async def model(messages, info):
        part = ToolCallPart("think", {}) if len(messages) == 1 else TextPart("done")
        return ModelResponse([part], usage=USAGE)

    async def think() -> str:
        await asyncio.sleep(10)
        return "thought"

    async def beside(web):
        quotas.append(await web.spawn(lambda: Quota(per=600, requests=9, tokens=9000), "provider"))

    async def outside(run, chat):
        return await run.result(), (await report_of(quotas[0])).used

    quotas, metered = [], QuotaModel(FunctionModel(model), "web/provider")
    agent = Agent(metered, tools=[think], capabilities=[Durability()])
    outcome = play(answering(agent), outside, crashes=[3, 8], beside=beside)
    assert outcome == ("done", {"requests": 2, "tokens": 700})
