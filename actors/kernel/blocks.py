"""`async with` blocks that users hold as objects."""

from contextlib import AbstractAsyncContextManager
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class SingleUse(Generic[T]):
    """On a second use, an `asynccontextmanager` alone complains of a missing attribute."""

    def __init__(self, name: str, block: AbstractAsyncContextManager[T]) -> None:
        self._name = name
        self._block = block
        self._used = False

    async def __aenter__(self) -> T:
        if self._used:
            raise RuntimeError(f"this {self._name} has been used: call it anew for each block")
        self._used = True
        return await self._block.__aenter__()

    async def __aexit__(self, *error: Any) -> bool | None:
        return await self._block.__aexit__(*error)
