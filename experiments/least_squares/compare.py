"""Levenberg-Marquardt with its defaults against tuned Adam and L-BFGS, for equal seconds on one thread.

python -m experiments.least_squares.compare tune [PROBLEM ...]    # the rivals' settings
python -m experiments.least_squares.compare race [PROBLEM ...]    # the table and the plot; both resume
"""

import argparse
import json
import math
from dataclasses import replace
from pathlib import Path

import torch

from experiments.least_squares import report
from experiments.least_squares.methods import METHODS, Budget
from experiments.least_squares.problems import PROBLEMS
from experiments.least_squares.runs import Runs

RUNS = Path(__file__).parent / "runs" / "runs.jsonl"
TUNING_SEED, SEEDS = 0, (1, 2, 3)
RATES, HISTORIES, ADAM_SHARES = (
    (0.003, 0.01, 0.03, 0.1, 0.3, 1.0),
    (10, 30, 100, 300, 1000),
    (0.1, 0.3, 0.6, 0.9),
)
MEASUREMENTS = 40


def train(problem, method, options, seed):
    """``[(seconds, steps, error)]``. Only steps that end within the budget count."""
    torch.manual_seed(seed)
    model = problem.network()
    residuals = problem.closure(model, problem.points())
    curve = [(0.0, 0, problem.error(model))]
    budget = Budget(problem.seconds)
    for steps, _ in enumerate(METHODS[method](model, residuals, budget, **options), start=1):
        seconds = budget.elapsed
        if seconds > problem.seconds:
            break
        if seconds >= min(curve[-1][0] + problem.seconds / MEASUREMENTS, 0.985 * problem.seconds):
            curve.append((seconds, steps, budget.off_the_clock(lambda: problem.error(model))))
    return curve


def curve(runs, name, method, options, seed):
    key = name, method, json.dumps(options), seed
    return runs.curve(key, lambda: train(PROBLEMS[name], method, options, seed))


def tuned(runs, name):
    """Each method's options. From the second or third value of a list, a search moves on while the error falls."""

    def best(method, option, values, start, **fixed):
        def error(at):
            final = curve(runs, name, method, {option: values[at], **fixed}, TUNING_SEED)[-1][2]
            return final if math.isfinite(final) else math.inf

        neighbours = (at for at in (start + 1, start - 1) if 0 <= at < len(values))
        better = next((at for at in neighbours if error(at) < error(start)), None)
        return (
            {option: values[start], **fixed}
            if better is None
            else best(method, option, values, better, **fixed)
        )

    adam, lbfgs = best("Adam", "lr", RATES, 2), best("L-BFGS", "history", HISTORIES, 2)
    both = best("Adam, then L-BFGS", "until", ADAM_SHARES, 1, **adam, **lbfgs)
    return dict(zip(METHODS, ({}, adam, lbfgs, both), strict=True))


def race(runs, name):
    settings = tuned(runs, name)
    by_seed = [
        {method: curve(runs, name, method, settings[method], seed) for method in METHODS} for seed in SEEDS
    ]
    return {method: [curves[method] for curves in by_seed] for method in METHODS}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("stage", nargs="?", choices=["tune", "race"], default="race")
    parser.add_argument("problems", nargs="*", default=list(PROBLEMS), help=", ".join(PROBLEMS))
    parser.add_argument("--quick", action="store_true", help="a moment of each method, with nothing stored")
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.optim.SGD([torch.zeros(1)])  # the first optimizer of a process spends a second on imports
    if options.quick:
        problem = replace(PROBLEMS["regression"], seconds=0.1)
        settings = {}, {"lr": 0.03}, {"history": 10}, {"lr": 0.03, "history": 10, "until": 0.5}
        curves = {m: [train(problem, m, chosen, 1)] for m, chosen in zip(METHODS, settings, strict=True)}
        report.print_errors({"regression": curves})
        return
    runs = Runs(RUNS)
    for name in options.problems:
        print(name, tuned(runs, name), flush=True)
    if options.stage == "race":
        results = {name: race(runs, name) for name in options.problems}
        report.print_errors(results)
        if len(results) == len(PROBLEMS):
            report.plot(results)


if __name__ == "__main__":
    main()
