import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from exgrad.data import Ranks, Runner
from tests.data.test_stream import Examples, X, Y, losses_of
from tests.support.ranks import error_of, run_on_ranks


class OwnDistributedSampler(DistributedSampler):
    def __iter__(self):
        return super().__iter__()


def make_model():
    torch.manual_seed(0)
    return nn.Linear(3, 4)


def shares(rank):
    dataset = TensorDataset(X, Y)

    def sampled(kind=DistributedSampler, **keywords):
        return DataLoader(dataset, batch_size=4, sampler=kind(dataset, **keywords))

    return {
        "padded": sampled(shuffle=False),
        "shuffled": sampled(shuffle=True),
        "dropping": sampled(drop_last=True),
        "subclass": sampled(OwnDistributedSampler),
        "slices": [(X[:3], Y[:3]), (X[3:], Y[3:])][rank],
        "one rank empty": [(X[:0], Y[:0]), (X, Y)][rank],
        "identical pair": (X, Y),
        "identical dataset": dataset,
        "identical iterable": Examples(list(dataset)),
    }


def fail_between_collectives(rank, ranks):
    with ranks.together():
        ranks.sum_([torch.ones(1)])
        with Ranks(True).together():
            if rank == 1:
                raise KeyError("only here")
            ranks.gather_objects(rank)


def on_each_rank(rank):
    group, ranks = dist.group.WORLD, Ranks(dist.group.WORLD)
    model = nn.parallel.DistributedDataParallel(make_model())
    found = {"shares": {}}
    for name, data in shares(rank).items():
        runner = Runner(model, data, chunk_size=3, group=group, ordered=True)
        found["shares"][name] = runner.size, runner.local_size, losses_of(runner)
    rows = [[0, 1, 2], [0, 1, 3]][rank]
    found["same start"] = Runner(model, (X[rows], Y[rows]), chunk_size=2, group=group).size
    normed = nn.Sequential(make_model(), nn.BatchNorm1d(4))
    normed[1].running_var += rank
    found["buffers"] = losses_of(Runner(normed, (X, Y), chunk_size=3, group=group)), normed[1].running_var
    nn.init.constant_(normed[1].bias, rank)
    found["other weights"] = error_of(losses_of, Runner(normed, (X, Y), group=group))
    found["nested"] = error_of(fail_between_collectives, rank, ranks)
    found["bad data"] = error_of(Runner, model, [(X, Y), (X, Y[:2])][rank], group=group)
    found["bad batch"] = error_of(losses_of, Runner(model, (X, Y + 9 * rank), group=group))
    found["sums"] = [torch.full((2, 3), rank + 1.0).T, torch.tensor(2**40 + rank), torch.ones(2).double()]
    ranks.sum_(found["sums"])
    return found


@pytest.fixture(scope="module")
def found():
    return run_on_ranks(on_each_rank)


def test_every_row_counts_once_however_it_is_shared(found):
    expected = F.cross_entropy(make_model()(X), Y, reduction="none")
    for name in found[0]["shares"]:
        sizes, local_sizes, losses = zip(*(rank["shares"][name] for rank in found), strict=True)
        assert sizes == (11, 11), name
        assert sum(local_sizes) == 11, name
        assert min(local_sizes) > 0 or name == "one rank empty"
        torch.testing.assert_close(losses[0], expected)
        assert torch.equal(*losses)


def test_shares_that_only_start_alike_are_not_merged(found):
    assert [rank["same start"] for rank in found] == [6, 6]


def test_all_ranks_measure_the_model_of_rank_0(found):
    expected = losses_of(Runner(nn.Sequential(make_model(), nn.BatchNorm1d(4)), (X, Y)))
    for number, rank in enumerate(found):
        torch.testing.assert_close(rank["buffers"], (expected, torch.full((4,), 1.0 + number)))
        assert "different models" in rank["other weights"]


def test_an_error_on_one_rank_is_raised_on_all(found):
    assert found[1]["nested"] == "KeyError: 'only here'"
    assert found[0]["nested"] == "ExgradError: rank 1 failed with KeyError: 'only here'"
    assert all("lengths [11, 2]" in rank["bad data"] for rank in found)
    assert all("Number the classes" in rank["bad batch"] for rank in found)


def test_sums_keep_dtypes_and_work_after_errors(found):
    for rank in found:
        assert [tensor.tolist() for tensor in rank["sums"]] == [[[3, 3]] * 3, 2**41 + 1, [2, 2]]
