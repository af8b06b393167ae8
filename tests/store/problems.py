"""A small problem, and ways to watch and to stop a build."""

import json
import weakref
from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from exgrad.store import GradientStore

OPTIONS = {"sketch_dim": 16, "chunk_size": 8}


def problem(size=40, seed=0, dtype=torch.float64):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(5, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 3)).to(dtype)
        return model, (torch.randn(size, 5, dtype=dtype), torch.arange(size) % 3)


@contextmanager
def counting(model, stop_after=None):
    """Yields a list with the size of each batch that the model gets. After so many, it is interrupted."""
    sizes = []

    def count(module, arguments):
        if len(sizes) == stop_after:
            raise KeyboardInterrupt
        sizes.append(len(arguments[0]))

    with model.register_forward_pre_hook(count):
        yield sizes


@contextmanager
def counting_backward(model):
    """Yields a list with the size of each batch whose outputs a backward pass goes through."""
    sizes = []

    def watch(module, arguments, outputs):
        seen = []
        outputs.register_hook(lambda _: None if seen else seen.append(sizes.append(len(outputs))))

    with model.register_forward_hook(watch):
        yield sizes


def half_build(model, data, folder, batches=3, **options):
    with counting(model, batches), pytest.raises(KeyboardInterrupt):
        GradientStore.build(model, data, folder, **OPTIONS | options)


def contents(store):
    return {"sketches": torch.tensor(store.sketches), "norms": store.norms, "losses": store.losses}


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def edit_index(folder, **changes):
    path = folder / "store.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


class Deep(nn.Module):
    """Checkpointed layers. It notes how many of their recomputed activations are alive at once."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(64, 64) for _ in range(12))
        self.activations, self.most_alive = [], 0

    def block(self, layer, x):
        self.activations.append(weakref.ref((hidden := x.tanh()).untyped_storage()))
        self.most_alive = max(self.most_alive, sum(one() is not None for one in self.activations))
        return layer(hidden)

    def forward(self, x):
        for layer in self.layers:
            x = checkpoint(self.block, layer, x, use_reentrant=False)
        return x.mean(1)[:, :2]
