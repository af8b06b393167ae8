import gc
import os
import random
from functools import partial
from types import SimpleNamespace

import numpy as np
import pandas as pd
import psutil
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    SubsetRandomSampler,
    TensorDataset,
)

from exgrad import ExgradError
from exgrad.data import Runner, require

generator = torch.Generator().manual_seed(0)
X, Y = torch.randn(11, 3, generator=generator), torch.randint(4, (11,), generator=generator)
DATASET = TensorDataset(X, Y)
MODEL = nn.Linear(3, 4)
EXPECTED = F.cross_entropy(MODEL(X), Y, reduction="none").detach()


class Examples(IterableDataset):
    def __init__(self, examples):
        self.examples = examples

    def __iter__(self):
        return iter(self.examples)


class Noisy(Dataset):
    def __len__(self):
        return 11

    def __getitem__(self, index):
        return X[index] + torch.randn(3) + random.random() + float(np.random.rand()), Y[index]


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = MODEL

    def forward(self, left, right, scale=1):
        return SimpleNamespace(logits=self.inner(scale * (left + right)))


def losses_of(runner):
    with runner.measuring():
        return runner.collect(lambda batch: runner.forward(batch)[:1])[0]


FORMS = {
    "pair": (X, Y),
    "numpy": (X.double().numpy(), Y.int().numpy()),
    "pandas": (pd.DataFrame(X.numpy()), pd.Series(Y.numpy())),
    "list of labels": (X, Y.tolist()),
    "probabilities": (X, F.one_hot(Y, 4).float()),
    "dataset": DATASET,
    "loader": DataLoader(DATASET, batch_size=4),
    "drop_last": DataLoader(DATASET, batch_size=4, drop_last=True),
    "workers": DataLoader(DATASET, batch_size=4, num_workers=1),
    "fixed order": DataLoader(DATASET, batch_size=4, sampler=range(10, -1, -1)),
    "own batches": DataLoader(DATASET, batch_sampler=[[9, 1, 2, 3, 4, 10], [0], [5, 6, 7, 8]]),
    "iterable": Examples(list(DATASET)),
    "iterable, drop_last": DataLoader(Examples(list(DATASET)), batch_size=4, drop_last=True),
    "batched already": DataLoader([(X[:7], Y[:7]), (X[7:], Y[7:])], batch_size=None),
    "one replica": DataLoader(DATASET, batch_size=4, sampler=DistributedSampler(DATASET, 1, 0)),
}


@pytest.mark.parametrize("chunk_size", [None, 3])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_data_gives_each_row_once_in_order(form, chunk_size):
    runner = Runner(MODEL, FORMS[form], chunk_size=chunk_size, ordered=True)
    assert runner.size == 11
    torch.testing.assert_close(losses_of(runner), EXPECTED)
    assert max(len(batch.rows) for batch in runner) <= (chunk_size or 11)


def test_chunk_size_also_merges_small_batches():
    assert [len(batch.rows) for batch in Runner(MODEL, DataLoader(DATASET), chunk_size=8)] == [8, 3]


@pytest.mark.parametrize(
    "data",
    [
        ((X / 2, X / 2), Y),
        ({"left": X / 4, "right": X / 4, "scale": 2}, Y),
        TensorDataset(X / 2, X / 2, Y),
        DataLoader([{"left": x / 2, "right": x / 2, "labels": y} for x, y in DATASET], batch_size=4),
    ],
)
def test_several_inputs_and_logits(data):
    torch.testing.assert_close(losses_of(Runner(TwoInputs(), data, chunk_size=5)), EXPECTED)


def test_a_loader_over_a_subset_numbers_what_it_yields():
    loader = DataLoader(DATASET, batch_size=2, sampler=[7, 2, 9])
    torch.testing.assert_close(losses_of(Runner(MODEL, loader, ordered=True)), EXPECTED[[7, 2, 9]])


def test_a_shuffling_loader_is_read_in_order_and_keeps_its_generator():
    generator = torch.Generator().manual_seed(1)
    before = generator.get_state()
    loader = DataLoader(DATASET, batch_size=4, shuffle=True, drop_last=True, generator=generator)
    torch.testing.assert_close(losses_of(Runner(MODEL, loader)), EXPECTED)
    assert torch.equal(generator.get_state(), before)


class OwnShuffle:
    def __iter__(self):
        return iter(random.sample(range(11), 11))


class ShuffledExamples(IterableDataset):
    def __init__(self, generator):
        self.generator = generator

    def __iter__(self):
        return iter(self.generator.sample(list(DATASET), 11))


@pytest.mark.parametrize(
    "data",
    [
        DataLoader(DATASET, shuffle=True),
        DataLoader(DATASET, sampler=SubsetRandomSampler([1, 2, 3])),
        DataLoader(DATASET, sampler=OwnShuffle()),
        ShuffledExamples(random.Random(0)),
        ShuffledExamples(random),
    ],
)
def test_ordered_refuses_shuffling(data):
    with pytest.raises(ExgradError, match="shuffles"):
        Runner(MODEL, data, ordered=True)


def test_random_transforms_repeat_and_leave_the_global_state_alone():
    before = torch.get_rng_state(), random.getstate(), np.random.get_state()[1].copy()
    runner = Runner(MODEL, Noisy(), chunk_size=4)
    assert torch.equal(losses_of(runner), losses_of(runner))
    assert not torch.equal(losses_of(runner), losses_of(Runner(MODEL, Noisy(), chunk_size=4, seed=1)))
    assert torch.equal(torch.get_rng_state(), before[0])
    assert random.getstate() == before[1]
    assert (np.random.get_state()[1] == before[2]).all()


class NoisyWithProcess(Noisy):
    def __getitem__(self, index):
        return super().__getitem__(index)[0], os.getpid()


def test_persistent_workers_serve_every_pass_and_repeat_their_transforms():
    loader = DataLoader(NoisyWithProcess(), batch_size=3, num_workers=1, persistent_workers=True)

    def read(runner):
        return [torch.cat(part) for part in zip(*(batch[:2] for batch in runner), strict=True)]

    runner = Runner(MODEL, loader)
    inputs, processes = read(runner)
    next(iter(runner))  # a pass that is broken off
    torch.testing.assert_close(read(runner), [inputs, processes])
    redrawn, same_processes = read(Runner(MODEL, loader, seed=1))
    assert torch.equal(same_processes, processes) and (redrawn != inputs).all()
    for first, second in zip(runner, runner, strict=True):
        assert torch.equal(first.inputs, second.inputs)
    del runner, loader
    gc.collect()
    assert not psutil.pid_exists(int(processes[0]))


@pytest.mark.skipif(not hasattr(torch.backends.cudnn, "conv"), reason="this torch has no fp32_precision")
def test_recurrent_layers_leave_cudnn_as_it_was(request):
    conv = torch.backends.cudnn.conv
    request.addfinalizer(partial(setattr, conv, "fp32_precision", conv.fp32_precision))
    conv.fp32_precision = "ieee"
    with Runner(nn.GRU(3, 4), (X, Y)).measuring():
        assert not torch.backends.cudnn.enabled and conv.fp32_precision == "ieee"
    assert torch.backends.cudnn.enabled


def test_a_model_that_works_in_place_leaves_the_data_alone():
    with torch.inference_mode():
        inputs = X.clone()
    losses_of(Runner(nn.Sequential(nn.ReLU(inplace=True), MODEL), (inputs, Y)))
    assert torch.equal(inputs, X)


def test_measuring_restores_each_mode_after_an_error():
    model = nn.Sequential(nn.Linear(3, 4), nn.Sequential(nn.BatchNorm1d(4), nn.Dropout()))
    model[1].eval()
    model[1][1].train()
    modes, state = [module.training for module in model.modules()], torch.get_rng_state()
    runner = Runner(model, (X, Y))
    with pytest.raises(KeyError), torch.inference_mode(), runner.measuring():
        assert not any(module.training for module in model.modules())
        assert runner.forward(next(iter(runner)))[0].requires_grad
        torch.rand(1)
        raise KeyError
    assert [module.training for module in model.modules()] == modes
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("data", "keywords", "message"),
    [
        ((X[:0], Y[:0]), {}, "empty"),
        (TensorDataset(X[:0], Y[:0]), {}, "empty"),
        (Examples([]), {}, "empty"),
        ((X, Y[:5]), {}, r"lengths \[11, 5\]"),
        (iter(DataLoader(DATASET)), {}, "one-shot"),
        (Examples(iter(list(DATASET))), {}, "one-shot"),
        (X, {}, "data is a Tensor"),
        (DataLoader(DATASET, sampler=DistributedSampler(DATASET, 2, 0)), {}, "2 shares, but only 1"),
        ((X, Y), {"chunk_size": 0}, "positive integer"),
        ((X, Y), {"group": True}, "init_process_group"),
        ((X, Y), {"loss": nn.CrossEntropyLoss}, "cannot be applied"),
        ((X, Y), {"loss": F.cross_entropy}, "reduction='none'"),
        ((X, Y), {"loss": lambda outputs, _: outputs}, "several numbers per example"),
        ((X, Y), {"loss": lambda outputs, _: outputs.flatten()}, "first axis"),
        ((X, Y), {"loss": lambda outputs, _: 1.0}, "Return a tensor"),
        ((X, Y + 1), {}, "class 4"),
        ((X, Y.float()), {}, "Pass loss="),
        ((X, torch.ones(11, 4)), {}, "Pass loss="),
        ((X, None), {}, "Pass loss="),
    ],
)
def test_bad_input(data, keywords, message):
    with pytest.raises(ExgradError, match=message):
        losses_of(Runner(MODEL, data, **keywords))


def test_one_logit_is_not_a_classifier():
    with pytest.raises(ExgradError, match="two or more classes"):
        losses_of(Runner(nn.Linear(3, 1), (X, Y * 0)))


def test_results_of_different_widths_are_padded():
    def measure(batch):
        ones = torch.ones(len(batch.rows), len(batch.rows))
        return ones, ones.long()

    floats, integers = Runner(MODEL, (X[:3], Y[:3]), chunk_size=2).collect(measure)
    assert floats.tolist() == [[1, 1], [1, 1], [1, 0]]
    assert integers.tolist() == [[1, 1], [1, 1], [1, -100]]


def test_progress_goes_to_standard_error(capsys):
    runner = Runner(MODEL, (X, Y), progress=True)
    runner.description = "[b]Sketching"
    losses_of(runner)
    captured = capsys.readouterr()
    assert "[b]Sketching" in captured.err
    assert not captured.out


def test_a_missing_extra_is_named():
    with pytest.raises(ExgradError, match=r"plot extra.*pip install matplotlib$"):
        require("matplotlib.no_such_module", extra="plot")
