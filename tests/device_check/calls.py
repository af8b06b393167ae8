"""Every public call, as a function of the device. Each returns tensors that should not depend on it.

The research modules are reached only within the calls, since they need packages that a machine may lack.
"""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves

import exgrad
from tests.device_check.zoo import without_tf32

SIZE = 24


def problem(device):
    """The data stays on the CPU, as a loader's would."""
    torch.manual_seed(0)
    layers = nn.Linear(4, 6), nn.LayerNorm(6), nn.Tanh(), nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6)
    model = nn.Sequential(*layers, nn.Tanh(), nn.Linear(6, 3))
    return model.to(device), (torch.randn(SIZE, 4), torch.arange(SIZE) % 3)


def forward(model, data):
    inputs, targets = (part.to(model[0].weight.device) for part in data)
    outputs = model(inputs)
    return F.cross_entropy(outputs, targets, reduction="none"), outputs


def weights(model):
    return {name: p.detach() for name, p in model.named_parameters()}


def gradients(model, data):
    g = exgrad.gradients(forward(model, data)[0], model)
    stack, bounds = g.stack(), dict.fromkeys(weights(model), 0.1)
    return [
        *(g.flat(), g.norms(), g.norms(True), g.sum([0.5] * SIZE), g.moments(), g.variance(), g.gram(g[:3])),
        *(
            g.dot(weights(model)),
            g.dots(stack),
            g.sketch(8),
            g.sketch(9, kind="kronecker"),
            g.outer_moments(),
        ),
        *(
            g.kronecker_factors(),
            g.clip(0.1).sum(),
            g.clip(bounds).sum(),
            g[[2, 0]].mean(),
            list(g.chunks(10)),
        ),
        g.select(["0.bias"]).norms(),
        exgrad.check(forward(model, data)[0], model).ok,
    ]


def stream(model, data):
    losses = forward(model, data)[0]
    with exgrad.stream(losses, model) as g:
        asked = g.norms(), g.mean(), g.variance(), g.gram(), g.sketch(8), g.clip(0.1).sum()
        losses.mean().backward()
    return [handle.result() for handle in asked]


def directional(model, data):
    return exgrad.directional(forward(model, data)[1], model, weights(model))


def input_gradients(model, data):
    x = data[0].to(model[0].weight.device).requires_grad_()
    return exgrad.input_gradients(forward(model, (x, data[1]))[0], x)


def curvature(model, data, kind):
    losses, outputs = forward(model, [part[:4] for part in data])
    h = exgrad.hessians(losses, model) if kind == "hessians" else exgrad.gauss_newton(losses, outputs, model)
    helped = {"outputs": outputs} if kind == "hessians" else {}
    return [
        *(h.diagonal(), h.trace(), h.norms(), h.norms("spectral"), h.matvec(weights(model))),
        *(h.squared_matvec(weights(model)), h.mean().eigenpairs(2)[0], h.explain("fro").passes),
        *(h.estimate("trace", probes=4).value, h.estimate("fro", probes=8, **helped).value),
    ]


def sequence_losses(model, data):
    logits = forward(model, data)[1].view(4, -1, 3)
    labels, positions = data[1].view(4, -1).to(logits.device), torch.arange(SIZE // 4) % 4
    return [exgrad.losses.causal_lm(logits, labels, position_ids=given) for given in (None, positions)]


def lazy_einsum(model, data):
    return exgrad.einsum.lazy("ni,nj->ij", model[0].weight.detach(), model[3].weight.detach()).norm()


def two_steps(model, data, kind, options):
    optimizer = getattr(exgrad.optim, kind)(model.parameters(), **options)
    optimizer.backward(*forward(model, data))
    optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.zero_grad()
    optimizer.reduce(*forward(model, data)).backward()
    optimizer.step()
    return weights(model)


def least_squares(model, data, rows):
    optimizer = exgrad.optim.LevenbergMarquardt(model[-1].parameters())
    return [optimizer.step(lambda: forward(model, data)[1][:rows] - 1), weights(model)]


def monitor(model, data):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    watcher = exgrad.sharpness.Monitor(model, accumulation=2, sharpness_every=1, optimizer=optimizer)
    for _ in range(2):
        readings = watcher.observe(losses := forward(model, data)[0])
        losses.mean().backward()
    return [readings[key] for key in ("noise", "norm/max", "sharpness", "stability_bound")]


def sampling(model, data):
    clustering = exgrad.cluster.cluster_gradients(model, data, labels=data[1])
    sampler = exgrad.cluster.StratifiedSampler(exgrad.cluster.cluster_gradients(model, data, n_clusters=3), 6)
    return [clustering.variances, exgrad.cluster.gradient_variance(model, data, sampler).uniform]


def online_sampling(model, data):
    sampler = exgrad.cluster.OnlineSampler(SIZE, 4)
    for _ in range(2):
        for batch, rows, _ in sampler.loader(data):
            sampler.observe(rows, *forward(model, batch))
    return sampler.probabilities


def store(model, data):
    found = exgrad.store.GradientStore.build(model, data, sketch_dim=16)
    return [torch.tensor(found.sketches), found.norms, exgrad.influence.scores(model, found, data)]


def tracker(model, data):
    tracked = exgrad.mislabel.Tracker(model, data, neighbours=3)
    tracked.record()
    tracked.record()
    return torch.tensor(tracked.signals()[["aum", "self_influence"]].to_numpy())


def detector(model, data):
    """Its training draws random numbers on the device, so only its verdict is compared."""
    labels = torch.arange(60) % 2
    inputs = 4 * labels[:, None] + torch.randn(60, 4) / 2
    labels[7] = 0
    found = exgrad.mislabel.MislabelDetector(0, device=str(model[0].weight.device), checkpoints=2).fit(
        inputs.numpy(), labels.numpy()
    )
    return int(found.scores_.argmax())


OPTIMIZERS = {
    "ExactAdaGrad": ("ExactAdaGrad", {}),
    "ExactAdam": ("ExactAdam", {}),
    "ExactAdam, variance": ("ExactAdam", {"statistic": "variance"}),
    "FullMatrixAdaGrad": ("FullMatrixAdaGrad", {}),
    "FullMatrixAdaGrad, window": ("FullMatrixAdaGrad", {"window": 64}),
    "ExactShampoo": ("ExactShampoo", {"eps": 1e-3}),
    "NaturalGradient": ("NaturalGradient", {"adapt_damping": True}),
    "NaturalGradient, improved": ("NaturalGradient", {"fisher": "improved"}),
    "KFAC": ("KFAC", {}),
}
CALLS = {
    **{f.__name__: f for f in (gradients, input_gradients, sequence_losses, lazy_einsum, monitor, sampling)},
    **{f.__name__: f for f in (stream, directional, online_sampling, store, tracker, detector)},
    **{kind: partial(curvature, kind=kind) for kind in ("hessians", "gauss_newton")},
    **{name: partial(two_steps, kind=kind, options=options) for name, (kind, options) in OPTIMIZERS.items()},
    **{f"LevenbergMarquardt, {rows} rows": partial(least_squares, rows=rows) for rows in (3, SIZE)},
    "compare_forms": lambda m, d: (
        exgrad.optim.compare_forms(forward(m, d)[0], m).gaps["shampoo"]["0.weight"].ratio
    ),
    "top_eigenvalue": lambda m, d: exgrad.sharpness.top_eigenvalue(m, d),
    "non_uniformity": lambda m, d: exgrad.sharpness.non_uniformity(m, d),
    "stability": lambda m, d: exgrad.sharpness.stability(m, d, lr=0.1, batch_size=4, rtol=1e-2).sharpness,
    "hessian_trace": lambda m, d: exgrad.sharpness.hessian_trace(m, d).value,
    "spectral_density": lambda m, d: exgrad.sharpness.spectral_density(m, d, steps=4, probes=2).nodes,
    "worst_case_rise": lambda m, d: exgrad.sharpness.worst_case_rise(m, d, radius=0.05),
    "gradient_noise_scale": partial(exgrad.sharpness.gradient_noise_scale, unbiased=False),
    "coreset": lambda m, d: exgrad.cluster.coreset([m], d, 6),
    "influence": lambda m, d: [
        exgrad.influence.scores(m, d, d),
        exgrad.influence.top(m, d, d, k=2, curvature=None)[0],
    ],
}


def compare(name, device):
    """Raises AssertionError if the device's results are not the CPU's."""
    with without_tf32():
        actual, expected = (tree_leaves(CALLS[name](*problem(place))) for place in (device, "cpu"))
    for found, wanted in zip(actual, expected, strict=True):
        if wanted is not None:
            found, wanted = (torch.as_tensor(value).detach().cpu().double() for value in (found, wanted))
            torch.testing.assert_close(found, wanted, rtol=0, atol=5e-3 * wanted.abs().max().item() + 1e-7)
