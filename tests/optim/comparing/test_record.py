"""Resuming from a folder, and sharing the runs among ranks."""

import json
import shutil
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from exgrad import ExgradError
from exgrad.optim.comparing.rival import Rival
from tests.optim.comparing.problems import TRAIN, VALIDATION, linear, losses_of, quickly
from tests.support.ranks import error_of, run_on_ranks

TWO = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam}


def count_runs(patch, killed_at=None):
    started = []
    run = Rival.run

    def counted(*arguments):
        if len(started) == killed_at:
            started.append(None)
            raise KeyboardInterrupt
        started.append(arguments[1:3])
        return run(*arguments)

    patch.setattr(Rival, "run", counted)
    return started


def test_a_killed_comparison_resumes(tmp_path, monkeypatch):
    whole = quickly(TWO)
    started = count_runs(monkeypatch, killed_at=4)
    with pytest.raises(KeyboardInterrupt):
        quickly(TWO, folder=tmp_path)
    resumed = quickly(TWO, folder=tmp_path)
    assert resumed.search.equals(whole.search)
    assert resumed.curves["loss"].equals(whole.curves["loss"])
    assert len(started) == len(whole.search) + 4 + 1

    started.clear()
    assert quickly(TWO, folder=tmp_path).table.equals(resumed.table)
    assert not started
    quickly({"sgd": torch.optim.SGD}, folder=tmp_path, seeds=3, chunk_size=5)
    assert started == [(whole.table["rate"]["sgd"], 3)]


def own_optimizer(edited):
    class Own(torch.optim.SGD):
        if edited:

            def step(self):
                super().step()
                super().step()
        else:

            def step(self):
                super().step()

    return Own


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("comparison")
    quickly({"sgd": torch.optim.SGD, "own": own_optimizer(edited=False)}, folder=path)
    return path


@pytest.mark.parametrize(
    ("change", "part"),
    [
        ({"steps": 4}, "steps"),
        ({"batch_size": 4}, "batch size"),
        ({"seed": 1}, "seed"),
        ({"schedule": lambda step: 1}, "schedule"),
        ({"make_model": lambda: nn.Sequential(linear(), nn.Tanh())}, "model"),
        ({"train": (TRAIN[0], torch.cat([TRAIN[1][:-1], 1 - TRAIN[1][-1:]]))}, "training data"),
        ({"validation": (VALIDATION[0][:-1], VALIDATION[1][:-1])}, "validation data"),
        ({"loss": nn.CrossEntropyLoss(reduction="none", label_smoothing=0.1)}, "loss"),
        ({"optimizers": {"sgd": partial(torch.optim.SGD, momentum=0.5)}}, "optimizer 'sgd'"),
        ({"optimizers": {"own": own_optimizer(edited=True)}}, "optimizer 'own'"),
    ],
)
def test_a_folder_from_another_setup_is_refused(folder, change, part):
    before = (folder / "comparison.json").read_bytes()
    with pytest.raises(ExgradError, match=f"differs in its {part}"):
        quickly(folder=folder, **change)
    assert (folder / "comparison.json").read_bytes() == before


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda text: text[:-9], "damaged"),
        (lambda text: "[]", "damaged"),
        (lambda text: json.dumps(json.loads(text) | {"setup": {}}), "another set-up"),
        (lambda text: json.dumps(json.loads(text) | {"format_version": 2}), "newer release"),
    ],
)
def test_a_file_that_cannot_be_used_is_refused(folder, tmp_path, spoil, message):
    path = shutil.copytree(folder, tmp_path / "copy") / "comparison.json"
    path.write_text(spoil(path.read_text()))
    with pytest.raises(ExgradError, match=message):
        quickly(folder=path.parent)


def on_a_rank(rank, folder):
    dataset = TensorDataset(*TRAIN)
    loader = DataLoader(dataset, batch_size=4, sampler=DistributedSampler(dataset))
    started = count_runs(pytest.MonkeyPatch())
    result = quickly(TWO, train=loader, group=True, folder=folder)
    own_slice = TRAIN[0][rank::2], TRAIN[1][rank::2]
    errors = [
        error_of(quickly, train=own_slice, group=True),
        error_of(quickly, {f"sgd{rank}": torch.optim.SGD}, group=True),
        error_of(quickly, make_model=lambda: nn.parallel.DistributedDataParallel(linear()), group=True),
    ]
    return result, len(started), errors


def test_ranks_share_the_runs(tmp_path):
    alone = quickly(TWO)
    results, counts, errors = zip(*run_on_ranks(on_a_rank, args=(tmp_path,)), strict=True)
    assert results[0].table.equals(results[1].table)
    assert losses_of(results[0], "adam") == losses_of(alone, "adam")
    assert sum(counts) == len(alone.search) + 4
    assert min(counts) >= sum(counts) // 3
    for sliced, renamed, wrapped in errors:
        assert "training data" in sliced
        assert "same call" in renamed
        assert "bare" in wrapped
    assert quickly(TWO, folder=tmp_path).table.equals(results[0].table)
