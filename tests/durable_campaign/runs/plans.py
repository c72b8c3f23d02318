"""A seed's runs, turns, readers and misfortunes, as plain data."""

import itertools
from dataclasses import dataclass, field

from tests.durable_campaign.plans import LEASE, PACE, Upset

LONG = 15 * PACE


@dataclass(eq=False)
class Op:
    """One thing that a run does."""

    mark: int
    kind: str
    """One of "work", "note", "child", "sleep", "receive", "emit", "fork" and "nest"."""
    seconds: float | None = None
    times: int = 1
    """How often it is done in a row, under one name."""
    emits: int = 0
    raises: bool = False
    address: str = ""
    """Whose log a note goes into."""
    child: "Job | None" = None
    branches: list[list["Op"]] = field(default_factory=list)
    signal_at: float | None = None
    releases: tuple[int, ...] = (0, 1, 2)
    """Those whose code has it."""
    differs: bool = False
    """Release 1 replays it with another argument."""


@dataclass(eq=False)
class Job:
    """A run. It logs its `mark` if it is kept, and its compensation logs `-mark` in the vault."""

    mark: int
    address: str
    ops: list[Op]
    how: str
    """Or "call" or "schedule", if it is not "start"."""
    at: float = 0.0
    domain: str = ""
    """Where its client is. A child has none."""
    fails: bool = False
    undoes: bool = False
    reorders: bool = False
    """Release 1 does its ops backwards."""
    catches: bool = False
    cancel_at: float | None = None
    may_be_dropped: bool = False
    """A run above it is cancelled."""
    follow_at: float | None = None

    def all_ops(self, ops=None):
        for op in self.ops if ops is None else ops:
            yield op
            for branch in op.branches:
                yield from self.all_ops(branch)


@dataclass
class Visit:
    """A client's "note", which is a plain turn, its "peek" at a log, or its "watch" of one."""

    mark: int
    kind: str
    at: float
    domain: str
    address: str
    fails: bool = False
    drops: int = 0


@dataclass
class Plan:
    domains: list[str]
    addresses: list[str]
    vault: str
    """An actor that has no runs, and so is in no knot."""
    jobs: list[Job]
    visits: list[Visit]
    upsets: list[Upset]
    passivations: list[tuple[float, str]]
    idle: float
    ends_by: str
    """Whether a run's record is deleted in the end, by "forget" or by "age"."""
    network: dict
    store: dict
    release: int = 0

    def has(self, *kinds):
        return any(each.kind in kinds for each in self.upsets)

    def has_prompt_store(self):
        return not (self.store["failure"] or self.has("freeze"))

    def may_pause(self):
        return any(op.differs for job in self.jobs for op in job.all_ops())


def random_plan(rng):
    def chance(share):
        return rng.random() < share

    knotty, changing, differing = chance(0.25), chance(0.3), chance(0.15)
    domains = ["shop", "bank"][: rng.choice((1, 1, 2))]
    addresses = [
        f"{rng.choice(domains)}/account/{n}" for n in range(2 if knotty else rng.choice((1, 2)))
    ]
    vault, span = f"{rng.choice(domains)}/account/vault", PACE * rng.choice((2, 6))
    marks, jobs = itertools.count(1), []

    def op(job, depth):
        others = [each for each in addresses if each != job.address]
        kinds = ["work"] * 3 + ["note", "note", "sleep", "receive", "emit"]
        kinds += ["fork", "fork", "nest"] * (depth < 1) + ["child"] * bool(others and job.domain)
        kinds += ["note"] * 6 * knotty + ["work"] * 8 * (changing or differing)
        made = Op(next(marks), rng.choice(kinds))
        match made.kind:
            case "work":
                made.seconds, made.times = PACE * rng.choice((0, 1, 3, 3)), rng.choice((1, 1, 2))
                made.emits, made.raises = rng.choice((0, 2)), chance(0.15)
                made.differs = differing and chance(0.6)
            case "note":
                made.address = rng.choice(others) if others and (knotty or chance(0.3)) else vault
            case "child":
                made.child = new_job(rng.choice(others), rng.choice(("start", "call")), parent=job)
            case "sleep":
                made.seconds = rng.choice((PACE, 4 * PACE, LONG))
            case "receive":
                made.seconds = rng.choice((PACE, LONG))
                if job.domain and job.how == "start" and chance(0.8):
                    made.signal_at = job.at + rng.uniform(0, rng.choice((span, LONG)))
                    made.seconds = rng.choice((None, made.seconds))
            case "fork" | "nest":
                made.branches = [
                    [op(job, depth + 1) for _ in range(rng.choice((1, 2)))]
                    for _ in range(1 + (made.kind == "fork"))
                ]
        if changing and not depth and chance(0.25):
            made.releases = rng.choice(((0,), (1, 2)))
        return made

    def new_job(address, how, parent=None):
        job = Job(next(marks), address, [], how, fails=chance(0.12), undoes=chance(0.4))
        job.reorders, job.catches = changing and chance(0.8), chance(0.4)
        if parent is not None:
            job.may_be_dropped = parent.cancel_at is not None
        else:
            job.at, job.domain = rng.uniform(0, PACE if knotty else span), rng.choice(domains)
            if how == "start":
                job.cancel_at = job.at + rng.uniform(0, 2 * span) if chance(0.3) else None
                job.follow_at = job.at + rng.choice((0, span)) if chance(0.5) else None
        jobs.append(job)
        count = rng.randint(1, 2) if parent else 3 if changing or differing else rng.randint(1, 3)
        job.ops = [op(job, bool(parent)) for _ in range(count)]
        return job

    for address in addresses if knotty else rng.choices(addresses, k=rng.choice((1, 1, 1, 2))):
        new_job(address, rng.choice(("start", "start", "start", "start", "call", "schedule")))

    upsets, at = [], min(job.at for job in jobs if job.domain)
    for _ in range(rng.choice((1, 1, 2) if changing or differing else (0, 1, 1, 1, 2))):
        at += rng.uniform(0, PACE * rng.choice((4, 8, 12)))
        kind, seconds = rng.choice(("crash", "crash", "freeze", "deploy", "deploy")), PACE
        domain = rng.choice((*domains, jobs[0].address.partition("/")[0]))
        upsets.append(Upset(at, kind, domain, rng.choice((0, seconds)), upgrade=1))
        at += LEASE if kind != "deploy" else 0
    until = at + span + 5 * PACE
    if differing:  # the last release fits every record
        upsets += [Upset(until + LONG, "deploy", name, upgrade=2) for name in domains]

    def visit(kind, address):
        at, domain = rng.uniform(0, rng.choice((span, until))), rng.choice(domains)
        return Visit(next(marks), kind, at, domain, address, fails=chance(0.3))

    busy, is_watched = rng.choice(addresses), chance(0.3)
    visits = [visit(rng.choice(("note", "peek")), busy) for _ in range(rng.choice((0, 1, 3)))]
    for each in visits:
        each.drops = 0 if is_watched else rng.choice((0, 1))
    visits += [visit("watch", busy)] * is_watched
    lossy, failing = 0.2 * chance(0.15), 0.2 * chance(0.3)
    delay = (0, PACE * rng.choice((0, 0.2, 1)))
    return Plan(
        domains,
        addresses,
        vault,
        jobs,
        visits,
        upsets,
        [(rng.uniform(0, until), rng.choice(addresses)) for _ in range(rng.choice((0, 0, 1)))],
        idle=rng.choice((PACE, 600, 600)),
        ends_by=rng.choice(("forget", "age", *[""] * 8)),
        network={"delay": delay, "loss": lossy, "duplicate": lossy, "until": until},
        store={"delay": (0, PACE * rng.choice((0, 0.5))), "failure": failing, "lost_ack": failing},
    )
