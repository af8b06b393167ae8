"""How far each partition cuts the variance of a batch of 128: a 784-64-10 MLP after 5 epochs on 4,000 digits.

python -m experiments.cluster.mnist_variance
"""

from statistics import mean

import pandas as pd
import torch
import torch.nn.functional as F
from sklearn.cluster import KMeans
from torch import nn

from exgrad.cluster import Clustering, StratifiedSampler, cluster_gradients, gradient_variance
from experiments import quick
from experiments.cluster.methods import norm_sampling_reduction
from experiments.datasets import mnist_5k

BATCH_SIZE = 128
OPTIMIZERS = {
    "SGD 0.1": lambda parameters: torch.optim.SGD(parameters, 0.1),
    "Adam 0.001": lambda parameters: torch.optim.Adam(parameters, 1e-3),
    "SGD 0.1, momentum 0.9": lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.9),
}


def train_epoch(model, optimizer, inputs, targets):
    for rows in torch.randperm(len(inputs)).split(BATCH_SIZE):
        optimizer.zero_grad()
        F.cross_entropy(model(inputs[rows]), targets[rows]).backward()
        optimizer.step()


def reductions(digits, make_optimizer, seed):
    torch.manual_seed(seed)
    rows = torch.randperm(len(digits[1]))[:4000]
    data = digits[0][rows], digits[1][rows]
    model = nn.Sequential(nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 10))
    optimizer = make_optimizer(model.parameters())
    for _ in range(5):
        train_epoch(model, optimizer, *data)

    def reduction(clustering):
        return gradient_variance(model, data, StratifiedSampler(clustering, BATCH_SIZE)).reduction

    default = cluster_gradients(model, data, seed=seed)
    kmeans = KMeans(64, n_init=1, random_state=seed).fit_predict(default.features.numpy())
    found = {
        "classes": reduction(Clustering(data[1])),
        "clusters of inputs": reduction(
            cluster_gradients(model, data, on="inputs", within_class=True, seed=seed)
        ),
        "gradient norm": norm_sampling_reduction(model, data, BATCH_SIZE),
        "plain k-means on gradients": reduction(
            Clustering(kmeans, Clustering(kmeans, features=default.features).variances)
        ),
        "defaults": reduction(default),
    }
    train_epoch(model, optimizer, *data)
    return {**found, "defaults, one epoch stale": reduction(default)}, default


def main():
    quick.parser(__doc__).parse_args()
    digits, table = mnist_5k(), {}
    for name, make_optimizer in list(OPTIMIZERS.items())[: quick.either(None, 1)]:
        runs, clusterings = zip(
            *(reductions(digits, make_optimizer, seed) for seed in range(quick.either(3, 1))), strict=True
        )
        by_method = {method: [run[method] for run in runs] for method in runs[0]}
        table[name] = {key: f"{mean(xs):.1f} ({min(xs):.1f}-{max(xs):.1f})" for key, xs in by_method.items()}
    print(pd.DataFrame(table).to_string())
    clusterings[0].plot().savefig(quick.folder("docs/images") / "cluster-mnist.png", dpi=90)


if __name__ == "__main__":
    main()
