"""Each update against its formula, written with dense matrices and one backward pass per example."""

import pytest
import torch
from torch import nn

from exgrad.optim import KFAC, ExactAdaGrad, ExactAdam, ExactShampoo, FullMatrixAdaGrad, NaturalGradient
from tests.optim.problems import assert_near, batches, forward, fresh, network, train, weights
from tests.support import oracle

LR = 0.05


def by_formula(direction, data, model=None, run=forward):
    """Descend along `direction(model, losses, outputs)`, a flat vector."""
    model = network() if model is None else model
    for batch in data:
        step = direction(model, *run(model, batch)).detach()
        nn.utils.vector_to_parameters(weights(model) - LR * step, model.parameters())
    return weights(model)


def rows(model, losses, per_example=True):
    matrix = oracle.flatten(oracle.loop(losses, model))
    return matrix if per_example else matrix.mean(0, keepdim=True)


def eye(matrix):
    return torch.eye(len(matrix), dtype=matrix.dtype)


def power(matrix, exponent):
    values, vectors = torch.linalg.eigh(matrix)
    return vectors * values**exponent @ vectors.T


def average(values, beta):
    shares = [beta**age for age in reversed(range(len(values)))]
    return sum(share * value for share, value in zip(shares, values, strict=True)) / sum(shares)


def test_adagrad():
    seen = []

    def direction(model, losses, outputs):
        seen.append(rows(model, losses))
        return seen[-1].sum(0) / (torch.cat(seen).square().sum(0).sqrt() + 1e-3)

    assert_near(train(*fresh(ExactAdaGrad, lr=LR, eps=1e-3), batches(5)), by_formula(direction, batches(5)))


def test_adam():
    seen = []

    def direction(model, losses, outputs):
        seen.append(rows(model, losses))
        second = average([g.square().mean(0) for g in seen], 0.9)
        return average([g.mean(0) for g in seen], 0.7) / (second.sqrt() + 1e-3)

    actual = train(*fresh(ExactAdam, lr=LR, betas=(0.7, 0.9), eps=1e-3), batches(5))
    assert_near(actual, by_formula(direction, batches(5)))


@pytest.mark.parametrize(("size", "per_example"), [(1, True), (1, False), (7, False), (32, False)])
@pytest.mark.parametrize(
    ("ours", "theirs", "options"),
    [
        (ExactAdaGrad, torch.optim.Adagrad, {}),
        (ExactAdam, torch.optim.Adam, {}),
        (ExactAdam, torch.optim.AdamW, {"weight_decay": 0.1}),
    ],
)
def test_equals_torch(ours, theirs, options, size, per_example):
    model, optimizer = fresh(theirs, **options)
    for batch in batches(8, size):
        optimizer.zero_grad()
        forward(model, batch)[0].mean().backward()
        optimizer.step()
    assert_near(
        train(*fresh(ours, per_example=per_example, **options), batches(8, size)), weights(model), 1e-12
    )


@pytest.mark.filterwarnings("ignore:window=")
@pytest.mark.parametrize("per_example", [True, False])
@pytest.mark.parametrize("window", [None, 3, 7, 17, 100])
def test_full_matrix(window, per_example):
    seen = []

    def direction(model, losses, outputs):
        seen.append(rows(model, losses, per_example))
        _, singular, right = torch.linalg.svd(torch.cat(seen)[-(window or 0) :], full_matrices=False)
        root = right.T * singular @ right
        return torch.linalg.solve(root + 0.1 * eye(root), seen[-1].sum(0))

    actual = train(
        *fresh(FullMatrixAdaGrad, lr=LR, eps=0.1, window=window, per_example=per_example), batches(10)
    )
    assert_near(actual, by_formula(direction, batches(10)), 1e-6)


@pytest.mark.parametrize("per_example", [True, False])
@pytest.mark.parametrize("max_dim", [None, 4, 1])
def test_shampoo(max_dim, per_example):
    seen = []

    def inverse_root(side):
        side = side.diag().diag() if max_dim and len(side) > max_dim else side
        return power(side + 1e-3 * eye(side), -0.25)

    def direction(model, losses, outputs):
        seen.append(rows(model, losses, per_example))
        steps = []
        for history in oracle.unflatten(torch.cat(seen), model).values():
            matrices = [g.reshape(len(g), -1) for g in history]
            left, right = sum(g @ g.T for g in matrices), sum(g.T @ g for g in matrices)
            steps.append(inverse_root(left) @ sum(matrices[-len(seen[-1]) :]) @ inverse_root(right))
        return torch.cat([step.flatten() for step in steps])

    actual = train(
        *fresh(ExactShampoo, lr=LR, eps=1e-3, max_dim=max_dim, per_example=per_example), batches(5)
    )
    assert_near(actual, by_formula(direction, batches(5)))


def test_shampoo_keeps_its_basis_between_refreshes():
    seen, bases = [], []

    def direction(model, losses, outputs):
        seen.append(rows(model, losses).view(-1, 3, 4))
        history = torch.cat(seen)
        sides = (history @ history.mT).sum(0), (history.mT @ history).sum(0)
        if len(seen) in (1, 4):
            bases[:] = [torch.linalg.eigh(side)[1] for side in sides]
        left, right = (
            q * ((q.T @ s @ q).diag() + 1e-3) ** -0.25 @ q.T for q, s in zip(bases, sides, strict=True)
        )
        return (left @ seen[-1].sum(0) @ right).flatten()

    model, twin = nn.Linear(4, 3, bias=False).double(), nn.Linear(4, 3, bias=False).double()
    twin.load_state_dict(model.state_dict())
    actual = train(model, ExactShampoo(model.parameters(), LR, 1e-3, refresh_every=3), batches(5))
    assert_near(actual, by_formula(direction, batches(5), twin))


def natural_direction(fisher, damping):
    def direction(model, losses, outputs):
        g = rows(model, losses)
        if fisher == "improved":
            (at_outputs,) = torch.autograd.grad(losses.sum(), outputs)
            return g.T @ torch.linalg.solve(g @ g.T + damping * eye(g), at_outputs.square().sum(1))
        matrix = (
            oracle.gauss_newton(losses, outputs, model).mean(0) if fisher == "exact" else g.T @ g / len(g)
        )
        return torch.linalg.solve(matrix + damping * eye(matrix), g.mean(0))

    return direction


@pytest.mark.parametrize("size", [1, 7, 60])
@pytest.mark.parametrize("fisher", ["exact", "empirical", "improved"])
def test_natural_gradient(fisher, size):
    data = batches(3 if size < 60 else 1, size)
    actual = train(*fresh(NaturalGradient, lr=LR, damping=0.02, fisher=fisher), data)
    assert_near(actual, by_formula(natural_direction(fisher, 0.02), data))


def test_natural_gradient_with_a_loss_that_is_not_convex():
    def run(model, batch):
        outputs = model(batch[0])
        return (3 * outputs).sin().sum(1), outputs

    model, optimizer = fresh(NaturalGradient, lr=LR, damping=0.3)
    optimizer.step(lambda: run(model, batches(1)[0]))
    assert_near(weights(model), by_formula(natural_direction("exact", 0.3), batches(1), run=run))


def test_natural_gradient_in_float32_is_accurate_in_stiff_directions():
    """With more examples than parameters, Woodbury's subtraction cancels nearly everything."""
    inputs, targets = 30 * batches(1, 16)[0][0], torch.arange(16.0)
    weight = torch.zeros(4, requires_grad=True)
    optimizer = NaturalGradient([weight], lr=1.0, damping=0.1)
    outputs = inputs.float() @ weight
    optimizer.backward((outputs - targets).square() / 2, outputs)
    optimizer.step()
    fisher = inputs.T @ inputs / 16
    expected = torch.linalg.solve(fisher + 0.1 * eye(fisher), inputs.T @ targets.double() / 16)
    assert (weight - expected).norm() < 2e-5 * expected.norm()


@pytest.mark.parametrize("kind", [NaturalGradient, KFAC])
def test_sampled_fisher_approaches_the_exact_one(kind):
    start, data = weights(network()), batches(1, 3)
    exact = train(*fresh(kind, damping=0.1), data) - start
    few, many = (
        train(*fresh(kind, damping=0.1, fisher="sampled", samples=count), data) - start for count in (1, 200)
    )
    assert (many - exact).norm() < 0.1 * exact.norm() < (few - exact).norm()


def test_sampled_fisher_draws_anew_at_every_step_and_by_seed():
    def second_step(seed, first_steps):
        model, optimizer = fresh(NaturalGradient, lr=0.0, fisher="sampled", seed=seed)
        train(model, optimizer, batches(first_steps))
        optimizer.param_groups[0]["lr"] = 0.1
        return tuple(train(model, optimizer, batches(1)).tolist())

    random_state = torch.get_rng_state()
    assert len({second_step(0, 1), second_step(0, 1), second_step(0, 2), second_step(1, 1)}) == 3
    assert torch.equal(torch.get_rng_state(), random_state)


def test_sampled_fisher_draws_anew_for_each_accumulated_call():
    def step(calls):
        model, optimizer = fresh(NaturalGradient, fisher="sampled")
        for _ in range(calls):
            optimizer.backward(*forward(model, batches(1)[0]))
        optimizer.step()
        return weights(model)

    assert step(1).dist(step(2)) > 1e-3


@pytest.mark.parametrize("max_dim", [None, 4])
@pytest.mark.parametrize("fisher", ["exact", "empirical"])
def test_kfac(fisher, max_dim):
    seen = []

    def run(model, batch):
        first = model[0](batch[0])
        hidden = model[1:3](first)
        outputs = model[3](hidden)
        layers = {"0.weight": (batch[0], first), "3.weight": (hidden, outputs)}
        return nn.functional.cross_entropy(outputs, batch[1], reduction="none"), (outputs, layers)

    def matrix(losses, outputs, wrt):
        if fisher == "exact":
            return oracle.gauss_newton(losses, outputs, wrt).mean(0)
        g = rows(wrt, losses)
        return g.T @ g / len(g)

    def average(name, side):
        shares = [0.8**age for age in reversed(range(len(seen)))]
        mean = sum(share * past[name][side] for share, past in zip(shares, seen, strict=True)) / sum(shares)
        return mean.diag().diag() if max_dim and len(mean) > max_dim else mean

    def direction(model, losses, extras):
        outputs, layers = extras
        diagonals = oracle.unflatten(matrix(losses, outputs, model).diag(), model)
        seen.append({name: (value.flatten().diag(), eye(value[:1])) for name, value in diagonals.items()})
        for name, (before, after) in layers.items():
            blocks = matrix(losses, outputs, after).view(*after.shape, *after.shape)
            seen[-1][name] = torch.einsum("nanb->ab", blocks), before.T @ before / len(before)
        whole = torch.block_diag(*(torch.kron(average(name, 0), average(name, 1)) for name in diagonals))
        return torch.linalg.solve(whole + 0.05 * eye(whole), rows(model, losses).mean(0))

    actual = train(*fresh(KFAC, lr=LR, damping=0.05, decay=0.8, fisher=fisher, max_dim=max_dim), batches(4))
    assert_near(actual, by_formula(direction, batches(4), run=run))


def test_kfac_turns_diagonal_when_a_weight_loses_its_kronecker_form():
    weight = torch.zeros(3, 4, dtype=torch.float64, requires_grad=True)
    optimizer = KFAC([weight], lr=1.0, damping=0.5, fisher="empirical", decay=0.5)
    inputs, pull = batches(1)[0][0], torch.arange(1.0, 4.0, dtype=torch.float64)
    optimizer.step(lambda: inputs @ weight.T @ pull)
    assert "left" in optimizer.state[weight]
    before = weight.detach().clone()
    with pytest.warns(UserWarning, match="no Kronecker factors for parameter 0"):
        optimizer.step(lambda: (inputs[:, None] * weight.sin().div(before.cos())).sum(2) @ pull)
    g = pull[:, None] * inputs[:, None]
    assert_near(weight.detach(), before - g.mean(0) / (g.square().mean(0) + 0.5))


@pytest.mark.parametrize("kind", [ExactAdaGrad, ExactAdam])
def test_eps_zero_leaves_an_entry_without_gradient_alone(kind):
    weight = torch.zeros(2, requires_grad=True)
    kind([weight], lr=1.0, eps=0).step(lambda: torch.tensor([[1e-12, 0.0]]) @ weight)
    assert_near(weight.detach(), torch.tensor([-1.0, 0.0]), 1e-5)


def test_a_parameter_that_is_sometimes_unused_is_treated_as_by_torch():
    def run(model, step, batch):
        return forward(model if step % 2 else model[:3], batch)[0]

    (ours, optimizer), (theirs, reference) = (
        fresh(ExactAdam, weight_decay=0.1, per_example=False),
        fresh(torch.optim.AdamW, weight_decay=0.1),
    )
    for step, batch in enumerate(batches(5)):
        optimizer.backward(run(ours, step, batch))
        optimizer.step()
        reference.zero_grad()
        run(theirs, step, batch).mean().backward()
        reference.step()
    assert_near(weights(ours), weights(theirs), 1e-12)


@pytest.mark.parametrize("window", [None, 30])
def test_full_matrix_takes_in_a_parameter_that_is_unfrozen_later(window):
    seen, data = [], batches(4)

    def direction(model, losses, outputs):
        seen.append(rows(model, losses))
        if len(seen) <= 2:
            seen[-1][:, :20] = 0
        _, singular, right = torch.linalg.svd(torch.cat(seen), full_matrices=False)
        return right.T @ (right @ seen[-1].sum(0) / (singular + 0.1))

    model, optimizer = fresh(FullMatrixAdaGrad, lr=LR, eps=0.1, window=window)
    model[0].weight.requires_grad_(False)
    train(model, optimizer, data[:2])
    model[0].weight.requires_grad_(True)
    assert_near(train(model, optimizer, data[2:]), by_formula(direction, data), 1e-7)


def test_a_million_parameters_need_no_full_matrix():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(1000, 1000), nn.ReLU(), nn.Linear(1000, 3))
    batch = torch.randn(8, 1000), torch.arange(8) % 3
    before = forward(model, batch)[0].mean()
    train(model, NaturalGradient(model.parameters(), lr=1.0), [batch])
    assert forward(model, batch)[0].mean() < before / 4
