"""Time this checkout beside an earlier commit, in one process, on every race that exgrad takes part in."""

import argparse
import importlib
import io
import json
import random
import subprocess
import sys
import tarfile
import tempfile
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import nn

from . import memory, render, results, workloads
from .contenders import autograd, ours
from .measure import seconds_of, take_turns
from .races import RACES

HERE = Path(__file__).parent
MARKERS = "<!-- baseline -->", "<!-- end of baseline -->"
NEWER = "private_step", "sketch", "hessian_norms"  # races that the first release cannot run
CPU = torch.device("cpu")


def contenders_at(commit, folder):
    """A second copy of `contenders.ours`, bound to that commit's exgrad."""
    archive = subprocess.run(
        ["git", "archive", commit, "exgrad"], cwd=HERE.parents[1], capture_output=True, check=True
    )
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")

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


def bound_to(module, contender):
    if isinstance(contender, partial):
        return partial(bound_to(module, contender.func), **contender.keywords)
    return getattr(module, contender.__name__)


def fixed_shapes(work, contender, earlier, options):
    """Each call's seconds in each round."""
    calls = {
        "plain": autograd.plain(work),
        "exgrad": contender(work),
        "exgrad-then": bound_to(earlier, contender)(work),
    }
    for name, call in calls.items():
        for _ in range(options.warm_ups if name == "exgrad-then" else 1):
            call.run()
    turns = take_turns(calls, options.budget, options.rounds, CPU)
    return {name: [np.median(times) for times in rounds.values()] for name, rounds in turns.items()}


def changing_shapes(batches, earlier):
    """Each batch has a shape that no earlier call had. Only the first, which warms up, is not timed."""
    seconds = {"plain": [], "exgrad": [], "exgrad-then": []}
    for work in batches:
        calls = dict(
            zip(
                seconds,
                (autograd.plain(work), ours.clipped_sum(work), earlier.clipped_sum(work)),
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


def rows(earlier, options):
    """Yields (workload, quantity, seconds)."""
    for name, batches in (
        ("mlp, new sizes", batches_of_new_sizes),
        ("narrow transformer, new lengths", batches_of_new_lengths),
    ):
        if any(fnmatchcase(name, pattern) for pattern in options.workload):
            yield name, "clip(1).sum", changing_shapes(batches(), earlier)
    for name in workloads.WORKLOADS:
        if any(fnmatchcase(name, pattern) for pattern in options.workload):
            work = workloads.build(name, CPU)
            for quantity, race in RACES.items():
                if name in race.workloads and ":" not in quantity and quantity not in NEWER:
                    yield name, quantity, fixed_shapes(work, race.contenders["exgrad"], earlier, options)


def figures(seconds):
    plain, now, then = (np.array(seconds[name]) for name in ("plain", "exgrad", "exgrad-then"))
    low, ratio, high = np.percentile(now / then, [25, 50, 75])
    found = {"now": np.median(now / plain), "then": np.median(then / plain), "ratio": ratio}
    return {
        name: round(float(value), 3) for name, value in (found | {"spread": (high - low) / ratio}).items()
    }


def markdown(stored):
    machine, commit = stored["machine"], stored["commit"]
    lines = [
        [
            f"`{quantity}`",
            workload,
            *map(render.number, (row["now"], row["then"])),
            render.number(row["ratio"]) + render.spread(row),
        ]
        for workload, quantities in stored["rows"].items()
        for quantity, row in quantities.items()
    ]
    heading = f"{machine['processor']} ({machine['threads']} threads), torch {machine['torch']}."
    return f"{heading}\n\n" + render.table(["quantity", "workload", "exgrad", f"at {commit}", "ratio"], lines)


def main():
    parser = argparse.ArgumentParser(prog="python -m experiments.benchmark.baseline", description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("-w", "--workload", nargs="+", default=["*"], help="names or patterns")
    parser.add_argument("--warm-ups", type=int, default=6, help="untimed calls of the earlier commit")
    parser.add_argument("--budget", type=float, default=1.0, help="seconds for each side of each row")
    parser.add_argument("--rounds", type=int, default=13)
    parser.add_argument(
        "--results", type=Path, default=HERE / "baseline.json", help="the JSON file to merge into"
    )
    parser.add_argument("--page", type=Path, help="a page whose table to rewrite")
    options = parser.parse_args()
    memory.settle_malloc(), torch.set_num_threads(2), random.seed(0)
    stored = {"format_version": 1, "machine": results.machine(CPU, 2), "commit": options.commit, "rows": {}}
    if options.results.exists() and (old := json.loads(options.results.read_text())) | {"rows": {}} == stored:
        stored = old
    with tempfile.TemporaryDirectory() as folder:
        for workload, quantity, seconds in rows(contenders_at(options.commit, folder), options):
            row = stored["rows"].setdefault(workload, {})[quantity] = figures(seconds)
            print(f"{workload:32}{quantity:20}{row}", flush=True)
            options.results.write_text(json.dumps(stored, indent=1) + "\n")
    if options.page:
        render.replace_block(options.page, MARKERS, markdown(stored))


if __name__ == "__main__":
    main()
