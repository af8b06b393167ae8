"""The errors of estimated Hessian diagonals and traces, beside Hutchinson's estimate and HesScale.

python -m experiments.curvature.diagonals
"""

import argparse
import time
from pathlib import Path

import torch
from torch import nn

import exgrad
from experiments.curvature.models import forward, trained

RUNS = Path(__file__).parent / "runs"
NAMES = "smooth MLP", "smooth CNN", "Transformer", "decoder", "tied decoder", "decoder with LoRA"
PROBES, EXAMPLES = 16, 4


def hutchinson(h, parameters, probes, seed):
    """The mean of v ⊙ Hv over random signs v, and the standard error."""
    generator, sums, squares = torch.Generator().manual_seed(seed), {}, {}
    for _ in range(probes):
        signs = {
            name: torch.randint(2, p.shape, generator=generator) * 2.0 - 1 for name, p in parameters.items()
        }
        for name, product in h.matvec(signs).items():
            sums[name] = product.mul_(signs[name]) + sums.get(name, 0)
            squares[name] = product.square_() + squares.get(name, 0)
    means = {name: total / probes for name, total in sums.items()}
    return means, {
        name: ((squares[name] / probes - means[name] ** 2) / (probes - 1)).sqrt() for name in means
    }


def hesscale(model, inputs, labels):
    """Elsayed and Mahmood's (2022): back through a chain of layers, keeping only each Hessian's diagonal."""
    rows = []
    for example, label in zip(inputs, labels, strict=True):
        hidden, found = [example[None].requires_grad_()], {}
        for layer in model:
            hidden.append(layer(hidden[-1]))
        chances = hidden[-1].detach().softmax(1)
        diagonal = chances * (1 - chances)
        loss = nn.functional.cross_entropy(hidden[-1], label[None])
        deltas = torch.autograd.grad(loss, hidden[1:])
        for at in reversed(range(len(model))):
            diagonal, own = _hesscale_layer(model[at], hidden[at].detach(), deltas[at], diagonal)
            found |= {f"{at}.{name}": value for name, value in own.items()}
        rows.append(found)
    return {name: torch.stack([row[name] for row in rows]) for name, _ in model.named_parameters()}


def _hesscale_layer(layer, inputs, delta, diagonal):
    """The diagonals by a layer's input and parameters, from that by its output."""
    if isinstance(layer, nn.Tanh | nn.GELU):
        slope = torch.func.grad(lambda x: layer(x).sum())
        return diagonal * slope(inputs) ** 2 + delta * torch.func.grad(lambda x: slope(x).sum())(inputs), {}
    squared = {name: parameter.detach() ** 2 for name, parameter in layer.named_parameters()}
    _, pull = torch.func.vjp(
        lambda x, weights: torch.func.functional_call(layer, weights, x), inputs**2, squared
    )
    by_input, own = pull(diagonal)
    return by_input / (layer.kernel_size**2 if isinstance(layer, nn.AvgPool2d) else 1), own


def flat(tree):
    return torch.cat([value.reshape(EXAMPLES, -1) for value in tree.values()], 1)


def traces(tree):
    return {name: value.flatten(1).sum(1) for name, value in tree.items()}


def error(estimates, truth):
    misses = torch.stack([flat(estimate) - flat(truth) for estimate in estimates])
    return float(misses.norm() / len(estimates) ** 0.5 / flat(truth).norm())


def covered(estimates, truth):
    """Among the entries that are not zero."""
    hits = torch.stack([(flat(value) - flat(truth)).abs() <= 2 * flat(stderr) for value, stderr in estimates])
    return float(hits[:, flat(truth) != 0].float().mean())


def prepared(name, steps, saves):
    """The model, its batch and the exact diagonals."""
    path = RUNS / f"{name}-{steps}.pt"
    if saves and path.exists():
        return torch.load(path, weights_only=False)
    model, *batch = trained(name, steps, EXAMPLES)
    result = model, batch, exgrad.hessians(forward(model, *batch)[0], model).diagonal()
    if saves:
        RUNS.mkdir(exist_ok=True)
        torch.save(result, path)
    return result


def row(model, batch, truth, seeds):
    parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}

    def timed(estimate):
        """From the forward pass on, after one call that fills the caches."""
        estimate(exgrad.hessians(forward(model, *batch)[0], model), seeds)
        start = time.process_time()
        results = [estimate(exgrad.hessians(forward(model, *batch)[0], model), seed) for seed in range(seeds)]
        return results, time.process_time() - start

    theirs, their_time = timed(lambda h, seed: hutchinson(h, parameters, PROBES, seed)[0])
    diagonals = timed(lambda h, seed: h.estimate("diagonal", probes=PROBES, seed=seed))
    by_parameter = timed(lambda h, seed: h.estimate("trace", probes=PROBES, seed=seed, per_parameter=True))
    cells = []
    for (ours, our_time), reduce in (diagonals, dict), (by_parameter, traces):
        exact = reduce(truth)
        old, new = error(list(map(reduce, theirs)), exact), error([value for value, _ in ours], exact)
        biased = (
            f"{error([reduce(hesscale(model, *batch))], exact):.0%}"
            if isinstance(model, nn.Sequential)
            else ""
        )
        gain = old / new * (their_time / our_time) ** 0.5
        cells += [f"{old:.0%}", biased, f"{new:.0%}", f"{gain:.1f}", f"{covered(ours, exact):.0%}"]
    return cells


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--seeds", type=int, default=4, help="estimates for each row")
    parser.add_argument("--quick", action="store_true", help="one small model, to see that it runs")
    options = parser.parse_args()
    torch.set_num_threads(1)
    columns = "Hutchinson | HesScale | exgrad | gain | within 2 stderr"
    print(f"| model | steps | diagonal: {columns} | traces: {columns} |\n" + "| --- " * 12 + "|")
    for name in NAMES[:1] if options.quick else options.models:
        for steps in (0,) if options.quick else (0, 300):
            cells = row(*prepared(name, steps, not options.quick), 1 if options.quick else options.seeds)
            print(f"| {name} | {steps} | " + " | ".join(cells) + " |", flush=True)


if __name__ == "__main__":
    main()
