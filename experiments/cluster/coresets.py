"""Test accuracy after training from scratch on a tenth of the data: a coreset, CCS and random subsets.

python -m experiments.cluster.coresets letter.csv.gz
"""

import copy

import pandas as pd
import torch
import torch.nn.functional as F

from exgrad.cluster import coreset
from experiments import quick
from experiments.cluster.classifiers import MODELS, accuracy, descent, fresh, shuffled_batches, splits

SEEDS = quick.either((1, 2, 3), (1,))
BATCH_SIZE, RATE, CHECKPOINTS = 64, 0.05, 5


def checkpoints_of(name, train, steps, seed):
    model, found = fresh(name, train, seed), []
    step = descent(model, steps, RATE)
    for number, rows in enumerate(shuffled_batches(len(train[1]), BATCH_SIZE, steps), 1):
        step(F.cross_entropy(model(train[0][rows]), train[1][rows]))
        if (steps - number) % (steps // CHECKPOINTS) == 0:
            found.append(copy.deepcopy(model))
    return found[-CHECKPOINTS:]


@torch.no_grad()
def coverage_centric(models, train, size, left_out, strata=50):
    """CCS (Zheng et al., 2023): drop the lowest margins, then draw evenly from equally wide ranges of the rest."""
    logits, own = torch.stack([model(train[0]).softmax(1) for model in models]), F.one_hot(train[1]).bool()
    margins = (logits[:, own] - logits.masked_fill(own, 0).amax(2)).mean(0)
    rows = margins.argsort()[int(left_out * len(margins)) :]
    ranges = torch.bucketize(
        margins[rows], torch.linspace(margins[rows[0]], margins[rows[-1]], strata + 1)[1:-1]
    )
    groups, chosen = sorted(rows.split(ranges.bincount().tolist()), key=len), []
    for at, group in enumerate(groups):
        chosen += group[torch.randperm(len(group))[: (size - len(chosen)) // (len(groups) - at)]].tolist()
    return torch.tensor(chosen)


def trial(name, train, test, seed):
    total, size = len(train[1]), len(train[1]) // 10
    models = checkpoints_of(name, train, 5 * total // BATCH_SIZE, seed=100 + seed)
    subsets = {
        "random": torch.randperm(total)[:size],
        **{f"CCS, {share:.0%}": coverage_centric(models, train, size, share) for share in (0.1, 0.3)},
        "coreset": coreset(models, train, size, seed=seed, chunk_size=1000),
    }
    steps = 100 + 30 * size // BATCH_SIZE
    return {
        method: accuracy(checkpoints_of(name, [part[rows] for part in train], steps, seed)[-1], test)
        for method, rows in subsets.items()
    }


def main(letter_path):
    torch.set_num_threads(1)
    means = {}
    for data in quick.either(("Fashion-MNIST", "MNIST-5k", "letter"), ("letter",)):
        for name in MODELS:
            runs = pd.DataFrame([trial(name, *splits(data, letter_path), seed) for seed in SEEDS])
            means[data, name] = runs.mean()
            cells = [f"{runs[method].mean():.1f} ± {runs[method].std():.1f}" for method in runs]
            print("|", " | ".join([data, name, *cells]), "|", flush=True)
    print(pd.DataFrame(means).mean(axis=1).round(2).to_string())


if __name__ == "__main__":
    parser = quick.parser(__doc__)
    parser.add_argument("letter", nargs="?", help="UCI Letter Recognition, as a CSV file")
    main(parser.parse_args().letter)
