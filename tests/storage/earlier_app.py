"""An app that a released commit runs, to fill a store: `earlier_app.py STORE [stay]`."""

import asyncio
import sys
from dataclasses import dataclass, field
from datetime import date

from unknot import DurableActor, Federation, once, run


@dataclass
class Payment:
    cents: int
    day: date


@dataclass
class Book:
    payments: list[Payment] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


class Account(DurableActor[Book]):
    async def pay(self, payment: Payment) -> Payment:
        self.state.payments.append(payment)
        return payment

    async def note(self, text: str) -> None:
        self.state.notes.append(text)

    async def plan(self) -> None:
        for text in ("first", "second"):
            self.schedule(self.ref(Account, "bank/account/bob").note)(text)
        self.beat()
        self.schedule(self.note, after=7200)("reminder")

    def beat(self):
        self.schedule(self.note, after=3600, every=3600, name="beat")("beat")

    async def plan_again(self) -> None:
        self.beat()

    async def read(self) -> Book:
        return self.state


PAYMENT = Payment(100, date(2026, 1, 2))
KEYS = 30


async def main(store, stay=""):
    async with Federation(store=store) as federation:
        shop = await federation.domain("shop")
        await shop.host(Account, "account")
        ann = shop.ref(Account, "shop/account/ann")
        await once(ann.pay, key="order 1")(PAYMENT)
        await ann.plan()
        for key in range(KEYS):
            await shop.ref(Account, f"shop/account/{key}").note(f"of {key}")
        print("ready", flush=True)
        await asyncio.sleep(60 if stay else 0)


if __name__ == "__main__":
    run(main, *sys.argv[1:])
