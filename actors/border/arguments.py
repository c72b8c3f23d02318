"""Puts a call's arguments into its request, in a form that the receiver's release can read.

Plain data has one form. Other values have the exact form, which release 0.1.0 cannot read, and that
release's own. Until a reply has shown which a peer reads, a request carries both.
"""

from typing import Any, Final

from unknot.actors.border import features, values
from unknot.transport.link import MAX_MESSAGE_BYTES
from unknot.transport.workload import Extras, Request
from unknot.values import MARK, is_exact

_MARK: Final = MARK[0]
_MAX_ARGUMENTS: Final = 1024


def write(request: Request, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """True if any is in the exact form. Raises `ValueError`, with the cause."""
    if len(args) == 1 and not kwargs:  # one value needs no sum of sizes
        request.args.append(data := values.encode(args[0]))
        return data[0] == _MARK
    if not args and not kwargs:
        return False
    if len(args) + len(kwargs) > _MAX_ARGUMENTS:
        raise ValueError(f"it has over {_MAX_ARGUMENTS} arguments: pass a list")
    request.args = [_encode(number, value) for number, value in enumerate(args, 1)]
    request.kwargs = {name: _encode(name, value) for name, value in kwargs.items()}
    encoded = [*request.args, *request.kwargs.values()]
    if (size := _size(encoded, request)) > MAX_MESSAGE_BYTES:
        raise ValueError(values.too_large(size))
    return any(map(is_exact, encoded))


def suit_to_peer(
    request: Request, args: tuple[Any, ...], kwargs: dict[str, Any], reads_exact: bool | None
) -> tuple[str, ...]:
    """For a request that holds the exact form. Returns the features that it then needs."""
    if reads_exact:
        return (features.EXACT_VALUES,)
    exact = [data if is_exact(data) else b"" for data in (*request.args, *request.kwargs.values())]
    pairs = zip((*request.args, *request.kwargs.values()), (*args, *kwargs.values()), strict=True)
    try:
        legacy = [values.encode_legacy(value) if is_exact(data) else data for data, value in pairs]
    except ValueError:
        return (features.EXACT_VALUES,)
    if _size(legacy + exact, request) <= MAX_MESSAGE_BYTES:
        request.extras = request.extras or Extras()
        request.extras.exact = exact
    elif reads_exact is None or _size(legacy, request) > MAX_MESSAGE_BYTES:
        return (features.EXACT_VALUES,)
    request.args = legacy[: len(args)]
    request.kwargs = dict(zip(kwargs, legacy[len(args) :], strict=True))
    return ()


def read(request: Request, exact: list[bytes]) -> tuple[list[bytes], dict[str, bytes]]:
    """The arguments of a request that carries both forms, each in the better one."""
    given = [*request.args, *request.kwargs.values()]
    best = [first or second for first, second in zip(exact, given, strict=False)]
    best += given[len(best) :]
    count = len(request.args)
    return best[:count], dict(zip(request.kwargs, best[count:], strict=True))


def _encode(which: int | str, value: object) -> bytes:
    try:
        return values.encode(value)
    except ValueError as error:
        raise ValueError(f"in argument {which!r:.80}, {error}") from None


def _size(encoded: list[bytes], request: Request) -> int:
    return sum(map(len, encoded)) + sum(len(name.encode()) for name in request.kwargs)
