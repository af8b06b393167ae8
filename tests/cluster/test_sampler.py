import io
import itertools
import json
import pickle
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, Subset, TensorDataset

from exgrad import ExgradError
from exgrad.cluster import Clustering, StratifiedSampler, undersample

LABELS = torch.arange(60) % 3
FIRST, SECOND = Clustering(LABELS, [1.0, 4.0, 49.0]), Clustering(LABELS, [49.0, 4.0, 1.0])
ROWS = TensorDataset(torch.arange(60))


def endless(iterable):
    return itertools.chain.from_iterable(itertools.repeat(iterable))


def test_draws_follow_size_times_spread():
    sizes, spreads = torch.tensor([400, 100, 50]), torch.tensor([1.0, 2.0, 12.0])
    clustering = Clustering(torch.arange(3).repeat_interleave(sizes), spreads**2)
    for rows in StratifiedSampler(clustering, 24):
        assert clustering.labels[rows].bincount().tolist() == [8, 4, 12]
    rows, weights = undersample(clustering, 48)
    assert clustering.labels[rows].bincount().tolist() == [16, 8, 24]
    torch.testing.assert_close(clustering.labels[rows].bincount(weights), sizes / 550)


def test_draws_follow_them_on_average_when_clusters_outnumber_the_places():
    spreads = torch.tensor([1.0, 3.0]).repeat(20)
    clustering = Clustering(torch.arange(40).repeat_interleave(10), spreads**2)
    rows = torch.tensor(list(itertools.islice(endless(StratifiedSampler(clustering, 5)), 1000)))
    assert (clustering.labels[rows] % 2).double().mean() == pytest.approx(0.75, abs=0.025)


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(
    clusters=st.lists(st.tuples(st.integers(1, 40), st.sampled_from([0, 1e-30, 0.3, 1, 1e12])), min_size=1),
    share=st.floats(0, 1),
    min_rate=st.sampled_from([0.01, 0.25, 1]),
    with_norms=st.booleans(),
)
def test_any_design_is_unbiased_and_starves_nobody(clusters, share, min_rate, with_norms):
    sizes, variances = torch.tensor(clusters, dtype=torch.float64).T
    state = Clustering(torch.arange(len(sizes)).repeat_interleave(sizes.long()), variances).state_dict()
    total = len(state["labels"])
    if with_norms:
        state["norms"] = variances[state["labels"]] * (torch.arange(total) % 3)
    size = max(1, round(share * total))
    sampler = StratifiedSampler(Clustering.from_state_dict(state), size, min_rate=min_rate)
    rows = next(iter(sampler))
    assert len(set(rows)) == len(rows) == size
    chances = 1 / (total * sampler.weights)
    strata = torch.from_numpy(sampler._strata.labels)
    torch.testing.assert_close(strata.bincount(chances), torch.ones(size, dtype=torch.float64))
    assert chances.min() >= 0.5 * min_rate * size / total * (1 - 1e-9)


def test_an_easy_cluster_keeps_its_least_rate():
    clustering = Clustering([0] * 900 + [1] * 100, [0.0, 1.0])
    assert (torch.tensor(next(iter(StratifiedSampler(clustering, 40)))) < 900).sum() == 9
    assert (torch.tensor(next(iter(StratifiedSampler(clustering, 40, min_rate=0.5)))) < 900).sum() == 18


def test_draws_spread_along_a_cluster():
    values = torch.randperm(100, generator=torch.Generator().manual_seed(0))
    rows, _ = undersample(Clustering([0] * 100, features=values[:, None].expand(100, 2)), 10)
    assert sorted((values[rows] // 10).tolist()) == list(range(10))


def test_an_epoch_goes_through_equally_likely_examples_once_each():
    sampler = StratifiedSampler(Clustering(LABELS), 6)
    for _ in range(2):
        assert sorted(itertools.chain.from_iterable(sampler)) == list(range(60))


def test_epochs_and_seeds_differ_but_repeat():
    state = torch.get_rng_state()
    sampler = StratifiedSampler(FIRST, 8)
    first, second = list(sampler), list(sampler)
    assert len(first) == len(second) == len(sampler) == 8
    assert first != second
    assert first == list(StratifiedSampler(FIRST, 8)) != list(StratifiedSampler(FIRST, 8, seed=1))
    assert torch.get_rng_state().equal(state)


def test_a_batch_larger_than_the_data_is_the_data():
    assert sorted(*StratifiedSampler(FIRST, 100)) == list(range(60))


def test_as_batch_sampler_with_workers():
    loader = DataLoader(ROWS, batch_sampler=StratifiedSampler(FIRST, 10), num_workers=2)
    assert [rows.tolist() for (rows,) in loader] == list(StratifiedSampler(FIRST, 10))


@pytest.mark.parametrize("dataset", [ROWS, Subset(ROWS, range(60)), (torch.arange(60), None)])
def test_the_loader_gives_the_same_batches_with_their_weights(dataset):
    sampler = StratifiedSampler(FIRST, 10)
    loader = sampler.loader(dataset)
    assert len(loader) == 6
    for (batch, rows, weights), expected in zip(loader, StratifiedSampler(FIRST, 10), strict=True):
        assert batch[0].tolist() == rows.tolist() == expected
        assert weights.equal(sampler.weights[rows])


def test_the_loader_turns_arrays_and_lists_into_tensors():
    pair = {"x": torch.arange(60).numpy()}, list(range(60))
    (inputs, targets), rows, _ = next(iter(StratifiedSampler(FIRST, 10).loader(pair)))
    assert inputs["x"].equal(rows)
    assert targets.equal(rows)


@pytest.mark.parametrize("persistent", [False, True])
def test_prefetched_batches_keep_their_weights_across_an_update(persistent):
    sampler = StratifiedSampler(FIRST, 10)
    loader = sampler.loader(ROWS, num_workers=1, persistent_workers=persistent)
    next(iter(loader))  # an epoch that is abandoned with batches in flight
    draws = []
    for step, ((batch,), rows, weights) in enumerate(loader):
        assert batch.equal(rows)
        torch.testing.assert_close(LABELS[rows].bincount(weights), torch.full((3,), 1 / 3))
        draws.append(LABELS[rows].bincount().tolist())
        if step == 0:
            sampler.update(SECOND)
    assert draws == [[1, 2, 7]] * 3 + [[7, 2, 1]] * 3
    assert sampler.age == 5


def test_an_update_under_a_plain_loader_waits_for_the_epoch_to_end():
    sampler = StratifiedSampler(FIRST, 10)
    for _ in DataLoader(ROWS, batch_sampler=sampler):
        with pytest.raises(ExgradError, match=r"sampler\.loader"):
            sampler.update(SECOND)
    assert sampler.clustering is FIRST
    sampler.update(SECOND)
    assert LABELS[next(iter(sampler))].bincount().tolist() == [7, 2, 1]


@pytest.mark.parametrize(("done", "workers"), [(2, 0), (2, 1), (6, 0), (9, 0)])
def test_resuming_continues_the_sequence(done, workers):
    expected = list(itertools.islice(endless(StratifiedSampler(FIRST, 10, seed=4)), 18))
    sampler = StratifiedSampler(FIRST, 10, seed=4)
    list(itertools.islice(endless(sampler.loader(ROWS, num_workers=workers)), done))
    file = io.BytesIO()
    torch.save(sampler.state_dict(), file)
    file.seek(0)

    resumed = StratifiedSampler(SECOND, 10)
    resumed.load_state_dict(torch.load(file, weights_only=True))
    assert resumed.age == done
    assert resumed.weights.equal(sampler.weights)
    end_of_epoch = done // 6 * 6 + 6
    assert list(resumed) == expected[done:end_of_epoch]
    assert list(resumed) == expected[end_of_epoch : end_of_epoch + 6]


def stored_state():
    state = json.loads((Path(__file__).parent / "sampler-v1.json").read_text())
    state["clustering"] = {
        k: torch.tensor(v) if isinstance(v, list) else v for k, v in state["clustering"].items()
    }
    return state


def test_a_stored_version_1_opens():
    sampler = StratifiedSampler(Clustering([0] * 4), 2)
    sampler.load_state_dict(stored_state())
    assert (sampler.age, sampler.clustering.labels.tolist(), len(list(sampler))) == (3, [1, 0, 0, 1], 1)
    # Norms of 1 and 3 in a stratum give chances of 1/4 and 3/4.
    torch.testing.assert_close(sampler.weights, torch.tensor([1 / 2, 1, 1 / 3, 1 / 2]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.update(format_version=2), "Upgrade"),
        (lambda state: state["clustering"].update(format_version=2), "Upgrade"),
        (lambda state: state.pop("step"), "not the state of a StratifiedSampler"),
        (lambda state: state["clustering"].update(order=torch.tensor([0, 1, 2, 3])), "do not fit"),
        (lambda state: state["clustering"].update(norms=torch.ones(3)), "do not fit"),
        (lambda state: state.update(clustering=FIRST.state_dict()), "covers 60 examples"),
    ],
)
def test_a_bad_state_is_refused_and_changes_nothing(change, message):
    sampler, state = StratifiedSampler(Clustering([0] * 4), 2), stored_state()
    change(state)
    with pytest.raises(ExgradError, match=message):
        sampler.load_state_dict(state)
    assert list(sampler) == list(StratifiedSampler(Clustering([0] * 4), 2))


@pytest.mark.parametrize("size", [2, 7])
def test_a_subset_is_unbiased(size):
    values, estimates = torch.arange(60.0).square(), []
    for seed in range(400):
        rows, weights = undersample(FIRST, size, seed=seed)
        assert len(rows) == size
        assert rows.equal(rows.unique())
        estimates.append(weights @ values[rows])
    estimates = torch.stack(estimates)
    assert abs(estimates.mean() - values.mean()) < 4 * estimates.std() / 20


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: StratifiedSampler(LABELS, 4), r"Clustering\(labels\)"),
        (lambda: StratifiedSampler(FIRST, 0), "at least 1"),
        (lambda: StratifiedSampler(FIRST, 4, seed=-1), "at least 0"),
        (lambda: StratifiedSampler(FIRST, 4, min_rate=0), "above 0"),
        (lambda: StratifiedSampler(FIRST, 4).update(Clustering([0])), "covers 1 examples"),
        (lambda: StratifiedSampler(FIRST, 4).loader(Subset(ROWS, [0])), "has 1 examples"),
        (lambda: StratifiedSampler(FIRST, 4).loader(DataLoader(ROWS)), r"its \.dataset"),
        (lambda: StratifiedSampler(FIRST, 4).loader(ROWS, shuffle=True), "shuffle"),
        (lambda: undersample(FIRST, 61), "more than the 60"),
        (lambda: undersample(FIRST, 0.1), "integer"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ExgradError, match=message):
        call()


def test_a_loader_that_has_run_can_be_pickled():
    loader = StratifiedSampler(FIRST, 12).loader(ROWS)
    next(iter(loader))
    twin = pickle.loads(pickle.dumps(loader))
    assert [rows.tolist() for _, rows, _ in twin] == [rows.tolist() for _, rows, _ in loader]
