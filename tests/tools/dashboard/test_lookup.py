"""Looking one actor up, dead letters and quotas: in `unknot ps` and on the page."""

import asyncio
import json
import shlex
import time
from contextlib import AsyncExitStack, closing, suppress
from dataclasses import dataclass
from functools import partial

import pytest
from playwright.sync_api import expect

from tests.tools.dashboard.apps import HOSTILE, record
from tests.tools.dashboard.pages import least_contrast, live_app, off_this_thread, tile
from tests.tools.dashboard.test_live import ask
from tests.tools.dashboard.test_nodes import TOKEN, until
from unknot import (
    DurableActor,
    Federation,
    Quota,
    Run,
    receive,
    reserve,
    resumable,
    start,
    step,
    tell,
)
from unknot.actors.api import lookup
from unknot.actors.durable import scheduled
from unknot.cli import main
from unknot.storage.simulated import SimulatedStore
from unknot.testing.loop import VirtualLoop
from unknot.transport.inprocess import InProcessTransport

SECRET = "a-value-that-no-operator-sees"
ODD = f"shop/customer/a b/c?&#%20 {HOSTILE}"


@dataclass
class Notes:
    last: str = ""


class Customer(DurableActor[Notes]):
    is_mended = False
    charged = 0

    async def remind(self, count: int) -> None:
        self.state.last = SECRET
        for number in range(count):
            self.schedule(self.ref(Customer, self.address).hold, after=3600, name=f"n{number}")(
                SECRET
            )

    async def bill(self, count: int = 1) -> None:
        for _ in range(count):
            self.schedule(self.ref(Customer, self.address).charge)(SECRET)

    async def charge(self, card: str) -> None:
        if not Customer.is_mended:
            raise ValueError("the card was declined")
        Customer.charged += 1

    async def hold(self, note: str) -> None:
        await asyncio.sleep(3600)

    @resumable
    async def refund(self, note: str) -> None:
        await step("check", echo, note)
        await receive("approval", bool)

    @resumable
    async def drift(self) -> None:
        """Its replay differs from its record, which pauses it."""
        await step("look", echo, str(time.monotonic()))
        await receive("go", bool)


async def echo(text: str) -> str:
    return text


@pytest.fixture(autouse=True)
def _calls_die_at_once(monkeypatch):
    monkeypatch.setattr(scheduled, "HANDLER_RETRIES", 0)
    monkeypatch.setattr(Customer, "is_mended", False)
    monkeypatch.setattr(Customer, "charged", 0)
    monkeypatch.setenv("UNKNOT_OPERATOR_TOKEN", TOKEN)
    monkeypatch.setenv("COLUMNS", "200")


async def host(shop):
    await shop.host(Customer, "customer")


async def open_shop(cast):
    shop = cast.domains["shop"] = await cast.federation.domain("shop")
    await host(shop)
    return lambda key: shop.ref(Customer, f"shop/customer/{key}")


async def yesterday(cast):
    """Leaves a waiting run, pending calls, two dead letters, and a run that will be paused."""
    customer = await open_shop(cast)
    await customer("ann").remind(3)
    await customer(ODD.split("/", 2)[2]).remind(21)
    await customer("bob").bill(2)
    for run in (
        await start(customer("ann").refund, id="r-1")(SECRET),
        await start(customer("eve").drift, id="d-1")(),
    ):
        while (await run.status()).state != "waiting":  # noqa: ASYNC110
            await asyncio.sleep(0.01)
    await until(lambda: cast.federation.snapshot().stores[0].dead == 2)


async def today(cast):
    customer = await open_shop(cast)
    await Run(customer("eve").drift, "d-1").signal("go", True)
    await until(lambda: cast.federation.snapshot().stores[0].dead == 3)
    for _ in range(4):
        await tell(customer("busy").hold, SECRET)
    await cast.spawn(*(f"pool/w{number}" for number in range(82)))
    await fill_quota(cast)


async def fill_quota(cast):
    llm = await cast.federation.domain("llm")
    quota = await llm.spawn(lambda: Quota(per=3600, requests=100, tokens=1000), "provider")

    async def take(tenant, tokens):
        with suppress(Exception):
            async with reserve(quota, tenant=tenant, tokens=tokens):
                pass

    await take("acme", 700)
    cast.waiter = asyncio.create_task(take(HOSTILE, 600))
    await until(lambda: cast.federation.snapshot().quotas[0].waiting)


@pytest.fixture
def app(tmp_path):
    with live_app(store=tmp_path / "shop.db") as (_, play):
        play(yesterday)
    with live_app(store=tmp_path / "shop.db", token=TOKEN) as (url, play):
        play(today)
        yield url, play


@pytest.fixture
def command(capsys):
    def command(*arguments, status=0):
        try:
            off_this_thread(main, arguments)
        except SystemExit as stop:
            code, said = (1, stop.code) if isinstance(stop.code, str) else (stop.code, "")
        else:
            code, said = 0, ""
        out = "".join(capsys.readouterr()) + said
        assert (code, SECRET in out) == (status, False), out
        return json.loads(out) if "--json" in arguments else out

    return command


def eventually(read, is_ready):
    deadline = time.monotonic() + 60
    while not is_ready(found := read()):
        assert time.monotonic() < deadline, found
        time.sleep(0.05)
    return found


def test_ps_looks_up_any_address_and_activates_none(app, command):
    url, _ = app
    for _ in range(2):
        ann = command("ps", url, "shop/customer/ann", "--json")
        assert (ann["presence"], len(ann["pending"]), ann["dead"]) == ("stored", 3, [])
    text = command("ps", url, "shop/customer/ann")
    assert "r-1 (refund): waiting for the signal approval, 1 step done" in text
    busy = command("ps", url, "shop/customer/busy")
    assert "in Customer.hold" in busy
    assert "3 × hold from shop" in busy
    odd = command("ps", url, ODD, "--json")
    assert (odd["presence"], len(odd["pending"]), odd["cut"]) == ("stored", 20, ["pending"])
    assert "d-1 (drift): paused, 1 step done" in command("ps", url, "shop/customer/eve")
    assert "1 × reserve from llm" in command("ps", url, "llm/provider")
    assert command("ps", url, "W79", "--json")["matches"] == ["pool/w79"]
    assert "(20 of 82)" in command("ps", url, "pool w")
    assert "holds nothing" in command("ps", url, "shop/customer/an", status=1)
    assert "does not run in this process" in command("ps", url, "bank/ann", status=1)
    assert "None matches" in command("ps", url, "shop/customer/\0", status=1)
    assert "give an address" in command("ps", url, " ", status=2)

    text = eventually(partial(command, "ps", url), lambda text: "1 waiting" in text)
    assert "Quota llm/provider: 1 of 100 requests, 700 of 1,000 tokens in 60 min" in text
    assert "acme from llm: 1 requests, 700 tokens; 0 waiting" in text


def test_the_commands_that_ps_prints_resend_and_cancel(app, command, monkeypatch):
    url, play = app
    text = eventually(partial(command, "ps", url), lambda text: "3 dead" in text)
    assert "ValueError: the card was declined" in text
    lines = [shlex.split(each)[1:] for each in text.splitlines() if each.startswith("    unknot ")]
    _, cancel_run, resend_first, _, _, cancel_second = lines
    for verb in ("resend", "cancel"):
        path, bearer = f"/{verb}?id={resend_first[2]}", {"Authorization": f"Bearer {TOKEN}"}
        assert ask(url, path, method="POST")[0] == 401
        assert ask(url, path, method="POST", Origin=url, **bearer)[0] == 403
    pending = command("ps", url, "shop/customer/ann", "--json")["pending"][0]["id"]
    assert "no dead letter" in command("cancel", url, pending, status=1)

    Customer.is_mended = True
    with monkeypatch.context() as patch:
        patch.setattr(scheduled, "SENDABLE_SECONDS", 0)
        assert "--force" in command(*resend_first, status=1)
    for each in (resend_first, cancel_second, cancel_run):
        assert command(*each).split()[1] == each[2]
        assert "no dead letter" in command(*each, status=1)
    text = eventually(partial(command, "ps", url), lambda text: "25 pending, 0 dead" in text)
    assert (Customer.charged, "1 delivered" in text) == (1, True)

    async def state_of_the_run(cast):
        eve = cast.domains["shop"].ref(Customer, "shop/customer/eve")
        await eve.remind(0)
        return (await Run(eve.drift, "d-1").status()).state

    assert play(state_of_the_run) == "cancelled"


def test_the_page_finds_an_actor_and_lists_what_is_dead(app, visit, command):
    url, _ = app
    with closing(visit(url, permissions=["clipboard-read", "clipboard-write"])) as page:
        expect(page.locator(".owed .letter")).to_have_count(3)
        expect(page.locator(".owed .letter").first).to_contain_text("the run d-1 is paused")
        expect(page.locator(".quota tbody tr")).to_have_count(2)
        expect(page.locator(".quota tr", has_text=HOSTILE)).to_contain_text("from llm001")
        search, found = page.get_by_label("Search the actors"), page.locator(".lookup")
        search.fill("w79")
        found.get_by_role("button", name="pool/w79").click()
        expect(found).to_contain_text("It is active, and idle.")
        for address, words in [
            ("shop/customer/busy", "3 × hold from shop"),
            ("shop/customer/ann", "waiting for the signal approval, 1 step done"),
            (ODD, "and more, which are not listed"),
            ("shop/customer/bob", "the card was declined"),
        ]:
            search.fill(address)
            expect(found).to_contain_text(words)
            assert SECRET not in page.locator("main").inner_text()
            assert page.locator("img").count() == 0
        assert least_contrast(page) >= 4.5
        found.get_by_role("button", name="Copy unknot cancel").first.click()
        command(*shlex.split(page.evaluate("navigator.clipboard.readText()"))[1:])
        expect(found.locator(".letter")).to_have_count(1)
        expect(tile(page.locator(".owed"), "dead or paused")).to_have_text("2")
        page.set_viewport_size({"width": 360, "height": 700})
        for panel in (".owed", ".lookup", ".quotas"):
            assert page.locator(panel).evaluate("it => it.scrollWidth <= it.clientWidth")


def test_a_recording_has_the_quotas_and_says_that_its_dead_letters_are_cut(
    tmp_path, write_page, visit
):
    async def scene(cast):
        await (await open_shop(cast))("bob").bill(23)
        await fill_quota(cast)

    store = SimulatedStore(shared=True)
    journal = off_this_thread(record, tmp_path / "app.jsonl", scene, store=store)
    assert SECRET not in journal.read_text()
    page = visit(off_this_thread(write_page, "dashboard", journal).as_uri())
    page.get_by_label("Time").press("End")
    expect(page.locator(".owed")).to_contain_text("20 of 23 are listed")
    expect(page.locator(".quota .limits")).to_contain_text("700 of 1,000 tokens")


class Hanging(SimulatedStore):
    hangs = False

    async def calls_of(self, sender, limit):
        await asyncio.sleep(3600 * self.hangs)
        return await super().calls_of(sender, limit)


def in_virtual_time(scenario):
    def run():
        with asyncio.Runner(loop_factory=VirtualLoop) as runner:
            runner.run(scenario())

    off_this_thread(run)


def test_with_the_store_away_only_what_is_in_memory_is_claimed():
    async def scenario():
        async with Federation(store=(store := Hanging()), shutdown=0) as federation:
            await host(shop := await federation.domain("shop"))
            await shop.ref(Customer, "shop/customer/ann").remind(1)
            store.hangs = True
            ann, bob = [
                await lookup.look_up(federation, f"shop/customer/{k}") for k in ("ann", "b")
            ]
            assert (ann.presence, ann.pending, bob.presence) == ("active", None, "unknown")
            assert "is unknown: it gave no answer" in bob.sentence

    in_virtual_time(scenario)


def test_any_node_reads_and_cancels_what_another_node_has():
    async def scenario():
        settings = {"store": SimulatedStore(shared=True), "transport": InProcessTransport()}
        async with AsyncExitStack() as stack:

            async def new_federation():
                return await stack.enter_async_context(Federation(shutdown=0, **settings))

            async def setup(shop):
                await shop.host(Customer, "customer", idle=1)

            nodes = [await new_federation() for _ in range(2)]
            for each in nodes:
                await each.domain("shop", spread=True, setup=setup)
            web = await (outsider := await new_federation()).client("web")
            await asyncio.sleep(5)
            eve = web.ref(Customer, "shop/customer/eve")
            run = await start(eve.drift, id="d-1")()
            await asyncio.sleep(30)
            await run.signal("go", True)
            await asyncio.sleep(2)
            views = {(await lookup.look_up(each, eve.address)).presence: each for each in nodes}
            found = await lookup.look_up(far := views["elsewhere"], eve.address)
            assert f"Node {found.node} has it" in found.sentence
            assert far.snapshot().stores[0].letters == tuple(found.dead)
            assert outsider.snapshot().stores == []
            assert await lookup.cancel(outsider, found.dead[0].id) == "not dead"
            assert await lookup.resend(far, found.dead[0].id, force=False) == "resent"
            await asyncio.sleep(5)
            assert await lookup.cancel(far, found.dead[0].id) == "cancelled"
            assert (await run.status()).state == "cancelled"

    in_virtual_time(scenario)
