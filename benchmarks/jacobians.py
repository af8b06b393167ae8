"""The time of a CNN's neural tangent kernel beside torch.func's, and of a Levenberg-Marquardt step on a DeepONet."""

import argparse
import statistics
import time
from functools import partial

import torch
from torch import nn
from torch.func import functional_call, jacrev, vmap

import exgrad
from exgrad.optim import LevenbergMarquardt


def medians(contenders, rounds):
    """Seconds of the processor, with the contenders taking turns after one untimed call each."""
    seconds = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, run in contenders.items():
            started = time.process_time()
            run()
            seconds[name].append(time.process_time() - started)
    return {name: statistics.median(times[1:]) for name, times in seconds.items()}


def kernel_by_torch_func(model, images):
    weights = {name: parameter.detach() for name, parameter in model.named_parameters()}
    one = jacrev(lambda weights, image: functional_call(model, weights, image[None])[0])
    parts = [part.flatten(0, 1).flatten(1) for part in vmap(one, (None, 0))(weights, images).values()]
    return sum(part @ part.T for part in parts)


def kernel(examples, rounds):
    convolutions = (
        nn.Conv2d(1, 16, 3),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(16, 32, 3),
        nn.ReLU(),
        nn.MaxPool2d(2),
    )
    model = nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(800, 128), nn.ReLU(), nn.Linear(128, 10))
    images = torch.randn(examples, 1, 28, 28)
    contenders = {
        "plain pass": lambda: torch.autograd.grad(model(images).square().sum(), list(model.parameters())),
        "exgrad": lambda: exgrad.jacobians(model(images), model).gram(),
        "torch.func": partial(kernel_by_torch_func, model, images),
    }
    torch.testing.assert_close(contenders["exgrad"](), contenders["torch.func"](), rtol=1e-3, atol=1e-3)
    seconds = medians(contenders, rounds)
    for name, spent in seconds.items():
        print(
            f"kernel of {examples} x 10 logits, {name}: {spent:.3f} s, {spent / seconds['plain pass']:.1f} passes"
        )


def deeponet(size, rounds):
    def tower(inputs):
        return nn.Sequential(nn.Linear(inputs, 10), nn.Tanh(), nn.Linear(10, 10), nn.Tanh(), nn.Linear(10, 6))

    def step(residuals):
        torch.manual_seed(0)
        towers = nn.ModuleList([tower(8), tower(1)]).double()
        return partial(LevenbergMarquardt(towers.parameters()).step, partial(residuals, *towers))

    def product(branch, trunk):
        return branch(functions) @ trunk(points).T - targets

    def repeated(branch, trunk):
        rows = branch(functions.repeat_interleave(size, 0)) * trunk(points.repeat(size, 1))
        return rows.sum(1) - targets.flatten()

    functions, points, targets = (torch.randn(size, width).double() for width in (8, 1, size))
    for name, spent in medians(
        {"as a product": step(product), "with repeated rows": step(repeated)}, rounds
    ).items():
        print(f"a step on {size} x {size} residuals, {name}: {spent:.3f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--quick", action="store_true", help="small sizes, and one round")
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    rounds = 1 if options.quick else options.rounds
    kernel(2 if options.quick else 64, rounds)
    deeponet(10 if options.quick else 100, rounds)


if __name__ == "__main__":
    main()
