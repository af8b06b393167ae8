"""Influence against dense matrices from the plain loop."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import exgrad
from exgrad import ExgradError
from exgrad.influence import EKFAC, scores, top
from exgrad.store import GradientStore
from tests.store.problems import Deep, counting, problem
from tests.support import oracle
from tests.support.checks import LargestTensor


def cross_entropy(outputs, targets):
    return F.cross_entropy(outputs, targets, reduction="none")


def squared_error(outputs, targets):
    return (outputs - targets).square().sum(1) / 2


def dense(model, data, loss=cross_entropy):
    """The gradients (N, P), and the mean Gauss-Newton matrix."""
    outputs = model.eval()(data[0])
    outputs = getattr(outputs, "logits", outputs)
    losses = loss(outputs, data[1])
    return oracle.flatten(oracle.loop(losses, model)), oracle.gauss_newton(losses, outputs, model).mean(0)


def formula(queries, matrix, train, damping, normalize=False):
    inverse = torch.linalg.inv(matrix + damping * torch.eye(len(matrix)))
    if normalize:
        queries, train = (g / ((g @ inverse) * g).sum(1, keepdim=True).sqrt() for g in (queries, train))
    return queries @ inverse @ train.T


def corrected(fisher, model, bases):
    """What is left of the Fisher when all but its diagonal is dropped, in a basis for each parameter."""
    blocks = []
    for name, parameter in oracle.parameters_of(model).items():
        sides = bases.get(name) or (None, None)
        sizes = len(parameter), parameter[0].numel()
        pair = (
            torch.eye(n).double() if u is None else u.contiguous() for u, n in zip(sides, sizes, strict=True)
        )
        blocks.append(torch.kron(*pair))
    basis = torch.block_diag(*blocks)
    return basis @ (basis.T @ fisher @ basis).diag().diag() @ basis.T


@pytest.fixture(scope="module")
def mlp():
    model, train = problem(size=30)
    queries = problem(size=5, seed=1)[1]
    return model, train, queries, *dense(model, train), dense(model, queries)[0]


@pytest.mark.parametrize("normalize", [False, True])
def test_ekfac_of_an_mlp_is_the_textbooks(device, mlp, normalize):
    model, train, queries, flat, fisher, asked = mlp
    bases, spans = {}, oracle.spans(model)
    for at, inputs in [(0, train[0]), (3, model[:3](train[0]).detach())]:
        of_outputs = fisher[spans[f"{at}.bias"], spans[f"{at}.bias"]]
        bases[f"{at}.weight"] = [torch.linalg.eigh(side)[1] for side in (of_outputs, inputs.T @ inputs)]
    matrix, moved = corrected(fisher, model, bases), copy.deepcopy(model).to(device)
    for damping, used in [(0.01, 0.01), (None, 0.3 * fisher.trace() / 30)]:
        found = scores(moved, train, queries, damping=damping, normalize=normalize, chunk_size=7)
        assert_close(found, formula(asked, matrix, flat, used, normalize))


def test_least_squares_has_the_true_influence():
    """Its Fisher is a Kronecker product, so the scores are the derivatives of the refitted model's losses."""
    torch.manual_seed(0)
    inputs, targets = torch.randn(25, 4).double(), torch.randn(25, 2).double()

    def refit(weights):
        weighted = inputs[:20].T * weights
        return torch.linalg.solve(weighted @ inputs[:20] + 0.1 * torch.eye(4), weighted @ targets[:20])

    weights = torch.full((20,), 1 / 20).double()
    model = nn.Linear(4, 2, bias=False).double()
    model.weight.data = refit(weights).T.contiguous()
    true = torch.func.jacrev(lambda w: squared_error(inputs[20:] @ refit(w), targets[20:]))(weights)
    found = scores(
        model, (inputs[:20], targets[:20]), (inputs[20:], targets[20:]), loss=squared_error, damping=0.1
    )
    assert_close(found, -true)


def test_without_curvature_scores_are_inner_products_or_cosines(mlp):
    model, train, queries, flat, _, asked = mlp
    assert_close(scores(model, train, queries, curvature=None), asked @ flat.T)
    cosines = scores(model, train, queries, curvature=None, normalize=True)
    assert_close(cosines, F.normalize(asked) @ F.normalize(flat).T)
    last = scores(
        model, train, queries, curvature=None, layers=model[3], query_loss=lambda *a: -cross_entropy(*a)
    )
    assert_close(last, -asked[:, -21:] @ flat[:, -21:].T)


def test_the_other_fishers(mlp):
    model, train, queries, flat, fisher, asked = mlp
    empirical, diagonal = EKFAC(model, train, fisher="empirical"), EKFAC(model, train, max_dim=0)
    for curvature, matrix in [
        (empirical, corrected(flat.T @ flat / 30, model, empirical.bases)),
        (diagonal, fisher.diag().diag()),
    ]:
        with counting(model) as sizes:
            found = scores(model, train, queries, curvature=curvature, damping=0.1)
        assert_close(found, formula(asked, matrix, flat, 0.1))
        assert sum(sizes) == 30 + 5 + 8  # with the probe
    sampled = EKFAC(model, train, fisher="sampled", samples=300, max_dim=0, chunk_size=8)
    oracle.assert_close(sampled.eigenvalues, diagonal.eigenvalues, 0.05)


class Then(nn.Module):
    def __init__(self, model, link):
        super().__init__()
        self.model, self.link = model, link

    def forward(self, x):
        return self.link(self.model(x))


def binary(outputs, targets):
    return F.binary_cross_entropy(outputs, (targets > 0).to(outputs), reduction="none")


def binary_of_logits(outputs, targets):
    return F.binary_cross_entropy_with_logits(outputs[:, 0], (targets > 0).double(), reduction="none")


def written_out(p, targets):
    return -torch.where(targets > 0, p, 1 - p).log()


def negative_log_likelihood(outputs, targets):
    return F.nll_loss(outputs, targets, reduction="none")


def brier(outputs, targets):
    return squared_error(outputs, F.one_hot(targets, 3))


LINKS = {
    "sigmoid": (lambda z: z.sigmoid()[:, 0], binary, binary_of_logits),
    "sigmoid in place": (lambda z: z[:, 0].clone().sigmoid_(), written_out, binary_of_logits),
    "sigmoid written out": (lambda z: 1 / (1 + (-z[:, 0]).exp()), binary, binary_of_logits),
    "softmax": (nn.Softmax(1), lambda p, y: negative_log_likelihood(p.log(), y), cross_entropy),
    "softmax, gathered": (nn.Softmax(1), lambda p, y: -p.gather(1, y[:, None]).log(), cross_entropy),
    "log-softmax": (nn.LogSoftmax(1), negative_log_likelihood, cross_entropy),
    "log of a softmax": (lambda z: z.softmax(1).log(), negative_log_likelihood, cross_entropy),
    "log-softmax and cross-entropy": (nn.LogSoftmax(1), cross_entropy, cross_entropy),
}


@pytest.mark.parametrize(("link", "loss", "loss_of_logits"), LINKS.values(), ids=LINKS)
def test_probabilities_give_the_influence_that_logits_do(mlp, link, loss, loss_of_logits):
    model, train, queries, *_ = mlp
    expected = scores(model, train, queries, loss=loss_of_logits)
    assert_close(scores(Then(model, link), train, queries, loss=loss), expected)


def test_saturated_probabilities_have_a_fisher():
    model, inputs = nn.Linear(1, 1, bias=False), torch.tensor([[-200.0], [-1.0], [0.5], [30.0]])
    nn.init.ones_(model.weight)
    train, p = (inputs, torch.tensor([[0], [1], [1], [0]])), inputs.sigmoid()
    found = EKFAC(Then(model, torch.sigmoid), train, loss=binary).eigenvalues["model.weight"]
    assert_close(found[0], (p * (1 - p) * inputs**2).mean(0))


@pytest.mark.parametrize("link", [nn.Sigmoid(), nn.Softmax(1), nn.LogSoftmax(1)], ids=str)
def test_a_squared_error_keeps_its_outputs(mlp, link):
    model, train = Then(mlp[0], link), mlp[1]
    found = EKFAC(model, train, loss=brier, max_dim=0).eigenvalues
    assert_close(oracle.flatten(found, 0), dense(model, train, brier)[1].diag())


def test_a_loss_that_is_not_convex_gets_no_negative_eigenvalues():
    torch.manual_seed(0)
    model, train = (
        nn.Linear(3, 2).double(),
        (torch.randn(20, 3).double(), torch.tensor([0.0, 3.0]).double().expand(20, 2)),
    )

    def loss(outputs, targets):
        return (outputs - targets).cos().sum(1)

    diagonal = dense(model, train, loss)[1].diag()
    assert diagonal.min() < 0 < diagonal.max()
    assert_close(
        oracle.flatten(EKFAC(model, train, loss=loss, max_dim=0).eigenvalues, 0), diagonal.clamp(min=0)
    )


class LanguageModel(nn.Module):
    """A tied head, a convolution, a norm layer, and LoRA on a frozen weight."""

    def __init__(self):
        super().__init__()
        self.embed, self.conv, self.norm = nn.Embedding(5, 4), nn.Conv1d(4, 4, 2, padding=1), nn.LayerNorm(4)
        self.frozen, self.down, self.up = (
            nn.Linear(4, 4).requires_grad_(False),
            nn.Linear(4, 2),
            nn.Linear(2, 4),
        )
        self.unused = nn.Linear(2, 2)

    def forward(self, ids):
        hidden = self.norm(self.conv(self.embed(ids).mT).mT[:, :-1])
        return (self.frozen(hidden) + self.up(self.down(hidden))).tanh() @ self.embed.weight.T


@pytest.mark.parametrize("max_dim", [None, 4])
def test_a_language_model(max_dim):
    torch.manual_seed(0)
    model, ids, loss = LanguageModel().double(), torch.randint(5, (9, 4)), exgrad.losses.causal_lm
    train = ids, ids.masked_fill(torch.arange(4) > 1 + torch.arange(9)[:, None] % 3, -100)
    flat, fisher = dense(model, train, loss)
    curvature = EKFAC(model, train, loss=loss, max_dim=max_dim, chunk_size=4)
    factored = [name for name, pair in curvature.bases.items() if pair]
    assert factored == ["conv.weight", "down.weight", "up.weight"]
    for normalize in (False, True):
        found = scores(model, train, train, curvature=curvature, damping=0.01, loss=loss, normalize=normalize)
        assert_close(found, formula(flat, corrected(fisher, model, curvature.bases), flat, 0.01, normalize))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("fisher", ["exact", "sampled"])
def test_outputs_may_hold_their_examples_on_any_axis(fisher):
    torch.manual_seed(0)
    model, train = nn.Linear(3, 4).double(), (torch.randn(6, 2, 3).double(), torch.randint(4, (6, 2)))
    by_time = Then(model, lambda logits: logits.transpose(0, 1).contiguous())

    def loss(logits, targets):
        return cross_entropy(logits.permute(1, 2, 0), targets).sum(1)

    found = EKFAC(by_time, train, loss=loss, fisher=fisher, samples=40, max_dim=0).eigenvalues
    expected = dense(by_time, train, loss)[1].diag()
    assert_close(oracle.flatten(found, 0), expected, rtol=1e-9 if fisher == "exact" else 0.3, atol=0)


@pytest.mark.parametrize("fisher", ["exact", "sampled", "empirical"])
def test_ekfac_drops_each_layers_factors_as_it_goes(fisher):
    model = Deep()
    EKFAC(model, (torch.randn(8, 512, 64), torch.arange(8) % 2), fisher=fisher)
    assert model.most_alive <= 4


@pytest.mark.parametrize("sketch_dim", [16, 80])
@pytest.mark.parametrize("normalize", [False, True])
def test_a_store_has_the_curvature_of_its_sketches(mlp, sketch_dim, normalize):
    model, train, queries, flat, _, asked = mlp
    options = {"sketch_dim": sketch_dim, "seed": 3}
    store = GradientStore.build(model, train, **options)
    if sketch_dim < flat.shape[1]:
        flat, asked = (
            torch.tensor(GradientStore.build(model, data, **options).sketches) for data in (train, queries)
        )
    matrix = flat.T @ flat / 30
    for given, expected in [
        ({"damping": 0.01}, (matrix, flat, 0.01)),
        ({}, (matrix, flat, 0.3 * matrix.trace() / min(30, len(matrix)))),
        ({"curvature": None}, (0 * matrix, flat, 1)),
    ]:
        found = scores(model, store, queries, normalize=normalize, **given)
        assert_close(found, formula(asked, *expected, normalize))


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("k", [4, 100])
def test_top_is_the_end_of_the_scores(mlp, largest, k, monkeypatch):
    model, train, queries, *_ = mlp
    monkeypatch.setattr("exgrad.influence.sketched._SCORES_AT_ONCE", 16 * 7)
    for source in (train, GradientStore.build(model, train, sketch_dim=16)):
        expected = scores(model, source, queries).topk(min(k, 30), largest=largest)
        # Room for two queries, which come in threes.
        found = top(model, source, queries, k=k, largest=largest, chunk_size=3, max_bytes=2 * 69 * 8)
        assert_close(found, tuple(expected))


def test_neither_the_training_gradients_nor_all_scores_are_formed():
    torch.manual_seed(0)
    model, train = nn.Linear(150, 100), (torch.randn(600, 150), torch.randint(100, (600,)))
    with LargestTensor() as largest:
        top(model, train, (train[0][:4], train[1][:4]), chunk_size=200)
    assert largest.bytes < 4 * 200 * 15000 / 10
    model, train = nn.Linear(2, 2), (torch.randn(600, 2), torch.randint(2, (600,)))
    with LargestTensor() as largest:
        top(model, train, train, chunk_size=50)
    assert largest.bytes <= 4 * 600 * 50


def test_a_gradient_of_zero_has_cosines_of_zero(mlp):
    model, (inputs, targets), *_ = mlp
    data = inputs, targets.masked_fill(torch.arange(30) == 2, -100)
    for source in (data, GradientStore.build(model, data, sketch_dim=16)):
        found = scores(model, source, data, normalize=True)
        assert not found[2].any() and not found[:, 2].any()
        assert_close(found.diag(), (data[1] >= 0).double())


def test_the_model_is_left_as_it_was():
    model, train = problem(dtype=torch.float32)
    before, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with torch.inference_mode():
        assert scores(model, train, train).dtype == torch.float32
    assert model.training and all(p.grad is None for p in model.parameters())
    assert_close(model.state_dict(), before)
    assert torch.get_rng_state().equal(random_state)


def test_bad_input(mlp):
    model, train, queries, *_ = mlp
    store, curvature = GradientStore.build(model, train, sketch_dim=16), EKFAC(model, train)
    broken = train[0].index_fill(0, torch.tensor([9]), torch.nan), train[1]
    for change, message in [
        ({"curvature": "kfac"}, "curvature is 'kfac'"),
        ({"damping": -1}, "damping=-1"),
        ({"damping": float("nan")}, "damping=nan"),
        ({"k": 0}, "k=0"),
        ({"queries": store}, "only train"),
        ({"train": store, "curvature": curvature}, "sketches"),
        ({"model": problem(seed=1)[0], "curvature": curvature}, "other weights"),
        ({"model": copy.deepcopy(model).requires_grad_(False), "train": store}, "frozen"),
        ({"train": DataLoader(TensorDataset(*train), shuffle=True)}, "shuffles"),
        ({"train": broken}, r"losses of rows \[9\]"),
        ({"train": broken, "curvature": None, "chunk_size": 4}, r"losses of rows \[9\]"),
        ({"queries": broken}, r"queries' losses of rows \[9\]"),
        ({"queries": broken, "train": store}, r"queries' gradients of rows \[9\]"),
        ({"loss": lambda outputs, _: outputs[:, 0]}, "fisher='empirical'"),
    ]:
        with pytest.raises(ExgradError, match=message):
            top(**{"model": model, "train": train, "queries": queries} | change)
