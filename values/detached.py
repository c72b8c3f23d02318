"""A collection whose items are stored apart from the state that holds it."""

from typing import Any, Final, Generic, Self, TypeVar

T = TypeVar("T")

MISPLACED: Final = (
    "a Log can only be a top-level field of a durable actor's state: "
    "send `await log.read()` instead"
)


class Detached(Generic[T]):
    """The base of such a collection. Only its handle is encoded, as a field of the root record.

    A subclass that is read as well as written, such as `Log`, defines all three methods.
    """

    __slots__ = ()

    def handle(self) -> list[Any]:
        """Plain data that says where the items are."""
        raise NotImplementedError

    @classmethod
    def from_handle(cls, handle: list[Any]) -> Self:
        """The collection that a handle stands for."""
        raise NotImplementedError

    @classmethod
    def from_items(cls, items: list[Any]) -> Self:
        """A collection of these items, for a field that was stored as a list."""
        raise NotImplementedError

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> Any:
        from pydantic_core import core_schema

        return core_schema.is_instance_schema(cls)
