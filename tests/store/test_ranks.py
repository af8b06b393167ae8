"""Two gloo processes against one, for the store and the tools that stand on it."""

import pytest
import torch
from torch.testing import assert_close

from exgrad import influence
from exgrad.cluster import cluster_gradients, coreset
from exgrad.store import GradientStore
from tests.cluster.test_ranks import shares
from tests.store.problems import OPTIONS, contents, half_build, problem
from tests.support.ranks import error_of, run_on_ranks


def measure(model, data, folder, group=None):
    store, queries = GradientStore.build(model, data, folder, group=group, **OPTIONS), problem(3, seed=1)[1]
    return {
        "in memory": contents(GradientStore.build(model, data, group=group, **OPTIONS)),
        "in a folder": contents(GradientStore(folder)),
        "exact": influence.scores(model, data, queries, chunk_size=8, group=group),
        "top": influence.top(model, data, queries, chunk_size=8, group=group),
        "sketched": influence.scores(model, store, queries, group=group),
        "coreset of stores": coreset([store], data, 9, group=group),
        "coreset": coreset([model], data, 9, chunk_size=8, group=group),
        "clusters": cluster_gradients(model, store, n_clusters=4, group=group).labels,
    }


def on_each_rank(rank, folder):
    model, (inputs, targets) = problem(size=41)
    model[1].running_mean += rank  # as after a step under DistributedDataParallel
    found = {
        name: measure(model, data, folder / name, True)
        for name, data in shares(rank, inputs, targets).items()
    }
    found["resumed"] = measure(model, (inputs, targets), folder / "resumed", True)
    broken = inputs.clone()
    broken[12] = torch.nan
    errors = {
        "different ways": error_of(GradientStore.build, model, (inputs, targets), seed=rank, group=True),
        "rows [12]": error_of(GradientStore.build, model, (broken, targets), group=True, **OPTIONS),
        "another map": error_of(GradientStore.build, model, (inputs, targets), folder / "slices", group=True),
        "must share": error_of(GradientStore.build, model, (inputs, targets), folder / str(rank), group=True),
        "their queries": error_of(influence.top, model, (inputs, targets), problem(3, rank)[1], group=True),
    }
    return found, errors


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stores")
    half_build(*problem(size=41), folder / "resumed")
    return run_on_ranks(on_each_rank, args=(folder,))


def test_ranks_give_what_one_process_does(results, tmp_path):
    expected = measure(*problem(size=41), tmp_path)
    for found, _ in results:
        assert_close(found, dict.fromkeys(found, expected))


def test_all_ranks_fail_together(results):
    for _, errors in results:
        assert {message: error for message, error in errors.items() if message not in (error or "")} == {}
