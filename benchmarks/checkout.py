"""Time this checkout beside another one, in one process, on every race that exgrad takes part in.

git worktree add ../before main
python -m benchmarks.checkout ../before
"""

import argparse
import importlib
import random
import sys
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import nn

from benchmarks import memory, workloads
from benchmarks.peers.contenders import autograd, ours
from benchmarks.peers.measure import seconds_of, take_turns
from benchmarks.peers.races import RACES

CPU = torch.device("cpu")


def contenders_in(checkout):
    """A second copy of `contenders.ours`, bound to that checkout's exgrad."""
    folder = str(checkout.resolve())

    def unload():
        names = [name for name in sys.modules if name.split(".")[0] == "exgrad" or name == ours.__name__]
        return {name: sys.modules.pop(name) for name in names}

    current = unload()
    sys.path.insert(0, folder)
    try:
        importlib.import_module("exgrad.optim")
        return importlib.import_module(ours.__name__)
    finally:
        sys.path.remove(folder)
        unload()
        sys.modules.update(current)


def is_ours(contender):
    return getattr(contender, "func", contender).__module__ == ours.__name__


def bound_to(module, contender):
    if isinstance(contender, partial):
        return partial(bound_to(module, contender.func), **contender.keywords)
    return getattr(module, contender.__name__)


def fixed_shapes(work, contender, other, options):
    """Each call's seconds in each round."""
    calls = {
        "plain": autograd.plain(work),
        "exgrad": contender(work),
        "other": bound_to(other, contender)(work),
    }
    for call in calls.values():
        for _ in range(options.warm_ups):
            call.run()
    turns = take_turns(calls, options.budget, options.rounds, CPU)
    return {name: [np.median(times) for times in rounds.values()] for name, rounds in turns.items()}


def changing_shapes(batches, other):
    """Each batch has a shape that no earlier call had. Only the first, which warms up, is not timed."""
    seconds = {"plain": [], "exgrad": [], "other": []}
    for work in batches:
        calls = dict(
            zip(
                seconds,
                (autograd.plain(work), ours.clipped_sum(work), other.clipped_sum(work)),
                strict=True,
            )
        )
        for name in random.sample(list(calls), len(calls)):
            calls["plain"].run()  # torch itself sets up its kernels for a new shape
            seconds[name].append(seconds_of(calls[name], CPU))
    return {name: times[1:] for name, times in seconds.items()}


def batches_of_new_sizes():
    work = workloads.build("mlp", CPU)
    return [
        replace(work, inputs=work.inputs[:n], targets=work.targets[:n])
        for n in random.sample(range(171, 231), 60)
    ]


def batches_of_new_lengths():
    blocks = [workloads.Block(128, heads=4) for _ in range(4)]
    model = nn.Sequential(nn.Linear(48, 128), *blocks, workloads.Mean(1), nn.Linear(128, 10))
    return [workloads.classifier(model, 8, length, 48) for length in random.sample(range(17, 48), 31)]


def rows(other, options):
    """Yields (workload, quantity, seconds)."""
    for name, batches in (
        ("mlp, new sizes", batches_of_new_sizes),
        ("narrow transformer, new lengths", batches_of_new_lengths),
    ):
        if any(fnmatchcase(name, pattern) for pattern in options.workload):
            yield name, "clip(1).sum", changing_shapes(batches(), other)
    for name in workloads.WORKLOADS:
        if any(fnmatchcase(name, pattern) for pattern in options.workload):
            work = workloads.build(name, CPU)
            for quantity, race in RACES.items():
                if name in race.workloads and is_ours(race.contenders["exgrad"]) and ":" not in quantity:
                    yield name, quantity, fixed_shapes(work, race.contenders["exgrad"], other, options)


def figures(seconds):
    """Both sides in plain passes, and their ratio, which is taken round by round."""
    plain, this, other = (np.array(seconds[name]) for name in ("plain", "exgrad", "other"))
    low, ratio, high = np.percentile(this / other, [25, 50, 75])
    return {
        "this": np.median(this / plain),
        "other": np.median(other / plain),
        "ratio": ratio,
        "spread": (high - low) / ratio,
    }


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "checkout", type=Path, nargs="?", default=Path(), help="a folder that holds another version's exgrad/"
    )
    parser.add_argument("-w", "--workload", nargs="+", default=["*"], help="names or patterns")
    parser.add_argument("--warm-ups", type=int, default=3, help="untimed calls of each side")
    parser.add_argument("--budget", type=float, default=1.0, help="seconds for each side of each row")
    parser.add_argument("--rounds", type=int, default=13)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--quick", action="store_true", help="only the tiny MLP, and briefly")
    options = parser.parse_args()
    if not (options.checkout / "exgrad" / "__init__.py").exists():
        parser.error(f"{options.checkout} has no exgrad/ in it. Pass the root of a checkout.")
    if options.quick:
        options.workload = ["tiny-mlp"]
        options.budget = 0.02
    memory.settle_malloc()
    torch.set_num_threads(options.threads)
    random.seed(0)
    ratios = []
    for workload, quantity, seconds in rows(contenders_in(options.checkout), options):
        row = figures(seconds)
        ratios.append(row["ratio"])
        shown = "  ".join(f"{name} {value:6.2f}" for name, value in row.items())
        print(f"{workload:32}{quantity:20}{shown}", flush=True)
    if not ratios:
        parser.error("no workload matches.")
    print(f"ratio: {np.median(ratios):.2f} at the median, {max(ratios):.2f} at worst")


if __name__ == "__main__":
    main()
