"""What a stream can be asked, which passes serve it, and what it leaves behind."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import exgrad
from exgrad.streaming import StepStream
from tests.streaming.test_models import check_stream
from tests.support import oracle
from tests.support.checks import count_passes, noise


class Tied(nn.Module):
    """Wide enough that its layers are handed over one by one."""

    def __init__(self):
        super().__init__()
        self.table, self.unused = nn.Embedding(9, 200), nn.Linear(2, 2)
        self.body = nn.Sequential(nn.Linear(200, 200), nn.LayerNorm(200), nn.Tanh(), nn.Linear(200, 200))

    def forward(self, ids):
        self.hidden = self.body(self.table(ids))
        logits = self.hidden @ self.table.weight.T / 20
        return F.cross_entropy(logits.transpose(1, 2), ids.flip(1), reduction="none").mean(1)


@pytest.fixture
def run(device):
    torch.manual_seed(0)
    model = Tied().to(device, torch.float64)
    return model, model(torch.randint(9, (4, 30)).to(device))


def hooks_in(losses):
    found, waiting = 0, [losses.grad_fn]
    while waiting:
        node = waiting.pop()
        with node.register_prehook(print) as handle:
            found += len(handle.hooks_dict_ref()) - 1
        waiting += [child for child, _ in node.next_functions if child is not None]
    return found


@pytest.mark.parametrize("served", [False, True])
@pytest.mark.parametrize("container", [lambda model: model, lambda model: list(model.parameters())])
def test_every_quantity_equals_that_of_gradients(run, served, container):
    model, losses = run
    whole = exgrad.gradients(losses, container(model))
    mean, weights = whole.mean(), noise(losses, 4)
    bounds = dict.fromkeys(mean, 0.01) if isinstance(mean, dict) else [0.01] * len(mean)
    quantities = [
        *(lambda g: g.norms(), lambda g: g.norms(per_parameter=True), lambda g: g.sum(), lambda g: g.mean()),
        *(
            lambda g: g.sum(weights),
            lambda g: g.second_moment(),
            lambda g: g.variance(),
            lambda g: g.moments(),
        ),
        *(lambda g: g.gram(), lambda g: g.gram(whole[:2]), lambda g: g.dot(mean)),
        *(lambda g: g.dots(whole[:3].stack()), lambda g: g.sketch(7, seed=2)),
        *(lambda g: g.sketch(7, kind="kronecker"), lambda g: g.clip(bounds).sum()),
        lambda g: g.clip(whole.norms().median()).sum(),
    ]
    with exgrad.stream(losses, container(model)) as g:
        handles = [quantity(g) for quantity in quantities]
        if served:
            (-3 * losses.mean()).backward()
    for handle, quantity in zip(handles, quantities, strict=True):
        torch.testing.assert_close(handle.result(), quantity(whole), rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize(("max_norm", "count"), [(0.1, 2), ([0.1], 1)])
def test_clipping_takes_two_passes_with_one_bound_and_one_with_a_tree(run, max_norm, count):
    model, losses = run
    expected = oracle.loop(losses, model)["table.weight"]
    expected = (expected * (0.1 / expected.norm(dim=(1, 2), keepdim=True)).clamp(max=1)).sum(0)
    passes = count_passes(losses)
    with exgrad.stream(losses, [model.table.weight]) as g:
        total = g.clip(max_norm).sum()
    torch.testing.assert_close(total.result()[0], expected)
    assert len(passes) == count
    assert model.table.weight.grad is None


BACKWARDS = {
    "a penalty on a weight": (
        lambda m, losses: (losses.mean() + m.table.weight.square().sum()).backward(),
        1,
    ),
    "a nonlinear objective": (lambda m, losses: losses.logsumexp(0).backward(), 1),
    "only some inputs": (lambda m, losses: losses.sum().backward(inputs=[m.body[3].bias]), 2),
    "all inputs": (lambda m, losses: losses.sum().backward(inputs=list(m.parameters())), 1),
    "autograd.grad": (lambda m, losses: torch.autograd.grad(losses.sum(), m.table.weight), 1),
    "a weight of zero": (lambda m, losses: losses[1:].sum().backward(), 2),
    "a tiny weight": (lambda m, losses: (losses[1:].sum() + 1e-300 * losses[0]).backward(), 2),
    "a loss half-way": (lambda m, losses: (losses.mean() + m.hidden.square().mean()).backward(), 2),
    "another loss alone": (lambda m, losses: m.hidden.square().mean().backward(), 1),
    "a graph of the gradient": (lambda m, losses: losses.sum().backward(create_graph=True), 2),
    "two passes": (lambda m, losses: (losses.sum().backward(retain_graph=True), losses[0].backward()), 2),
    "another call first": (lambda m, losses: (exgrad.gradients(losses, m), losses.sum().backward()), 2),
}


@pytest.mark.filterwarnings("ignore:Using backward")
@pytest.mark.parametrize("name", BACKWARDS)
def test_the_results_are_those_of_the_losses_whatever_the_pass(run, name):
    (model, losses), (backward, count) = run, BACKWARDS[name]
    expected, passes = oracle.loop(losses, model), count_passes(losses)
    check_stream(losses, model, expected, 1e-9, lambda: backward(model, losses))
    assert len(passes) == count


def test_a_term_from_another_output_of_the_losses_node():
    model = nn.Linear(3, 2).double()
    losses, other = model(torch.randn(4, 3).double()).sin().unbind(1)
    check_stream(losses, model, oracle.loop(losses, model), 1e-9, (losses.sum() + other.sum()).backward)


def test_complex_activations_take_the_loop_while_the_graph_stands():
    model = nn.ParameterList([torch.randn(3).double()])
    x = torch.randn(4, 3, dtype=torch.complex128)
    losses = (x * model[0]).exp().abs().sum(1)
    check_stream(losses, model, oracle.loop(losses, model), 1e-9, losses.mean().backward)


def test_a_hook_on_a_parameter_changes_its_grad_and_not_the_results(run):
    model, losses = run
    expected = oracle.loop(losses, model)
    model.table.weight.register_hook(torch.zeros_like)
    check_stream(losses, model, expected, 1e-9, losses.mean().backward)
    assert not model.table.weight.grad.any()


@pytest.mark.parametrize("served", [False, True])
def test_a_hook_that_writes_into_a_residual_gradient(served):
    model = nn.ModuleList([nn.Linear(3, 3), nn.Linear(3, 3)]).double()
    hidden = model[0](torch.randn(4, 2, 3).double()).tanh()
    skipped = hidden * 2
    skipped.register_hook(lambda delta: delta.mul_(3))  # the very δ of the second layer
    losses = (skipped + model[1](hidden)).sin().sum((1, 2))
    check_stream(losses, model, oracle.loop(losses, model), 1e-9, losses.mean().backward if served else None)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_callers_mode_does_not_matter(run, mode):
    model, losses = run
    expected = oracle.loop(losses, model)
    with mode():
        check_stream(losses, model, expected, 1e-9)


def test_one_streams_own_pass_does_not_disturb_another(run):
    model, losses = run
    expected = oracle.loop(losses, model)
    with exgrad.stream(losses, model) as clipping:
        clipping.clip(1).sum()
        check_stream(losses, model, expected, 1e-9, losses.mean().backward)


def test_a_vector_that_the_pass_changes_is_refused(run):
    model, losses = run
    losses.mean().backward(retain_graph=True)
    weight = model.body[3].bias
    with pytest.raises(exgrad.ExgradError, match="clone"), exgrad.stream(losses, weight) as g:
        g.dot(weight.grad)
        losses.mean().backward()


def test_a_sum_below_a_hook_that_clips_is_refused(run):
    model, losses = run
    model.hidden.register_hook(lambda delta: delta.clamp(-1e-4, 1e-4))
    with pytest.raises(exgrad.ExgradError, match="hook"), exgrad.stream(losses, model) as g:
        g.sum()
        losses.mean().backward()


def test_two_streams_share_one_pass(run):
    model, losses = run
    expected, passes = oracle.loop(losses, model), count_passes(losses)
    check_stream(losses, model, expected, 1e-9, lambda: check_stream(losses, model, expected, 1e-9) or None)
    passes.clear()
    with exgrad.stream(losses, model) as outer:
        norms = outer.norms()
        check_stream(losses, model, expected, 1e-9, losses.mean().backward)
    oracle.assert_close(norms.result(), oracle.flatten(expected).norm(dim=1), 1e-9)
    assert len(passes) == 1


@pytest.mark.parametrize("served", [False, True])
def test_a_layers_factors_are_gone_before_the_pass_reaches_the_next(served):
    model = nn.ModuleList([nn.Linear(300, 300) for _ in range(4)])
    hidden, deltas, alive = torch.randn(300, 300), [], []

    def look(delta):
        alive.append(sum(earlier() is not None for earlier in deltas))
        deltas.append(weakref.ref(delta.untyped_storage()))

    for layer in model:
        (hidden := layer(hidden)).register_hook(look)
        hidden = hidden.tanh()
    with exgrad.stream(losses := hidden.sum(1), model) as g:
        g.norms(), g.second_moment()
        if served:
            losses.mean().backward()
    assert alive == [0] * 4


@pytest.mark.parametrize("served", [False, True])
def test_small_gradients_in_float16_keep_their_digits(served):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
    x = torch.randn(5, 4)
    expected = oracle.loop(1e-7 * model(x).flatten(), model)
    with torch.autocast("cpu", torch.float16):
        losses = 1e-7 * model(x).float().flatten()
    check_stream(losses, model, expected, 2e-2, (2**20 * losses.mean()).backward if served else None)


def test_a_result_that_is_read_too_early_or_asked_too_late_says_so(run):
    model, losses = run
    with exgrad.stream(losses, model) as g:
        norms = g.norms()
        with pytest.raises(exgrad.ExgradError, match="not ready"):
            norms.result()
        losses.mean().backward()
        with pytest.raises(exgrad.ExgradError, match="before backward"):
            g.gram()
    with pytest.raises(exgrad.ExgradError, match="serves once"), g:
        pass
    assert norms.result().shape == (4,)


@pytest.mark.parametrize(
    "ask",
    [
        lambda g: g.sum([1.0]),
        lambda g: g.dot({}),
        lambda g: g.sketch(0),
        lambda g: g.clip(-1),
        lambda g: g.gram("other"),
    ],
)
def test_a_bad_argument_is_refused_before_any_pass(run, ask):
    model, losses = run
    passes = count_passes(losses)
    with exgrad.stream(losses, model) as g, pytest.raises(exgrad.ExgradError):
        ask(g)
    assert not passes


@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
@pytest.mark.parametrize("when", ["before", "in the user's pass", "in its own pass"])
def test_an_error_leaves_no_hook_behind(run, error, when):
    model, losses = run

    def fail(*_):
        raise error

    model.hidden.register_hook(fail)
    with pytest.raises(error), exgrad.stream(losses, model) as g:
        norms = g.norms()
        assert hooks_in(losses)
        {"before": fail, "in the user's pass": losses.mean().backward, "in its own pass": int}[when]()
    assert not hooks_in(losses)
    with pytest.raises(exgrad.ExgradError, match="an error ended"):
        norms.result()


def test_a_stream_that_is_dropped_lets_go_of_the_graph_at_once(run):
    model, losses = run
    gc.disable()
    try:
        g = StepStream(losses, model)
        g.norms(), g.clip(1).sum(), g.open()
        assert hooks_in(losses)
        del g
        assert not hooks_in(losses)
    finally:
        gc.enable()


def test_an_empty_batch():
    model = nn.Linear(3, 1)
    with exgrad.stream(losses := model(torch.zeros(0, 3)).flatten(), model) as g:
        norms, total = g.norms(), g.clip(1).sum()
        with pytest.raises(exgrad.ExgradError, match="empty"):
            g.mean()
        losses.sum().backward()
    assert norms.result().shape == (0,)
    torch.testing.assert_close(total.result(), {"weight": torch.zeros(1, 3), "bias": torch.zeros(1)})


def test_the_slow_path_warns_or_is_refused():
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
    losses = model(torch.randn(4, 3)).sin().sum(1)
    with pytest.raises(exgrad.ExgradError, match="BatchNorm"):
        exgrad.stream(losses, model, strict=True)
    with pytest.warns(exgrad.SlowPathWarning, match="BatchNorm"), exgrad.stream(losses, model) as g:
        g.norms()
        losses.mean().backward()


def test_weights_on_examples_that_mix_take_a_further_pass():
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)).double()
    losses = model(torch.randn(4, 3).double()).sin().sum(1)
    expected = exgrad.gradients(losses, model, mixing="split").norms()
    with exgrad.stream(losses, model, mixing="split") as g:
        norms = g.norms()
        (losses * torch.arange(1, 5)).sum().backward()
    torch.testing.assert_close(norms.result(), expected)


def test_a_step_stream_ends_with_the_users_pass(run):
    model, losses = run
    expected, seen = exgrad.gradients(losses, model), []
    g = StepStream(losses, model)
    kept, squares = g.kept(), g.second_moment()
    g.open(lambda: seen.append(model.table.weight.grad is not None))
    (losses.mean() + model.table.weight.sum()).backward()
    assert seen == [True] and g.has_other_terms and g.unused_parameters == ["unused.weight", "unused.bias"]
    torch.testing.assert_close(g.seed, torch.full_like(losses, 1 / 4))
    torch.testing.assert_close(kept.result().stack(), expected.stack())
    torch.testing.assert_close(squares.result(), expected.second_moment())


def test_a_step_stream_s_last_pass_may_free_the_graph(run):
    model, losses = run
    expected = exgrad.gradients(losses, model).clip(0.1).sum()
    g = StepStream(losses, model)
    total = g.clip(0.1).sum()  # two passes
    g.close(keep_graph=False)
    torch.testing.assert_close(total.result(), expected)
    with pytest.raises(exgrad.ExgradError, match="freed"):
        exgrad.gradients(losses, model)


def test_a_handle_does_not_hold_the_activation_that_it_was_taken_by():
    hidden = nn.Linear(3, 4)(torch.randn(5, 3))
    with exgrad.stream(hidden.square().sum(1) / 2, hidden) as g:
        norms = g.norms()
    expected, reference = hidden.detach().norm(dim=1), weakref.ref(hidden)
    del hidden
    assert reference() is None
    torch.testing.assert_close(norms.result(), expected)


def test_clip_goes_by_the_mode_in_which_the_stream_began():
    model = nn.Sequential(nn.BatchNorm1d(3, affine=False), nn.Linear(3, 1))
    stream = exgrad.stream(model(torch.randn(4, 3)), model)
    model.eval()
    with pytest.raises(exgrad.ExgradError, match="clip would bound"), stream as g:
        g.clip(1).sum()
