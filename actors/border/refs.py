"""The hooks through which `values` writes and reads refs."""

from functools import lru_cache
from typing import Any

from unknot.actors.kernel.handlers import is_protocol
from unknot.actors.kernel.instance import Instance
from unknot.actors.kernel.wait import Sender
from unknot.actors.refs import GroupRef, Ref, UntypedRef, as_ref, ref_class, stream_names
from unknot.core.address import check_address


class DomainRefs:
    """A domain's `Refs`. A ref that is read calls through `router`, and writing needs none."""

    def __init__(self, router: Sender | None = None) -> None:
        self._router = router

    def describe(self, value: object, /) -> tuple[str, list[str]] | None:
        ref = as_ref(value)
        if isinstance(ref, GroupRef):
            raise ValueError(f"{ref.address} is no address: pass its refs, and group them there")
        return None if ref is None else (ref.address, stream_names(ref))

    @staticmethod
    @lru_cache(maxsize=4096)
    def is_actor_type(cls: type, /) -> bool:
        return is_protocol(cls) or issubclass(cls, Instance | Ref)

    def make(self, address: str, streams: list[str], cls: type | None, /) -> Any:
        assert self._router is not None
        check_address(address)
        if cls is None or cls in (Ref, UntypedRef):
            return UntypedRef(address, self._router, streams)
        return (cls if issubclass(cls, Ref) else ref_class(cls))(address, self._router)
