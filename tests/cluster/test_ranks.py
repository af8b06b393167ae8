"""Two gloo processes against one."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from exgrad.cluster import StratifiedSampler, cluster_gradients, gradient_variance
from tests.cluster.problems import problem
from tests.support.ranks import error_of, run_on_ranks

OPTIONS = {"n_clusters": 5, "sketch_dim": 16}


def shares(rank, inputs, targets):
    dataset = TensorDataset(inputs, targets)
    return {
        "padded and shuffled": DataLoader(dataset, batch_size=8, sampler=DistributedSampler(dataset)),
        "slices": [(inputs[:9], targets[:9]), (inputs[9:], targets[9:])][rank],
        "first rank empty": [(inputs[:0], targets[:0]), (inputs, targets)][rank],
        "identical": (inputs, targets),
    }


def measure(model, data, group=None):
    options = {"chunk_size": 8, "group": group}
    clustering = cluster_gradients(model, data, **OPTIONS, **options)
    variance = gradient_variance(model, data, StratifiedSampler(clustering, 9), max_bytes=1000, **options)
    return {
        "labels": clustering.labels,
        "variances": clustering.variances,
        "features": clustering.features,
        "weights": StratifiedSampler(clustering, 9).weights,
        "within class": cluster_gradients(model, data, within_class=True, **OPTIONS, **options).labels,
        "inputs": cluster_gradients(model, data, on="inputs", **OPTIONS, **options).labels,
        "gradient variance": torch.tensor([variance.uniform, variance.stratified], dtype=torch.float64),
    }


def train(model, data, group=None):
    """Two epochs with an odd batch size, clustering again every third step."""
    sampler = StratifiedSampler(cluster_gradients(model, data, group=group, **OPTIONS), 9, group=group)
    optimizer, batches = torch.optim.SGD(model.parameters(), 0.3), []
    for _ in range(2):
        for (inputs, targets), rows, weights in sampler.loader(data):
            optimizer.zero_grad()
            (weights * F.cross_entropy(model(inputs), targets, reduction="none")).sum().backward()
            optimizer.step()
            batches.append(rows.tolist())
            if sampler.age >= 3:
                sampler.update(cluster_gradients(model, data, warm_start=sampler.clustering, group=group))
    return nn.utils.parameters_to_vector(model.parameters()).detach(), batches


def on_each_rank(rank):
    group = dist.group.WORLD
    model, (inputs, targets) = problem(size=41)
    found = {name: measure(model, data, group) for name, data in shares(rank, inputs, targets).items()}

    def fails_on_rank_1(outputs, targets):
        if rank == 1:
            raise RuntimeError("out of memory")
        return F.cross_entropy(outputs, targets, reduction="none")

    poisoned = inputs.clone()
    poisoned[30] = torch.nan
    data, clustering = (inputs, targets), cluster_gradients(model, (inputs, targets), **OPTIONS)
    sampler = StratifiedSampler(clustering, 9)
    options = {"group": group, "chunk_size": 8}
    found["errors"] = {
        "rows [30] are not": error_of(
            cluster_gradients, model, shares(rank, poisoned, targets)["slices"], **options
        ),
        "out of memory": error_of(cluster_gradients, model, data, loss=fails_on_rank_1, **options),
        "of memory": error_of(gradient_variance, model, data, sampler, loss=fails_on_rank_1, **options),
        "fewer than the 3": error_of(
            cluster_gradients, model, data, n_clusters=2, within_class=True, **options
        ),
        "seed=-1": error_of(cluster_gradients, model, data, seed=-rank, **options),
        "same seed": error_of(cluster_gradients, model, data, seed=rank, **options),
        "ranks differ": error_of(StratifiedSampler, clustering, 9, seed=rank, group=group),
        "without an example": error_of(StratifiedSampler, clustering, 1, group=group),
    }
    found["training"] = train(nn.parallel.DistributedDataParallel(model), data, group)
    return found


@pytest.fixture(scope="module")
def found():
    return run_on_ranks(on_each_rank)


@pytest.mark.parametrize("share", ["padded and shuffled", "slices", "first rank empty", "identical"])
def test_each_rank_gets_the_result_of_one_process(found, share):
    expected = measure(*problem(size=41))
    for rank in found:
        torch.testing.assert_close(rank[share], expected, rtol=0, atol=1e-8)


def test_data_parallel_training_equals_one_process(found):
    parameters, batches = train(*problem(size=41))
    for rank in found:
        torch.testing.assert_close(rank["training"][0], parameters, rtol=0, atol=1e-8)
    first, second = (rank["training"][1] for rank in found)
    assert [sorted(a + b) for a, b in zip(first, second, strict=True)] == [sorted(rows) for rows in batches]
    assert {len(rows) for rows in first} == {len(rows) for rows in second} == {4, 5}


def test_an_error_on_one_rank_is_raised_on_both(found):
    for rank in found:
        for message, error in rank["errors"].items():
            assert message in str(error)
