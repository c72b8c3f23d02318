"""Finding and failing the open calls of some domains, for an operator or a shutdown."""

from collections.abc import Callable, Iterator

from unknot.actors.assembly.runtime import DomainRuntime
from unknot.actors.border.outbound import RemoteCall
from unknot.actors.kernel.call import RUNNING, Call
from unknot.actors.kernel.mailbox import Mailbox
from unknot.actors.kernel.wait import Wait
from unknot.actors.waits.verdicts import operator_error
from unknot.core.errors import UnknotError
from unknot.core.events import OperatorAborted, OperatorDrained

SECONDS_TO_END = 2.0
"""A turn that outlives an operator's abort or drain by this long is stuck."""


def open_calls(domains: list[DomainRuntime]) -> Iterator[Call | RemoteCall]:
    yield from calls_in([each for domain in domains for each in domain.directory.mailboxes()])
    for domain in domains:
        yield from list(domain.outbound.calls.values())


def calls_in(mailboxes: list[Mailbox]) -> Iterator[Call]:
    """Those that wait come before those that run, so that failing them in order starts nothing."""
    busy = [mailbox for mailbox in mailboxes if not mailbox.is_idle()]
    for mailbox in busy:
        yield from mailbox.parked()
        yield from reversed(list(mailbox.waiting()))
    for mailbox in busy:
        yield from mailbox.turns()


def fail_open_calls(
    domains: list[DomainRuntime],
    error: Callable[[Call | RemoteCall], UnknotError],
    *,
    hooks: bool,
    cuts_off: bool = True,
) -> None:
    """With `cuts_off` the domains are ending, so their runs are only suspended."""
    for call in open_calls(domains) if cuts_off else ():
        call.cut_off()
    # The callee's side of a call comes first, and knows whether the call has started.
    by_callee: dict[str, BaseException] = {}
    for call in open_calls(domains):
        if call.kind != "hook" or (hooks and call.reply is not None):
            told = call.truthful(error(call)) if isinstance(call, Call) else error(call)
            call.fail(by_callee.setdefault(call.key, told) if call.key else told)
        elif hooks:
            call.cancel()


def abort(domains: list[DomainRuntime], call_id: str) -> bool:
    """False if the call is not open. A turn that has outlived it is then interrupted again."""
    if (turn := turn_of(domains, call_id)) is not None:
        since, was_told = turn.aborted_at, was_told_to_end(turn)
        turn.note_abort()
        if was_told:
            # An abort that is merely sent twice must not cut a sound clean-up short.
            if turn.cancelled and (since is None or turn.home.time() - since >= SECONDS_TO_END):
                turn.home.events.emit(OperatorAborted, call_id=call_id, call=turn.label)
                turn.cancel_again()
            return False
    found = [(domain.view.find(call_id), domain) for domain in domains]
    # The callee's side comes first, since it knows whether the call has started.
    for wait, domain in sorted(found, key=lambda each: isinstance(each[0], RemoteCall)):
        if isinstance(wait, Wait) and (wait.is_open() or _runs_unawaited(wait)):
            domain.home.events.emit(OperatorAborted, call_id=call_id, call=wait.label)
            error = operator_error(wait.label, "abort", wait.started)
            error.arose = "operator"
            wait.fail(error)
            return True
    return False


def turn_of(domains: list[DomainRuntime], call_id: str) -> Call | None:
    """The turn of that call, while it runs."""
    return next((turn for turn, _ in _turns(domains) if _is_named(turn, call_id)), None)


def aborted_turns(
    domains: list[DomainRuntime], call_id: str | None = None
) -> Iterator[tuple[Call, DomainRuntime]]:
    """The turns that still run after an abort or a drain, or only that of one call."""
    for turn, domain in _turns(domains):
        if turn.aborted_at is not None and (call_id is None or _is_named(turn, call_id)):
            yield turn, domain


def was_told_to_end(turn: Call) -> bool:
    """Whether it was told to end. A turn that is committing is aborted, but never cancelled."""
    return turn.cancelled or turn.aborted_at is not None


def _turns(domains: list[DomainRuntime]) -> Iterator[tuple[Call, DomainRuntime]]:
    for domain in domains:
        for mailbox in domain.directory.mailboxes():
            if not mailbox.is_idle():
                yield from ((turn, domain) for turn in mailbox.turns() if turn.started)


def _is_named(turn: Call, call_id: str) -> bool:
    """A call from another domain loses its key when it fails, but keeps its id."""
    return bool(call_id) and call_id in (turn.key, turn.id if was_told_to_end(turn) else "")


def _runs_unawaited(wait: Wait) -> bool:
    """The turn of a tell or a tick can be stuck too."""
    return isinstance(wait, Call) and wait.state is RUNNING and not wait.cancelled


def drain(domains: list[DomainRuntime]) -> None:
    for domain in domains:
        # Both ends of a node's call to itself are here, under one key.
        calls = {call.key or call for call in open_calls([domain]) if call.kind != "hook"}
        held = [reply.held for reply in domain.inbound.replies() if reply.held]
        domain.home.events.emit(OperatorDrained, calls=len(calls | {each.key for each in held}))
        for each in held:
            each.fail(operator_error(each.label, "drain", started=False))
    for turn, _ in _turns(domains):
        if turn.kind != "hook":
            turn.note_abort()
    # Hooks and ticks are not cancelled, so whatever else they wait for must fail instead.
    hooks = [call for call in open_calls(domains) if isinstance(call, Call) and call.kind == "hook"]
    waits = [wait for hook in hooks for wait in hook.waits or () if not isinstance(wait, Call)]
    fail_open_calls(
        domains,
        lambda call: operator_error(call.label, "drain", call.started),
        hooks=False,
        cuts_off=False,
    )
    for wait in waits:
        if wait.key and wait.is_open():
            wait.deliver(operator_error(wait.label, "drain", wait.started))
    for domain in domains:
        domain.mailbox.clear(lambda label: operator_error(label, "drain", started=False))
        domain.watcher.reset()
