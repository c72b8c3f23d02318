"""Validators run at each load, so one that keeps changing a value must not reach the store."""

from dataclasses import dataclass, field

import pytest
from pydantic import BaseModel, field_validator

from unknot import DurableActor, InvalidCall, Log, StoreError, resumable, step
from unknot.testing import simulate


class Price(BaseModel):
    cents: int

    @field_validator("cents")
    @classmethod
    def from_euros(cls, euros):
        return euros * 100


@dataclass
class Book:
    owner: str = ""
    prices: list[Price] = field(default_factory=list)
    log: Log[Price] = field(default_factory=Log)

    def __post_init__(self):
        self.owner = self.owner.strip()


async def quote() -> Price:
    return Price(cents=1)


class Shop(DurableActor[Book]):
    async def keep(self) -> None:
        self.state.prices.append(await quote())

    async def append(self) -> None:
        self.state.log.extend([await quote() for _ in range(50)])

    @resumable
    async def record(self) -> int:
        return (await step("quote", quote)).cents

    async def rename(self, owner: str) -> tuple[str, int]:
        before, self.state.owner = self.state.owner, owner
        return before, len(self.state.prices) + len(self.state.log)


@pytest.mark.parametrize(
    ("method", "error"), [("keep", StoreError), ("append", InvalidCall), ("record", InvalidCall)]
)
def test_a_validator_that_compounds_is_refused_and_one_that_tidies_is_not(method, error):
    async def scenario(federation):
        shop = await (await federation.domain("shop")).spawn(Shop, "shop")
        await shop.rename(" ann ")
        with pytest.raises(error, match=r"Price changed it .* at each load .*cents"):
            await getattr(shop, method)()
        return await shop.rename("bob")

    assert simulate(scenario) == ("ann", 0)
