"""Variance, and steps and seconds to a target loss, for five ways to sample.

python -m experiments.cluster.sampling letter.csv.gz

Finished runs are kept in runs/, so the experiment can be stopped and continued. Seconds are process time on
one thread. They include clustering, and leave out the evaluations of the training loss.
"""

import json
import math
import sys
import time
from itertools import islice
from pathlib import Path
from statistics import median

import torch
import torch.nn.functional as F

from exgrad import ExgradError
from exgrad.cluster import StratifiedSampler, gradient_variance
from experiments import quick
from experiments.cluster.methods import BATCH_SIZE, CLUSTERINGS, METHODS, batches, norm_sampling_reduction
from experiments.cluster.report import report
from experiments.cluster.tasks import load_tasks

RUNS = quick.folder(Path(__file__).parent / "runs")
TUNING_SEED, SEEDS = 0, (1, 2, 3)
EVALUATIONS = quick.either(25, 2)  # per `task.steps`
PATIENCE = 2  # a run gives up after this many times `task.steps`


def fresh_model(task, seed):
    torch.manual_seed(seed)
    return task.make_model()


def descend(model, data, rate, stream):
    """SGD with momentum. Yields after each step."""
    optimizer = torch.optim.SGD(model.parameters(), rate, momentum=0.9)
    for rows, weights in stream:
        optimizer.zero_grad()
        (weights @ F.cross_entropy(model(data[0][rows]), data[1][rows], reduction="none")).backward()
        optimizer.step()
        yield


def train(task, method, rate, seed, max_steps, target=0.0):
    """The curve of (step, seconds, training loss), until the target is reached or training diverges."""
    model = fresh_model(task, seed)
    steps = descend(model, task.train, rate, batches(method, model, task.train, task.refresh, seed))
    stride, curve, seconds = task.steps // EVALUATIONS, [], 0.0
    for step in range(stride, max_steps + 1, stride):
        began = time.process_time()
        try:
            list(islice(steps, stride))
        except ExgradError:  # gradients that are not finite
            break
        seconds += time.process_time() - began
        with torch.no_grad():
            outputs = torch.cat([model(inputs) for inputs in task.train[0].split(250)])
        loss = F.cross_entropy(outputs, task.train[1]).item()
        if not loss < 10:
            break
        curve.append((step, seconds, loss))
        if loss <= target:
            break
    return curve


def best_rate(first, score):
    """Double or halve the rate until both neighbours score worse."""
    if quick.ON:
        return first, score(first)
    scores = {}
    rate = first
    while True:
        for candidate in (rate, rate * 2, rate / 2):
            if candidate not in scores:
                scores[candidate] = score(candidate)
        if (best := min(scores, key=scores.get)) == rate:
            return rate, scores[rate]
        rate = best


def lowest(curve):
    return min((loss for _, _, loss in curve), default=math.inf)


def race(task, method, target, first_rate):
    limit = PATIENCE * task.steps

    def score(rate):
        nonlocal limit
        curve = train(task, method, rate, TUNING_SEED, limit, target)
        if lowest(curve) > target:
            return math.inf, lowest(curve)
        limit = curve[-1][0]  # a slower rate need not finish
        return limit, lowest(curve)

    def outcome(rate):
        curves = [train(task, method, rate, seed, PATIENCE * task.steps, target) for seed in SEEDS]
        return {"rate": rate, "curves": curves}

    def median_steps(outcome):
        return median(curve[-1][0] if lowest(curve) <= target else math.inf for curve in outcome["curves"])

    rate, _ = best_rate(first_rate, score)
    # The target is the baseline's luckiest run on the tuning seed, which favours too high a rate for it.
    rates = (rate, rate / 2) if method == "uniform" else (rate,)
    return min(map(outcome, rates), key=median_steps)


def at_checkpoint(task, rate, seed):
    """Variances, from a model that has had a quarter of the steps."""
    model, data = fresh_model(task, seed), task.train
    list(islice(descend(model, data, rate, batches("uniform", model, data, None, seed)), task.steps // 4))
    clusterings = {method: cluster(model, data, seed) for method, cluster in CLUSTERINGS.items()}
    reductions = {
        method: gradient_variance(model, data, StratifiedSampler(clustering, BATCH_SIZE)).reduction
        for method, clustering in clusterings.items()
    }
    reductions["gradient norm"] = norm_sampling_reduction(model, data, BATCH_SIZE)
    return {"reduction": reductions}


def kept(task, name, compute, *arguments):
    path = RUNS / f"{task.name} - {name}.json"
    if not path.exists():
        print(path.stem, file=sys.stderr, flush=True)
        path.with_suffix(".part").write_text(json.dumps(compute(*arguments)))
        path.with_suffix(".part").rename(path)
    return json.loads(path.read_text())


def run(task):
    def uniform_loss(rate):
        return lowest(train(task, "uniform", rate, TUNING_SEED, task.steps))

    rate, target = kept(task, "target", best_rate, task.first_rate, uniform_loss)
    return {
        "target": target,
        "races": {method: kept(task, method, race, task, method, target, rate) for method in METHODS},
        "checkpoints": [kept(task, f"checkpoint {seed}", at_checkpoint, task, rate, seed) for seed in SEEDS],
    }


def main(letter_path):
    torch.set_num_threads(1)
    RUNS.mkdir(exist_ok=True)
    tasks = list(load_tasks(letter_path))
    for task in tasks:  # imports and first calls stay out of the timings
        CLUSTERINGS["gradient clusters"](task.make_model(), [part[:200] for part in task.train], 0)
    report({task.name: run(task) for task in tasks}, quick.folder("docs/images"))


if __name__ == "__main__":
    parser = quick.parser(__doc__)
    parser.add_argument("letter", nargs="?", help="UCI Letter Recognition, as a CSV file")
    main(parser.parse_args().letter)
