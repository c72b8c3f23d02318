"""pydantic-ai's own suite for durable engines, against real runs.

To recover a run, a new federation is given a store that holds what the first had committed up to
some step, as after a kill. It resumes the run by itself.
"""

from dataclasses import dataclass

import pytest
from pydantic_ai.durable_exec.conformance import DurableEngineSuite, EngineRun

from unknot import DurableActor, Federation, Run, resumable, start
from unknot.actors.durable.runs.journal import STEPS
from unknot.actors.durable.runs.records import Outcome, read_record
from unknot.bridges.pydantic_ai import Durability
from unknot.storage.simulated import SimulatedStore


def outcomes_in(change):
    records = (read_record(each.data) for each in change.entries if each.log.startswith(STEPS))
    return [each for each in records if isinstance(each, Outcome)]


class RecordingStore(SimulatedStore):
    def __init__(self, changes=()):
        super().__init__()
        self.changes = []
        for change in changes:
            self._apply(change)

    def _apply(self, change):
        super()._apply(change)
        self.changes.append(change)

    def outcomes(self):
        return [outcome for change in self.changes for outcome in outcomes_in(change)]

    def as_it_was_after(self, outcome):
        ends = (outcome in outcomes_in(change) for change in self.changes)
        return RecordingStore(self.changes[: list(ends).index(True) + 1])


@dataclass
class Blank:
    pass


class Engine:
    name = "unknot"

    def durability(self):
        return Durability()

    async def run(self, agent, prompt):
        self.agent, self.store = agent, RecordingStore()
        return await self.play(self.store, prompt)

    async def recover(self, run, *, after=None):
        outcomes = self.store.outcomes()
        last = (
            outcomes[-1] if after is None else [o for o in outcomes if o.kind == "value"][after - 1]
        )
        return await self.play(self.store.as_it_was_after(last))

    async def play(self, store, prompt=None):
        agent, passes = self.agent, []

        class Host(DurableActor[Blank]):
            @resumable
            async def ask(self, prompt: str) -> str:
                passes.append(prompt)
                return (await agent.run(prompt)).output

        async with Federation(store=store) as federation:
            host = await (await federation.domain("lab")).spawn(Host, "host")
            if prompt is not None:
                await start(host.ask, id="job")(prompt)
            try:
                output = await Run(host.ask, "job").result()
            except Exception as error:
                output = error
        assert len(passes) == 1

        def named(kind):
            found = (each.name for each in store.outcomes() if each.kind == kind)
            return [name.removeprefix(agent.name) for name in found]

        return EngineRun("job", output, named("value"), failed=named("error"))


class TestUnknot(DurableEngineSuite):
    pytestmark = pytest.mark.asyncio  # in place of anyio's plugin

    @pytest.fixture
    def engine(self, monkeypatch):
        monkeypatch.setenv("PYDANTIC_AI_REQUIRE_CONFORMANCE_EXTRAS", "1")  # fail, and do not skip
        return Engine()
