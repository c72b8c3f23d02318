"""`unknot ps`, `abort`, `drain`, `resend` and `cancel`: they ask a running app's dashboard."""

import ipaddress
import os
import sys
from collections.abc import Iterator
from contextlib import closing
from datetime import datetime
from functools import partial
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import NoReturn, TypeVar
from urllib.parse import SplitResult, urlencode, urlsplit

import msgspec
from msgspec.structs import replace
from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from unknot.actors.api.activity import NodeInfo
from unknot.actors.api.long_turns import advice_for
from unknot.actors.api.lookup import Lookup, OpenTurn, Remedied
from unknot.cli import owed
from unknot.cli.chains import drawing, listing
from unknot.cli.output import BadInput, Flag, JsonFlag, line, plain, show
from unknot.journal.phrases import circle, counted, duration, listed, share
from unknot.journal.status import (
    TOKEN_VARIABLE,
    Aborted,
    Drained,
    Knot,
    Row,
    Status,
    Turn,
    check_token,
)
from unknot.journal.timelines import Chains

T = TypeVar("T")

_TIMEOUT = 30.0
_MAX_ANSWER_BYTES = 16 * 1024 * 1024
_STYLES = {"alarm": "bold red", "warning": "bold yellow", "good": "bold green", "calm": "bold"}


def ps(
    url: str,
    address: str | None = None,
    /,
    *,
    stacks: Flag = False,
    chains: Flag = False,
    chain: str | None = None,
    json: JsonFlag = False,
) -> None:
    """Show what is wrong in a running app, its knots and stuck turns, and its busiest actors.

    Args:
        url: The app's live dashboard.
        address: Show only this actor, active or stored, without activating it. A part of an
            address lists the active actors that match. Exits with 1 if nothing is found.
        stacks: Show whole stacks, and also the oldest turns that are not yet stuck.
        chains: List the recent slow and failed chains instead.
        chain: Draw the chain that has this chain, call or run id. Exits with 1 if none is kept.
    """
    if chains or chain is not None:
        if address is not None:
            raise BadInput("give an address, or ask for chains, but not both")
        _show_chains(url, chain, json)
        return
    if address is None:
        status = _ask(_parse(url), "GET", "status", Status)
        show(status, partial(_render, url=url, stacks=stacks), json=json)
        return
    query = urlencode({"address": address}, errors="replace")
    found = _ask(_parse(url), "GET", f"lookup?{query}", Lookup)
    show(found, partial(_render_lookup, url=url, stacks=stacks), json=json)
    if found.presence in ("absent", "unknown", "no address") and not found.matches:
        sys.exit(1)


def _show_chains(url: str, name: str | None, json: bool) -> None:
    if name == "":
        raise BadInput("--chain needs an id: list them with --chains")
    query = urlencode({"id": name or ""}, errors="replace")
    report = _ask(_parse(url), "GET", f"chains?{query}", Chains)
    if name and not report.chains:
        sys.exit(plain(f"unknot: no chain that is kept there has the id {name}. {report.note}"))
    show(report, drawing if name else listing, json=json)


def abort(url: str, call_id: str, /) -> None:
    """Fail one call with DeadlockError. It needs the app's token in UNKNOT_OPERATOR_TOKEN.

    Exits with 1 if the call is not open, and with 3 if its turn has not ended after 2 s.

    Args:
        url: The app's live dashboard.
        call_id: From `unknot ps` or the page.
    """
    answer = _act(url, f"abort?{urlencode({'call_id': call_id})}", Aborted)
    if not answer.aborted:
        why = f". {answer.elsewhere}" if answer.elsewhere else "; it may have ended"
        sys.exit(plain(f"unknot: no call {call_id} is open there{why}"))
    if answer.unended:
        print(f"not ended: the call {plain(call_id)} has failed, but its turn still runs")
        _exit_on_unended(answer.unended)
    print(f"aborted {plain(call_id)}")
    if answer.is_remote:
        print("Its callee is in another process. If its turn does not end, abort it there too.")


def drain(url: str, /) -> None:
    """Fail every open call with DeadlockError. It needs the app's token in UNKNOT_OPERATOR_TOKEN.

    Exits with 3 if some turn has not ended after 2 s.

    Args:
        url: The app's live dashboard.
    """
    answer = _act(url, "drain", Drained)
    if count := len(answer.unended) + answer.unended_omitted:
        turns = counted(count, "turn still runs", "turns still run")
        print(f"not ended: every open call in this process has failed, but {turns}")
    elif answer.other_nodes:
        print("drained: every call that was open on this node has failed, and it carries on")
    else:
        print("drained: every open call has failed, and the app carries on")
    if answer.other_nodes:
        print(f"not drained: {plain(', '.join(answer.other_nodes))}")
    if answer.unended:
        _exit_on_unended(answer.unended)


def _exit_on_unended(turns: list[Turn]) -> NoReturn:
    for turn in turns:
        print("", *(each.plain for each in _turn("Running", turn, stacks=False)), sep="\n")
        if not turn.cancelled:
            print(f"  {advice_for(cancelled=False)}.")
    sys.exit(3)


def resend(url: str, id: str, /, *, force: Flag = False) -> None:
    """Send a dead letter, or try a paused run, again. It needs UNKNOT_OPERATOR_TOKEN.

    Exits with 1 if nothing was resent.

    Args:
        url: The app's live dashboard.
        id: From `unknot ps` or the page.
        force: Resend also a call so old that its receiver may have run it and forgotten.
    """
    _remedy(url, "resend", id, force="true" if force else "false")


def cancel(url: str, id: str, /) -> None:
    """Delete a dead letter, or cancel a paused run, for good. It needs UNKNOT_OPERATOR_TOKEN.

    Exits with 1 if nothing was cancelled.

    Args:
        url: The app's live dashboard.
        id: From `unknot ps` or the page.
    """
    _remedy(url, "cancel", id)


def _remedy(url: str, verb: str, call_id: str, **options: str) -> None:
    query = urlencode({"id": call_id, **options}, errors="replace")
    match _act(url, f"{verb}?{query}", Remedied).outcome:
        case "not dead":
            sys.exit(
                plain(f"unknot: that app has no dead letter or paused run with the id {call_id}")
            )
        case "too old":
            sys.exit(
                "unknot: it was first sent over 28 days ago, so its receiver may have run it and "
                "forgotten: check, and then add --force"
            )
        case done:
            print(done, plain(call_id))


def _parse(url: str) -> SplitResult:
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return parts
    except ValueError:
        pass
    raise BadInput(f"{url} is not a dashboard's URL: write it as in http://127.0.0.1:8000/")


def _act(url: str, path: str, answer: type[T]) -> T:
    parts, token = _parse(url), os.environ.get(TOKEN_VARIABLE)
    if not token:
        raise BadInput(f"set {TOKEN_VARIABLE} to the token with which the app was started")
    try:
        check_token(TOKEN_VARIABLE, token)
    except ValueError as error:
        raise BadInput(str(error)) from None
    if parts.scheme == "http" and not _is_loopback(parts.hostname or ""):
        raise BadInput(
            f"the token would travel to {parts.hostname} unencrypted: use https, "
            "an SSH tunnel, or run this on that machine with 127.0.0.1"
        )
    return _ask(parts, "POST", path, answer, Authorization=f"Bearer {token}")


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _ask(url: SplitResult, method: str, path: str, answer: type[T], **headers: str) -> T:
    """Send one request, by no proxy and no redirect, so a token goes only where the URL says."""
    connect = HTTPSConnection if url.scheme == "https" else HTTPConnection
    where = url.netloc.rpartition("@")[2]
    try:
        with closing(connect(where, timeout=_TIMEOUT)) as connection:
            connection.request(method, f"{url.path.rstrip('/')}/{path}", headers=headers)
            response = connection.getresponse()
            body = response.read(_MAX_ANSWER_BYTES)
    except (OSError, HTTPException, UnicodeError) as error:
        raise BadInput(f"no answer from {where}: {plain(str(error))}") from None
    if response.status == 404:
        raise BadInput(f"{where} is not a live dashboard, or is of a release without this command")
    if response.status != 200:
        cause = plain(body[:300].decode(errors="replace"))
        raise BadInput(f"{where} answered HTTP {response.status}: {cause}")
    try:
        return msgspec.json.decode(body, type=answer)
    except msgspec.DecodeError as error:
        raise BadInput(f"{where} did not answer as a live dashboard does: {error}") from None


def _render_lookup(found: Lookup, *, url: str, stacks: bool) -> RenderableType:
    parts: list[RenderableType] = [line(found.address, "bold"), Text(plain(found.sentence))]
    for turn in found.turns:
        parts += ["", *_turn("Running", replace(turn, queued=0), stacks)]  # the queue follows
    if "turns" in found.cut:
        parts.append(f"Those are the {len(found.turns)} oldest turns, and there are more.")
    if found.queued:
        parts += ["", line(f"Queued: {found.queued:,}{owed.cut_note(found, 'queue')}", "bold")]
        parts += (line(each, indent=2) for each in found.queue)
    parts += owed.stored_lines(found, url)
    if found.presence == "no address" and not found.matches:
        parts.append("None matches.")
    elif found.matches and found.presence not in ("active", "stored"):
        count = len(found.matches)
        cut = f" ({count} of {count + found.matches_omitted:,})" if found.matches_omitted else ""
        parts += ["", line(f"Active actors that match{cut}", "bold")]
        parts += (line(each, indent=2) for each in found.matches)
    return Group(*parts)


def _render(status: Status, *, url: str, stacks: bool) -> RenderableType:
    taken = datetime.fromtimestamp(status.unix_time).astimezone()
    facts = f"{status.mode} mode, {counted(status.actors_in_all, 'actor')}"
    if here := [each.node for each in status.nodes if each.here]:
        facts += f" on {listed(here)}"
    parts: list[RenderableType] = [line(f"{taken:%Y-%m-%d %H:%M:%S %Z}, {facts}", "dim")]
    for verdict in status.verdicts:
        headline = plain(verdict.headline), _STYLES[verdict.tone]
        parts.append(Text.assemble(headline, ". ", plain(verdict.sentence)))
    parts += [Text(plain(caveat), "yellow") for caveat in status.caveats]
    if status.blocked_at:
        parts += [
            "",
            line("Event loop", "bold"),
            line(f"runs at    {status.blocked_at[-1]}", indent=2),
        ]
        parts += _stack(status.blocked_at) if stacks else ()
    for knot in status.knots:
        parts += ["", *_knot(knot)]
    for turn in status.stuck:
        parts += ["", *_turn("Behind a knot" if turn.is_bystander else "Stuck", turn, stacks)]
    for turn in status.slow if stacks else ():
        parts += ["", *_turn("Running", turn, stacks)]
    parts += owed.scheduled_lines(status.stores, url)
    parts += owed.quota_lines(status.quotas, status.quotas_omitted)
    if status.nodes:
        parts.append(Padding(_nodes(status.nodes), (1, 0, 0, 0), expand=False))
    if status.actors:
        parts.append(Padding(_table(status.actors), (1, 0, 0, 0), expand=False))
    if sum(1 if row.active is None else row.active for row in status.actors) < status.actors_in_all:
        others = f"Of {status.actors_in_all:,} actors, only the busiest and the most backed-up"
        parts.append(Text(f"{others} are listed. Add an address, or a part of one, for another."))
    return Group(*parts)


def _knot(knot: Knot) -> Iterator[Text]:
    yield line(f"Knot for {duration(knot.age)}: {circle(knot.cycle)}", "bold")
    for call in knot.calls:
        what = f"{call.caller} → {call.callee}.{call.method} ({call.state})"
        yield line(f"{call.call_id}  {what}", indent=2)
    if knot.calls_omitted:
        yield line(f"and {knot.calls_omitted:,} more", indent=2)


def _turn(state: str, turn: Turn | OpenTurn, stacks: bool) -> Iterator[Text]:
    yield line(f"{state} for {duration(turn.age)}: {turn.address}.{turn.method}", "bold")
    yield line(f"call id    {turn.call_id}", indent=2)
    if turn.queued:
        yield line(f"behind it  {counted(turn.queued, 'call')}: {listed(turn.behind)}", indent=2)
    if turn.waits_for:
        yield line(f"waits for  {listed(turn.waits_for)}", indent=2)
    if turn.awaits_at:
        yield line(f"awaits at  {turn.awaits_at}", indent=2)
    if turn.cancelled:
        yield line(f"cancelled  but it has not ended. {advice_for(cancelled=True)}.", indent=2)
    yield from _stack(turn.stack) if stacks else ()


def _stack(stack: tuple[str, ...]) -> Iterator[Text]:
    for index, frame in enumerate(stack):
        yield line(f"{'' if index else 'stack':<10} {frame}", indent=2)


def _nodes(nodes: list[NodeInfo]) -> Table:
    table = Table(box=None, pad_edge=False)
    for heading in ("node", "state", "share", ""):
        table.add_column(heading, overflow="fold")
    for each in nodes:
        view = "this node" if each.here else ""
        table.add_row(Text(plain(each.node)), each.state, share(each.partitions), view)
    return table


def _table(rows: list[Row]) -> Table:
    has_kinds = any(row.active is not None for row in rows)
    table = Table(box=None, pad_edge=False)
    table.add_column("actor", overflow="fold")
    headings = ["turns/s", "slots", "queued", "oldest turn"]
    for heading in [*headings, "pending", "dead"] if has_kinds else headings:
        table.add_column(heading, justify="right", no_wrap=True)
    for row in rows:
        is_kind = row.active is not None
        name = f"{row.address}/* ({row.active:,} active)" if is_kind else row.address
        cells = [
            plain(name) + (" (in a knot)" if row.part == "knot" else ""),
            f"{row.turns_per_second:,.1f}",
            f"{row.running:,}" if is_kind else f"{row.running:,}/{row.slots:,}",
            f"{row.queued:,}",
            "" if row.oldest_turn is None else duration(row.oldest_turn),
        ]
        table.add_row(*cells, *([owed.known(row.pending), owed.known(row.dead)] if is_kind else []))
    return table
