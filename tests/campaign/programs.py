"""Random programs, as data. A script is a list of steps; each call in it has its own script."""

import itertools
from dataclasses import dataclass, field

JOINS = ("gather", "task group", "anyio", "wait")


@dataclass
class Spec:
    address: str
    concurrency: int = 1
    mailbox: int = 100
    reentrant: bool = False
    on_restart: list | None = None


@dataclass
class Step:
    kind: str
    id: int
    target: str = ""
    script: list = field(default_factory=list)
    branches: list = field(default_factory=list)
    seconds: float = 0.0
    catch: bool = False
    detail: object = None


@dataclass
class Program:
    actors: list
    requests: list
    """Each is a domain, and the script that a client runs there."""
    features: set


FEATURES = ("parallel", "timeout", "lock", "hook", "stream", "tell", "poll", "pool", "reentrant")


class Generator:
    def __init__(self, rng, domains, pace, features=FEATURES):
        self.rng, self.pace = rng, pace
        self.ids = itertools.count(1)
        # Each program uses a few features, so that those meet each other often.
        self.features = {feature for feature in features if rng.random() < 0.4}
        count = rng.randint(max(2, len(domains)), 6)
        self.actors = [self.spec(f"{domains[i % len(domains)]}/a{i}") for i in range(count)]
        self.budget, self.caller = 0, None
        for spec in self.actors:
            if "hook" in self.features and rng.random() < 0.4:
                self.budget = 2
                spec.on_restart = self.script(1, can_fail=False)

    def spec(self, address):
        rng, features = self.rng, self.features
        return Spec(
            address,
            concurrency=rng.choice((1, 2, 3)) if "pool" in features else 1,
            mailbox=rng.choice((1, 1, 2)) if "tell" in features else 100,
            reentrant="reentrant" in features and rng.random() < 0.5,
        )

    def program(self):
        rng, requests = self.rng, []
        if "poll" in self.features and rng.random() < 0.5:
            requests += self.pollers_in_turn()
        for _ in range(rng.randint(0 if requests else 3, 7)):
            self.budget = rng.randint(3, 7)
            domain = rng.choice(self.actors).address.partition("/")[0]
            requests.append((domain, [self.sleep(), self.call("call", 3)]))
        return Program(self.actors, requests, self.features)

    def pollers_in_turn(self):
        """Two turns that each poll a call to the other, but never at the same time."""
        one, other = (spec.address for spec in self.rng.sample(self.actors, 2))
        period = self.pace * self.rng.uniform(0.5, 3)
        requests = []
        for here, there, offset in ((one, other, 2.0), (other, one, 2.5)):
            poll = self.step("poll", target=there, seconds=period, detail=12, catch=True)
            script = [self.step("sleep", seconds=period * offset), poll]
            requests.append(
                (here.partition("/")[0], [self.step("call", target=here, script=script)])
            )
        return requests

    def step(self, kind, **fields):
        return Step(kind, next(self.ids), **fields)

    def sleep(self):
        return self.step(
            "sleep", seconds=self.pace * self.rng.choice((0, 0, 1, 3)) * self.rng.random()
        )

    def call(self, kind, depth, **fields):
        self.budget -= 1
        # A call to oneself fails at once, and so tells little.
        others = [spec.address for spec in self.actors if spec.address != self.caller]
        target = self.rng.choice(others) if self.rng.random() < 0.9 else self.caller or others[0]
        caller, self.caller = self.caller, target
        script = self.script(depth - 1)
        self.caller = caller
        return self.step(
            kind, target=target, script=script, catch=self.rng.random() < 0.6, **fields
        )

    def script(self, depth, can_fail=True, in_lock=False):
        steps = [self.sleep()]
        while (
            depth > 0 and self.budget > 0 and self.rng.random() < (0.85 if len(steps) == 1 else 0.3)
        ):
            steps.append(self.action(depth, in_lock))
        if can_fail and "hook" in self.features and self.rng.random() < 0.08:
            steps.append(self.step("raise"))
        return steps

    def action(self, depth, in_lock):
        rng = self.rng
        kind = rng.choice(["call", "call", *(f for f in FEATURES[:7] if f in self.features)])
        match kind:
            case "parallel":
                branches = [[self.action(depth, in_lock)] for _ in range(2) if self.budget > 0]
                self.budget -= 1
                return self.step(kind, branches=branches, detail=rng.choice(JOINS))
            case "timeout":
                seconds = self.pace * rng.uniform(0.5, 12)
                return self.call("call", depth, seconds=seconds, detail=rng.random() < 0.5)
            case "lock" if not in_lock or rng.random() < 0.3:
                which = (rng.randrange(2), rng.random() < 0.6)
                return self.step(
                    kind, detail=which, catch=True, script=self.script(depth, False, True)
                )
            case "hook":
                self.budget -= 1
                hooks = [self.script(depth - 1, can_fail=False) for _ in range(2)]
                return self.step(kind, branches=hooks, catch=True)
            case "stream":
                body = self.script(depth - 1, can_fail=False)
                return self.call(kind, depth, branches=[body], detail=rng.choice((1, 3, 30)))
            case "poll":
                return self.call(kind, depth, seconds=self.pace * rng.uniform(0.5, 3), detail=4)
            case "tell":
                return self.call(kind, depth)
        return self.call("call", depth)


def random_program(rng, domains, pace):
    """`pace` is the typical length of a sleep."""
    return Generator(rng, domains, pace).program()
