"""Money moves between two banks by scheduled calls, while their processes get SIGKILL."""

import asyncio
from collections import Counter

from tests.kills.bank import OPENING_BALANCE, Account
from tests.kills.killing import DOMAINS, SETTLING_SECONDS, Killing
from unknot import UnknotError, call_options, once
from unknot.actors.api.support import revived
from unknot.actors.durable.scheduled import MAX_CRASHES
from unknot.storage.opening import store_at

ACCOUNTS = [f"{bank}/account/{number}" for bank in DOMAINS for number in range(20)]


class Transfers(Killing):
    program = "tests.kills.bank"

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.transfers = {}
        """For each number: from, to and the amount."""
        self.confirmed = set()

    async def _client(self, numbers):
        """It sends a transfer again until it is confirmed, but sometimes gives up on one."""
        rng = self.rng
        while not self.finished:
            number, source = next(numbers), rng.choice(ACCOUNTS)
            _, to, amount = self.transfers[number] = (
                source,
                rng.choice(ACCOUNTS),
                rng.randint(1, 99),
            )
            transfer = once(self.domain.ref(Account, source).transfer, key=str(number))
            while number not in self.confirmed:
                try:
                    with call_options(timeout=30):
                        await transfer(number, to, amount)
                    self.confirmed.add(number)
                except UnknotError as error:
                    self.counts["unknown outcomes"] += error.started is not False
                    if rng.random() < 0.3:
                        break
                await asyncio.sleep(0.01)

    async def _settled_books(self):
        """Once every scheduled deposit has arrived, or it is clear that one never will."""
        deadline = asyncio.get_running_loop().time() + SETTLING_SECONDS
        while True:
            late = asyncio.get_running_loop().time() > deadline
            try:
                books = {each: await self.domain.ref(Account, each).books() for each in ACCOUNTS}
            except UnknotError:
                if late:
                    raise
            else:
                sent = {number for each in books.values() for number in each.sent}
                if late or sent <= {number for each in books.values() for number in each.received}:
                    return books
            await self._resend_those_blamed_for_the_kills()
            await asyncio.sleep(0.2)

    async def _resend_those_blamed_for_the_kills(self):
        """As an operator would. A call that is on its way at six kills becomes a dead letter."""
        for name in DOMAINS:
            store = store_at(self.store or self.folder / f"{name}.db")
            await store.open(create=False)
            try:
                for call in [each async for page in store.scan(["dead"], name) for each in page]:
                    assert call.crashes >= MAX_CRASHES, f"given up for another reason: {call.error}"
                    is_resent = await store.revive(revived(call, store.now(), force=False))
                    self.counts["dead letters resent"] += is_resent
            finally:
                await store.close()

    async def _check(self):
        books = await self._settled_books()
        self.counts["confirmed transfers"] = len(self.confirmed)
        sent = Counter(number for each in books.values() for number in each.sent)
        received = Counter(number for each in books.values() for number in each.received)
        assert not (lost := self.confirmed - sent.keys()), f"confirmed and lost: {lost}"
        assert not (twice := [n for n, count in sent.items() if count > 1]), f"sent twice: {twice}"
        assert received == sent, f"not deposited once: {(sent - received) + (received - sent)}"
        balances = dict.fromkeys(ACCOUNTS, OPENING_BALANCE)
        for source, to, amount in map(self.transfers.get, sent):
            balances[source] -= amount
            balances[to] += amount
        assert {address: each.balance for address, each in books.items()} == balances
        assert sum(each.balance for each in books.values()) == OPENING_BALANCE * len(ACCOUNTS)
