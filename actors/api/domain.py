"""A trust domain, as users see it."""

from collections.abc import AsyncIterator, Callable, Iterable
from typing import Any, TypeVar, cast

from unknot.actors.assembly.runtime import DomainRuntime
from unknot.actors.border.access import domain_names
from unknot.actors.domain.restarts import Restart as Restart
from unknot.actors.domain.spawner import SpawnOptions
from unknot.actors.kernel.instance import Instance, mailbox_of
from unknot.actors.kernel.mailbox import Mailbox
from unknot.actors.kernel.wait import Site
from unknot.actors.refs import Ref, make_ref, ref_class
from unknot.core.address import check_actor_name, check_key, check_kind
from unknot.core.checks import require_count, require_positive, require_type
from unknot.policies.admission.settings import Admission

A = TypeVar("A", bound=Instance)
T = TypeVar("T")


class Client:
    """A name to call under, which hosts nothing. Get one from `Federation.client`."""

    def __init__(self, runtime: DomainRuntime) -> None:
        self.__unknot__ = runtime

    @property
    def name(self) -> str:
        """What callees know it by, and the first part of a domain's addresses."""
        return self.__unknot__.name

    def __repr__(self) -> str:
        return f"<{'Domain' if isinstance(self, Domain) else 'Client'} {self.name}>"

    def ref(self, cls: Callable[..., T], address: str) -> T:
        """A ref to the actor at `address`. Outside a turn, it calls as this domain.

        Args:
            cls: The actor's class, or a `Protocol` with the handlers that will be called.
            address: `"domain/name"` or `"domain/kind/key"`, in any domain.

        Raises:
            TypeError, ValueError: `cls` is not a class, or `address` is malformed.
        """
        return cast(T, make_ref(cls, address, self.__unknot__.router))


class Domain(Client):
    """Actors that trust each other. Get one from `Federation.domain`.

    Inside a domain, arguments pass by reference, unless it is spread. A call from another domain is
    encoded, held to `allow`, and checked against the handler's annotations.
    """

    async def spawn(
        self,
        factory: Callable[[], A],
        name: str,
        *,
        concurrency: int = 1,
        mailbox: int = 1024,
        reentrant: bool = False,
        restart: Restart | None = None,
        admission: Admission | None = None,
        parent: Instance | None = None,
        allow: Iterable[str] | None = None,
    ) -> A:
        """Start an actor at `"domain/name"`, wait for its `on_start`, and return a ref to it.

            notebook = await domain.spawn(lambda: Notebook("ideas"), "notebook")

        Args:
            factory: An `Actor` class, or a function that makes a new instance.
            name: 1 to 200 printable characters, with no `/` or space.
            concurrency: How many turns may run at once on the one instance.
            mailbox: How many calls may queue. Further senders wait for room.
            reentrant: If True, a call enters at once when it follows from a turn's own open call.
            restart: Replace the instance when a handler raises. By default it carries on.
            admission: Make it an executor, which can be given tasks with `delegate`.
            parent: An actor of this domain, usually `self`. The new actor stops after the
                parent's `on_stop`, also when the parent restarts.
            allow: The other domains that may call this actor, of those that the domain allows.
                None lets all of them. Its own domain always may.

        Raises:
            ValueError: The name is taken or malformed, or an option is out of range. In a spread
                domain, also if this is not in `setup`, or there is a `parent`.
            TypeError: The factory makes no `Actor`, or an option is of the wrong type.
            ActorStopped: The federation is shutting down, or the parent has stopped.
            Exception: Whatever the factory or `on_start` raises. The name is then free again.
        """
        runtime = self.__unknot__
        check_factory("spawn", factory)
        check_actor_name(name)
        allowed = domain_names("allow", allow)
        options = SpawnOptions(
            runtime.site,
            runtime.storage.adopt,
            concurrency,
            mailbox,
            reentrant,
            restart,
            admission,
            allowed,
        )
        address = f"{runtime.name}/{name}"
        if runtime.placement.is_spread:
            cls = await runtime.residents.declare(address, factory, options, parent)
        else:
            above = self._mailbox_of(parent)
            cls = type((await runtime.spawner.spawn(address, factory, options, above)).actor)
        return cast(A, ref_class(cls)(address, runtime.router))

    async def host(
        self,
        factory: Callable[[], Instance],
        kind: str,
        *,
        idle: float = 600.0,
        max_active: int = 100_000,
        **spawn_options: Any,
    ) -> None:
        """Make an actor exist at every address `"domain/kind/key"`.

            await shop.host(Conversation, "chat", idle=600)
            await shop.ref(Conversation, "shop/chat/ann").say("hello")

        The first call to a key activates its actor. An idle one is passivated: `on_stop` runs, and
        its memory is freed. `stop(ref)` passivates one now. No call fails or is reordered because
        of that. A key is 1 to 200 printable characters, and may hold spaces and slashes.

        Args:
            factory: An `Actor` class, or a function that makes a new instance.
            kind: 1 to 32 printable characters, with no `/` or space.
            idle: The seconds with no turn, queued call or background task after which an actor is
                passivated. Ticks of `every` do not count.
            max_active: The most that are active at once. The longest idle makes room for a new
                key. If all are busy, the call raises `CallDenied`.
            spawn_options: Any option of `spawn` but `parent`, for each of the actors.

        Raises:
            ValueError: The kind is hosted already or malformed, or an option is out of range.
            TypeError: An option is unknown, or of the wrong type.
            ActorStopped: The federation is shutting down.
        """
        runtime = self.__unknot__
        check_factory("host", factory)
        check_kind(kind)
        require_positive("idle", idle)
        require_count("max_active", max_active)
        allowed = domain_names("allow", spawn_options.pop("allow", None))
        options = SpawnOptions(runtime.site, runtime.storage.adopt, **spawn_options, allow=allowed)
        if runtime.placement.is_spread and not runtime.placement.is_in_setup:
            raise ValueError(
                f"{runtime.name}/{kind} cannot be hosted here: domain {runtime.name} is spread, so "
                "calls for its keys may have come already. Host it in `setup`"
            )
        if isinstance(cls := getattr(factory, "func", factory), type):  # also through a `partial`
            runtime.storage.check(cls, options.concurrency)
        runtime.hosting.host(kind, factory, options, idle, max_active)

    def keys(self, kind: str, prefix: str = "") -> AsyncIterator[str]:
        """The keys of a durable kind that have something stored, in order, read a page at a time.

            async for key in shop.keys("chat", prefix="acme/"):
                await shop.ref(Conversation, f"shop/chat/{key}").erase()

        Args:
            kind: As given to `host`.
            prefix: Only the keys that begin with this text.

        Raises:
            TypeError, ValueError: An argument is malformed, or the federation has no store.
            StoreError: The store does not work.
        """
        check_kind(kind)
        require_type("prefix", prefix, str)
        if prefix:
            check_key(prefix)
        return self.__unknot__.storage.keys(kind, prefix)

    def _mailbox_of(self, parent: object) -> Mailbox | None:
        if parent is None:
            return None
        runtime = self.__unknot__
        if isinstance(parent, Ref):
            found = runtime.directory.find(parent.address)
        elif isinstance(parent, Instance):
            found = mailbox_of(parent)
        else:
            raise TypeError(f"parent must be an actor, as in parent=self, not {parent!r}")
        if found is None or found.home is not runtime.home:
            raise ValueError(f"a parent must be an actor that runs in domain {runtime.name}")
        return found


def domain_at(site: Site) -> Domain:
    domain: Domain = site.domain
    return domain


def check_factory(user: str, factory: object) -> None:
    if not callable(factory):
        raise TypeError(
            f"{user} takes a class, or a function that makes the actor, not {factory!r}: "
            "pass `MyActor` or `lambda: MyActor(...)`"
        )
