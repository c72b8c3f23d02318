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


def _runs_unawaited(wait: Wait) -> bool:
    """The turn of a tell or a tick can be stuck too."""
    return isinstance(wait, Call) and wait.state is RUNNING and not wait.cancelled


def drain(domains: list[DomainRuntime]) -> None:
    for domain in domains:
        # Both ends of a node's call to itself are here, under one key.
        calls = {call.key or call for call in open_calls([domain]) if call.kind != "hook"}
        domain.home.events.emit(OperatorDrained, calls=len(calls))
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
