"""Two gloo processes against one."""

import pandas as pd
import pytest
import torch
import torch.distributed as dist
from pytest import approx
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DistributedSampler

from exgrad.sharpness import Monitor
from tests.optim.problems import batches, forward, network, part
from tests.sharpness import dense
from tests.sharpness.measures import MEASURES
from tests.support.ranks import error_of, run_on_ranks

SHARES = ("padded sampler", "uneven slices", "one rank empty")


def monitored(rank=None):
    """Three steps of two calls each. In the last, one rank has no examples."""
    model = network()
    wrapped, cuts = (model, None) if rank is None else (DistributedDataParallel(model), [3, 2, 6])
    optimizer = torch.optim.SGD(model.parameters(), 0.2)
    monitor = Monitor(wrapped, accumulation=2, sharpness_every=2, optimizer=optimizer, group=rank is not None)
    for call, batch in enumerate(batches(6, 6)):
        mine = slice(6) if cuts is None else slice(cuts[call // 2], 6) if rank else slice(cuts[call // 2])
        losses = forward(wrapped, part(batch, mine))[0]
        refusal = rank is None or error_of(monitor.observe, losses, [0.5] if rank else None)
        assert refusal is True or "rows" in refusal
        monitor.observe(losses, torch.arange(6 * call, 6 * call + 6)[mine])
        (losses.sum() * (1 if rank is None else 2) / 12).backward()
        if call % 2:
            optimizer.step()
            optimizer.zero_grad()
    return monitor.history()


def on_each_rank(rank):
    model, data, loss = problem = dense.problem("convex")
    options = {"loss": loss, "group": dist.group.WORLD}
    shares = {
        "padded sampler": problem.loader(4, sampler=DistributedSampler(range(11))),
        "uneven slices": tuple(part.split([8, 3])[rank] for part in data),
        "one rank empty": tuple(part.split([0, 11])[rank] for part in data),
    }
    mine, wrapped, results = shares["uneven slices"], DistributedDataParallel(model), {}

    def failing_at(call):
        calls = iter(range(10**6))
        return lambda *pair: 1 / 0 if rank == 1 and next(calls) == call else loss(*pair)

    # Failures come first, so that the results after them show that the ranks are still in step.
    poisoned = mine[0] * (torch.nan if rank == 1 else 1), mine[1]
    for name, measure in MEASURES.items():
        results[name, "nan"] = error_of(measure, model, poisoned, **options)
        results[name, "raises"] = error_of(measure, model, mine, **{**options, "loss": failing_at(1)})
    for name in ("stability", "rise"):
        late = {**options, "loss": failing_at(20), "chunk_size": 2}
        results[name, "raises late"] = error_of(MEASURES[name], model, mine, **late)
    results["weights restored"] = torch.equal(problem.weights, dense.problem("convex").weights)
    torch.manual_seed(rank)
    results["weights differ"] = error_of(MEASURES["rise"], torch.nn.Linear(3, 2).double(), mine, **options)
    for name, measure in MEASURES.items():
        for share in SHARES:
            results[name, share] = measure(wrapped, shares[share], **options)
    tanh = dense.problem("tanh")
    results["network"] = MEASURES["non_uniformity"](tanh.model, tanh.data, chunk_size=6, group=True)
    results["monitor"] = monitored(rank)
    return results


@pytest.fixture(scope="module")
def ranks():
    return run_on_ranks(on_each_rank)


@pytest.mark.parametrize("name", MEASURES)
def test_all_ranks_match_one_process(ranks, name):
    model, data, loss = dense.problem("convex")
    alone = MEASURES[name](model, data, loss=loss)
    for share in SHARES:
        assert ranks[0][name, share] == ranks[1][name, share] == approx(alone, rel=1e-8), share


def test_the_same_data_on_both_ranks_is_split(ranks):
    expected = [dense.top(dense.moments("tanh")[1]) ** 0.5]
    assert ranks[0]["network"] == ranks[1]["network"] == approx(expected, rel=1e-8)


@pytest.mark.parametrize("name", MEASURES)
def test_a_failure_on_one_rank_is_raised_on_both(ranks, name):
    assert all("not finite for 3 of 11 examples (row 8" in results[name, "nan"] for results in ranks)
    assert ranks[0][name, "raises"].startswith("ExgradError: rank 1 failed with ZeroDivisionError")
    assert ranks[1][name, "raises"].startswith("ZeroDivisionError")


def test_a_failure_in_mid_iteration(ranks):
    for results in ranks:
        assert "ZeroDivisionError" in results["stability", "raises late"]
        assert "ZeroDivisionError" in results["rise", "raises late"]
        assert results["weights restored"]


def test_different_weights_are_refused(ranks):
    assert all("different weights" in results["weights differ"] for results in ranks)


def test_a_monitor_reads_the_joined_batch(ranks):
    for found in ranks:
        pd.testing.assert_frame_equal(found["monitor"], monitored(), rtol=1e-8)
