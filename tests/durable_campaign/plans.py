"""A seed's random work and misfortunes, as plain data."""

from dataclasses import dataclass, field

PACE = 0.01
LEASE = 0.15


@dataclass
class Step:
    """What one turn does. Each number that it names is a mark, to be put in some actor's log."""

    mark: int
    early: int | None = None
    """Logged and committed before the rest."""
    sends: list[tuple[str, int]] = field(default_factory=list)
    reminder: int | None = None
    """Scheduled for the actor itself, under a name that every reminder shares."""
    cancels_reminder: bool = False
    pause: float = 0.0
    asks: str | None = None
    """An actor that it waits for, which may tie a knot."""
    fails: bool = False


@dataclass
class Request:
    at: float
    domain: str
    """Where the client is."""
    address: str
    step: Step | None
    """None reads the log."""
    once: bool = False
    timeout: float | None = None


@dataclass
class Upset:
    at: float
    kind: str
    """A "crash", a "deploy", or a "freeze" of the store's connection while a successor starts."""
    domain: str
    seconds: float


@dataclass
class Plan:
    domains: list[str]
    addresses: list[str]
    requests: list[Request]
    upsets: list[Upset]
    passivations: list[tuple[float, str]]
    idle: float
    hooks: bool
    network: dict
    store: dict

    def is_calm(self):
        return not (self.upsets or self.network["loss"] or self.store["failure"])


def random_plan(rng):
    domains = ["shop", "bank"][: rng.choice((1, 2))]
    knotty = rng.random() < 0.25
    actors = 2 if knotty else rng.choice((1, 2, 2, 3))
    addresses = [f"{rng.choice(domains)}/account/{n}" for n in range(actors)]
    if rng.random() < 0.25:
        addresses[0] = f"{domains[0]}/spawned"
    marks = iter(range(1000))
    span = PACE if knotty else PACE * rng.choice((1, 5, 20))

    def sometimes(share, make):
        return make() if rng.random() < share else None

    def step(address):
        others = [each for each in addresses if each != address]
        return Step(
            next(marks),
            early=sometimes(0.1, lambda: next(marks)),
            sends=[(rng.choice(addresses), next(marks)) for _ in range(rng.choice((0, 0, 1, 2)))],
            reminder=sometimes(0.15, lambda: next(marks)),
            cancels_reminder=rng.random() < 0.15,
            pause=PACE * rng.choice((1, 3) if knotty else (0, 0, 1, 3)),
            asks=sometimes(bool(others) * (0.9 if knotty else 0.2), lambda: rng.choice(others)),
            fails=rng.random() < 0.12,
        )

    def request(at, share_of_writes):
        address = rng.choice(addresses)
        work = sometimes(share_of_writes, lambda: step(address))
        timeout = sometimes(0.1, lambda: PACE * rng.uniform(0.1, 3))
        once = work is not None and work.early is None and rng.random() < 0.4
        return Request(at, rng.choice(domains), address, work, once, timeout)

    requests = [request(rng.uniform(0, span), 0.85) for _ in range(rng.randint(2, 4))]
    upsets, at = [], 0.0
    for _ in range(rng.choice((0, 0, 1, 1, 1, 2))):
        at += rng.uniform(0, span + 3 * PACE)
        kind = rng.choice(("crash", "crash", "freeze", "deploy"))
        upsets.append(Upset(at, kind, rng.choice(domains), PACE * rng.choice((0, 2, 8))))
        at += 0 if kind == "deploy" else LEASE
        later = 2 if kind == "freeze" else 1
        requests += [request(at + rng.uniform(0, 15 * PACE), 0.6) for _ in range(later)]
    slowest, disk = PACE * rng.choice((0, 0.2, 1)), PACE * rng.choice((0, 0.5))
    lossy, failing = rng.random() < 0.2, rng.random() < 0.4
    until = at + span + 5 * PACE
    return Plan(
        domains,
        addresses,
        sorted(requests, key=lambda each: each.at),
        upsets,
        [(rng.uniform(0, until), rng.choice(addresses)) for _ in range(rng.choice((0, 1, 2)))],
        idle=rng.choice((PACE / 10, PACE, 600)),
        hooks=rng.random() < 0.4,
        network={
            "delay": (0, slowest),
            "loss": 0.2 * lossy,
            "duplicate": 0.2 * lossy,
            "until": until,
        },
        store={
            "delay": (0, disk),
            "failure": 0.2 * failing,
            "lost_ack": 0.2 * failing,
            "until": until,
        },
    )
