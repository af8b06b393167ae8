"""Measure exgrad beside its peers, merge the figures into a JSON file, and judge them against the targets."""

import argparse
import multiprocessing
import os
import sys
import time
import warnings
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

import torch

from benchmarks import memory, workloads

from . import render, results
from .measure import ROUNDS, measure
from .races import RACES

HERE = Path(__file__).parent
NAMES = {
    "workload": list(workloads.WORKLOADS),
    "quantity": list(RACES),
    "contender": list(dict.fromkeys(name for race in RACES.values() for name in race.contenders)),
}


def parse_options():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peers", description=__doc__)
    add = parser.add_argument
    for kind, names in NAMES.items():
        add(
            f"-{kind[0]}",
            f"--{kind}",
            nargs="+",
            default=["*"],
            help=f"names or patterns: {', '.join(names)}",
        )
    add("--device", type=torch.device, default="cpu")
    add("--threads", type=int, default=2)
    add("--budget", type=float, default=1.0, help="seconds of timing for each contender in each race")
    add("--rounds", type=int, default=ROUNDS, help="turns of each contender, with at least one call in each")
    add("--memory-limit", type=float, default=12, help="GiB; on the CPU, a contender that needs more raises")
    add("--results", type=Path, default=HERE / "results.json", help="the JSON file to merge into")
    add("--no-check", action="store_true", help="skip the slow references, and store nothing")
    add(
        "--warm",
        action="store_true",
        help="only fill the compilers' caches and check agreement; store nothing",
    )
    add("--render", action="store_true", help="only write the stored figures into the page and its chart")
    add("--page", type=Path, default=HERE.parents[1] / "docs" / "benchmark.md")
    add("--quick", action="store_true", help="one short race on the tiny MLP; store nothing")
    options = parser.parse_args()
    if options.quick:
        options.workload = ["tiny-mlp"]
        options.contender = ["exgrad", "loop", "torch.func"]
        options.budget = 0.01
        options.no_check = True
    for kind, names in NAMES.items():
        patterns = getattr(options, kind)
        for pattern in patterns:
            if not any(fnmatchcase(name, pattern) for name in names):
                parser.error(f"no {kind} matches {pattern!r}. Choose from {', '.join(names)}.")
        setattr(options, kind, [name for name in names if any(fnmatchcase(name, p) for p in patterns)])
    if not any(chosen_races(workload, options) for workload in options.workload):
        parser.error("none of these contenders runs these quantities on these workloads.")
    if min(options.budget, options.rounds, options.threads, options.memory_limit) <= 0:
        parser.error("--budget, --rounds, --threads and --memory-limit must be positive.")
    return options


def chosen_races(workload, options):
    races = {}
    for name in options.quantity:
        race = RACES[name]
        contenders = {key: value for key, value in race.contenders.items() if key in options.contender}
        if contenders and workload in race.workloads:
            races[name] = replace(race, contenders=contenders)
    return races


def run_workload(workload, options):
    memory.settle_malloc()
    torch.set_num_threads(options.threads)
    if options.device.type == "cpu":
        memory.limit(options.memory_limit)
        if hasattr(os, "sched_setaffinity"):  # JAX has no thread setting, and takes the cores that it finds
            os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: options.threads])
    warnings.filterwarnings(
        "ignore", "Full backward hook|For backward hooks|Extension saving to|There is a performance drop"
    )
    machine = results.machine(options.device, options.threads)
    store = not (options.warm or options.no_check)
    if store:
        try:
            results.load(options.results, machine)
        except ValueError as error:
            sys.exit(str(error))
    work, races = workloads.build(workload, options.device), chosen_races(workload, options)
    budget = 0 if options.warm else options.budget
    for quantity, records in measure(
        work, races, budget=budget, rounds=options.rounds, check=not options.no_check
    ):
        for contender, record in records.items():
            print(f"{workload:16}{quantity:23}{contender:18}{render.line(record)}", flush=True)
        if store:
            results.merge(options.results, machine, workload, quantity, records)


def main():
    options = parse_options()
    if options.render:
        if not options.results.exists():
            return f"{options.results} does not exist. Run the benchmark before --render."
        return render.write_page(results.load(options.results), options.page)
    # A process for each workload gives it a clean heap, and lets the others survive its crash.
    context, failed = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn"), []
    for workload in options.workload:
        if chosen_races(workload, options):
            start, worker = (
                time.perf_counter(),
                context.Process(target=run_workload, args=(workload, options)),
            )
            worker.start()
            worker.join()
            print(f"{workload} took {time.perf_counter() - start:.0f} s\n", flush=True)
            failed += [workload] if worker.exitcode else []
    if not (options.warm or options.no_check):
        render.print_verdicts(results.load(options.results), options.workload, options.quantity)
    return f"Not finished: {', '.join(failed)}" if failed else None


if __name__ == "__main__":
    sys.exit(main())
