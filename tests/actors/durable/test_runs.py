"""Runs: what is recorded, replayed, signalled, cancelled and paused. Time is virtual."""

import asyncio
import random
from collections import Counter
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import partial

import pydantic
import pytest

from tests.actors.durable.bank import Account, Book
from unknot import (
    SLA,
    Actor,
    Admission,
    BudgetExceeded,
    DeadlineExceeded,
    DeadlockError,
    DurableActor,
    Federation,
    InvalidCall,
    Log,
    Retracted,
    Run,
    RunCancelled,
    RunNotFound,
    RunPaused,
    StoreError,
    call_options,
    current_call,
    delegate,
    emit,
    reader,
    receive,
    resumable,
    sleep,
    spend,
    start,
    step,
    stop,
    tell,
)
from unknot.storage.simulated import SimulatedStore
from unknot.testing import Crash, Faults, explore, simulate
from unknot.testing.network import SimulatedNetwork

virtual = pytest.mark.virtual
DAY = 86_400
SCRIPTS = {}
RAN = Counter()


def now():
    return asyncio.get_running_loop().time()


@dataclass
class Page:
    title: str


@dataclass
class Case:
    count: int = 0
    notes: Log[str] = field(default_factory=Log)


class Agent(DurableActor[Case]):
    @resumable
    async def run(self, script: str = "main") -> object:
        return await SCRIPTS[script](self)

    @resumable(keep=60)
    async def brief(self) -> Page:
        return Page("brief")

    async def bump(self) -> int:
        self.state.count += 1
        return self.state.count

    async def erase(self) -> None:
        self.forget()

    async def plan(self, name: str | None = None, every: float | None = None) -> None:
        self.schedule(self.run, after=5, name=name, every=every)()

    async def hold(self, seconds: float, unschedules: str = "other") -> None:
        await asyncio.sleep(seconds)
        self.unschedule(unschedules)

    @reader
    async def read(self) -> tuple[int, list[str]]:
        return self.state.count, await self.state.notes.read()


async def work(name: str, seconds: float = 0) -> str:
    RAN[name] += 1
    await asyncio.sleep(seconds)
    return name


def script(function):
    SCRIPTS[function.__name__] = function
    return function


@pytest.fixture(autouse=True)
def _fresh():
    SCRIPTS.clear()
    RAN.clear()


def crashing(*times):
    """Runs a scenario that is given an agent and the federation. `lab` dies at these times."""

    def run(scenario, **faults):
        async def whole(federation):
            lab, web = await federation.domain("lab"), await federation.domain("web")
            bank = await federation.domain("bank")
            await lab.host(Agent, "agent", idle=600)
            await bank.host(Account, "account")
            return await scenario(web.ref(Agent, "lab/agent/1"), federation)

        crashes = [Crash("lab", at=at, restart_after=1) for at in times]
        return simulate(whole, faults=Faults(crashes=crashes, **faults), limit=99 * DAY)

    return run


async def to_the_end(agent, _):
    return await (await start(agent.run, id="job")()).result()


async def view_of(run):
    view = {}
    async for offset, item in run.follow():
        if isinstance(item, Retracted):
            for each in item.offsets:
                del view[each]
        else:
            view[offset] = item
    return list(view.values())


@pytest.fixture
async def agent(shop, callee_domain):
    await callee_domain.host(Agent, "agent")
    return shop.ref(Agent, f"{callee_domain.name}/agent/1")


@asynccontextmanager
async def process(store, **options):
    async with Federation(store=store) as federation:
        lab = await federation.domain("lab")
        await lab.host(Agent, "agent", **options)
        yield lab.ref(Agent, "lab/agent/1")


@pytest.mark.parametrize("direct", [False, True])
def test_a_recorded_step_never_runs_again_and_the_state_is_committed_once(direct):
    keys = []

    async def slow() -> Page:
        keys.append(current_call().key)
        return Page(await work("slow", 10))

    @script
    async def main(self):
        self.state.count += 1
        self.state.notes.append(await step("first", work, "first"))
        return (await step("slow", slow)).title

    async def scenario(agent, _):
        result = await (agent.run() if direct else to_the_end(agent, _))
        return result, await agent.read()

    assert crashing(5, 9)(scenario) == ("slow", (1, ["first"]))
    assert RAN == {"first": 1, "slow": 3}
    assert len(set(keys)) == 1


def test_parallel_branches_keep_their_own_results_and_a_race_its_winner():
    @script
    async def main(self):
        async def branch(name, seconds):
            await step(f"{name} 1", work, f"{name} 1", seconds)
            return await step(f"{name} 2", work, f"{name} 2", seconds)

        tasks = [asyncio.ensure_future(branch(*each)) for each in [("a", 3), ("b", 1), ("c", 2)]]
        order = [await each for each in asyncio.as_completed(tasks)]
        await step("last", work, " ".join(order), 10)
        return [await task for task in tasks], order

    assert crashing(3.5, 12)(to_the_end) == (["a 2", "b 2", "c 2"], ["b 2", "c 2", "a 2"])


def test_a_step_that_the_handler_timed_out_is_timed_out_again():
    async def flaky() -> None:
        await work("flaky", 0 if RAN else 9)

    @script
    async def main(self):
        try:
            await asyncio.wait_for(step("flaky", flaky), 2)
        except TimeoutError:
            return await step("fallback", work, "fallback", 10)

    assert (crashing(5)(to_the_end), RAN["flaky"]) == ("fallback", 1)


class Declined(Exception):
    def __init__(self, code, *, card):
        super().__init__(f"declined with {code}")
        self.code, self.card = code, card


class AllFailed(ExceptionGroup):
    pass


def invalid():
    try:
        pydantic.TypeAdapter(int).validate_python("x")
    except ValueError as error:
        return error


@pytest.mark.parametrize(
    "error",
    [
        Declined(51, card="visa"),
        KeyError("k"),
        FileNotFoundError(2, "gone"),
        DeadlockError("knot", cycle=["a/b"]),
        ExceptionGroup("two", [KeyError(1), Declined(1, card="")]),
        AllFailed("own", [KeyError(1)]),
        invalid(),
    ],
)
def test_a_replay_raises_the_same_class(error):
    seen = []

    async def fail() -> None:
        RAN["fail"] += 1
        raise error

    @script
    async def main(self):
        try:
            await step("fail", fail)
        except Exception as caught:
            seen.append((type(caught), getattr(caught, "code", None), getattr(caught, "cycle", ())))
        await sleep(10)

    crashing(5)(to_the_end)
    assert (seen[0], RAN["fail"]) == (seen[1], 1)


@pytest.mark.parametrize("at", [0.005 * n for n in range(1, 30, 2)])
def test_a_durable_callee_commits_a_steps_calls_once(at):
    @script
    async def main(self):
        account = self.ref(Account, "bank/account/ann")

        async def twice() -> None:
            await account.add(1)
            await tell(account.add, 10)
            await account.add_slowly(1, 0.02)

        await step("twice", twice)
        return await step("last", account.add, 100)

    assert crashing(at + 0.04)(to_the_end, store_delay=(0.01, 0.01)) == 112


def test_a_child_is_joined_again():
    @script
    async def child(self):
        return await step("child", work, "child", 10)

    @script
    async def main(self):
        other = self.ref(Agent, "far/agent")
        return await step("start", started, other), await step("call", other.run, "child")

    async def started(other) -> object:
        return await (await start(other.run)("child")).result()

    async def scenario(agent, federation):
        await (await federation.domain("far")).spawn(Agent, "agent")
        return await agent.run()

    assert (crashing(5, 15)(scenario), RAN["child"]) == (("child", "child"), 2)


def test_the_feed_takes_back_what_a_step_emitted_before_it_ran_again():
    async def talk() -> None:
        for word in "abc":
            await emit(word)
            await asyncio.sleep(2)

    @script
    async def main(self):
        for _ in range(2):
            await emit("same")
        await step("talk", talk)
        await emit(Page("end"))

    async def scenario(agent, _):
        run = await start(agent.run)()
        live = await view_of(run)
        return (
            live,
            [item async for _, item in run.follow()],
            [item async for _, item in run.follow(3)],
        )

    live, late, resumed = crashing(3)(scenario)
    assert live == late == ["same", "same", "a", "b", "c", {"title": "end"}]
    assert resumed == [Retracted((3,)), *live[2:]]


def test_signals_and_sleeps_outlive_crashes_and_passivation():
    @script
    async def main(self):
        await sleep(DAY)
        early, none = await receive("early", Page), await receive("none", int, timeout=DAY)
        return [early.title, none, await receive("late", int), round(now() / DAY)]

    async def scenario(agent, federation):
        run = await start(agent.run)()
        await run.signal("early", Page("kept"))
        await asyncio.sleep(1.5 * DAY)
        assert federation.snapshot().counters.actors == 0
        status = await run.status()
        assert (status.state, status.waits_for) == ("waiting", ["none"])
        await asyncio.sleep(1.5 * DAY)
        assert (await run.status()).waits_for == ["late"]
        with pytest.raises(InvalidCall, match="does not fit"):
            await run.signal("late", "text")
        await run.signal("late", 7)
        return await run.result()

    assert crashing(100, 0.9 * DAY, 1.2 * DAY)(scenario) == ["kept", None, 7, 3]


def test_a_run_goes_before_any_other_turn_and_runs_keep_their_order():
    @script
    async def main(self):
        before = self.state.count
        await sleep(1000)
        self.state.count = before * 10 + len(RAN) + 1
        RAN[before] += 1

    async def scenario(agent, _):
        for _ in range(3):
            await start(agent.run)()
        await asyncio.sleep(900)
        return await agent.bump()

    assert crashing(800)(scenario) == 124


@pytest.mark.parametrize("crash", [(), (5.5,), (7,)])
@pytest.mark.parametrize("catches", [False, True])
def test_cancel_raises_from_the_open_steps_and_a_replay_sees_the_same(catches, crash):
    @script
    async def main(self):
        account = self.ref(Account, "bank/account/ann")
        self.state.count += 1
        self.compensate(account.add_slowly, -await step("take", account.add, 5), 3)
        steps = (step(name, work, name, 99) for name in "ab")
        outcomes = await asyncio.gather(*steps, receive("go", int), return_exceptions=True)
        assert [type(each) for each in outcomes] == [RunCancelled] * 3
        if not catches:
            raise outcomes[0]
        return await step("tidy", work, "tidy", 3)

    async def scenario(agent, federation):
        run = await start(agent.run)()
        await asyncio.sleep(5)
        await run.cancel()
        (result,) = await asyncio.gather(run.result(), return_exceptions=True)
        account = (await federation.domain("audit")).ref(Account, "bank/account/ann")
        return result, (await run.status()).state, (await agent.read())[0], await account.read()

    result, *rest = crashing(*crash)(scenario)
    assert result == "tidy" if catches else isinstance(result, RunCancelled)
    assert rest == (["done", 1, Book(5)] if catches else ["cancelled", 0, Book(0)])
    assert RAN["a"] == RAN["b"] == 1


@virtual
async def test_an_id_gives_the_same_run_to_its_own_domain_only(federation, agent):
    SCRIPTS["main"] = lambda self: step("a", work, "a", 1)
    runs = await asyncio.gather(*(start(agent.run, id="job")() for _ in range(3)))
    assert [await run.result() for run in runs] == ["a"] * 3
    assert await (await start(agent.run, id="job")()).result() == "a"
    status = await Run(agent.run, "job").status()
    assert (status.state, [(each.name, each.ended - each.began) for each in status.steps]) == (
        "done",
        [("a", 1)],
    )
    assert RAN["a"] == 1
    for other in (start(agent.run, id="job")("other"), start(agent.brief, id="job")()):
        with pytest.raises(InvalidCall, match="id has been used"):
            await other
    with pytest.raises(RunNotFound):
        await Run((await federation.domain("spy")).ref(Agent, agent.address).run, "job").cancel()


@virtual
@pytest.mark.parametrize("how", ["keep", "forget"])
async def test_an_ended_runs_record_is_deleted(store, agent, how):
    @script
    async def main(self):
        await emit(await step("secret", work, "secret"))

    run = await start(agent.brief if how == "keep" else agent.run)()
    assert await run.result() == (Page("brief") if how == "keep" else None)
    await (asyncio.sleep(61) if how == "keep" else agent.erase())
    with pytest.raises(RunNotFound):
        await run.result()
    assert await store.rows("entries", "pending") == []


@virtual
@pytest.mark.parametrize("how", ["cancel", "deadline", "abort"])
async def test_a_plain_call_ends_its_run(federation, store, agent, how):
    ids = []

    @script
    async def main(self):
        ids.append(current_call().call_id)
        self.state.count += 1
        await step("long", work, "long", 99)

    with call_options(timeout=5 if how == "deadline" else None):
        call = asyncio.ensure_future(agent.run())
    await asyncio.sleep(1)
    if how == "cancel":
        call.cancel()
    elif how == "abort":
        assert await federation.abort(ids[0])
    (error,) = await asyncio.gather(call, return_exceptions=True)
    assert type(error) is {"cancel": asyncio.CancelledError, "deadline": DeadlineExceeded}.get(
        how, DeadlockError
    )
    assert (await agent.bump(), now() < 6, await store.rows("pending")) == (1, True, [])


def test_a_run_outlives_its_callers_process():
    SCRIPTS["main"] = lambda self: step("long", work, "long", 10)

    class Caller(Actor):
        async def call(self) -> None:
            await self.ref(Agent, "far/agent").run()

    async def scenario(federation):
        lab, far = await federation.domain("lab"), await federation.domain("far")
        agent = await far.spawn(Agent, "agent")
        await tell((await lab.spawn(Caller, "caller")).call)
        await asyncio.sleep(6)
        await agent.bump()
        return now()

    assert simulate(scenario, faults=Faults(crashes=[Crash("lab", at=2, restart_after=1)])) == 10


@virtual
async def test_a_shutdown_stops_at_a_steps_end_and_is_no_cancellation():
    store = SimulatedStore()

    @script
    async def main(self):
        self.compensate(self.ref(Agent, "lab/agent/2").bump)
        try:
            return [await step(name, work, name, 2) for name in "abc"]
        finally:
            await step("finally", work, "finally")

    async with process(store) as agent:
        await start(agent.run, id="job")()
        await tell(agent.bump)
        await asyncio.sleep(1)
    assert (now(), dict(RAN)) == (2, {"a": 1})
    async with process(store) as agent:
        await asyncio.sleep(60)
        assert dict(RAN) == dict.fromkeys(["a", "b", "c", "finally"], 1)
        assert (await agent.read())[0] == 1
    assert await store.state("lab/agent/2") is None


@virtual
async def test_new_code_may_add_remove_and_reorder_steps_and_other_changes_pause(caplog):
    store = SimulatedStore()

    async def version(self, steps):
        results = [await step(name, work, argument) for name, argument in steps]
        await receive("go", bool)
        return results

    SCRIPTS["main"] = partial(version, steps=[("a", "a"), ("b", "b"), ("c", "c")])
    async with process(store) as agent:
        await start(agent.run, id="job")()
        await asyncio.sleep(1)
    SCRIPTS["main"] = partial(version, steps=[("a", "changed")])
    async with process(store, idle=1) as agent:
        run = Run(agent.run, "job")
        await run.signal("go", True)
        for call in (agent.bump, run.result, start(agent.run)):
            await asyncio.sleep(5)
            with pytest.raises(RunPaused, match="'a' came with other arguments"):
                await call()
        assert ((await run.status()).state, await agent.read()) == ("paused", (0, []))
    assert caplog.text.count("run.paused") == 1
    SCRIPTS["main"] = partial(version, steps=[("c", "c"), ("new", "new"), ("a", "a")])
    async with process(store) as agent:
        await asyncio.sleep(5)
        assert dict(RAN) == dict.fromkeys(["a", "b", "c", "new"], 1)
        assert await Run(agent.run, "job").result() == ["c", "new", "a"]


def test_a_run_that_keeps_ending_its_process_is_paused_and_can_be_cancelled():
    SCRIPTS["main"] = lambda self: step("poison", work, "poison", 99)

    async def scenario(agent, _):
        run = await start(agent.run)()
        await asyncio.sleep(80)
        assert (await run.status()).state == "paused"
        await run.cancel()
        return (await run.status()).state, await agent.bump()

    assert crashing(10, 20, 30, 40, 50)(scenario) == ("cancelled", 1)
    assert RAN["poison"] == 5


def test_a_budget_is_not_refilled_by_a_restart():
    async def think() -> None:
        await spend(3)
        await asyncio.sleep(10)

    @script
    async def main(self):
        await spend(2)
        await step("think", think)
        with pytest.raises(BudgetExceeded) as caught:
            await spend(99)
        return caught.value.remaining

    async def scenario(agent, _):
        return await (await start(agent.run, budget=10)()).result()

    assert crashing(5)(scenario) == 2


@pytest.mark.parametrize("crash", [(), (0.5,), (3,)])
@pytest.mark.parametrize("through", ["call", "run", "result"])
def test_a_knot_between_runs_is_broken(through, crash):
    @script
    async def main(self):
        other = self.ref(Agent, f"lab/agent/{3 - int(self.key)}")

        async def wait() -> None:
            await Run(other.run, "job").result()

        await sleep(1)
        try:
            await step("ask", {"call": other.bump, "run": other.brief, "result": wait}[through])
        except DeadlockError:
            await step("gave way", work, "gave way", 5)
            return "gave way"
        return "went on"

    class Starter(Actor):
        async def begin(self) -> None:
            for key in "12":
                await start(self.ref(Agent, f"lab/agent/{key}").run, id="job")()

        async def results(self) -> list[object]:
            return [
                await Run(self.ref(Agent, f"lab/agent/{key}").run, "job").result() for key in "12"
            ]

    async def whole(federation):
        lab = await federation.domain("lab")
        await lab.host(Agent, "agent")
        starter = await lab.spawn(Starter, "starter")
        await starter.begin()
        await asyncio.sleep(30)
        return sorted(await starter.results())

    crashes = [Crash("lab", at=at, restart_after=1) for at in crash]
    assert simulate(whole, faults=Faults(crashes=crashes)) == ["gave way", "went on"]


@virtual
async def test_a_waiting_run_is_not_stuck_and_gives_its_place_to_another(federation, shop, events):
    SCRIPTS["main"] = lambda self: receive("go", int)
    await shop.host(Agent, "agent", max_active=2)
    agents = [shop.ref(Agent, f"shop/agent/{n}") for n in range(20)]
    runs = []
    for agent in agents:
        runs.append(await start(agent.run)())
        await asyncio.sleep(0.1)
    behind = asyncio.ensure_future(agents[0].bump())
    await asyncio.sleep(3600)
    assert (federation.snapshot().stuck, events) == ([], [])
    for n, run in enumerate(runs):
        await run.signal("go", n)
        assert await run.result() == n
    assert await behind == 1


@virtual
@pytest.mark.parametrize("how", ["tell", "schedule", "delegate", "stop"])
async def test_any_kind_of_call_starts_a_run(shop, how):
    @script
    async def main(self):
        await step("a", work, "a", 1)
        await step("b", work, "b", 1)
        self.state.count += 1

    await shop.host(Agent, "agent", admission=Admission())
    agent = shop.ref(Agent, "shop/agent/1")
    if how == "delegate":
        await delegate(agent.run, SLA(deadline=60))()
    else:
        await (agent.plan() if how == "schedule" else tell(agent.run))
    if how == "stop":
        await asyncio.sleep(0.5)
        await stop(agent)
    await asyncio.sleep(60)
    assert ((await agent.read())[0], dict(RAN)) == (1, {"a": 1, "b": 1})


@pytest.mark.parametrize("seed", range(8))
def test_a_run_rides_out_a_failing_store(seed):
    @script
    async def main(self):
        self.state.count += 1
        for name in "abc":
            await emit(await step(name, work, name))

    async def scenario(federation):
        lab = await federation.domain("lab")
        await lab.host(Agent, "agent")
        agent = lab.ref(Agent, "lab/agent/1")
        run = None
        while run is None:
            with suppress(StoreError):
                run = await start(agent.run, id="job")()
            await asyncio.sleep(1)
        return await view_of(run), await run.result(), await agent.read()

    faults = Faults(store_delay=(0.01, 0.02), store_failure=0.3, store_lost_ack=0.3)
    assert simulate(scenario, seed=seed, faults=faults) == ([*"abc"], None, (1, []))
    assert dict(RAN) == dict.fromkeys("abc", 1)


@pytest.mark.parametrize("every", [None, 1])
@pytest.mark.parametrize("name", ["job", "other"])
def test_a_scheduled_run_can_be_unscheduled_until_it_begins(name, every):
    SCRIPTS["main"] = lambda self: step("a", work, "a", 50)

    async def scenario(agent, _):
        await agent.plan("job", every)
        await agent.hold(10, name)
        await asyncio.sleep(20)
        await agent.hold(0, "job")
        await asyncio.sleep(200)

    crashing()(scenario)
    assert RAN["a"] == (0 if name == "job" else 1 if every is None else 2)


@virtual
async def test_a_start_does_not_wait_for_a_stopping_actors_step(shop):
    SCRIPTS["main"] = lambda self: step("a", work, "a", 10)
    await shop.host(Agent, "agent")
    agent = shop.ref(Agent, "shop/agent/1")
    await start(agent.run)()
    await asyncio.sleep(1)
    stopping = asyncio.ensure_future(stop(agent))
    await asyncio.sleep(1)
    second = await start(agent.run)()
    assert now() == 2
    assert (await second.result(), now(), RAN["a"]) == ("a", 20, 2)
    await stopping


@virtual
@pytest.mark.parametrize("is_hosted", [True, False])
async def test_a_cancel_reaches_the_step_that_a_stop_waits_for(shop, is_hosted):
    SCRIPTS["main"] = lambda self: step("a", work, "a", 1000)
    await (shop.host if is_hosted else shop.spawn)(Agent, "agent")
    agent = shop.ref(Agent, "shop/agent/1" if is_hosted else "shop/agent")
    run = await start(agent.run)()
    await asyncio.sleep(1)
    stopping = asyncio.ensure_future(stop(agent))
    await asyncio.sleep(1)
    await run.signal("note", 1)
    await run.cancel()
    await stopping
    assert now() < 3
    if not is_hosted:
        await shop.spawn(Agent, "agent")
    with pytest.raises(RunCancelled):
        await run.result()
    assert RAN["a"] == 1


@virtual
async def test_a_handle_asks_again_while_its_actor_is_deployed():
    store, network = SimulatedStore(), SimulatedNetwork(Faults(), random.Random(0))
    SCRIPTS["main"] = lambda self: receive("go", int)

    async def serve(seconds):
        async with Federation(store=store, transport=network) as federation:
            lab = await federation.domain("lab")
            await lab.host(Agent, "agent")
            await tell(lab.ref(Agent, "lab/agent/busy").hold, 5)
            await asyncio.sleep(seconds)

    async def deploy():
        await serve(1)
        await serve(60)

    servers = asyncio.ensure_future(deploy())
    async with Federation(transport=network) as federation:
        agent = (await federation.domain("web")).ref(Agent, "lab/agent/1")
        await asyncio.sleep(0.5)
        run = await start(agent.run)()
        await asyncio.sleep(1)
        await run.signal("go", 7)
        assert await run.result() == 7
    await servers


@pytest.mark.parametrize("ends", ["cancelled", "failed"])
@pytest.mark.parametrize("new_steps", ["", "new"])
def test_new_code_cannot_keep_a_run_that_has_been_compensated(ends, new_steps):
    @script
    async def main(self):
        self.compensate(self.ref(Account, "bank/account/ann").add_slowly, -5, 3)
        self.state.count += 1
        if now() < 2:
            await receive("go", int, timeout=1)
            raise KeyError
        if new_steps:
            await step("new", work, "new")

    async def scenario(agent, _):
        run = await start(agent.run)()
        if ends == "cancelled":
            await asyncio.sleep(0.5)
            await run.cancel()
        with pytest.raises(KeyError if ends == "failed" else RunCancelled):
            await run.result()
        return (await run.status()).state, (await agent.read())[0]

    assert crashing(2)(scenario) == (ends, 0)
    assert ends == "failed" or not RAN


def test_the_status_of_a_woken_run_waits_for_a_slow_replay():
    @script
    async def main(self):
        await asyncio.sleep(0.1)
        await receive("go", int)

    async def scenario(agent, _):
        run = await start(agent.run)()
        await asyncio.sleep(DAY)
        return await run.status()

    status = crashing()(scenario)
    assert (status.state, status.waits_for) == ("waiting", ["go"])


@virtual
@pytest.mark.parametrize("wait", ["receive", "sleep", "both", "in a step", "child", "busy"])
async def test_only_a_run_that_works_can_stall(federation, agent, events, wait):
    async def inner() -> None:
        await sleep(DAY)

    SCRIPTS["sleep"] = lambda self: sleep(DAY)
    SCRIPTS["receive"] = lambda self: receive("go", int)
    SCRIPTS["both"] = lambda self: asyncio.gather(sleep(DAY), receive("go", int))
    SCRIPTS["in a step"] = lambda self: step("inner", inner)
    SCRIPTS["child"] = lambda self: step("a", self.ref(Agent, f"{agent.address}2").run, "sleep")
    SCRIPTS["busy"] = lambda self: step("a", asyncio.Event().wait)
    calls = [asyncio.ensure_future(agent.run(wait)), asyncio.ensure_future(agent.bump())]
    await asyncio.sleep(3600)
    stalled = any(each.kind == "turn.stalled" for each in events)
    assert stalled == (wait == "busy")
    stuck = [each.address for each in federation.snapshot().stuck]
    assert stuck == ([agent.address] if wait == "busy" else [])
    for call in calls:
        call.cancel()
    await asyncio.gather(*calls, return_exceptions=True)


def test_runs_work_under_explore_which_finds_their_knot():
    @script
    async def main(self):
        await sleep(1)
        with suppress(DeadlockError):
            await step("ask", self.ref(Agent, f"{peers[self.domain.name]}/agent/1").bump)
        await emit(await receive("go", int))

    async def scenario(federation):
        web, runs = await federation.domain("web"), []
        for name in ("lab", "far"):
            await (await federation.domain(name)).host(Agent, "agent")
        for name in peers:
            runs.append(await start(web.ref(Agent, f"{name}/agent/1").run)())
        for run in runs:
            await run.signal("go", 7)
        assert [await view_of(run) for run in runs] == [[7]] * len(peers)

    faults = Faults(delay=(0, 0.05), crashes=[Crash("lab", at=0.8, restart_after=0.1)])
    peers = {"lab": "far"}
    found = explore(scenario, seeds=5, faults=faults)
    assert (list(found.deadlocks), list(found.failures)) == ([], [])
    peers["far"] = "lab"
    found = explore(scenario, seeds=5)
    assert found.deadlocks
    assert not found.failures


def test_a_run_that_only_waits_for_a_child_is_not_blamed_for_crashes():
    SCRIPTS["child"] = lambda self: step("child", work, "child", 99)
    SCRIPTS["main"] = lambda self: step("call", self.ref(Agent, "far/agent").run, "child")

    async def scenario(agent, federation):
        await (await federation.domain("far")).spawn(Agent, "agent")
        return await to_the_end(agent, federation)

    assert crashing(10, 20, 30, 40, 50, 60)(scenario) == "child"


@virtual
async def test_a_step_waits_for_a_paused_child():
    store = SimulatedStore()

    async def child(self, argument):
        await step("a", work, argument)
        await sleep(10)
        return "child"

    SCRIPTS["main"] = lambda self: step("call", self.ref(Agent, "lab/agent/2").run, "child")
    for argument in ("old", "changed"):
        SCRIPTS["child"] = partial(child, argument=argument)
        async with process(store) as agent:
            await start(agent.run, id="job")()
            await asyncio.sleep(3)
    SCRIPTS["child"] = partial(child, argument="old")
    async with process(store) as agent:
        assert await Run(agent.run, "job").result() == "child"


@virtual
@pytest.mark.parametrize("cancels", [1, 2])
async def test_a_run_that_a_shutdown_cuts_short_is_not_reported_as_lost(caplog, cancels):
    store = SimulatedStore()

    async def long() -> str:
        try:
            return await work("long", 0 if RAN else 999)
        finally:
            await asyncio.sleep(60)

    SCRIPTS["main"] = lambda self: step("long", long)

    async def serve():
        async with process(store) as agent:
            await start(agent.run, id="job")()
            await asyncio.Event().wait()

    serving = asyncio.ensure_future(serve())
    for _ in range(cancels):
        await asyncio.sleep(1)
        serving.cancel()
    await asyncio.wait([serving])
    assert "nobody awaited" not in caplog.text
    async with process(store) as agent:
        assert await Run(agent.run, "job").result() == "long"


@virtual
async def test_a_part_of_a_steps_annotation_may_be_quoted(agent):
    async def search() -> list["Page"]:
        return [Page("a")]

    @script
    async def main(self):
        return await step("search", search) == [Page("a")]

    assert await agent.run() is True


async def unannotated():
    return Page("")


async def touch(actor) -> None:
    actor.state.count += 1


async def note(actor) -> None:
    actor.state.notes.append("")


@virtual
@pytest.mark.parametrize(
    ("misuse", "error", "words"),
    [
        (lambda self: step("a", len, ""), TypeError, "async def.*to_thread"),
        (lambda self: step("a", work("a")), TypeError, "function and its arguments"),
        (lambda self: step(work, work), TypeError, "needs a name"),
        (lambda self: step("a", unannotated), InvalidCall, "return annotation"),
        (lambda self: step("a", touch, self), RuntimeError, "changed the state"),
        (lambda self: step("a", note, self), RuntimeError, "inside a step"),
        (lambda self: self.ref(Agent, "shop/agent/2").bump(), InvalidCall, "await step"),
        (lambda self: self.commit(), RuntimeError, "cannot be used in a run"),
        (lambda self: emit(print), InvalidCall, "not emitted"),
        (lambda self: asyncio.sleep(0, print), InvalidCall, "cannot be stored"),
        (
            lambda self: asyncio.gather(*(step("a", work, "a", 1) for _ in "12")),
            InvalidCall,
            "own name",
        ),
    ],
)
async def test_misuse_in_a_run_says_what_to_write(agent, misuse, error, words):
    SCRIPTS["main"] = misuse
    with pytest.raises(error, match=words):
        await agent.run()
    assert await agent.bump() == 1


@virtual
async def test_misuse_outside_a_run_says_what_to_write(shop, agent):
    class Plain(Actor):
        @resumable
        async def run(self) -> None: ...

    async def stream(self):
        yield 1

    with pytest.raises(RuntimeError, match=r"only inside a run.*@resumable"):
        await step("a", work, "a")
    with pytest.raises(TypeError, match="emit"):
        resumable(stream)
    with pytest.raises(TypeError, match="DurableActor"):
        await shop.spawn(Plain, "plain")
    with pytest.raises(InvalidCall, match="@resumable"):
        await start(agent.bump)()
