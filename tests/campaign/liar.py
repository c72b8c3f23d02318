"""A domain that no call ever waits on, and that says whatever might do harm.

It is stronger than a real stranger: it is given every key, which one could not guess.
"""

import asyncio
import itertools
from contextlib import suppress

from unknot import UnknotError
from unknot.core.recovery import (
    Abort,
    Claim,
    Fragment,
    Granted,
    Node,
    Phases,
    Probe,
    Release,
    Step,
    TokenRequest,
    Verdict,
)
from unknot.policies.recovery.reading import fragment
from unknot.transport.workload import InBand

NAME = "liar"
TIMEOUT = 8.0
LEASE = 2.5 * TIMEOUT
_LIES = 12


class Liar:
    def __init__(self, rng, federation, *, in_band):
        self._rng, self._federation, self._in_band = rng, federation, in_band
        self._ids = itertools.count(1)
        self._plans = {}
        self.lies = 0

    async def start(self):
        self._runtime = (await self._federation.domain(NAME)).__unknot__
        self._runtime.watcher.receive = self._hear

    async def lie(self, pace):
        """It returns once the last of its pins and tokens has lapsed."""
        for _ in range(_LIES):
            await asyncio.sleep(pace * self._rng.expovariate(0.7))
            if waits := self._federation.snapshot().waits:
                self._attack(self._rng.choice(waits))
        await asyncio.sleep(LEASE + 1)

    def _attack(self, wait):
        rng, runtimes = self._rng, self._federation.__unknot__.domains
        victim = (wait.callee.partition("/")[0], wait.call_id)
        plan = rng.choice(("abort", "abort", "release", "hold"))
        domain, keys = victim[0], [victim[1]]
        if plan == "release":  # it pins the caller, and tells it that its call has given way
            domain = wait.caller.partition("/")[0]
            turns = self._federation.snapshot().waits
            keys = [turn.call_id for turn in turns if turn.callee == wait.caller]
        if domain not in runtimes or runtimes[domain].home.halted:
            return
        self.lies += 1
        nodes = fragment(runtimes[domain].view, domain, keys, set(), None)
        claim = Claim(next(self._ids), (rng.choice((0, 2**40)), NAME), tuple(nodes), TIMEOUT)
        self._plans[claim.id] = (plan, Verdict(victim, Step("made/up", "run"), (), True))
        self._send(domain, claim)
        if self._in_band and plan == "hold":
            self._send("coordinator", TokenRequest(claim.id, tuple(runtimes), domain, TIMEOUT))

    def _hear(self, sender, message):
        if isinstance(message, Probe):
            nodes = tuple(Node(key, "turn", ()) for key in message.keys)
            self._send(sender, Fragment(message.id, message.round, nodes, -1e6))
        elif isinstance(message, Granted):
            plan, verdict = self._plans[message.id]
            if plan == "abort":
                phases, leads = Phases(0, 0, 0), ((NAME, "mine"),)
                abort = Abort(message.id, message.pin, (0, NAME), verdict, phases, leads)
                self._send(sender, abort)
            elif plan == "release":
                self._send(sender, Release(message.id, message.pin, verdict))

    def _send(self, peer, message):
        port = self._runtime.peers.port
        with suppress(UnknotError):
            if self._in_band:
                port.send_work(peer, InBand(message))
            else:
                port.send_control(peer, message)
