"""What a release offers and what it stores. To keep a release, run this file with that release installed:

python tests/released/snapshot.py tests/released/NAME
"""

import copy
import dataclasses
import importlib
import inspect
import json
import shutil
import sys
from itertools import chain, islice
from pathlib import Path

import torch
import typer
from torch import nn

import exgrad
from exgrad.cli.commands import app

PARTS = "einsum", "optim", "sharpness", "cluster", "mislabel", "store", "influence"
MODULES = "exgrad", *(f"exgrad.{part}" for part in PARTS)
OPTIMIZERS = "ExactAdaGrad", "ExactAdam", "FullMatrixAdaGrad", "ExactShampoo", "NaturalGradient", "KFAC"
ONLINE_SAMPLERS = {"online sampler": {}, "half corrected": {"correction": 0.5}}
MADE_BY_FUNCTIONS = "Gradients", "Curvature", "Lazy"  # their constructors are private


def problem():
    generator = torch.Generator().manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 2)).double()
    nn.utils.vector_to_parameters(torch.randn(12, generator=generator).double(), model.parameters())
    inputs = torch.randn(24, 2, generator=generator).double()
    return model, inputs, (inputs[:, 0] > 0).long()


def step(optimizer, model, inputs, labels):
    logits = model(inputs)
    needs_outputs = type(optimizer).__name__ in ("NaturalGradient", "KFAC")
    optimizer.backward(
        nn.functional.cross_entropy(logits, labels, reduction="none"), *[logits] * needs_outputs
    )
    optimizer.step()
    optimizer.zero_grad()


def monitor_of(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
    return exgrad.sharpness.Monitor(model, accumulation=2, sharpness_every=2, optimizer=optimizer), optimizer


def watch(monitor, optimizer, model, inputs, labels):
    """Three steps of two calls each. Returns the whole history."""
    for call, rows in enumerate(torch.arange(24).split(4)):
        losses = nn.functional.cross_entropy(model(inputs[rows]), labels[rows], reduction="none")
        monitor.observe(losses, rows)
        (losses.mean() / 2).backward()
        if call % 2:
            optimizer.step()
            optimizer.zero_grad()
    return {key: torch.tensor(column.to_numpy()) for key, column in monitor.history().items()}


def draw(sampler, batches):
    """The rows and weights of so many batches, across epochs."""
    model, inputs, labels = problem()
    drawn = []
    for (x, y), rows, weights in islice(chain(*[sampler.loader((inputs, labels))] * batches), batches):
        logits = model(x)
        sampler.observe(rows, nn.functional.cross_entropy(logits, y, reduction="none"), logits)
        drawn.append((rows, weights))
    return drawn


def build_store(folder):
    model, inputs, labels = problem()
    store = exgrad.store.GradientStore.build(model, (inputs, labels), folder, sketch_dim=9)
    return {"scores": exgrad.influence.scores(model, store, (inputs[:3], labels[:3]))}


def arguments_of(function):
    parameters = inspect.signature(function).parameters.values()
    return [
        f"{p.name} {p.kind.name}" + ("" if p.default is p.empty else f" {p.default!r}") for p in parameters
    ]


def members_of(name, cls):
    found = {field.name: [] for field in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else {}
    for owner in reversed([base for base in cls.__mro__ if base.__module__.startswith("exgrad")]):
        for member, value in vars(owner).items():
            public = not member.startswith(("_", "set_")) or member in ("__len__", "__getitem__", "__iter__")
            if public or (member == "__init__" and name not in MADE_BY_FUNCTIONS):
                found[member] = arguments_of(value) if inspect.isfunction(value) else []
    return {f"{name}.{member}": arguments for member, arguments in found.items()}


def interface():
    """Every public name, with its arguments' names, kinds and defaults."""
    model, inputs, _ = problem()
    losses = model(inputs).square().sum(1)
    curvature = exgrad.hessians(losses, model)
    results = {"mean()": curvature.mean(), "estimate()": curvature.estimate("trace", probes=1)}
    classes = {
        name: type(value) for name, value in (results | {"check()": exgrad.check(losses, model)}).items()
    }
    found = {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value = getattr(module, name)
            found[f"{module.__name__}.{name}"] = arguments_of(value) if inspect.isfunction(value) else []
            classes |= {name: value} if inspect.isclass(value) else {}
    for name, cls in classes.items():
        found |= members_of(name, cls)
    for name, command in typer.main.get_command(app).commands.items():
        found |= {f"exgrad {name} {flag}": [] for parameter in command.params for flag in parameter.opts}
    return found


def stored_states():
    """Each state, with what the release made of it next."""
    stored = {}
    for name in OPTIMIZERS:
        model, inputs, labels = problem()
        optimizer = getattr(exgrad.optim, name)(model.parameters())
        step(optimizer, model, inputs[:12], labels[:12])
        stored[name] = copy.deepcopy({"model": model.state_dict(), "state": optimizer.state_dict()})
        step(optimizer, model, inputs[12:], labels[12:])
        stored[name]["next"] = model.state_dict()
    model, inputs, labels = problem()
    clustering = exgrad.cluster.cluster_gradients(model, (inputs, labels), n_clusters=3)
    sampler = exgrad.cluster.StratifiedSampler(clustering, batch_size=6)
    list(sampler)
    stored["sampler"] = {
        "clustering": clustering.state_dict(),
        "state": sampler.state_dict(),
        "next": list(sampler),
    }
    tracker = exgrad.mislabel.Tracker(model, (inputs, labels), sketch_dim=4)
    for _ in range(3):
        tracker.record()
        step(exgrad.optim.ExactAdaGrad(model.parameters(), lr=0.3), model, inputs, labels)
    signals = {name: torch.tensor(column.to_numpy()) for name, column in tracker.signals().items()}
    stored["tracker"] = {"state": tracker.state_dict(), "signals": signals}
    model, inputs, labels = problem()
    monitor, optimizer = monitor_of(model)
    history = watch(monitor, optimizer, model, inputs, labels)
    stored["monitor"] = copy.deepcopy({"model": model.state_dict(), "state": monitor.state_dict()})
    stored["monitor"] |= {"history": history, "next": watch(monitor, optimizer, model, inputs, labels)}
    for name, options in ONLINE_SAMPLERS.items():
        sampler = exgrad.cluster.OnlineSampler(24, 4, keep=0.5, **options)
        draw(sampler, 7)  # one batch into the second epoch
        sampler.load_state_dict(state := sampler.state_dict())  # or the next loader begins a new epoch
        stored[name] = {"state": state, "next": draw(sampler, 8)}
    return stored


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(exist_ok=True)
    lines = [
        f"{json.dumps(name)}: {json.dumps(arguments)}" for name, arguments in sorted(interface().items())
    ]
    (folder / "interface.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    shutil.rmtree(folder / "store", ignore_errors=True)
    torch.save(stored_states() | {"store": build_store(folder / "store")}, folder / "states.pt")
