"""Checks on what users pass in. Each raises `TypeError` or `ValueError`, and names the setting."""

import inspect
import math
from collections.abc import Callable
from typing import Any


def require_positive(name: str, value: float, *, or_zero: bool = False) -> None:
    """Raise unless `value` is a finite number above 0, or 0 itself if `or_zero`."""
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not math.isfinite(value) or value < 0 or (value == 0 and not or_zero):
        least = "0 or more" if or_zero else "above 0"
        raise ValueError(f"{name} must be a finite number, {least}, not {value!r}")


def require_count(name: str, value: int, *, least: int = 1) -> None:
    """Raise unless `value` is a whole number from `least` up, which fits 64 bits."""
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if not least <= value < 2**63:
        raise ValueError(f"{name} must be at least {least} and below 2**63, not {value!r}")


def require_type(name: str, value: object, expected: type) -> None:
    """Raise unless `value` is an instance of `expected`."""
    if not isinstance(value, expected):
        raise TypeError(f"{name} must be a {expected.__name__}, not {value!r}")


def is_async(function: Callable[..., Any]) -> bool:
    """Whether `function` is an `async def`, which may yield."""
    return inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)


def require_plain(name: str, function: object) -> None:
    """Raise unless `function` can be called and is no coroutine function."""
    if not callable(function) or inspect.iscoroutinefunction(function):
        raise TypeError(f"{name} takes a plain function, which answers at once, not {function!r}")


def require_async(user: str, function: object) -> None:
    """Refuse what is plainly a `def`. A lambda or callable object may well return a coroutine."""
    if inspect.iscoroutine(function):
        function.close()
        raise TypeError(f"{user} takes the function and not a call of it: leave out the ()")
    if not callable(function):
        raise TypeError(f"{user} takes an `async def` function, not {function!r}")
    inner = inspect.unwrap(function, stop=is_async)
    if inspect.isasyncgenfunction(inner):
        raise TypeError(f"{user} needs a coroutine function, and {inner.__name__} yields")
    plain = inspect.isfunction(inner) or inspect.ismethod(inner)
    if plain and not inspect.iscoroutinefunction(inner) and inner.__name__ != "<lambda>":
        raise TypeError(f"{user} needs a coroutine function: make {inner.__name__} `async def`")
