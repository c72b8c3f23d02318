"""The admission actor's figures on each workload, beside the baselines.

Every row drives the real actor in virtual time, with `Admission()` and nothing tuned, so the
figures do not depend on the machine.

    python benchmarks/admission_figures.py FOLDER_OF_AZURE_TRACES [--only WORD]
"""

import argparse
import math
import random
from array import array
from functools import partial
from pathlib import Path

from unknot.replay import workloads
from unknot.replay.driver import drive
from unknot.replay.reader import Layout, read
from unknot.replay.report import compare, measure
from unknot.replay.trace import RecordedTrace, Trace

SLOTS, LOAD, SEED = 8, 0.85, 1
BURST_SEEDS = (1, 2, 3)
GROUPS = "Azure pair, four executors"


def azure_files(folder, *services):
    return [folder / f"AzureLLMInferenceTrace_{service}.csv" for service in services]


def azure(folder, *services):
    recording = read(azure_files(folder, *services), Layout())
    return workloads.from_recording(recording, SLOTS, LOAD, SEED)


def slowed(trace):
    workloads.slow_down(trace)
    return trace


def short_bursts(slots=SLOTS, load=LOAD, tasks=10_000):
    return workloads.bursts(slots, load, SEED, tasks * workloads.MEAN_SERVICE / (slots * load))


def heavy_tailed(trace, sigma=1.5):
    """Log-normal service times of the same mean, of which the size says nothing."""
    rng, mu = random.Random(SEED), math.log(workloads.MEAN_SERVICE) - sigma**2 / 2
    trace.service = array("d", (rng.lognormvariate(mu, sigma) for _ in trace.service))
    return trace


def poisson(draw, methods, tasks):
    """One proposer. `draw(rng)` gives a task's method, by number, and its service time."""
    rng, trace, now = random.Random(SEED), Trace(["steady"], methods), 0.0
    for _ in range(tasks):
        now += rng.expovariate(1.0)
        method, seconds = draw(rng)
        trace.add(now, seconds, math.nan, math.nan, 0, method)
    recording = RecordedTrace(trace, [range(tasks)], in_tokens=False)
    return workloads.from_recording(recording, SLOTS, LOAD, SEED)


def mixed_scales(tasks=20_000):
    def draw(rng):
        is_batch = rng.random() < 0.02
        return int(is_batch), rng.expovariate(1 / 100 if is_batch else 1.0)

    return poisson(draw, ["chat", "batch"], tasks)


def pareto(tasks=20_000):
    return poisson(lambda rng: (0, rng.paretovariate(1.5)), ["generate"], tasks)


def four_executors(trace, **settings):
    return measure("", trace, drive(trace, SLOTS // 4, executors=4, **settings)).total


def show_groups(trace):
    single = measure("", trace, drive(trace, SLOTS)).total
    grouped = four_executors(trace)
    print(f"\n{GROUPS}: {len(trace):,} tasks")
    show_row("one executor of 8 slots", single)
    show_row("a group of 4, 2 slots each", grouped)
    show_row("the same 4, round robin", four_executors(trace, round_robin=True))


def cases(folder):
    """Each is a name, a maker of its trace, and what it passes to `compare`."""
    yield "Azure pair", lambda: azure(folder, "code", "conv"), {}
    yield "Azure conv alone", lambda: azure(folder, "conv"), {}
    yield "Azure code alone", lambda: azure(folder, "code"), {}
    yield "Azure pair, doubling", lambda: slowed(azure(folder, "code", "conv")), {}
    yield "contract and flood", lambda: workloads.flood(SLOTS, LOAD, SEED), {}
    for seed in BURST_SEEDS:
        day = partial(workloads.bursts, SLOTS, LOAD, seed)
        yield f"bursts, seed {seed}", day, {}
        yield f"counters taken, seed {seed}", day, {"take_counters": True}
    yield "mixed scales", mixed_scales, {}
    yield "Pareto", pareto, {}
    yield "short, doubling", lambda: slowed(short_bursts()), {}
    yield "short, heavy tail", lambda: heavy_tailed(short_bursts()), {}
    yield "short, load 0.3", lambda: short_bursts(load=0.3), {}
    for slots in (1, 64):
        yield f"short, slots {slots}", partial(short_bursts, slots), {"slots": slots}


def show_row(label, row):
    print(
        f"  {label:28}{row.missed_share:7.2%} missed ({row.missed:6,}) "
        f"{row.refused_share:6.1%} refused "
        f"{row.countered_share:6.1%} countered {row.goodput:6.1%} goodput "
        f"{row.goodput_by_work:6.1%} by work"
    )


def show(name, report):
    print(f"\n{name}: {report.tasks:,} tasks, load {report.load:.2f}")
    for result in report.policies.values():
        show_row(result.label, result.total)
    if calm := report.policies["admission"].proposers.get("calm"):
        show_row("unknot, the calm proposer", calm)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("traces", type=Path, nargs="?", help="the folder of the Azure traces")
    parser.add_argument("--only", default="", help="only the workloads with this in their name")
    options = parser.parse_args()
    chosen = [case for case in cases(options.traces) if options.only.lower() in case[0].lower()]
    with_groups = options.only.lower() in GROUPS.lower()
    if not (chosen or with_groups):
        parser.error(f"no workload has {options.only!r} in its name")
    for path in azure_files(options.traces, "code", "conv") if options.traces else ():
        if not path.is_file():
            parser.error(f"{path} is missing")
    for name, make, settings in chosen:
        if name.startswith("Azure") and options.traces is None:
            print(f"{name}: skipped, as no folder of traces was given")
            continue
        show(name, compare(make(), **{"slots": SLOTS, **settings}))
    if with_groups and options.traces is None:
        print(f"{GROUPS}: skipped, as no folder of traces was given")
    elif with_groups:
        show_groups(azure(options.traces, "code", "conv"))


if __name__ == "__main__":
    main()
