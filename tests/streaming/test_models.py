"""Every model of the zoo through a stream, in each way that a pass can serve it, against the plain loop."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import exgrad
from tests.support import oracle
from tests.support.checks import any_speed, count_passes, noise
from tests.zoo import CASES, Path, select

ANSWERED = select(lambda case: case.path not in (Path.ERROR, Path.RIGHT_OR_ERROR))
# What the user differentiates, and how many passes that takes with the stream's.
OBJECTIVES = {
    "no backward": (None, 1),
    "scaled mean": (lambda run: 1024 * run.losses.mean(), 1),
    "weights": (lambda run: (run.losses * noise(run.losses, *run.losses.shape).exp()).sum(), 1),
    "auxiliary loss": (lambda run: run.losses.mean() + run.outputs.square().mean(), 2),
}


def cases():
    """Each model meets the plain backward pass, and one of the others in turn."""
    for number, name in enumerate(ANSWERED):
        for objective in OBJECTIVES:
            always = objective in ("scaled mean", ("no backward", "weights", "auxiliary loss")[number % 3])
            yield pytest.param(name, objective, marks=() if always else pytest.mark.exhaustive)


def check_stream(losses, model, expected, tolerance, backward=None):
    flat = oracle.flatten(expected)
    with any_speed(), exgrad.stream(losses, model) as g:
        norms, squares, total = g.norms(), g.second_moment(), g.sum()
        if backward is not None:
            backward()
    typical = flat.norm(dim=1).mean().item()
    oracle.assert_close(norms.result(), flat.norm(dim=1), tolerance, "norms")
    oracle.assert_close(
        squares.result(), oracle.unflatten(flat.square().mean(0), model), tolerance, "squares"
    )
    oracle.assert_close(
        total.result(), oracle.unflatten(flat.sum(0), model), tolerance, "sum", 0.03 * typical
    )


@pytest.mark.parametrize(("name", "objective"), list(cases()))
def test_the_zoo(name, objective, device):
    case, (objective_of, count) = CASES[name], OBJECTIVES[objective]
    run = case.build(4, case.dtypes[-("lstm" in name)], device)
    expected, parameters = oracle.loop(run.losses, run.model), oracle.parameters_of(run.model)
    dtype = case.rounds_to or oracle.flatten(expected).dtype
    tolerance, grads, backward = oracle.FIRST_ORDER[dtype], [None] * len(parameters), None
    if objective_of is not None:
        total = objective_of(run)
        grads = torch.autograd.grad(total, list(parameters.values()), retain_graph=True, allow_unused=True)
        backward = total.backward
    passes = count_passes(run.losses)
    check_stream(run.losses, run.model, expected, tolerance, backward)
    for parameter, grad in zip(parameters.values(), grads, strict=True):
        torch.testing.assert_close(parameter.grad, grad)
    if case.one_pass:
        assert len(passes) <= count


def some_always(number, name):
    always = "in_place" in name or "weight_norm" in name or number % 10 == 0
    return pytest.param(name, marks=() if always else pytest.mark.exhaustive)


@pytest.mark.parametrize("name", [some_always(*case) for case in enumerate(ANSWERED)])
def test_the_zoo_within_one_checkpoint(name, device):
    case = CASES[name]
    expected = oracle.loop(*case.build(4, case.dtypes[0], device)[1::-1])
    built = []

    def forward(_):
        built.append(case.build(4, case.dtypes[0], device))
        return built[-1].losses

    losses = checkpoint(forward, torch.zeros(0), use_reentrant=False)
    tolerance = oracle.FIRST_ORDER[case.rounds_to or case.dtypes[0]]
    check_stream(losses, built[0].model, expected, tolerance, losses.mean().backward)


@pytest.mark.parametrize("served", [False, True])
@pytest.mark.parametrize("autocast", [False, True])
def test_each_checkpointed_segment_is_recomputed_once(served, autocast):
    torch.manual_seed(0)
    layers = [torch.nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True) for _ in range(3)]
    model = torch.nn.ModuleList([torch.nn.Embedding(11, 8), *layers])
    with torch.autocast("cpu", enabled=autocast):
        hidden = model[0](torch.randint(11, (4, 5)))
        for layer in layers:
            hidden = checkpoint(layer, hidden, use_reentrant=False)
        losses = (hidden @ model[0].weight.T).float().logsumexp(2).mean(1)
    expected, runs = oracle.loop(losses, model), []
    for layer in layers:
        layer.register_forward_pre_hook(lambda layer, _: runs.append(layer))
    tolerance = oracle.FIRST_ORDER[torch.bfloat16 if autocast else torch.float32]
    check_stream(losses, model, expected, tolerance, losses.mean().backward if served else None)
    if hasattr(
        losses.grad_fn.next_functions[0][0]._raw_saved_self, "unpack_hook"
    ):  # torch shows the checkpoint
        assert runs == layers[::-1]
