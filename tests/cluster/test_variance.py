"""Unbiasedness and the variance formula, against a list of every batch that can be drawn."""

import itertools
import math
from collections import Counter

import pytest
import torch

from exgrad import ExgradError
from exgrad.cluster import Clustering, StratifiedSampler, cluster_gradients, gradient_variance
from tests.cluster.problems import loop_gradients, problem
from tests.store.problems import Deep

MODEL, DATA = problem(size=8)
GRADIENTS = loop_gradients(MODEL, DATA)


def own(labels, variances):
    return lambda: Clustering(labels, torch.tensor(variances, dtype=torch.float64))


CLUSTERINGS = {
    "found": lambda: cluster_gradients(MODEL, DATA, n_clusters=2),
    "more clusters than places": lambda: cluster_gradients(MODEL, DATA, n_clusters=6),
    "one example each": lambda: cluster_gradients(MODEL, DATA, n_clusters=8),
    "awkward rounding": own([0, 1, 0, 1, 0, 0, 1, 0], [1.0, 1.7]),
    "a zero variance": own([0, 0, 0, 0, 1, 1, 2, 2], [0.0, 1.0, 50.0]),
    "all variances zero": own([0, 1, 2, 3, 4, 0, 0, 0], [0.0] * 5),
}


def every_batch(sampler):
    """Each possible batch with its probability, from the design and not from the weights."""
    strata = sampler._strata
    members = [(strata.labels == s).nonzero()[0].tolist() for s in range(sampler.batch_size)]
    return {
        frozenset(rows): math.prod(strata.probabilities[list(rows)]) for rows in itertools.product(*members)
    }


@pytest.mark.parametrize("batch_size", [1, 3, 5, 7, 8])
@pytest.mark.parametrize("name", CLUSTERINGS)
def test_mean_and_variance_over_every_batch(name, batch_size):
    sampler = StratifiedSampler(CLUSTERINGS[name](), batch_size)
    batches, full = every_batch(sampler), GRADIENTS.mean(0)
    chances = torch.tensor(list(batches.values()))
    estimates = torch.stack([sampler.weights[list(rows)] @ GRADIENTS[list(rows)] for rows in batches])
    assert float(chances.sum()) == pytest.approx(1, abs=1e-12)
    torch.testing.assert_close(chances @ estimates, full, rtol=0, atol=1e-12)

    subsets = itertools.combinations(range(8), batch_size)
    uniform = torch.stack([GRADIENTS[list(rows)].mean(0) for rows in subsets])
    variance = gradient_variance(MODEL, DATA, sampler, chunk_size=3)
    assert variance.stratified == pytest.approx(
        float(chances @ (estimates - full).square().sum(1)), abs=1e-11
    )
    assert variance.uniform == pytest.approx(float((uniform - full).square().sum(1).mean()), abs=1e-11)


@pytest.mark.parametrize("name", CLUSTERINGS)
def test_batches_really_come_that_often(name):
    sampler = StratifiedSampler(CLUSTERINGS[name](), 3)
    batches, draws = every_batch(sampler), 1500
    # Batches of one epoch depend on each other, so count one of each, taking every place in turn.
    seen = Counter(frozenset(list(sampler)[epoch % len(sampler)]) for epoch in range(draws))
    assert seen.keys() <= batches.keys()
    for rows, chance in batches.items():
        assert abs(seen[rows] - draws * chance) < 4.5 * math.sqrt(draws * chance * (1 - chance))


def test_little_memory_changes_nothing():
    sampler = StratifiedSampler(CLUSTERINGS["found"](), 5)
    whole, in_passes = (gradient_variance(MODEL, DATA, sampler, max_bytes=size) for size in (2**30, 600))
    assert in_passes.uniform == pytest.approx(whole.uniform, rel=1e-12)
    assert in_passes.stratified == pytest.approx(whole.stratified, rel=1e-12)
    assert whole.reduction == whole.uniform / whole.stratified


def test_each_layers_factors_are_dropped_as_the_pass_goes_by():
    model, labels = Deep(), torch.arange(8) % 2
    gradient_variance(model, (torch.randn(8, 512, 64), labels), StratifiedSampler(Clustering(labels), 2))
    assert model.most_alive <= 4


def test_a_full_batch_gains_nothing():
    assert gradient_variance(MODEL, DATA, StratifiedSampler(Clustering([0] * 8), 8)).reduction == 1


def test_bad_input():
    sampler = StratifiedSampler(Clustering([0] * 8), 2)
    with pytest.raises(ExgradError, match="Pass a StratifiedSampler"):
        gradient_variance(MODEL, DATA, sampler.clustering)
    with pytest.raises(ExgradError, match="covers 8 examples, but the data has 24"):
        gradient_variance(*problem(), sampler)
    inputs = DATA[0].clone()
    inputs[6] = torch.nan
    with pytest.raises(ExgradError, match=r"rows \[6\]"):
        gradient_variance(MODEL, (inputs, DATA[1]), sampler)
