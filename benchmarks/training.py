"""What the monitor, `reduce` and K-FAC under BatchNorm cost, in training steps.

python -m benchmarks.training [monitor] [reduce] [kfac] [sharpness]
"""

import copy
import random
import time
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import nn

from benchmarks import workloads
from benchmarks.workloads import cross_entropy
from exgrad import hessians
from exgrad.optim import KFAC, ExactAdaGrad
from exgrad.sharpness import Monitor
from experiments import quick
from experiments.curvature import models

ROUNDS = quick.either(21, 1)
WARM_UPS = quick.either(3, 0)


def build(name, device):
    work = workloads.build(name, device)
    return replace(work, inputs=work.inputs[:2], targets=work.targets[:2]) if quick.ON else work


def compare(steps, rounds=ROUNDS):
    """Each step's median time over the first's within a round. The order changes from round to round."""
    times, shuffled = {name: [] for name in steps}, random.Random(0).sample
    for _ in range(WARM_UPS + rounds):
        for name in shuffled(list(steps), len(steps)):
            start = time.perf_counter()
            steps[name]()
            times[name].append(time.perf_counter() - start)
    (unit, first), *others = ((name, np.array(each[WARM_UPS:])) for name, each in times.items())
    ratios = {name: np.percentile(each / first, [50, 25, 75]) for name, each in others}
    cells = [f"{name} {mid:.2f} ({low:.2f} to {high:.2f})" for name, (mid, low, high) in ratios.items()]
    return f"{unit} {1000 * np.median(first):.1f} ms; " + "; ".join(cells)


def own_copy(work):
    return replace(work, model=copy.deepcopy(work.model))


def monitored_step(work, early=False, watched=True, **options):
    work = own_copy(work)
    optimizer = torch.optim.Adam(work.model.parameters(), 1e-5)
    monitor = Monitor(work.model, **options) if watched else None

    def step():
        optimizer.zero_grad()
        losses = work.losses()
        readings = monitor.observe(losses) if monitor else {}
        if early:
            dict(readings)
        losses.mean().backward()
        optimizer.step()
        return dict(readings)

    return step


def with_group_norm(work):
    """The benchmark's CNN has no norm layers."""
    layers = [
        new
        for layer in work.model
        for new in ([layer, nn.GroupNorm(8, layer.out_channels)] if isinstance(layer, nn.Conv2d) else [layer])
    ]
    return replace(work, model=nn.Sequential(*layers))


def time_monitor():
    cnn = build("cnn", "cpu")
    works = {
        "cnn": cnn,
        "cnn with GroupNorm": with_group_norm(cnn),
        "transformer": build("transformer", "cpu"),
    }
    for name, work in works.items():
        steps = {
            "Adam": monitored_step(work, watched=False),
            "monitor": monitored_step(work),
            "read before backward": monitored_step(work, early=True),
        }
        if work is not cnn:
            steps["norm layers only"] = monitored_step(work, layers=[nn.GroupNorm, nn.LayerNorm])
        print(f"{name}: {compare(steps)}", flush=True)


def exact_step(work, reduces):
    work = own_copy(work)
    optimizer = ExactAdaGrad(work.model.parameters(), 1e-5)

    def step():
        optimizer.zero_grad()
        if reduces:
            optimizer.reduce(work.losses()).backward()
        else:
            optimizer.backward(work.losses())
        optimizer.step()

    return step


def time_reduce():
    for name in ("mlp", "cnn", "transformer"):
        work = build(name, "cpu")
        print(
            f"{name}: {compare({'backward': exact_step(work, False), 'reduce': exact_step(work, True)})}",
            flush=True,
        )


class Residual(nn.Module):
    def __init__(self, width, norm):
        super().__init__()
        convolution = partial(nn.Conv2d, width, width, 3, padding=1, bias=False)
        self.branch = nn.Sequential(convolution(), norm(width), nn.ReLU(), convolution(), norm(width))

    def forward(self, x):
        return (x + self.branch(x)).relu()


def resnet_step(norm, build_optimizer):
    torch.manual_seed(0)
    stem = nn.Conv2d(3, 16, 3, padding=1, bias=False), norm(16), nn.ReLU(), Residual(16, norm)
    stage = nn.Conv2d(16, 32, 3, 2, 1, bias=False), norm(32), nn.ReLU(), Residual(32, norm)
    model = nn.Sequential(*stem, *stage, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10))
    size = quick.either(32, 2)
    inputs, targets = torch.randn(size, 3, 32, 32), torch.randint(10, (size,))
    optimizer = build_optimizer(model.parameters(), lr=1e-4)

    def step():
        optimizer.zero_grad()
        losses = cross_entropy(outputs := model(inputs), targets)
        (optimizer.reduce(losses, outputs) if isinstance(optimizer, KFAC) else losses.mean()).backward()
        optimizer.step()

    return step


def time_kfac():
    kfac = partial(KFAC, fisher="sampled", refresh_every=100, mixing="split")
    steps = {
        "SGD with BatchNorm": resnet_step(nn.BatchNorm2d, torch.optim.SGD),
        "KFAC with BatchNorm": resnet_step(nn.BatchNorm2d, kfac),
        "KFAC with GroupNorm": resnet_step(partial(nn.GroupNorm, 4), kfac),
    }
    print(f"resnet: {compare(steps, rounds=quick.either(9, 1))}")


def time_sharpness():
    """A reading every 10 steps of Adam, on one batch of 128 digits, beside a tightly converged one."""
    for name in quick.either(("CNN", "Transformer"), ("CNN",)):
        model, *batch = models.trained(name, quick.either(100, 1), examples=quick.either(128, 4))
        optimizer, monitor = (
            torch.optim.Adam(model.parameters(), 1e-3),
            Monitor(model, every=10, sharpness_every=10),
        )
        plain, reading, errors = [], [], []
        for step in range(quick.either(61, 11)):
            start = time.perf_counter()
            optimizer.zero_grad()
            losses, _ = models.forward(model, *batch)
            readings = monitor.observe(losses)
            losses.mean().backward()
            paused = time.perf_counter()
            if readings:
                exact = hessians(models.forward(model, *batch)[0], model).mean().eigenvalues(1).item()
                errors.append(abs(readings["sharpness"] / exact - 1))
            start += time.perf_counter() - paused
            optimizer.step()
            (plain if step % 10 else reading).append(time.perf_counter() - start)
        cold, *warm = np.array(reading) / np.median(plain)
        print(f"{name}: cold {cold:.0f} steps; warm {np.median(warm):.0f}, at most {max(warm):.0f}", end="; ")
        print(f"largest error {max(errors):.2%}", flush=True)


if __name__ == "__main__":
    parts = {"monitor": time_monitor, "reduce": time_reduce, "kfac": time_kfac, "sharpness": time_sharpness}
    quick.run_parts(__doc__, parts)
