"""A seed's random work and misfortunes, as plain data."""

import math
from dataclasses import dataclass, field

PACE = 0.01
LEASE = 0.15
RELEASES = 3


@dataclass
class Step:
    """What a handler does, in this order. A call names its step by the `mark`."""

    mark: int
    address: str
    early: bool = False
    """It logs an entry and commits that before the rest."""
    forgets: bool = False
    sends: list["Step"] = field(default_factory=list)
    cancels_reminder: bool = False
    reminder: "Step | None" = None
    """Scheduled for the actor itself, under a name that every reminder shares."""
    every: float | None = None
    """It is scheduled to repeat, and its second tick that is kept unschedules it."""
    cron: str | None = None
    """The same beat by the calendar, so its first tick comes up to `every` later."""
    renews: bool = False
    """Each tick before that schedules the same repeating call again."""
    undo_at: str | None = None
    """It takes stock outside, and this actor is to put that back if the turn fails."""
    pause: float = 0.0
    asks: str | None = None
    """An actor that it waits for, which may tie a knot."""
    call_back: "Step | None" = None
    """What that actor is to do here meanwhile."""
    fault: str = "raise"
    """How it fails: "raise", "timeout" or "unstorable"."""
    failures: float = 0
    """How many of its runs fail."""

    def scheduled(self):
        return [*self.sends, self.reminder] if self.reminder else self.sends


@dataclass
class Request:
    at: float
    domain: str
    """Where the client is."""
    address: str
    step: Step | None
    """None reads the log."""
    how: str = "ask"
    """Or "once", "tell" or "delegate"."""
    timeout: float | None = None
    sibling: "Request | None" = None
    """Made by the same turn, so it is in the same chain and is no call-back."""


@dataclass
class Upset:
    at: float
    kind: str
    """A "crash", a "deploy", a "freeze" of the store's connection while a successor starts, or a
    step of the "clock"."""
    domain: str
    seconds: float = 0.0
    clock: float | None = None
    """How far the domain's clock is out from then on."""
    upgrade: int = 0
    """By how many releases the successor is ahead."""


@dataclass
class Plan:
    domains: list[str]
    addresses: list[str]
    steps: list[Step]
    requests: list[Request]
    upsets: list[Upset]
    passivations: list[tuple[float, str]]
    release: int
    idle: float
    max_active: int
    hooks: bool
    reentrant: bool
    admission: bool
    network: dict
    store: dict

    def all_requests(self):
        return self.requests + [each.sibling for each in self.requests if each.sibling]

    def has(self, *kinds):
        return any(each.kind in kinds for each in self.upsets)

    def is_steady(self):
        """No process ends, and no message is lost."""
        return not (self.has("crash", "deploy", "freeze") or self.network["loss"])

    def is_calm(self):
        return self.is_steady() and not self.store["failure"]


def random_plan(rng):
    def chance(share):
        return rng.random() < share

    # Each feature is drawn apart from the others, so every mix of them comes up.
    knotty, reentrant, admission, crowded = chance(0.2), chance(0.3), chance(0.12), chance(0.2)
    domains = ["shop", "bank"][: rng.choice((1, 2))]
    actors = 3 if crowded else 2 if knotty or reentrant else rng.choice((1, 2, 2, 3))
    addresses = [
        f"{domains[0] if crowded else rng.choice(domains)}/account/{n}" for n in range(actors)
    ]
    if chance(0.25):
        addresses[0] = f"{domains[0]}/spawned"
    span = PACE * (1 if knotty else rng.choice((2, 8) if admission or crowded else (1, 5, 20)))
    steps = []

    def new_step(address, **fields):
        steps.append(Step(len(steps), address, **fields))
        return steps[-1]

    def work(address, failures):
        return new_step(
            address,
            early=chance(0.15),
            forgets=chance(0.06),
            undo_at=rng.choice(addresses) if chance(0.25) else None,
            pause=PACE * rng.choice((1, 3) if knotty else (0, 0, 1, 3)),
            fault=rng.choice(("raise", "raise", "timeout", "unstorable")),
            failures=rng.choice(failures) if chance(0.12) else 0,
        )

    def step(address):
        made = work(address, (1, math.inf))
        for _ in range(rng.choice((0, 0, 0, 1, 2))):
            made.sends.append(work(rng.choice(addresses), (1, 2, math.inf)))
        if chance(0.04):
            made.sends.append(tick := work(address, (1,)))
            tick.every, tick.forgets = rng.choice((5 * PACE, 600)), False
            tick.cron = "*/10 * * * *" if tick.every == 600 and tick.mark % 2 else None
            tick.failures, tick.renews = rng.choice((0, 1, 7)), chance(0.5)
        made.cancels_reminder = chance(0.15)
        made.reminder = work(address, (1, math.inf)) if chance(0.15) else None
        others = [each for each in addresses if each != address]
        if others and chance(0.9 if knotty else 0.6 if reentrant else 0.2):
            made.asks = rng.choice(others)
            if reentrant and chance(0.5):
                made.call_back = new_step(address, failures=math.inf if chance(0.2) else 0)
        return made

    def request(at, writes=0.85, address=None, domain=None, how=None):
        address, domain = address or rng.choice(addresses), domain or rng.choice(domains)
        made = Request(at, domain, address, step(address) if how or chance(writes) else None)
        if made.step:
            made.how = how or rng.choice(
                ("ask", "once", "tell" if crowded else "ask", "once", "tell")
            )
        if made.how != "tell" and chance(0.1):
            made.timeout = PACE * rng.uniform(0.1, 3)
        return made

    if admission:  # a burst, so that the third is refused and runs as evictable
        times = [0, 0, 0, rng.uniform(0, 8 * PACE), rng.uniform(0, 8 * PACE)]
        requests = [request(at, address=addresses[0], how="delegate") for at in times]
    else:
        requests = [request(rng.uniform(0, span)) for _ in range(rng.randint(2, 4) + crowded)]
    if (first := requests[0]).step and chance(0.6 if reentrant else 0.05):
        at = first.at + first.step.pause + rng.uniform(0, PACE)  # while the first may be waiting
        first.sibling = request(at, 1, first.address if chance(0.7) else None, first.domain)
        rng.choice((first, first.sibling)).step.failures = rng.choice((0, 1))

    upsets, at = [], 0.0
    for _ in range(rng.choice((0, 0, 0, 1, 1, 1, 2))):
        at += rng.uniform(0, span + 3 * PACE)
        kind = rng.choice(("crash", "crash", "freeze", "deploy", "deploy", "clock"))
        clock = rng.choice((-600, -60, 60, 600)) if kind == "clock" or chance(0.15) else None
        seconds, upgrade = PACE * rng.choice((0, 2, 8)), rng.choice((0, 1, 2))
        upsets.append(Upset(at, kind, rng.choice(domains), seconds, clock, upgrade))
        at += LEASE if kind in ("crash", "freeze") else 0
        later = 2 if kind == "freeze" else 1
        requests += [request(at + rng.uniform(0, 15 * PACE), 0.6) for _ in range(later)]
    slowest, disk = (
        PACE * rng.choice((0, 0.2, 1)),
        PACE * (1 if admission else rng.choice((0, 0.5))),
    )
    lossy, failing = chance(0.2), chance(0.35)
    until = at + span + 5 * PACE
    return Plan(
        domains,
        addresses,
        steps,
        sorted(requests, key=lambda each: each.at),
        upsets,
        [(rng.uniform(0, until), rng.choice(addresses)) for _ in range(rng.choice((0, 1, 2)))],
        release=rng.choice((0, 0, 1)),
        idle=rng.choice((PACE / 10, PACE, 600)),
        max_active=rng.choice((1, 2)) if crowded else 100,
        hooks=chance(0.8 if crowded else 0.3),
        reentrant=reentrant,
        admission=admission,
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
        },
    )
