"""`unknot store`: reads and tends a store. It takes no lease, and needs none of the app's code."""

import asyncio
import contextlib
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable, Sequence
from datetime import UTC, datetime
from typing import Annotated, Any, Literal, TypeVar

from cyclopts import Parameter
from msgspec import DecodeError, Struct, msgpack
from msgspec.structs import replace
from rich.console import Group, RenderableType
from rich.table import Table as RichTable

from unknot.actors.api.stored_runs import entry_as_json, run_of
from unknot.actors.api.support import arguments_of, revived
from unknot.cli.output import BadInput, Flag, JsonFlag, show
from unknot.core.address import domain_of, parse
from unknot.core.errors import StoreError
from unknot.core.shares import Shares, partition_of
from unknot.journal.phrases import counted, share
from unknot.storage.opening import store_at
from unknot.storage.rows import TABLES, Entry, Lease, Receipt, Row, ScheduledCall, State, Table
from unknot.storage.store import Store
from unknot.values import to_json

T = TypeVar("T")

_LAST_DATE = datetime(9999, 1, 1, tzinfo=UTC).timestamp()


class ActorLine(Struct):
    """One stored actor in a listing."""

    address: str
    state_version: int
    revision: int
    bytes: int


class NodeLine(Struct):
    """One node of a spread domain, as the store has it."""

    node: str
    state: Literal["joining", "ready", "leaving", "stopped", "lapsed"]
    """A stopped node has given its lease up, and a lapsed one has not renewed it in time."""
    partitions: int
    process: str | None


class DomainLine(Struct):
    """One domain in a listing, with its owner and its counts of scheduled calls."""

    name: str
    owner: str | None
    pending: int
    dead: int
    nodes: list[NodeLine]
    """Empty unless it is spread."""


class Listing(Struct):
    """The result of `list`."""

    domains: list[DomainLine]
    actors: list[ActorLine]
    more: bool


class CallLine(Struct):
    """One scheduled call, pending or dead, or one open run, which is dead if it is paused."""

    id: str
    sender: str
    name: str | None
    target: str
    method: str
    args: list[Any]
    kwargs: dict[str, Any]
    due: datetime
    every: float | None
    cron: str | None
    zone: str | None
    attempts: int
    error: str
    dead: bool
    run: str | None
    """A run's calling domain and its id."""


class EntryLine(Struct):
    """One entry of an actor's stored log."""

    offset: int
    state_version: int
    value: Any


class Shown(Struct):
    """The result of `show`: an actor's state and its scheduled calls."""

    address: str
    state_version: int | None
    revision: int
    state: Any
    logs: dict[str, list[EntryLine]]
    """By the name in the state's `$log`, or a run's key."""
    scheduled: list[CallLine]
    more: bool
    node: str | None
    """The node that has the address, if its domain is spread."""


class DeadLetters(Struct):
    """The scheduled calls that were given up."""

    calls: list[CallLine]
    more: bool


class Resent(Struct):
    """How many dead letters are pending again, and how many were too old for that."""

    resent: int
    too_old: int


class Copied(Struct):
    """How many rows of each kind were copied."""

    actors: int
    calls: int
    keys: int
    entries: int


def store(
    location: Annotated[str, Parameter(name="STORE")],
    action: Literal["list", "show", "dead", "resend", "copy"] = "list",
    subject: Annotated[str, Parameter(name="WHAT", show_default=False)] = "",
    /,
    *,
    limit: int = 1000,
    force: Flag = False,
    json: JsonFlag = False,
) -> None:
    """Look into a store, resend its dead letters, or copy it. It is safe beside a running app.

    Parameters
    ----------
    location
        A SQLite file or a postgresql:// URL.
    action
        list [PREFIX] the stored actors; show ADDRESS as JSON; list the dead [PREFIX] letters;
        resend [ID or PREFIX] them; or copy TARGET, a new store, from one snapshot.
    subject
        What the action is for. A prefix is the start of an address, such as shop/chat/.
    limit
        The most rows that list, show and dead print.
    force
        Resend also calls so old that their receiver may have run them and forgotten.
    """
    if limit < 1:
        raise BadInput(f"--limit must be 1 or more, not {limit}")
    if force and action != "resend":
        raise BadInput("--force has no effect without resend")
    if not subject and action in ("show", "copy"):
        example = "ADDRESS" if action == "show" else "TARGET"
        raise BadInput(f"{action} needs one more word: unknot store STORE {action} {example}")
    try:
        asyncio.run(_act(location, action, subject, limit, force, json))
    except (StoreError, ValueError, ImportError) as error:
        raise BadInput(str(error)) from None


async def _act(location: str, action: str, what: str, limit: int, force: bool, json: bool) -> None:
    async with _opened(location, create=False) as source:
        match action:
            case "list":
                show(await _list(source, what, limit), _render_listing, json=json)
            case "show":
                show(await _show(source, what, limit), str, json=True)
            case "dead":
                calls, more = await _first(_rows(source, ["dead"], what), limit, _call_line)
                show(DeadLetters(calls, more), _render_dead, json=json)
            case "resend":
                show(await _resend(source, what, force), _render_resent, json=json)
            case "copy":
                await _refuse_if_used(what)
                async with _opened(what, create=True) as target:
                    show(await _copy(source, target), _render_copied, json=json)


@contextlib.asynccontextmanager
async def _opened(location: str, *, create: bool) -> AsyncIterator[Store]:
    opened = store_at(location)
    try:
        await opened.open(create=create)
        yield opened
    finally:
        await opened.close()


def _rows(source: Store, tables: Sequence[Table], prefix: str = "") -> Any:
    """A scan, to be used in `async with`, so that leaving early ends it."""
    return contextlib.aclosing(source.scan(tables, prefix))


async def _first(scan: Any, limit: int, line: Callable[[Any], T | None]) -> tuple[list[T], bool]:
    """Up to `limit` lines, and whether there are more. A row whose `line` is None is left out."""
    lines: list[T] = []
    async with scan as pages:
        async for page in pages:
            lines += [each for each in map(line, page) if each is not None]
            if len(lines) > limit:
                break
    return lines[:limit], len(lines) > limit


async def _list(source: Store, prefix: str, limit: int) -> Listing:
    def if_under_prefix(lease: Lease) -> Lease | None:
        is_under = "/" not in prefix or prefix.startswith(f"{lease.domain}/")
        return lease if is_under and lease.domain == domain_of(lease.domain) else None

    domains = []
    leases, _ = await _first(
        _rows(source, ["leases"], parse(prefix).domain), limit, if_under_prefix
    )
    for lease in leases:
        counts = (await source.backlog(lease.domain)).values()
        owner = lease.holder if lease.expires > source.now() else None
        if nodes := await _nodes(source, lease.domain) if lease.shares else []:
            live = sum(each.state not in ("stopped", "lapsed") for each in nodes)
            owner = counted(live, "node") if live else None
        pending, dead = sum(each.pending for each in counts), sum(each.dead for each in counts)
        domains.append(DomainLine(lease.domain, owner, pending, dead, nodes))
    return Listing(domains, *await _first(_rows(source, ["states"], prefix), limit, _actor_line))


async def _nodes(source: Store, domain: str) -> list[NodeLine]:
    leases = {each.domain: each for each in await source.leases(domain)}
    shares, nodes = _shares_in(leases[domain]), []
    for member in sorted(shares.members, key=lambda each: each.node):
        lease = leases.get(member.node, Lease(member.node, 0, "", 0.0))
        partitions = len(shares.share_of(member.node))
        nodes.append(line := NodeLine(member.node, member.state, partitions, lease.holder or None))
        if lease.expires <= source.now():
            line.state = "lapsed" if lease.expires else "stopped"
    return nodes


async def _node_of(source: Store, address: str) -> str | None:
    domain = parse(address).domain
    # The scan is in the order of names, so the domain's own row comes first.
    rows, _ = await _first(_rows(source, ["leases"], domain), 1, lambda lease: lease)
    if rows and rows[0].domain == domain and (shares := _shares_in(rows[0])).members:
        return shares.owner(partition_of(address))
    return None


def _shares_in(lease: Lease) -> Shares:
    try:
        return msgpack.decode(lease.shares, type=Shares) if lease.shares else Shares(1)
    except DecodeError as error:
        raise StoreError(f"the shares of domain {lease.domain} cannot be read: {error}") from None


def _actor_line(state: State) -> ActorLine:
    return ActorLine(state.address, state.state_version, state.revision, len(state.data))


async def _show(source: Store, address: str, limit: int) -> Shown:
    def if_its_own(call: ScheduledCall) -> CallLine | None:
        return _call_line(call) if call.sender == address else None

    state = await source.state(address)
    scheduled, more = await _first(_rows(source, ["pending", "dead"], address), limit, if_its_own)
    scheduled.sort(key=lambda call: call.due)
    entries, more_entries = await _first(
        _rows(source, ["entries"], address),
        limit,
        lambda row: row if row.address == address else None,
    )
    logs: dict[str, list[EntryLine]] = {}
    for entry in entries:
        line = EntryLine(entry.offset, entry.state_version, entry_as_json(entry))
        logs.setdefault(entry.log, []).append(line)
    rest = logs, scheduled, more or more_entries, await _node_of(source, address)
    if state is not None:
        data = to_json(state.data)
        return Shown(address, state.state_version, state.revision, data, *rest)
    if not (scheduled or logs):
        raise BadInput(f"{source.name} holds nothing for {address}: `list` shows its addresses")
    return Shown(address, None, 0, None, *rest)


def _call_line(call: ScheduledCall) -> CallLine:
    (args, kwargs), run = arguments_of(call), run_of(call)
    return CallLine(
        call.id,
        call.sender,
        call.name,
        call.sender if run else call.target,
        call.method,
        args,
        kwargs,
        datetime.fromtimestamp(min(call.due, _LAST_DATE), UTC),
        call.every,
        call.cron,
        call.zone,
        call.attempts,
        call.error,
        call.dead,
        run,
    )


async def _resend(source: Store, what: str, force: bool) -> Resent:
    report, now = Resent(0, 0), source.now()

    async def resend(call: ScheduledCall) -> None:
        if (pending := revived(call, now, force=force)) is None:
            report.too_old += 1
        else:
            report.resent += await source.revive(pending)

    if what and (call := await source.call(what)) is not None and call.dead:
        await resend(call)
        return report
    async with _rows(source, ["dead"], what) as pages:
        async for page in pages:
            for call in page:
                await resend(call)
    if what and report == Resent(0, 0):
        raise BadInput(f"no dead letter has the id {what!r}, or a sender that starts with it")
    return report


async def _refuse_if_used(location: str) -> None:
    """Opened for writing, a store of an earlier release would be upgraded before it was refused."""
    with contextlib.suppress(StoreError):
        async with _opened(location, create=False) as target:
            if (await _first(_rows(target, ["leases"]), 1, bool))[0]:
                raise BadInput(f"{target.name} is not empty: copy into a new store")


async def _copy(source: Store, target: Store) -> Copied:
    counts: Counter[type] = Counter()

    async def pages() -> AsyncIterator[list[Row]]:
        leases: dict[str, list[Lease]] = defaultdict(list)
        async with _rows(source, TABLES) as scan:
            async for page in scan:
                counts.update(map(type, page))
                for lease in (row for row in page if type(row) is Lease):
                    leases[domain_of(lease.domain)].append(lease)
                if rows := [row for row in page if type(row) is not Lease]:
                    yield rows
        # The source's owners and nodes do not own the copy, but its time goes on from theirs.
        yield [
            replace(row, expires=0.0, shares=b"", clock=max(each.clock for each in held))
            for domain, held in leases.items()
            for row in held
            if row.domain == domain
        ]

    await target.fill(pages())
    return Copied(counts[State], counts[ScheduledCall], counts[Receipt], counts[Entry])


def _table(headings: str, rows: Sequence[Sequence[object]], more: bool) -> RenderableType:
    table = RichTable(box=None, pad_edge=False)
    for heading in headings.split(", "):
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*(_printable(str(cell)) for cell in row))
    return Group(table, "There are more: give a prefix, or raise --limit.") if more else table


def _printable(text: str) -> str:
    """The text with spaces for its control characters, so that it cannot steer the terminal."""
    return "".join(each if each.isprintable() else " " for each in text)


def _render_listing(listing: Listing) -> RenderableType:
    domains = [(d.name, d.owner or "none", d.pending, d.dead) for d in listing.domains]
    actors = [(a.address, a.state_version, a.revision, a.bytes) for a in listing.actors]
    nodes = [
        (n.node, n.state, share(n.partitions), n.process or "")
        for domain in listing.domains
        for n in domain.nodes
    ]
    return Group(
        _table("domain, owner, pending calls, dead letters", domains, False),
        "",
        *([_table("node, state, share, process", nodes, False), ""] if nodes else []),
        _table("address, state version, commits, bytes", actors, listing.more)
        if actors
        else "No actor has stored state.",
    )


def _render_dead(letters: DeadLetters) -> RenderableType:
    rows = [
        (c.id, c.sender, f"{c.target}.{c.method}", f"{c.due:%Y-%m-%d %H:%M:%S} UTC", c.error)
        for c in letters.calls
    ]
    return (
        _table("id, sender, call, due, error", rows, letters.more) if rows else "No dead letters."
    )


def _render_resent(report: Resent) -> RenderableType:
    text = f"Dead letters that are pending again: {report.resent:,}."
    if report.too_old:
        text += (
            f" Left dead: {report.too_old:,}, first sent over 28 days ago. Their receivers may "
            "have run them and forgotten: check, and then add --force."
        )
    return text


def _render_copied(report: Copied) -> RenderableType:
    return (
        f"Copied {report.actors:,} actors' states, {report.entries:,} entries of logs, "
        f"{report.calls:,} scheduled calls and {report.keys:,} keys."
    )
