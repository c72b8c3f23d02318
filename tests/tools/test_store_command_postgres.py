"""`unknot store` on PostgreSQL: a store is copied in, listed there, and backed up."""

import asyncio
import json
import shutil

from tests.actors.durable.bank import Account
from tests.actors.durable.test_owner import VERSION_1
from unknot import Federation
from unknot.cli import main


def test_a_store_lists_the_same_after_a_copy_in_and_out(postgres_server, tmp_path, capsys):
    def run(store, *arguments):
        main(["store", str(store), *map(str, arguments), "--json"])
        return json.loads(capsys.readouterr().out)

    first, backup = shutil.copy(VERSION_1, tmp_path / "shop.db"), tmp_path / "backup.db"
    url = postgres_server.url(postgres_server.empty_database())
    run(first, "copy", url)
    copied = run(url, "copy", backup)
    assert (copied["actors"], copied["keys"]) == (1, 1)
    (ann,) = run(first, "list")["actors"]
    assert run(url, "list")["actors"] == run(backup, "list")["actors"] == [ann]


async def test_every_command_works_beside_a_node_of_a_spread_domain(
    postgres_server, tmp_path, capsys
):
    async def run(store, *arguments):
        await asyncio.to_thread(main, ["store", str(store), *map(str, arguments), "--json"])
        return json.loads(capsys.readouterr().out)

    async def setup(shop):
        await shop.host(Account, "account")

    url, backup = postgres_server.url(postgres_server.empty_database()), tmp_path / "backup.db"
    await run(shutil.copy(VERSION_1, tmp_path / "shop.db"), "copy", url)
    async with Federation(store=url) as federation:
        await federation.domain("shop", spread=True, setup=setup)
        (node,) = federation.snapshot().nodes
        (shop,) = (await run(url, "list"))["domains"]
        (line,) = shop["nodes"]
        assert (shop["owner"], line["node"], line["partitions"]) == ("1 node", node.node, 256)
        assert (await run(url, "show", "shop/account/ann"))["node"] == node.node
        (dead, *_) = (await run(url, "dead"))["calls"]
        assert (await run(url, "resend", dead["id"], "--force"))["resent"] == 1
        await run(url, "copy", backup)
    (shop,) = (await run(backup, "list"))["domains"]
    assert (shop["name"], shop["owner"], shop["nodes"]) == ("shop", None, [])
