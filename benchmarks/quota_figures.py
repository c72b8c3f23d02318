"""A quota on an hour of real traffic, beside retry with back-off and a plain limiter.

It runs the real actor in virtual time, so the figures do not depend on the machine.

    python benchmarks/quota_figures.py FOLDER_OF_AZURE_TRACES [--minutes 60]
"""

import argparse
import asyncio
import csv
import math
import random
from collections import Counter, deque
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from aiolimiter import AsyncLimiter

from unknot import Quota, SLALoadAssumptionUncertifiable, call_options, reserve
from unknot.testing import simulate

PER, LIMITS = 60, {"requests": 500, "tokens": 500_000}
OVERESTIMATE = 2
SHARES = {"small": 2, "medium 1": 4, "medium 2": 6, "medium 3": 8, "flood": 80}
DEADLINES = (10, 30, 120)
PATIENCE = 600
"""With no deadline, a request that has not been sent is given up after this long."""


@dataclass
class Request:
    at: float
    tokens: int
    seconds: float
    tenant: str
    deadline: float
    sent_at: float | None = None
    outcome: str = "given up"


def azure_pair(folder, minutes=60, seed=1):
    rows = []
    for service in ("code", "conv"):
        with (folder / f"AzureLLMInferenceTrace_{service}.csv").open(newline="") as file:
            rows += csv.DictReader(file)
    rows.sort(key=lambda row: row["TIMESTAMP"])
    rng, first, requests = random.Random(seed), datetime.fromisoformat(rows[0]["TIMESTAMP"]), []
    for row in rows:
        at = (datetime.fromisoformat(row["TIMESTAMP"]) - first).total_seconds()
        read, written = int(row["ContextTokens"]), int(row["GeneratedTokens"])
        (tenant,) = rng.choices(list(SHARES), SHARES.values())
        seconds = 0.2 + read / 10_000 + written / 50
        requests.append(Request(at, read + written, seconds, tenant, rng.choice(DEADLINES)))
    return [each for each in requests if each.at < 60 * minutes]


class TooManyRequests(Exception):
    pass


class Provider:
    """Counts a request's real use when it arrives, which takes up to 100 ms."""

    def __init__(self):
        self.refused = 0
        self.time = asyncio.get_running_loop().time

    async def complete(self, request):
        await asyncio.sleep(random.uniform(0.01, 0.1))
        if not self.take({"requests": 1, "tokens": request.tokens}):
            self.refused += 1
            raise TooManyRequests
        request.sent_at, request.outcome = self.time(), "served"
        await asyncio.sleep(request.seconds)


class SlidingWindow(Provider):
    def __init__(self):
        super().__init__()
        self.taken, self.used = deque(), Counter()

    def take(self, amounts):
        while self.taken and self.taken[0][0] <= self.time() - PER:
            self.used.subtract(self.taken.popleft()[1])
        if fits := all(self.used[name] + amounts[name] <= LIMITS[name] for name in LIMITS):
            self.taken.append((self.time(), amounts))
            self.used.update(amounts)
        return fits


class TokenBucket(Provider):
    def __init__(self):
        super().__init__()
        self.left, self.filled_at = dict(LIMITS), self.time()

    def take(self, amounts):
        share, self.filled_at = (self.time() - self.filled_at) / PER, self.time()
        self.left = {name: min(it, self.left[name] + it * share) for name, it in LIMITS.items()}
        if fits := all(amounts[name] <= self.left[name] for name in LIMITS):
            self.left = {name: self.left[name] - amounts[name] for name in LIMITS}
        return fits


async def with_quota(federation, provider):
    llm = await federation.domain("llm")
    quota = await llm.spawn(lambda: Quota(per=PER, **LIMITS), "provider")

    async def send(request, deadline):
        estimate = OVERESTIMATE * request.tokens
        with call_options(timeout=deadline):
            async with (
                asyncio.timeout(PATIENCE) as patience,
                reserve(quota, tenant=request.tenant, tokens=estimate) as grant,
            ):
                patience.reschedule(None)
                await provider.complete(request)
                grant.settle(tokens=request.tokens)

    return send


async def with_retries(federation, provider):
    """Exponential back-off with full jitter, from 1 s to 60 s."""

    async def send(request, deadline):
        give_up_at, pause = provider.time() + (deadline or PATIENCE), 1
        while provider.time() < give_up_at:
            with suppress(TooManyRequests):
                return await provider.complete(request)
            await asyncio.sleep(random.uniform(0, pause))
            pause = min(2 * pause, 60)
        raise TimeoutError

    return send


class Limiter(AsyncLimiter):
    def _leak(self):
        """Virtual time stands still while it waits out a rounding error."""
        super()._leak()
        self._level = max(0.0, self._level - 1e-6)


async def with_limiter(federation, provider):
    """aiolimiter has no way to settle, so it is given the estimate."""
    limiters = {name: Limiter(limit, PER) for name, limit in LIMITS.items()}

    async def send(request, deadline):
        async with asyncio.timeout(deadline or PATIENCE):
            await limiters["tokens"].acquire(OVERESTIMATE * request.tokens)
            await limiters["requests"].acquire()
        await provider.complete(request)

    return send


def run(requests, method, provider_class, *, has_deadlines):
    """Returns the number of 429s, and fills in each request's fate."""

    async def scenario(federation):
        provider = provider_class()
        send = await method(federation, provider)

        async def make(request):
            try:
                await send(request, request.deadline if has_deadlines else None)
            except SLALoadAssumptionUncertifiable:
                request.outcome = "refused"
            except (TimeoutError, TooManyRequests):
                pass

        began = provider.time()
        async with asyncio.TaskGroup() as tasks:
            for request in requests:
                await asyncio.sleep(began + request.at - provider.time())
                request.at = provider.time()
                tasks.create_task(make(request))
        return provider.refused

    return simulate(scenario)


def figures(requests, method, provider_class, *, has_deadlines):
    too_many = run(requests, method, provider_class, has_deadlines=has_deadlines)
    offered, served = Counter(), Counter()
    for each in requests:
        offered[each.at // PER] += each.tokens
        if each.sent_at is not None:
            served[each.sent_at // PER] += each.tokens
    busy = [minute for minute, tokens in offered.items() if tokens >= LIMITS["tokens"]]
    accepted = [each for each in requests if each.outcome != "refused"]
    small = [each for each in requests if each.tenant == "small"]
    waits = sorted(math.inf if it.sent_at is None else it.sent_at - it.at for it in small)
    waited = [it for it in accepted if it.sent_at is None or it.sent_at - it.at > 0.11]
    return {
        "429s": too_many,
        "used": sum(served[minute] for minute in busy) / len(busy) / LIMITS["tokens"],
        "small p99": waits[int(0.99 * len(waits))],
        "refused": 1 - len(accepted) / len(requests),
        "missed": sum(each.sent_at is None for each in waited) / max(1, len(waited)),
    }


METHODS = {"Quota": with_quota, "retry with back-off": with_retries, "aiolimiter": with_limiter}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("traces", type=Path, help="the folder of the Azure traces")
    parser.add_argument("--minutes", type=float, default=60)
    parser.add_argument("--seed", type=int, default=1, help="it deals the rows to the tenants")
    parser.add_argument("--only", default="", help="only the rows with this in their name")
    options = parser.parse_args()
    for has_deadlines in (False, True):
        for provider in (SlidingWindow, TokenBucket):
            for name, method in METHODS.items():
                label = (
                    f"{'deadlines' if has_deadlines else 'patient'}, {provider.__name__}, {name}"
                )
                if options.only not in label:
                    continue
                requests = azure_pair(options.traces, options.minutes, options.seed)
                row = figures(requests, method, provider, has_deadlines=has_deadlines)
                print(
                    f"{label:48}{row['429s']:8,} 429s {row['used']:6.1%} used "
                    f"{row['small p99']:6.1f} s small p99 {row['refused']:6.1%} refused "
                    f"{row['missed']:7.2%} of waits missed"
                )


if __name__ == "__main__":
    main()
