"""Runs a random program on the public API, and tells the oracle what each task waits for."""

import asyncio
from collections import defaultdict
from contextlib import aclosing, nullcontext

import anyio

from tests.campaign.oracle import Activity, Birth, Invocation, Oracle, Span
from unknot import Actor, DeadlockError, Restart, RWLock, UnknotError, call_options, stop, tell

EXPECTED = (UnknotError, TimeoutError, ValueError, ExceptionGroup)


class Performer(Actor):
    def __init__(self, run):
        self._run = run

    async def on_start(self):
        await self._run.restarted(self)

    async def perform(self, number: int) -> None:
        invocation = self._run.invocations[number]
        with self._run.oracle.running(invocation), self._run.watching_for_faults(self):
            await self._run.script(invocation.script, invocation.activity, self.domain)

    async def produce(self, number: int):
        run, invocation = self._run, self._run.invocations[number]
        with run.oracle.running(invocation), run.watching_for_faults(self):
            for index in range(invocation.count):
                if index == invocation.count // 2:
                    await run.script(invocation.script, invocation.activity, self.domain)
                with run.oracle.waiting(invocation.activity, "room", invocation) as room:
                    invocation.yields.append(room.begin)
                    yield index


class Visitor(Actor):
    """A short-lived actor whose hooks run scripts."""

    def __init__(self, run, scripts, activities):
        self._run, self._scripts, self._activities = run, scripts, activities

    async def on_start(self):
        await self._run.script(self._scripts[0], self._activities[0], self.domain)

    async def on_stop(self):
        await self._run.quietly(self._scripts[1], self._activities[1], self.domain)


class Run:
    def __init__(self, program, sleep=asyncio.sleep):
        self.program = program
        self.oracle = Oracle(program.actors, asyncio.get_running_loop().time)
        self.invocations = []
        self.lock_wait_of = {}
        self.gave_way = []
        self.made_up_errors = 0
        self.never_started = []
        self.errors = []
        self.sleep = sleep
        self._locks = defaultdict(RWLock)
        self._visitors = 0
        self.clients = {Activity(None): request for request in program.requests}

    async def start(self, federation):
        names = dict.fromkeys(spec.address.partition("/")[0] for spec in self.program.actors)
        self.domains = {name: await federation.domain(name) for name in names}
        for spec in self.program.actors:
            domain, _, name = spec.address.partition("/")
            await self.domains[domain].spawn(
                lambda: Performer(self),
                name,
                concurrency=spec.concurrency,
                mailbox=spec.mailbox,
                reentrant=spec.reentrant,
                restart=Restart(limit=1000) if spec.on_restart else None,
            )

    def requests(self):
        return asyncio.gather(
            *(
                self.quietly(script, client, self.domains[domain])
                for client, (domain, script) in self.clients.items()
            )
        )

    async def restarted(self, actor):
        pauses = [
            pause for pause in self.oracle.pauses[actor.address] if pause.covers(self.oracle.moment)
        ]
        if not pauses:
            return
        hook = Invocation("hook", actor.address, None)
        script = self.oracle.specs[actor.address].on_restart
        try:
            with self.oracle.running(hook):
                if len(self.oracle.pauses[actor.address]) == len(pauses):  # or it might never end
                    await self.quietly(script, hook.activity, actor.domain)
        finally:
            for pause in pauses:
                self.oracle.close(pause)

    def watching_for_faults(self, actor):
        return _FaultWatch(self.oracle, actor.address)

    async def quietly(self, script, activity, domain):
        try:
            await self.script(script, activity, domain)
        except EXPECTED:
            return

    async def script(self, script, activity, domain):
        for step in script:
            try:
                await getattr(self, f"_{step.kind}")(step, activity, domain)
            except EXPECTED:
                if not step.catch:
                    raise

    def _invoke(self, kind, step, activity, domain):
        invocation = Invocation(kind, step.target, activity)
        invocation.script, invocation.count = step.script, step.detail
        invocation.activity.born = activity.turn.born
        self.invocations.append(invocation)
        return invocation, len(self.invocations) - 1, domain.ref(Performer, step.target)

    async def _await(self, wait_context, awaitable, invocation=None):
        with wait_context as wait:
            if invocation is not None:
                if invocation.wait is None and invocation.caller in self.clients:
                    invocation.activity.born = Birth(asyncio.get_running_loop())
                invocation.wait = wait
            try:
                return await awaitable
            except UnknotError as error:
                self.errors.append(error)
                if error.started is False and invocation is not None:
                    self.never_started.append(invocation)
                if error.started is False and isinstance(error, DeadlockError):
                    self.gave_way.append((wait, self.oracle.moment))
                    self.made_up_errors += "made/up" in str(error)
                raise

    async def _sleep(self, step, activity, domain):
        await self.sleep(step.seconds)

    async def _raise(self, step, activity, domain):
        raise ValueError("planned")

    async def _call(self, step, activity, domain):
        invocation, number, ref = self._invoke("call", step, activity, domain)
        ours = call_options(timeout=step.seconds) if step.seconds and step.detail else nullcontext()
        with ours:
            async with asyncio.timeout(step.seconds if step.seconds and not step.detail else None):
                waiting = self.oracle.waiting(activity, "call", invocation)
                await self._await(waiting, ref.perform(number), invocation)

    async def _tell(self, step, activity, domain):
        invocation, number, ref = self._invoke("tell", step, activity, domain)
        waiting = self.oracle.waiting(activity, "call", invocation)
        await self._await(waiting, tell(ref.perform, number), invocation)

    async def _stream(self, step, activity, domain):
        invocation, number, ref = self._invoke("stream", step, activity, domain)
        invocation.reading = Span()
        with self.oracle.during(invocation.reading):
            async with aclosing(ref.produce(number)) as items:
                for index in range(step.detail + 1):
                    waiting = self.oracle.waiting(activity, "item", invocation, index=index)
                    await self._await(waiting, anext(items, None), invocation)
                    if index == 0:
                        await self.script(step.branches[0], activity, domain)

    async def _poll(self, step, activity, domain):
        """Wait for a call on and off, and give up on it in the end."""
        child = Activity(activity.address, activity.turn)
        invocation, number, ref = self._invoke("call", step, child, domain)

        async def call():
            try:
                waiting = self.oracle.waiting(child, "call", invocation)
                await self._await(waiting, ref.perform(number), invocation)
            except EXPECTED:
                return

        task = asyncio.create_task(call())
        try:
            for _ in range(step.detail):
                # Not `wait_for`: a wait that is seen to end by itself would only be presumed.
                glance = asyncio.shield(task)
                timer = asyncio.get_running_loop().call_later(0.45 * step.seconds, glance.cancel)
                with self.oracle.waiting(activity, "join", child):
                    await asyncio.wait([glance])
                timer.cancel()
                if task.done():
                    return
                await asyncio.sleep(0.55 * step.seconds)
        finally:
            task.cancel()

    async def _parallel(self, step, activity, domain):
        async def branch(script):
            child = Activity(activity.address, activity.turn)
            with self.oracle.waiting(activity, "join", child):
                await self.script(script, child, domain)

        async def guarded(script):
            try:
                await branch(script)
            except EXPECTED:
                return

        if step.detail == "gather":
            await asyncio.gather(*map(branch, step.branches), return_exceptions=True)
        elif step.detail == "task group":
            async with asyncio.TaskGroup() as group:
                for script in step.branches:
                    group.create_task(branch(script))
        elif step.detail == "anyio":
            async with anyio.create_task_group() as group:
                for script in step.branches:
                    group.start_soon(guarded, script)
        else:
            tasks = [asyncio.create_task(guarded(script)) for script in step.branches]
            try:
                await asyncio.wait(tasks)
            finally:
                for task in tasks:
                    task.cancel()

    async def _lock(self, step, activity, domain):
        index, writes = step.detail
        lock = self._locks[domain.name, index]
        oracle = self.oracle
        if any(
            hold.activity is activity and hold.covers(oracle.moment) for hold in oracle.holds[lock]
        ):
            return
        held = lock.write() if writes else lock.read()
        waiting = oracle.waiting(activity, "lock", lock, writes=writes)
        self.lock_wait_of[asyncio.current_task()] = activity.waits[-1]
        await self._await(waiting, held.__aenter__())
        oracle.holds[lock].append(hold := Span(activity=activity, writes=writes))
        try:
            with oracle.during(hold):
                await self.script(step.script, activity, domain)
        finally:
            await held.__aexit__(None, None, None)

    async def _hook(self, step, activity, domain):
        self._visitors += 1
        hooks = [Activity(None), Activity(None)]
        with self.oracle.waiting(activity, "join", hooks[0]):
            visitor = await domain.spawn(
                lambda: Visitor(self, step.branches, hooks), f"visitor{self._visitors}"
            )
        with self.oracle.waiting(activity, "join", hooks[1]):
            await stop(visitor)


class _FaultWatch:
    """An actor that restarts takes no call from the fault until its `on_start` is done."""

    def __init__(self, oracle, address):
        self._oracle, self._address = oracle, address

    def __enter__(self):
        return self

    def __exit__(self, kind, error, traceback):
        if isinstance(error, ExceptionGroup):
            error = error.split(UnknotError)[1]
        faulty = isinstance(error, Exception) and not isinstance(error, UnknotError)
        if faulty and self._oracle.specs[self._address].on_restart:
            self._oracle.pauses[self._address].append(self._oracle.open(Span()))
