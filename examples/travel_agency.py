"""A travel agency's agents book trips with an airline's and a hotel's.

Each company is a domain, and the airline and the hotel take calls from the agency only. One trip
is booked, one is undone by a compensation, and a change to the first runs into a deadlock.
"""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Protocol

import unknot
from unknot import Actor, CallDenied, DeadlineExceeded, DeadlockError, Federation, call_options


@dataclass(frozen=True)
class Fare:
    flight: str
    price: int


async def think(seconds: float = 0.01) -> None:
    """Stands for a call to a language model."""
    await asyncio.sleep(seconds)


# The airline


class FareSearch(Actor):
    """Keeps no state, so it runs as a pool."""

    async def fares(self, city: str) -> AsyncIterator[Fare]:
        for number, price in enumerate([420, 310, 365], start=1):
            await think()
            yield Fare(f"{city[:3].upper()}{number}", price)


class Seats(Actor):
    """Takes one call at a time, so its state needs no lock."""

    def __init__(self) -> None:
        self._held: dict[str, str] = {}

    async def hold(self, traveller: str, fare: Fare) -> None:
        self._held[traveller] = fare.flight

    async def release(self, traveller: str) -> None:
        self._held.pop(traveller, None)

    async def held(self) -> dict[str, str]:
        return dict(self._held)


# The hotel


class NoRooms(Exception):
    """Named in `errors`, so that it crosses the border as itself and is not logged as a fault."""


class Preferences(Protocol):
    """All that the hotel knows of the agency's code."""

    async def preferred_room(self, traveller: str) -> str: ...


class FrontDesk(Actor):
    async def reserve(self, traveller: str, city: str) -> str:
        await think()
        if city == "Venice":
            raise NoRooms(f"no rooms left in {city}")
        return f"a room in {city}"

    async def suggest_tour(self, city: str) -> str:
        await think(60)
        return f"a walk through {city}"

    async def offer_upgrade(self, traveller: str) -> str:
        await think()
        concierge = self.ref(Preferences, "agency/concierge")
        try:
            return f"offered {await concierge.preferred_room(traveller)}"
        except DeadlockError:
            # The concierge is waiting for this desk. Answering without it frees both.
            return "offered the standard upgrade"


# The agency


class Booker(Actor):
    async def book(self, traveller: str, city: str) -> str:
        search = self.ref(FareSearch, "airline/search")
        fare = min([fare async for fare in search.fares(city)], key=lambda fare: fare.price)

        seats = self.ref(Seats, "airline/seats")
        # Registered first, so that a hold whose reply never comes is undone too.
        self.compensate(seats.release, traveller)
        await seats.hold(traveller, fare)

        room = await self.ref(FrontDesk, "hotel/desk").reserve(traveller, city)
        return f"{fare.flight} for {fare.price}, and {room}"


class Concierge(Actor):
    async def extend_stay(self, traveller: str, city: str) -> str:
        await think()
        return await self.ref(FrontDesk, "hotel/desk").reserve(traveller, city)

    async def preferred_room(self, traveller: str) -> str:
        return "a suite with a view"


async def book_trip(booker: Booker, traveller: str, city: str) -> None:
    try:
        with call_options(timeout=10):  # binds the airline's and the hotel's agents too
            print(f"{traveller}: booked {await booker.book(traveller, city)}")
    except NoRooms as error:
        print(f"{traveller}: not booked, {error}")


async def extend_stay(concierge: Concierge, traveller: str, city: str) -> str:
    with call_options(priority=1):  # a guest's request outranks a sales offer
        return await concierge.extend_stay(traveller, city)


def report(event: unknot.Event) -> None:
    if event.kind == "deadlock.broken":
        print(f"deadlock broken: the call to {event.victim} gave way")


async def main() -> None:
    async with Federation(errors=[NoRooms]) as federation:
        federation.subscribe(report)
        agency = await federation.domain("agency", allow=["hotel"])
        airline = await federation.domain("airline", allow=["agency"])
        hotel = await federation.domain("hotel", allow=["agency"])

        await airline.spawn(FareSearch, "search", concurrency=8)
        seats = await airline.spawn(Seats, "seats")
        desk = await hotel.spawn(FrontDesk, "desk")
        booker = await agency.spawn(Booker, "booker", concurrency=4)
        concierge = await agency.spawn(Concierge, "concierge")

        # The second trip fails at the hotel, and its compensation gives the seat back.
        await asyncio.gather(
            book_trip(booker, "guest-1", "Lisbon"), book_trip(booker, "guest-2", "Venice")
        )

        # The concierge needs the desk just as the desk needs the concierge.
        stay, offer = await asyncio.gather(
            extend_stay(concierge, "guest-1", "Lisbon"), desk.offer_upgrade("guest-1")
        )
        print(f"guest-1: kept {stay}; the hotel {offer}")

        try:
            with call_options(timeout=0.05):
                await agency.ref(FrontDesk, "hotel/desk").suggest_tour("Lisbon")
        except DeadlineExceeded:
            print("guest-1: no tour suggested in time")

        try:
            await hotel.ref(Seats, "airline/seats").held()
        except CallDenied:
            print("the hotel may not read the airline's passenger list")

        print(f"seats held: {await seats.held()}")


if __name__ == "__main__":
    unknot.run(main)
