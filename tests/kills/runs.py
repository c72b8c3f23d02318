"""Runs with parallel steps, children, signals and sleeps, while their processes get SIGKILL.

A client tries again only if its start finds the domain down, or its run is paused.
"""

import asyncio
from collections import Counter, defaultdict
from contextlib import suppress

from tests.kills.killing import DOMAINS, Killing
from tests.kills.lab import BRANCHES, DEPTH, WITNESS, WORDS, Agent, Tally
from unknot import DomainUnreachable, Retracted, RunPaused, start

NAPS = (0, 0.1, 0.8)
"""The longest outlasts `idle`, so that the run is passivated."""


class Runs(Killing):
    program = "tests.kills.lab"
    longest_life = 2.0

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.ended = {}
        """For each job: its run, its two domains, what its follower saw, its place in the tally."""

    async def _client(self, numbers):
        while not self.finished:
            job, (home, other) = f"job{next(numbers)}", self.rng.choices(DOMAINS, k=2)
            agent = self.domain.ref(Agent, f"{home}/agent/{job}")
            run = await self._started(agent, job, other, self.rng.choice(NAPS))
            await run.signal("answer", "early")
            view, (*result, place) = await asyncio.gather(
                self._view(run, answers=True), self._result(run)
            )
            last = [f"{name}{DEPTH - 1}" for name in BRANCHES]
            thoughts = [f"{job}/{each}".upper() for each in (*last, "called", "started")]
            assert result == [*thoughts, "early", "late", "None"], f"{job} ended with {result}"
            self.ended[job] = run, home, other, view, int(place)

    async def _started(self, agent, job, *args):
        while True:
            with suppress(DomainUnreachable):
                return await start(agent.research, id=job)(job, *args)
            await asyncio.sleep(0.1)

    async def _result(self, run):
        while True:
            try:
                return await run.result()
            except RunPaused:
                if (await run.status()).state == "failed":
                    raise
            await asyncio.sleep(0.5)

    async def _view(self, run, *, answers=False):
        view = {}
        async for offset, item in run.follow():
            if isinstance(item, Retracted):
                self.counts["retractions"] += answers
                for each in item.offsets:
                    view.pop(each, None)
            else:
                assert offset > max(view, default=0), f"{run} gave the offset {offset} late"
                view[offset] = item
                if answers and item.endswith("asks"):
                    await run.signal("answer", "late")
        return view

    async def _check(self):
        self._check_steps()
        tallies = {each: {} for each in DOMAINS}
        for job, (run, home, other, view, place) in self.ended.items():
            assert view == await self._view(run), f"the follower of {job} saw another feed"
            words = [
                f"{job}/{name}{n} word {word}"
                for name in BRANCHES
                for n in range(DEPTH)
                for word in range(WORDS)
            ]
            first, *middle, asks, ends = view.values()
            assert [first, *sorted(middle), asks, ends] == [
                *(f"{job} begins", *words, f"{job} asks", f"{job} ends")
            ], f"the feed of {job} is {view}"
            assert await self._jobs_of(f"{home}/agent/{job}") == [job]
            for child in ("called", "started"):
                assert await self._jobs_of(f"{other}/agent/{job}-{child}") == [f"{job}/{child}"]
            tallies[other][place] = job
        for name, tally in tallies.items():
            added = dict(enumerate(await self._jobs_of(f"{name}/tally/all"), 1))
            assert added == tally, f"{name} did not commit once: {added.items() ^ tally.items()}"
        self.counts["runs"] = 3 * len(self.ended)

    async def _jobs_of(self, address):
        return await self.domain.ref(Tally, address).jobs()

    def _check_steps(self):
        returned, keys = Counter(), defaultdict(list)
        for line in (self.folder / WITNESS).read_text().splitlines():
            event, what, detail = line.split(maxsplit=2)
            if event == "began":
                assert what not in returned, f"the recorded step {what} ran again"
                keys[what].append(detail)
            else:
                assert detail == what.upper(), f"the step {what} returned {detail}"
                returned[what] += 1
        assert len(keys) == len(self.ended) * (len(BRANCHES) * DEPTH + 2)
        assert all(len(set(each)) == 1 for each in keys.values()), "a step's key changed"
        assert len({each[0] for each in keys.values()}) == len(keys), "two steps had one key"
        self.counts["steps replayed"] = returned.total() - len(returned)
        self.counts["steps cut off"] = sum(len(each) - 1 for each in keys.values())
