"""The page, `unknot ps`, `abort`, `drain` and `unknot store`, on two nodes that share a file."""

import asyncio
import json
import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

import unknot.dashboard
from tests.spread.cluster import Account
from tests.tools.dashboard.apps import DETECT
from tests.tools.dashboard.pages import least_contrast, off_this_thread
from unknot import Federation
from unknot.cli import main
from unknot.transport.inprocess import InProcessTransport

TOKEN = "a-token-for-these-tests"


async def start_node(stack, name, **settings):
    async def setup(shop):
        await shop.host(lambda: Account(name), "account")

    federation = await stack.enter_async_context(Federation(shutdown=0, **settings))
    return federation, await federation.domain("shop", spread=True, setup=setup)


async def until(is_so):
    async with asyncio.timeout(60):
        while not is_so():  # noqa: ASYNC110
            await asyncio.sleep(0.02)


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    """A knot stands between a key of each node. Only the first node has a dashboard."""
    path = tmp_path_factory.mktemp("nodes") / "shop.db"
    started, stop = queue.SimpleQueue(), threading.Event()

    async def live():
        settings = {"store": path, "transport": InProcessTransport(), "recovery": DETECT}
        async with AsyncExitStack() as stack:
            a, shop = await start_node(stack, "a", **settings)
            b, far_shop = await start_node(stack, "b", **settings)
            await until(lambda: [each.partitions for each in a.snapshot().nodes] == [128, 128])
            accounts = [shop.ref(Account, f"shop/account/{key}") for key in range(12)]
            owned = {await each.where(): each for each in accounts}
            keys = {name: each.address.rpartition("/")[2] for name, each in owned.items()}
            for name, each in owned.items():
                await each.add(1)
                await each.later(keys[name], 2, after=3600)
            far = far_shop.ref(Account, owned["b"].address)
            knot = owned["a"].pass_on([keys["b"]], 0.5), far.pass_on([keys["a"]], 0.5)
            calls = asyncio.gather(*knot, return_exceptions=True)
            await until(lambda: a.snapshot().recoveries)
            page = unknot.dashboard.serve(a, interval=0.05, operator_token=TOKEN)
            here, there = (n.node for it in (a, b) for n in it.snapshot().nodes if n.here)
            (unseen,) = (
                w.call_id for w in b.snapshot().waits if w.caller == "shop" and w.state == "running"
            )
            url = await stack.enter_async_context(page)
            names = {"here": here, "there": there, "far": far.address, "unseen": unseen}
            started.put(SimpleNamespace(url=url, path=path, **names))
            await asyncio.to_thread(stop.wait)
            await b.drain()
            await calls

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(unknot.run, live)
        running.add_done_callback(started.put)
        try:
            yield started.get(timeout=120)
        finally:
            stop.set()
        running.result()


@pytest.fixture
def command(capsys, monkeypatch):
    monkeypatch.setenv("UNKNOT_OPERATOR_TOKEN", TOKEN)
    monkeypatch.setenv("COLUMNS", "200")

    def command(*arguments):
        off_this_thread(main, list(map(str, arguments)))
        out = capsys.readouterr().out
        return json.loads(out) if "--json" in arguments else " ".join(out.split())

    return command


def test_the_page_shows_the_nodes_and_whose_view_it_gives(app, visit):
    page = visit(app.url)
    expect(page.locator(".nodes li")).to_have_count(2)
    expect(page.locator(".nodes .here")).to_have_text(f"{app.here} this nodeready 50% (128 of 256)")
    expect(page.locator("header .caveats")).to_contain_text(f"This is the view of {app.here}.")
    expect(page.locator(".stage .link.knot")).to_have_count(2)
    assert least_contrast(page) >= 4.5
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.locator(".nodes").evaluate("it => it.scrollWidth <= it.clientWidth")


def test_ps_shows_the_nodes_and_whose_view_it_gives(app, command):
    text = command("ps", app.url)
    assert f"actors on {app.here}" in text
    assert f"{app.here} ready 50% (128 of 256) this node" in text
    assert f"{app.there} ready 50% (128 of 256)" in text
    nodes = command("ps", app.url, "--json")["nodes"]
    assert {each["node"]: each["here"] for each in nodes} == {app.here: True, app.there: False}


def test_store_lists_one_domain_with_its_nodes(app, command):
    (shop,) = command("store", app.path, "list", "--limit", 1, "--json")["domains"]
    assert (shop["name"], shop["owner"], shop["pending"]) == ("shop", "2 nodes", 2)
    assert f"{app.there} ready 50% (128 of 256) process " in command("store", app.path)
    assert command("store", app.path, "list", "shop~", "--json")["domains"] == []
    assert command("store", app.path, "show", app.far, "--json")["node"] == app.there


@pytest.mark.parametrize("spread", [False, True])
def test_a_copy_of_a_spread_store_has_its_keys_and_none_of_its_nodes(
    app, command, tmp_path, spread
):
    copy = tmp_path / "copy.db"
    assert command("store", app.path, "copy", copy, "--json")["actors"] == 2
    assert command("store", copy, "list", "--json")["domains"] == [
        {"name": "shop", "owner": None, "pending": 2, "dead": 0, "nodes": []}
    ]

    async def read():
        async with Federation(store=copy) as federation:

            async def setup(shop):
                await shop.host(Account, "account")

            shop = await federation.domain("shop", spread=spread, setup=setup)
            return await shop.ref(Account, app.far).lines()

    assert off_this_thread(unknot.run, read) == [1]
    (shop,) = command("store", copy, "list", "--json")["domains"]
    assert (shop["owner"], [n["state"] for n in shop["nodes"]]) == (None, ["stopped"] * spread)


def test_abort_and_drain_name_the_node_that_they_did_not_reach(app, command):
    """It comes last, since it ends the knot."""
    for subject, hint in [
        (app.far, f"Node {app.there} has it"),
        (app.unseen, f"Node {app.there} made it"),
        ("web~c123456789:1", f"another node: {app.there}"),
        (f"{app.here}:1", "it may have ended"),
    ]:
        with pytest.raises(SystemExit, match=hint):
            command("abort", app.url, subject)
    assert command("drain", app.url).endswith(f"not drained: {app.there}")
