"""The rule by which an actor knows a call that it has already run. It has no I/O.

A durable actor keeps its receipts in the store, and an executor keeps those of its tasks in memory.
"""

import hashlib
from functools import partial
from typing import Any, Final, Literal

import msgspec

from unknot.actors.border.refs import DomainRefs
from unknot.actors.border.values import annotation_of
from unknot.actors.kernel.call import Call, Callee
from unknot.actors.kernel.handlers import Handler
from unknot.core.errors import AlreadyRan, InvalidCall, UnknotError
from unknot.core.keys import KEPT_SECONDS, CallKey, check_key_text
from unknot.storage.rows import Receipt
from unknot.values import Unfit, encode, outline, to_json

_DIGEST_BYTES: Final = 16
_REFS: Final = DomainRefs()


def attach_key(call: Call, key: CallKey) -> None:
    """Give a call its key, whichever domain it came from. Raises `InvalidCall` if that is unfit."""
    is_durable = call.mailbox.transactions is not None
    if key.kind == "step" and not (is_durable and call.kind in ("ask", "tell")):
        return
    handler = call.mailbox.handlers.calls.get(call.method)
    if key.kind == "run" and (handler is None or handler.keep is None):
        raise InvalidCall(
            f"{call.label} was not started: mark it with @resumable, in a DurableActor, "
            "or call it without `start`"
        )
    if call.kind != "ask" and key.kind != "step":
        raise InvalidCall(f"{call.label} was not run: only a call that replies once takes a key")
    if key.kind == "once" and not is_durable:
        raise InvalidCall(
            f"{call.label} was not run: `once` needs a handler of a DurableActor, which can "
            "store the reply. Make the actor durable, or call it without `once`"
        )
    try:
        check_key_text("its key", key.text)
    except ValueError as error:
        raise InvalidCall(f"{call.label} was not run: {error}") from None
    call.call_key = key
    if key.kind == "call":
        call.body = partial(_run_for_effect, call.mailbox, call.method)


async def _run_for_effect(mailbox: Callee, method: str, /, *args: Any, **kwargs: Any) -> None:
    """Nobody reads a scheduled call's result, so one that cannot be sent must not fail it."""
    try:
        await getattr(mailbox.actor, method)(*args, **kwargs)
    except UnknotError as error:
        if error.arose != "operator":
            error.arose = "handler"
        raise


def fingerprint_of(address: str, handler: Handler, args: Any, kwargs: dict[str, Any]) -> bytes:
    """Two digests of a call as its caller makes it: one of all of it, and one of its lean outline.

    A call is a repeat if either is the same. The callee's classes have no part in them, and most
    changes to the caller's leave one of the two as it was.
    """
    handler.check_arguments(address, args, kwargs)
    whole: dict[str, Any] = {}
    lean: dict[str, Any] = {}
    for name, value in handler.signature.bind(*args, **kwargs).arguments.items():
        is_default = _is_default(handler, name, value)
        try:
            encode(value, _REFS)
        except Unfit as error:
            if is_default:
                continue
            raise InvalidCall(
                f"{address}.{handler.name} cannot be made once: "
                f"argument {name!r} cannot be stored: {error}"
            ) from None
        whole[name] = outline(value, Any, _REFS, lean=False)
        if not is_default:
            lean[name] = outline(value, _hint(handler, name), _REFS, lean=True)
    texts = (msgspec.msgpack.encode([handler.name, each], order="sorted") for each in (whole, lean))
    return b"".join(hashlib.sha256(text).digest()[:_DIGEST_BYTES] for text in texts)


def key_of(call: Call) -> CallKey:
    assert call.call_key is not None
    return call.call_key


def name_of(call: Call) -> str:
    return key_of(call).name(call.caller_domain, call.method)


def receipt_for(
    call: Call, now: float, status: Literal["partial", "done", "forgotten"], reply: bytes = b""
) -> Receipt:
    key = key_of(call)
    mark = repr(key.tick) if key.kind == "call" else mark_of(key)
    return Receipt(call.address, name_of(call), mark, reply, now + KEPT_SECONDS[key.kind], status)


def is_repeat(call: Call, handler: Handler, earlier: Receipt, now: float) -> bool:
    """`earlier` has the call's name. Raises `InvalidCall` if it can neither run nor be answered."""
    key = key_of(call)
    if key.kind == "task" and earlier.expires <= now:
        return False
    if key.kind == "call" and key.tick != (last_tick := float(earlier.fingerprint)):
        return key.tick < last_tick
    used = f"{call.label} was not run: the key {key.text!r} has been used"
    if earlier.status == "forgotten":
        raise AlreadyRan(f"{used}, and the actor has forgotten its reply, or could not store it")
    if key.kind == "once":
        _check_same(call, handler, earlier, used)
    if earlier.status == "partial":
        raise AlreadyRan(
            f"{call.label} ran in part: it committed some of its work, and then failed or was cut "
            "off. It is not run again: look at the actor's state, and finish it with another call"
        )
    return True


def _check_same(call: Call, handler: Handler, earlier: Receipt, used: str) -> None:
    if " " not in earlier.fingerprint:
        if earlier.fingerprint != _as_version_1(call, handler):
            raise AlreadyRan(f"{used}, with other arguments or before their classes changed")
    elif not may_be_same(mark_of(key_of(call)) or "none", earlier.fingerprint):
        raise InvalidCall(
            f"{used} for another method or other arguments. "
            "Give each distinct call a key of its own"
        )


def mark_of(key: CallKey) -> str:
    """Its fingerprint as a receipt holds it."""
    return key.fingerprint[: 2 * _DIGEST_BYTES].hex(" ", _DIGEST_BYTES)


def may_be_same(mark: str, other: str) -> bool:
    """Whether two calls' fingerprints agree. A call that has none agrees with any."""
    return not (mark and other) or any(map(str.__eq__, mark.split(), other.split()))


def text_of_key(key: CallKey) -> str:
    """A text that is the same at each attempt of a call, and differs for each tick."""
    return f"{key.text}@{key.tick!r}" if key.kind == "call" else key.text


def _as_version_1(call: Call, handler: Handler) -> str:
    """The fingerprint in a receipt from store version 1, which is of the arguments as they came."""
    given = handler.signature.bind(*call.args, **call.kwargs).arguments
    try:
        described = {
            name: to_json(encode(value, _REFS, verbatim=True), classes=True)
            for name, value in given.items()
            if not _is_default(handler, name, value)
        }
    except Unfit:
        return ""
    return hashlib.sha256(msgspec.json.encode([call.method, described], order="sorted")).hexdigest()


def _is_default(handler: Handler, name: str, value: object) -> bool:
    default = handler.signature.parameters[name].default
    return type(value) is type(default) and value == default


def _hint(handler: Handler, name: str) -> Any:
    try:
        return annotation_of(handler, name)
    except Exception:  # only the callee must be able to resolve it
        return Any
