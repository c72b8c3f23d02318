"""Money moves between two banks by scheduled calls, while their processes get SIGKILL."""

import asyncio
import itertools
import random
import sys
from asyncio.subprocess import PIPE
from collections import Counter
from pathlib import Path

from tests.kills.bank import DEAD_AFTER, OPENING_BALANCE, Account
from unknot import Federation, UnknotError, call_options, once
from unknot.transport.nats import NatsTransport

BANKS = ("east", "west")
ACCOUNTS = [f"{bank}/account/{number}" for bank in BANKS for number in range(20)]
CLIENTS = 6
SETTLING_SECONDS = 120


class Trial:
    def __init__(self, url, folder, seed):
        self.url, self.folder, self.rng = url, folder, random.Random(seed)
        self.transfers = {}
        """For each number: from, to and the amount."""
        self.confirmed = set()
        self.counts = Counter()
        self.processes = {}
        self.finished = False

    async def run(self, kills):
        """Returns counts of what happened, or raises `AssertionError`."""
        transport = NatsTransport(self.url, dead_after=DEAD_AFTER)
        async with Federation(transport=transport) as federation:
            self.domain = await federation.domain("customers")
            try:
                await asyncio.gather(*map(self._start, BANKS))
                async with asyncio.TaskGroup() as clients:
                    numbers = itertools.count()
                    for _ in range(CLIENTS):
                        clients.create_task(self._client(numbers))
                    await asyncio.gather(*(self._keep_killing(bank, kills) for bank in BANKS))
                    self.finished = True
                self._check(await self._settled_books())
            finally:
                for process in self.processes.values():
                    if process.returncode is None:
                        process.kill()
                    await process.communicate()
        return {**self.counts, "confirmed transfers": len(self.confirmed)}

    async def _start(self, bank):
        arguments = ["-m", "tests.kills.bank", self.url, bank, self.folder / f"{bank}.db"]
        process = self.processes[bank] = await asyncio.create_subprocess_exec(
            sys.executable, *arguments, stdin=PIPE, stdout=PIPE, cwd=Path(__file__).parents[2]
        )
        assert await process.stdout.readline() == b"ready\n", f"{bank} did not start"

    async def _keep_killing(self, bank, kills):
        while self.counts["kills"] < kills:
            self.counts["kills"] += 1
            await asyncio.sleep(self.rng.uniform(0, 1.5))
            self.processes[bank].kill()
            await self.processes[bank].communicate()
            await self._start(bank)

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
            await asyncio.sleep(0.2)

    def _check(self, books):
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
