"""Stored state meets a class that has changed."""

from dataclasses import dataclass, field
from enum import Enum

import pydantic
import pytest

from tests.actors.durable.bank import Account
from unknot import DurableActor, StoreError, stop

pytestmark = pytest.mark.virtual


@dataclass
class Wider:
    balance: int = 0
    notes: list[str] = field(default_factory=list)
    currency: str = "EUR"


@dataclass
class Narrower:
    balance: int = 0


@dataclass
class Retyped:
    balance: str = ""
    notes: list[str] = field(default_factory=list)


class NarrowerModel(pydantic.BaseModel):
    balance: int = 0


def actor_with(state, **members):
    class Changed(DurableActor[state]):
        async def read(self):
            return self.state

        async def put(self, balance):
            self.state.balance = balance

    for name, value in members.items():
        setattr(Changed, name, classmethod(value) if callable(value) else value)
    return Changed


@pytest.fixture(autouse=True)
async def _written_by_the_old_class(shop):
    ann = await shop.spawn(Account, "ann")
    await ann.add(5, "hello")
    await stop(ann)


async def test_a_new_field_with_a_default_loads_and_reading_writes_nothing(store, shop):
    ann = await shop.spawn(actor_with(Wider), "ann")
    assert await ann.read() == Wider(5, ["hello"])
    assert len(store.commits) == 1


async def test_migrate_gets_plain_data_and_its_result_is_stored_at_the_next_change(store, shop):
    seen = []

    def migrate(cls, data, version):
        seen.append((dict(data), version))
        return {"balance": data["balance"] * 100}

    later = actor_with(Narrower, state_version=3, migrate=migrate)
    ann = await shop.spawn(later, "ann")
    assert await ann.read() == await ann.read() == Narrower(500)
    assert (await store.state("shop/ann")).state_version == 1
    await ann.put(7)
    await stop(ann)
    assert await (await shop.spawn(later, "ann")).read() == Narrower(7)
    assert seen == [({"balance": 5, "notes": ["hello"]}, 1)]

    await stop(ann)
    with pytest.raises(StoreError, match=r"has state_version 3, and Account has 1.*later code"):
        await shop.spawn(Account, "ann")


@pytest.mark.parametrize(
    ("cls", "words"),
    [
        (actor_with(Narrower), "notes.*state_version and define migrate"),
        (actor_with(NarrowerModel), "notes.*state_version and define migrate"),
        (actor_with(Retyped), "balance.*state_version and define migrate"),
        (actor_with(Narrower, state_version=2), "Changed does not define it.*classmethod"),
        (actor_with(Narrower, state_version=2, migrate=lambda c, d, v: d), "notes.*Mend"),
        (actor_with(Narrower, state_version=2, migrate=lambda c, d, v: None), "None.*Mend"),
        (actor_with(Narrower, state_version=2, migrate=lambda c, d, v: d["x"]), "KeyError"),
    ],
)
async def test_state_that_does_not_fit_is_never_overwritten(store, shop, cls, words):
    before = await store.state("shop/ann")
    with pytest.raises(StoreError, match=f"state of shop/ann .*{words}") as caught:
        await shop.spawn(cls, "ann")
    assert caught.value.started is False
    assert await store.state("shop/ann") == before
    assert not (await (await shop.spawn(cls, "bob")).read()).balance


Paid, Failed = Enum("Paid", "BY_CARD"), Enum("Failed", "DECLINED")


@dataclass
class Outcomes:
    balance: Paid | Failed = Paid.BY_CARD


async def test_a_migration_that_returns_its_input_changes_nothing(shop):
    bob = await shop.spawn(actor_with(Outcomes), "bob")
    await bob.put(Failed.DECLINED)
    await stop(bob)
    later = actor_with(Outcomes, state_version=2, migrate=lambda cls, data, version: data)
    assert await (await shop.spawn(later, "bob")).read() == Outcomes(Failed.DECLINED)
