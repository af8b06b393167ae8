"""``exgrad demo``: a tour of the library on scikit-learn's digits, with some labels flipped."""

from collections.abc import Callable
from pathlib import Path
from statistics import median
from timeit import repeat

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

import exgrad
from exgrad.mislabel import Tracker
from exgrad.optim import ExactAdaGrad

_FLIPS, _EPOCHS, _BATCH, _SHOWN, _PROBES = 50, 12, 64, 8, 16


def run(out: Path) -> None:
    generator = torch.Generator().manual_seed(0)
    digits = load_digits()
    images, truth = torch.tensor(digits.data, dtype=torch.float32) / 16, torch.tensor(digits.target)
    flipped = torch.randperm(len(truth), generator=generator)[:_FLIPS]
    labels = truth.index_add(0, flipped, torch.randint(1, 10, (_FLIPS,), generator=generator)) % 10
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))

    def losses(rows: Tensor) -> Tensor:
        return nn.functional.cross_entropy(model(images[rows]), labels[rows], reduction="none")

    print(f"Training a 64-128-10 network with ExactAdaGrad on {len(truth)} digits, {_FLIPS} labels flipped")
    optimizer = ExactAdaGrad(model.parameters(), lr=0.02, group=False)
    tracker = Tracker(model, (images, labels))
    for _ in range(_EPOCHS):
        for rows in torch.randperm(len(truth), generator=generator).split(_BATCH):
            optimizer.zero_grad()
            optimizer.backward(losses(rows))
            optimizer.step()
        tracker.record()
    print(f"  agrees with the true labels on {(model(images).argmax(1) == truth).float().mean():.1%}")

    batch = torch.arange(256)
    print("\nThe plan for per-example gradient norms")
    print(exgrad.gradients(losses(batch), model).explain("norms"))
    _compare_with_loop(model, losses, batch)

    print("\nThe examples with the largest Hessian norms")
    logits = model(images)
    hessians = exgrad.hessians(nn.functional.cross_entropy(logits, labels, reduction="none"), model)
    norms, errors = hessians.estimate("fro", probes=_PROBES, outputs=logits)
    print(f"  estimated from {_PROBES} probes; the exact norms take {hessians.explain('fro').passes} passes")
    for row in norms.topk(_SHOWN).indices.tolist():
        note = f"  (flipped from {truth[row]})" if labels[row] != truth[row] else ""
        print(
            f"  row {row:4}  label {labels[row]}  Frobenius norm {norms[row]:6.2f} ± {errors[row]:.2f}{note}"
        )

    print(f"\nFlipped labels among the {_FLIPS} highest-ranked examples")
    signals = tracker.signals()
    for name, scores in {
        "the gradient's variability over training": signals["gradient_variance"].to_numpy(),
        "its disagreement with the neighbours' gradients": -signals["neighbour_cosine"].to_numpy(),
        "the combined score": tracker.scores(),
    }.items():
        found = torch.isin(torch.tensor(scores).topk(_FLIPS).indices, flipped).sum()
        print(f"  {found} by {name}")
    print(f"\nThe mislabel report is in {tracker.write_report(out)}")


def _compare_with_loop(model: nn.Module, losses: Callable[[Tensor], Tensor], batch: Tensor) -> None:
    def planned() -> Tensor:
        norms: Tensor = exgrad.gradients(losses(batch), model).norms()
        return norms

    def looped() -> Tensor:
        gradients = [torch.autograd.grad(losses(row), parameters) for row in batch.split(1)]
        return torch.stack([nn.utils.parameters_to_vector(parts).norm() for parts in gradients])

    parameters = list(model.parameters())
    difference = (planned() - looped()).norm() / looped().norm()
    fast, slow = (median(repeat(work, number=1)) for work in (planned, looped))
    print(f"\nAgainst a plain loop over {len(batch)} examples")
    print(f"  relative difference {difference:.1e}")
    print(f"  {fast * 1e3:.1f} ms instead of {slow * 1e3:.1f} ms: {slow / fast:.0f} times faster")
