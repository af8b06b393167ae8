"""Five ways to draw batches. Each is an endless stream of (rows, weights)."""

import torch

import exgrad
from exgrad.cluster import Clustering, StratifiedSampler, cluster_gradients
from exgrad.data import Runner

BATCH_SIZE = 128
CHUNK_SIZE = 1000
MIN_RATE = 0.25  # the sampler's default, which sampling by norm gets too

CLUSTERINGS = {
    "classes": lambda model, data, seed: Clustering(data[1]),
    "input clusters": lambda model, data, seed: cluster_gradients(
        model, data, on="inputs", within_class=True, seed=seed
    ),
    "gradient clusters": lambda model, data, seed: cluster_gradients(
        model, data, chunk_size=CHUNK_SIZE, seed=seed
    ),
}
METHODS = ["uniform", "classes", "input clusters", "gradient norm", "gradient clusters"]


def batches(method, model, data, refresh, seed):
    if method == "uniform":
        return _reshuffled(len(data[1]))
    if method == "gradient norm":
        return _by_norm(model, data, refresh)
    return _stratified(method, model, data, refresh, seed)


def _reshuffled(size):
    weights = torch.full((BATCH_SIZE,), 1 / BATCH_SIZE)
    while True:
        for rows in torch.randperm(size)[: size - size % BATCH_SIZE].split(BATCH_SIZE):
            yield rows, weights


def _stratified(method, model, data, refresh, seed):
    sampler = StratifiedSampler(CLUSTERINGS[method](model, data, seed), BATCH_SIZE, seed=seed)
    loader = sampler.loader((data[1], None))  # the training loop fetches the inputs, for all methods alike
    while True:
        for _, rows, weights in loader:
            yield rows, weights
            if method == "gradient clusters" and sampler.age >= refresh:
                options = {"warm_start": sampler.clustering, "chunk_size": CHUNK_SIZE, "seed": seed}
                sampler.update(cluster_gradients(model, data, **options))


def _by_norm(model, data, refresh):
    while True:
        norms = torch.cat([gradients.norms() for gradients in _gradients(model, data)])
        if not norms.isfinite().all():
            raise exgrad.ExgradError("Training diverged.")
        chances = _chances(norms)
        for rows in torch.multinomial(chances, refresh * BATCH_SIZE, replacement=True).split(BATCH_SIZE):
            yield rows, 1 / (len(norms) * BATCH_SIZE * chances[rows])


def _gradients(model, data):
    runner = Runner(model, data, chunk_size=CHUNK_SIZE)
    return (exgrad.gradients(runner.forward(batch)[0], model) for batch in runner)


def _chances(norms):
    """Proportional to the norms, but at least MIN_RATE / N."""
    floor = MIN_RATE / len(norms)
    excess = (norms / norms.sum() - floor).clamp(min=0)
    return floor + (1 - MIN_RATE) * excess / excess.sum()


def norm_sampling_reduction(model, data, batch_size):
    """Uniform sampling's variance over that of independent draws by gradient norm."""
    norms, total = [], 0
    for gradients in _gradients(model, data):
        norms.append(gradients.norms().double())
        total = total + torch.cat([part.flatten() for part in gradients.sum().values()])
    norms = torch.cat(norms)
    size = len(norms)
    squared_mean = (total / size).square().sum()
    uniform = (norms.square().mean() - squared_mean) * (size - batch_size) / (size - 1)
    return float(uniform / ((norms.square() / _chances(norms)).sum() / size**2 - squared_mean))
