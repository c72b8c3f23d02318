"""One address as an operator may see it, active or stored. Nothing is activated, and no value read
out. It also holds what an operator may do with a dead letter or a paused run.
"""

import asyncio
import heapq
from typing import Final, Literal

from msgspec import Struct
from msgspec.structs import asdict

from unknot.actors.api.activity import TurnInfo
from unknot.actors.api.federation import Federation
from unknot.actors.api.long_turns import by_method_and_caller, turn_info
from unknot.actors.api.support import owner_of, revived
from unknot.actors.assembly.runtime import DomainRuntime
from unknot.actors.durable.entries import ALL
from unknot.actors.durable.listing import DeadLetter as DeadLetter
from unknot.actors.durable.listing import ScheduledCallInfo as ScheduledCallInfo
from unknot.actors.durable.listing import info_of, letter_of, run_id_of
from unknot.actors.durable.runs.desk import Desk
from unknot.actors.durable.runs.journal import STEPS
from unknot.actors.durable.runs.records import Outcome, read_record
from unknot.actors.durable.runs.run import NEVER, OpenRun
from unknot.actors.durable.runs.states import PLAYING
from unknot.actors.durable.scheduled import origin_of
from unknot.actors.kernel.mailbox import Mailbox
from unknot.core.address import check_address, parse
from unknot.core.errors import StoreError
from unknot.core.events import OperatorCancelled, OperatorResent
from unknot.core.quotas import is_reserving
from unknot.storage.rows import HELD, RUNS, ScheduledCall
from unknot.storage.store import Store

MAX_LISTED: Final = 20
"""The longest that any list of a `Lookup` gets."""
SECONDS_TO_READ: Final = 3.0
_MAX_PAGES_OF_STEPS: Final = 4

Presence = Literal["active", "stored", "elsewhere", "absent", "unknown", "no address"]
Remedy = Literal["resent", "cancelled", "not dead", "too old"]


class Remedied(Struct, frozen=True):
    """The answer to `POST /resend` and `POST /cancel`."""

    outcome: Remedy


class OpenTurn(TurnInfo, frozen=True, kw_only=True, omit_defaults=False):
    """A turn that is running, however young it is."""

    age: float


class RunInfo(Struct, frozen=True):
    """One open run."""

    id: str
    method: str
    state: Literal["queued", "running", "waiting", "paused", "resuming", "held"]
    """A held run is in another node's memory, which alone knows whether it works or waits."""
    steps: int
    """How many have ended, or at least how many if there are `more_steps`."""
    more_steps: bool
    signals: tuple[str, ...]
    """The names of those that it waits for."""
    wakes_in: float | None
    """The seconds until its sleep or its timeout ends."""


class Lookup(Struct, kw_only=True):
    """The answer to `GET /lookup`."""

    version: int = 1
    address: str
    presence: Presence
    sentence: str
    node: str | None = None
    """The one that has the address, if its domain is spread."""
    turns: list[OpenTurn] = []
    queued: int | None = None
    """None unless it is active in this process."""
    queue: list[str] = []
    """The commonest of the queued calls, as in `"3 × method from caller"`."""
    runs: list[RunInfo] | None = None
    """This and the next two are None if the store was not read."""
    pending: list[ScheduledCallInfo] | None = None
    dead: list[DeadLetter] | None = None
    cut: list[str] = []
    """The names of the lists that have more than is shown."""
    matches: list[str] = []
    """The other active actors in whose addresses each word of `address` occurs."""
    matches_omitted: int = 0


async def look_up(federation: Federation, text: str) -> Lookup:
    """`text` is an address, or some words of one."""
    domains = [each for each in federation.__unknot__.domains.values() if not each.home.halted]
    found = Lookup(address=text, presence="no address", sentence="")
    try:
        check_address(text)
    except ValueError:
        found.sentence = "That is not a whole address, so only active actors were searched."
    else:
        name = parse(text).domain
        if (domain := federation.__unknot__.domains.get(name)) in domains:
            assert domain is not None
            found.node = owner_of(federation, text)
            await _describe(domain, found)
        else:
            found.presence = "unknown"
            found.sentence = f"Domain {name} does not run in this process. Ask one that runs it."
    words = text.lower().split()
    matches = [
        address
        for each in domains
        for mailbox in each.directory.mailboxes()
        if (address := mailbox.address) != text and all(map(address.lower().__contains__, words))
    ]
    found.matches = heapq.nsmallest(MAX_LISTED, matches, key=lambda each: (len(each), each))
    found.matches_omitted = len(matches) - len(found.matches)
    return found


async def _describe(domain: DomainRuntime, found: Lookup) -> None:
    address, is_stored, trouble = found.address, False, ""
    if (store := domain.storage.store) is None:
        found.runs, found.pending, found.dead = [], [], []
    else:
        try:
            async with asyncio.timeout(SECONDS_TO_READ):
                is_stored = await _read(domain, store, found)
        except (StoreError, TimeoutError) as error:
            trouble = str(error) or store.away or f"it gave no answer in {SECONDS_TO_READ:g} s"
    if (mailbox := domain.directory.find(address)) is not None:
        _describe_work(domain, mailbox, found)
        state = "active" if found.turns or found.queued else "active, and idle"
        found.presence, found.sentence = "active", f"It is {state}."
    elif found.node not in (None, domain.home.node):
        stored = "" if trouble or is_stored else " The store holds nothing for it."
        found.presence = "elsewhere"
        found.sentence = f"Node {found.node} has it: ask there for its turn and its queue.{stored}"
    elif is_stored:
        found.presence, found.sentence = "stored", "It is stored, and not active."
    elif trouble:
        found.presence, found.sentence = "unknown", "It is not active."
    else:
        nothing = "" if store is None else ", and the store holds nothing for it"
        found.presence, found.sentence = "absent", f"No actor is active at that address{nothing}."
    if trouble:
        found.sentence += f" What the store holds for it is unknown: {trouble}"


def _describe_work(domain: DomainRuntime, mailbox: Mailbox, found: Lookup) -> None:
    turns, now = [turn for turn in mailbox.turns() if turn.started], domain.home.time()
    oldest = heapq.nsmallest(MAX_LISTED, turns, key=lambda turn: turn.started_at)
    found.turns = [
        OpenTurn(**asdict(turn_info(turn, domain)), age=now - turn.started_at) for turn in oldest
    ]
    reserving = (call for call in mailbox.parked() if is_reserving(call.kind, call.method))
    queue = by_method_and_caller([*mailbox.waiting(), *reserving])
    found.queued = queue.total()
    found.queue = [f"{count:,} × {what}" for what, count in queue.most_common(MAX_LISTED)]
    found.cut += _cut(turns=len(turns), queue=len(queue))


def _cut(**lengths: int) -> list[str]:
    return [name for name, length in lengths.items() if length > MAX_LISTED]


async def _read(domain: DomainRuntime, store: Store, found: Lookup) -> bool:
    """Add all that the store says, or nothing. Returns whether it holds anything for the actor."""
    address = found.address
    is_stored = bool(await store.addresses(address, address + "\x01", 1))
    calls = await store.calls_of(address, MAX_LISTED + 1)
    rows = sorted(await store.runs(address), key=lambda each: (each.due, each.id))
    runs = [await _run(domain, store, row, row is rows[0]) for row in rows[:MAX_LISTED]]
    pending = [info_of(each, domain.storage.calendar_lead()) for each in calls if not each.dead]
    dead = [letter_of(row, run_id_of(row)) for row in rows if row.dead]
    dead += (letter_of(each, None) for each in calls if each.dead)
    found.runs, found.pending, found.dead = runs, pending[:MAX_LISTED], dead[:MAX_LISTED]
    found.cut += _cut(runs=len(rows), pending=len(pending), dead=len(dead))
    return is_stored


async def _run(domain: DomainRuntime, store: Store, row: ScheduledCall, is_first: bool) -> RunInfo:
    origin = origin_of(row)
    steps = await _count_steps(store, row.sender, STEPS + origin.run_key)
    head, now = (run_id_of(row), row.method), domain.storage.now()

    def waiting(signals: tuple[str, ...], until: float) -> RunInfo:
        return RunInfo(*head, "waiting", *steps, signals, until - now if until < NEVER else None)

    run = _in_memory(domain, row)
    if row.dead:
        return RunInfo(*head, "paused", *steps, (), None)
    if run is not None and run.state is PLAYING:
        if run.player is not None and run.player.is_resting():
            return waiting(tuple(run.player.listens_for()), run.wake_at)
        return RunInfo(*head, "running", *steps, (), None)
    if not is_first or run is not None:
        return RunInfo(*head, "queued", *steps, (), None)
    if row.send_at == HELD and not domain.placement.owns(row.sender):
        return RunInfo(*head, "held", *steps, (), None)
    if now < row.send_at < HELD and not row.attempts:
        return waiting(origin.signals, row.send_at)
    return RunInfo(*head, "resuming", *steps, (), None)


def _in_memory(domain: DomainRuntime, row: ScheduledCall) -> OpenRun | None:
    mailbox = domain.directory.find(row.sender)
    return mailbox.desk.run_of(row.id) if mailbox and isinstance(mailbox.desk, Desk) else None


async def _count_steps(store: Store, address: str, log: str) -> tuple[int, bool]:
    """A log may hold a gigabyte, so only its first pages are read. Also whether there are more."""
    steps, start = 0, 1
    for _ in range(_MAX_PAGES_OF_STEPS):
        if not (page := await store.entries(address, log, start, ALL)):
            return steps, False
        records = (read_record(entry.data) for entry in page)
        steps += sum(isinstance(each, Outcome) and bool(each.digest) for each in records)
        start = page[-1].offset + 1
    return steps, bool(await store.entries(address, log, start, start + 1))


async def resend(federation: Federation, call_id: str, *, force: bool) -> Remedy:
    """Make a dead letter pending again, or try a paused run again. Raises `StoreError`."""
    if (found := await _dead(federation, call_id)) is None:
        return "not dead"
    domain, store, call = found
    if (pending := revived(call, store.now(), force=force)) is None:
        return "too old"
    if not await store.revive(pending):
        return "not dead"
    domain.home.events.emit(OperatorResent, id=call.id, call=_label(call))
    domain.storage.on_changed_by_operator(call.sender, is_pending=True)
    return "resent"


async def cancel(federation: Federation, call_id: str) -> Remedy:
    """Delete a dead letter, or end a paused run as cancelled. Raises `UnknotError`."""
    if (found := await _dead(federation, call_id)) is None:
        return "not dead"
    domain, store, call = found
    # Only its actor can end a run, since its followers and the runs behind it must hear of that.
    end = domain.storage.delivery.cancel_paused if call.target == RUNS else store.discard
    if not await end(call):
        return "not dead"
    domain.home.events.emit(OperatorCancelled, id=call.id, call=_label(call))
    domain.storage.on_changed_by_operator(call.sender, is_pending=False)
    return "cancelled"


async def _dead(
    federation: Federation, call_id: str
) -> tuple[DomainRuntime, Store, ScheduledCall] | None:
    """A token is for one app, so the calls of other domains in the same store are out of reach."""
    domains = federation.__unknot__.domains
    store = next((each.storage.store for each in domains.values() if each.storage.store), None)
    if store is None or not call_id.isprintable():
        return None
    if (call := await store.call(call_id)) is None or not call.dead:
        return None
    domain = domains.get(parse(call.sender).domain)
    return None if domain is None or domain.home.halted else (domain, store, call)


def _label(call: ScheduledCall) -> str:
    if call.target == RUNS:
        return f"the paused run {run_id_of(call)!r} of {call.sender}.{call.method}"
    return f"the dead letter to {call.target}.{call.method} from {call.sender}"
