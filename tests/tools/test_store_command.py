"""`unknot store`, on a copy of the version 1 store."""

import asyncio
import json
import shutil
from contextlib import suppress

import pytest
from msgspec import Struct

from tests.actors.durable.bank import Account
from tests.actors.durable.test_owner import VERSION_1, until
from unknot import DurableActor, Federation, emit, receive, resumable, start, step
from unknot.cli import main

ANN = "shop/account/ann"


@pytest.fixture
def path(tmp_path):
    return shutil.copy(VERSION_1, tmp_path / "shop.db")


@pytest.fixture
def run(capsys, path):
    def run(*arguments, store=path):
        main(["store", str(store), *map(str, arguments)])
        out = capsys.readouterr().out
        return json.loads(out) if out.startswith("{") else " ".join(out.split())

    return run


def test_list(run):
    assert f"shop none 2 1 address state version commits bytes {ANN} 1 3" in run("list")
    assert run() == run("list", "shop/account/a")
    assert run("list", "shop/other", "--json")["actors"] == []
    assert len(run("list", "sho", "--json")["domains"]) == 1
    assert run("list", "sho/", "--json")["domains"] == []


def test_show(run):
    shown = run("show", ANN)
    assert shown["state"] == {"balance": 88, "notes": ["opening"]}
    assert [(c["args"], c["kwargs"], c["every"], c["dead"]) for c in shown["scheduled"]] == [
        ([7], {"note": "pending"}, None, False),
        ([5], {"note": "dead"}, None, True),
        ([1, "repeating"], {}, 86400, False),
    ]
    assert run("show", ANN, "--limit", 1)["more"]


def test_dead_shows_an_errors_text_as_text(run, monkeypatch):
    monkeypatch.setenv("COLUMNS", "300")
    assert run("dead").endswith("2023-11-14 22:13:21 UTC KeyError: '[red]no [2J'")
    assert run("dead", "bank/") == "No dead letters."


def test_a_call_that_its_receiver_may_have_forgotten_is_resent_only_by_force(run):
    assert "Left dead: 1" in run("resend")
    assert run("resend", "shop/", "--force", "--json") == {"resent": 1, "too_old": 0}
    assert run("dead", "--json")["calls"] == []


@pytest.mark.one_loop
async def test_it_works_beside_a_running_owner(run, path, tmp_path):
    async with Federation(store=path) as federation:
        shop = await federation.domain("shop")
        await shop.host(Account, "account")
        bob = shop.ref(Account, "shop/account/bob")
        assert "shop process" in await asyncio.to_thread(run, "list")
        (letter,) = (await asyncio.to_thread(run, "dead", "--json"))["calls"]
        await asyncio.to_thread(run, "resend", letter["id"], "--force")

        async def has_all():
            return (await bob.read()).balance == 13

        await until(has_all)
        copied = await asyncio.to_thread(run, "copy", tmp_path / "copy.db", "--json")
        assert (copied["actors"], copied["keys"]) == (2, 4)
        assert "shop none" in await asyncio.to_thread(run, "list", store=tmp_path / "copy.db")


def test_a_copy_holds_the_same(run, tmp_path):
    assert "1 actors' states, 0 entries of logs, 3 scheduled calls and 1 keys" in run(
        "copy", tmp_path / "copy.db"
    )
    assert run("show", ANN, store=tmp_path / "copy.db") == run("show", ANN)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["absent.db"], "no such file"),
        (["notes.txt"], "not a SQLite database"),
        (["shop.db", "burn"], "burn"),
        (["shop.db", "show"], "show ADDRESS"),
        (["shop.db", "show", "shop/account/an"], "holds nothing for shop/account/an"),
        (["shop.db", "resend", "12345"], "no dead letter"),
        (["shop.db", "list", "--limit", "0"], "--limit"),
        (["shop.db", "list", "--force"], "--force"),
        (["shop.db", "copy", "shop.db"], "not empty"),
        (["shop.db", "copy", "notes.txt"], "not a SQLite database"),
        (["shop.db", "copy", "absent/copy.db"], "does not exist"),
        (["mysql://ann:secret@host/db"], "mysql://"),
    ],
)
def test_bad_input_gets_one_line_and_changes_nothing(path, monkeypatch, capsys, arguments, cause):
    monkeypatch.chdir(path.parent)
    (path.parent / "notes.txt").write_text("my notes")
    before = {file.name: file.read_bytes() for file in path.parent.iterdir()}
    with pytest.raises(SystemExit, match="2"):
        main(["store", *arguments])
    out, err = capsys.readouterr()
    assert (out, err.count("\n"), "secret" in err) == ("", 1, False)
    assert cause in err
    assert {file.name: file.read_bytes() for file in path.parent.iterdir()} == before


class Nothing(Struct):
    pass


class Errand(DurableActor[Nothing]):
    @resumable
    async def run(self, what: str) -> None:
        async def fail() -> None:
            raise KeyError("closed")

        await emit(await step("look", asyncio.sleep, 0, what))
        with suppress(KeyError):
            await step("buy", fail)
        await emit("waiting")
        await receive("go", bool)


@pytest.mark.one_loop
async def test_show_has_an_open_run_with_its_steps_and_feed(run, path):
    async with Federation(store=path) as federation:
        home = await federation.domain("home")
        await home.host(Errand, "errand")
        errand = await start(home.ref(Errand, "home/errand/1").run, id="job")("milk")
        async for _, item in errand.follow():
            if item == "waiting":
                break
    shown = await asyncio.to_thread(run, "show", "home/errand/1")
    assert [(c["target"], c["args"], c["run"]) for c in shown["scheduled"]] == [
        ("home/errand/1", ["milk"], "home job")
    ]
    steps, feed = (
        [entry["value"] for entry in shown["logs"][f"{log} run home job"]]
        for log in ("steps", "feed")
    )
    assert [(each["name"], each["value"]) for each in steps] == [
        ("look", "milk"),
        ("buy", "builtins:KeyError: 'closed'"),
    ]
    assert [each["value"] for each in feed] == ["milk", "waiting"]
