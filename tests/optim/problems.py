"""A small classification problem, and every optimizer with options that suit it."""

import copy
from functools import partial

import torch
from torch import nn
from torch.nn.functional import cross_entropy

from exgrad.optim import KFAC, ExactAdaGrad, ExactAdam, ExactShampoo, FullMatrixAdaGrad, NaturalGradient

SIX = {
    kind.__name__: kind
    for kind in (ExactAdaGrad, ExactAdam, FullMatrixAdaGrad, ExactShampoo, NaturalGradient, KFAC)
}
TWO_FORMS = dict(list(SIX.items())[:4])
DETERMINISTIC = {
    **SIX,
    **{f"{name}-batch": partial(kind, per_example=False) for name, kind in TWO_FORMS.items()},
    **{f"ExactAdam-{name}": partial(ExactAdam, statistic=name) for name in ("squared_mean", "variance")},
    "FullMatrixAdaGrad-window": partial(FullMatrixAdaGrad, window=20),
    "ExactShampoo-cheap": partial(ExactShampoo, max_dim=4, refresh_every=3),
    "NaturalGradient-empirical": partial(NaturalGradient, fisher="empirical"),
    "NaturalGradient-improved": partial(NaturalGradient, fisher="improved"),
    "NaturalGradient-adapting": partial(NaturalGradient, adapt_damping=True),
    "KFAC-cheap": partial(KFAC, fisher="empirical", max_dim=4, refresh_every=3),
}
EVERY = {
    **DETERMINISTIC,
    "NaturalGradient-sampled": partial(NaturalGradient, fisher="sampled", samples=2),
    "KFAC-sampled": partial(KFAC, fisher="sampled"),
}


def network(dtype=torch.float64, seed=0):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return nn.Sequential(nn.Linear(4, 5), nn.LayerNorm(5), nn.Tanh(), nn.Linear(5, 3)).to(dtype)


def batches(count, size=7, dtype=torch.float64, seed=0):
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(count, size, 4, dtype=torch.float64, generator=generator)
    return list(zip(inputs.to(dtype), inputs[..., :3].argmax(-1), strict=True))


def forward(model, batch):
    outputs = model(batch[0])
    return cross_entropy(outputs, batch[1], reduction="none"), outputs


def part(batch, rows):
    return batch[0][rows], batch[1][rows]


def train(model, optimizer, data):
    for batch in data:
        optimizer.zero_grad()
        optimizer.backward(*forward(model, batch))
        optimizer.step()
    return weights(model)


def fresh(build, dtype=torch.float64, **options):
    model = network(dtype)
    return model, build(model.parameters(), **options)


def weights(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach().clone()


def grads(model):
    return torch.cat([p.grad.flatten() for p in model.parameters()])


def snapshot(model, optimizer):
    saved = optimizer.state_dict()
    return copy.deepcopy((weights(model), [p.grad for p in model.parameters()], saved["state"]))


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def assert_near(actual, expected, tolerance=1e-9):
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)
