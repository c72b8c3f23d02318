"""The admission actor's figures on each workload, against its goal and beside the baselines.

Every row drives the real actor in virtual time, with `Admission()` and nothing tuned, so the
figures do not depend on the machine. The exit status is 1 if a goal is missed.

    python benchmarks/admission_figures.py FOLDER_OF_AZURE_TRACES [--only WORD]
"""

import argparse
import math
import random
import sys
from array import array
from functools import partial
from pathlib import Path

from unknot.replay import workloads
from unknot.replay.driver import DEFAULT_ERROR_BUDGET, drive
from unknot.replay.reader import Layout, read
from unknot.replay.report import compare, measure
from unknot.replay.trace import Recording, Trace

SLOTS, LOAD, SEED = 8, 0.85, 1
BURST_SEEDS = (1, 2, 3)
BUDGET = DEFAULT_ERROR_BUDGET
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
    recording = Recording(trace, [range(tasks)], in_tokens=False)
    return workloads.from_recording(recording, SLOTS, LOAD, SEED)


def mixed_scales(tasks=20_000):
    def draw(rng):
        is_batch = rng.random() < 0.02
        return int(is_batch), rng.expovariate(1 / 100 if is_batch else 1.0)

    return poisson(draw, ["chat", "batch"], tasks)


def pareto(tasks=20_000):
    return poisson(lambda rng: (0, rng.paretovariate(1.5)), ["generate"], tasks)


def pair_goals(report):
    ours = report.policies["admission"].total
    return {
        "missed ≤ 0.3%": ours.missed_share <= 0.003,
        "refused ≤ 12%": ours.refused_share <= 0.12,
        "goodput ≥ 88%": ours.goodput >= 0.88,
    }


def burst_goals(report):
    ours, rule = (report.policies[name].total for name in ("admission", "rule_60s_fifo"))
    misses = f"{ours.missed} misses, ≥ 20× fewer than the 60 s FIFO rule's {rule.missed}"
    return {misses: 20 * ours.missed <= rule.missed, "refused ≤ 20%": ours.refused_share <= 0.2}


def counter_goals(report):
    ours = report.policies["admission"].total
    share = ours.refused_share + ours.countered_share
    return {f"refused or countered ({share:.1%}) ≤ 25%": share <= 0.25, **budget_goals(report)}


def calm_goals(report):
    return {"refused ≤ 1%": report.policies["admission"].total.refused_share <= 0.01}


def budget_goals(report):
    return {"missed within the budget": report.policies["admission"].total.missed_share <= BUDGET}


def contract_goals(report):
    calm = report.policies["admission"].proposers["calm"]
    return {
        f"calm refused ({calm.refused_share:.2%}) ≤ 1%": calm.refused_share <= 0.01,
        f"calm missed ({calm.missed_share:.2%}) within the budget": calm.missed_share <= BUDGET,
    }


def cap_goals(report):
    """Every workload has this one, if its best queue cap keeps the budget."""
    ours, cap = (report.policies[name].total for name in ("admission", "best_queue_cap"))
    if cap.missed_share > BUDGET:
        return {}
    return {"goodput within 2 points of the best cap's": ours.goodput >= cap.goodput - 0.02}


def four_executors(trace, **settings):
    return measure("", trace, drive(trace, SLOTS // 4, executors=4, **settings)).total


def group_goals(grouped, single):
    return {
        "goodput within 3 points of one executor's": grouped.goodput >= single.goodput - 0.03,
        "missed within the budget": grouped.missed_share <= BUDGET,
    }


def show_groups(trace):
    single = measure("", trace, drive(trace, SLOTS)).total
    grouped = four_executors(trace)
    print(f"\n{GROUPS}: {len(trace):,} tasks")
    show_row("one executor of 8 slots", single)
    show_row("a group of 4, 2 slots each", grouped)
    show_row("the same 4, round robin", four_executors(trace, round_robin=True))
    return show_goals(group_goals(grouped, single))


def cases(folder):
    """Each is a name, a maker of its trace, its goals, and what it passes to `compare`."""
    yield "Azure pair", lambda: azure(folder, "code", "conv"), pair_goals, {}
    yield "Azure conv alone", lambda: azure(folder, "conv"), calm_goals, {}
    yield "Azure code alone", lambda: azure(folder, "code"), budget_goals, {}
    yield "Azure pair, doubling", lambda: slowed(azure(folder, "code", "conv")), budget_goals, {}
    yield "contract and flood", lambda: workloads.flood(SLOTS, LOAD, SEED), contract_goals, {}
    for seed in BURST_SEEDS:
        day = partial(workloads.bursts, SLOTS, LOAD, seed)
        yield f"bursts, seed {seed}", day, burst_goals, {}
        yield f"counters taken, seed {seed}", day, counter_goals, {"take_counters": True}
    yield "mixed scales", mixed_scales, budget_goals, {}
    yield "Pareto", pareto, budget_goals, {}
    yield "short, doubling", lambda: slowed(short_bursts()), budget_goals, {}
    yield "short, heavy tail", lambda: heavy_tailed(short_bursts()), budget_goals, {}
    yield "short, load 0.3", lambda: short_bursts(load=0.3), calm_goals, {}
    for slots in (1, 64):
        yield f"short, slots {slots}", partial(short_bursts, slots), budget_goals, {"slots": slots}


def show_row(label, row):
    print(
        f"  {label:28}{row.missed_share:7.2%} missed {row.refused_share:6.1%} refused "
        f"{row.countered_share:6.1%} countered {row.goodput:6.1%} goodput "
        f"{row.goodput_by_work:6.1%} by work"
    )


def show_goals(goals):
    for goal, met in goals.items():
        print(f"  {'met' if met else 'FALLS SHORT'}: {goal}", flush=True)
    return all(goals.values())


def show(name, report, goals):
    print(f"\n{name}: {report.tasks:,} tasks, load {report.load:.2f}")
    for result in report.policies.values():
        show_row(result.label, result.total)
    return show_goals(goals)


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
    all_met = True
    for name, make, judge, settings in chosen:
        if name.startswith("Azure") and options.traces is None:
            print(f"{name}: skipped, as no folder of traces was given")
            continue
        report = compare(make(), **{"slots": SLOTS, **settings})
        all_met &= show(name, report, judge(report) | cap_goals(report))
    if with_groups and options.traces is None:
        print(f"{GROUPS}: skipped, as no folder of traces was given")
    elif with_groups:
        all_met &= show_groups(azure(options.traces, "code", "conv"))
    return 0 if all_met else 1


if __name__ == "__main__":
    sys.exit(main())
