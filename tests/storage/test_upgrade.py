"""A store of version 1, written by the released code, opens whole."""

import asyncio
import subprocess
import sys
from contextlib import aclosing
from datetime import date

import pytest

from tests.releases import environment_of
from tests.storage import earlier_app
from tests.storage.earlier_app import PAYMENT, Account, Book, Payment
from unknot import AlreadyRan, Federation, StoreError, once
from unknot.storage.opening import store_at
from unknot.storage.rows import TABLES, Backlog

pytestmark = pytest.mark.one_loop


@pytest.fixture(params=["sqlite", "postgres"])
def location(request, tmp_path):
    if request.param == "sqlite":
        return str(tmp_path / "shop.db")
    server = request.getfixturevalue("postgres_server")
    return server.url(server.empty_database())


def earlier(*arguments):
    command = [sys.executable, earlier_app.__file__, *arguments]
    return subprocess.Popen(command, env=environment_of("7639512"), stdout=subprocess.PIPE)


async def pending(store):
    async with aclosing(store.scan(["pending"])) as pages:
        return [row async for page in pages for row in page]


async def test_states_keys_and_calls_all_carry_on(location):
    with earlier(location) as process:
        assert process.wait() == 0
    async with Federation(store=(store := store_at(location))) as federation:
        shop = await federation.domain("shop")
        calls = await pending(store)
        assert [each.reminder for each in calls] == [False, False, True, True]
        assert await store.backlog("shop") == {"account": Backlog(4, 0)}
        await shop.host(Account, "account")
        ann = shop.ref(Account, "shop/account/ann")
        assert await once(ann.pay, key="order 1")(PAYMENT) == PAYMENT
        with pytest.raises(AlreadyRan):
            await once(ann.pay, key="order 1")(Payment(5, date.min))
        assert await ann.read() == Book([PAYMENT])
        await ann.plan_again()
        await (await federation.domain("bank")).host(Account, "account")
        async with asyncio.timeout(20):
            while await pending(store) != calls[2:]:  # noqa: ASYNC110
                await asyncio.sleep(0.05)
        assert (await shop.ref(Account, "bank/account/bob").read()).notes == ["first", "second"]


async def test_under_a_process_that_uses_it_it_is_copied_but_not_upgraded(location, tmp_path):
    with earlier(location, "stay") as process:
        try:
            assert process.stdout.readline() == b"ready\n"
            with pytest.raises(StoreError, match=r"earlier release.*stop that process"):
                await (store := store_at(location)).open()
            await store.close()
            await (store := store_at(location)).open(create=False)
            await (copy := store_at(tmp_path / "copy.db")).open()
            await copy.fill(store.scan(TABLES))
            assert await copy.state("shop/account/ann")
            assert [each.reminder for each in await pending(copy)] == [False, False, True, True]
            await asyncio.gather(store.close(), copy.close())
        finally:
            process.kill()
    await (store := store_at(location)).open()
    assert len(await pending(store)) == 4
    await store.close()
