"""Bad use gets a clear error, and changes neither weights, gradients nor state."""

import copy
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

from exgrad import ExgradError
from exgrad.optim import KFAC, ExactAdaGrad, ExactAdam, ExactShampoo, FullMatrixAdaGrad, NaturalGradient
from tests.optim.problems import (
    EVERY,
    SIX,
    assert_near,
    assert_same,
    batches,
    forward,
    fresh,
    network,
    snapshot,
    train,
    weights,
)

BATCH = batches(1, seed=3)[0]
STORED = Path(__file__).with_name("states_v1.pt")


@pytest.fixture(params=["ExactAdam", "ExactAdam-batch", "FullMatrixAdaGrad", "KFAC"])
def trained(request):
    model, optimizer = fresh(EVERY[request.param], weight_decay=0.1)
    train(model, optimizer, batches(1))
    return model, optimizer


@contextmanager
def refused(model, optimizer, message):
    before = snapshot(model, optimizer)
    with pytest.raises(ExgradError, match=message):
        yield
    assert_same(snapshot(model, optimizer), before)


@pytest.mark.parametrize("earlier", ["nothing", "set_to_none", "zeroed", "pending"])
def test_step_after_an_ordinary_backward(trained, earlier):
    model, optimizer = trained
    if earlier != "nothing":
        optimizer.backward(*forward(model, BATCH))
    if earlier != "pending":
        model.zero_grad(set_to_none=earlier != "zeroed")
    forward(model, BATCH)[0].mean().backward()
    with refused(model, optimizer, r"optimizer\.backward\(losses\)"):
        optimizer.step()
    before = weights(model)
    assert not torch.equal(train(model, optimizer, [BATCH]), before)


@pytest.mark.parametrize("set_to_none", [True, False])
def test_step_without_a_batch(trained, set_to_none):
    model, optimizer = trained
    with refused(model, optimizer, "no per-example statistics"):
        optimizer.step()
    optimizer.backward(*forward(model, BATCH))
    model.zero_grad(set_to_none)
    with refused(model, optimizer, "no per-example statistics"):
        optimizer.step()


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_bad_example_is_refused_and_the_earlier_ones_are_kept(trained, value):
    model, optimizer = trained
    twin, undisturbed = fresh(type(optimizer))
    twin.load_state_dict(model.state_dict())
    undisturbed.load_state_dict(optimizer.state_dict())
    optimizer.backward(*forward(model, BATCH))
    inputs = BATCH[0].clone()
    inputs[2, 1] = value
    with refused(model, optimizer, "not finite"):
        optimizer.backward(*forward(model, (inputs, BATCH[1])))
    optimizer.step()
    assert_same(weights(model), train(twin, undisturbed, [BATCH]))


def test_a_grad_made_non_finite_before_the_step(trained):
    model, optimizer = trained
    optimizer.backward(*forward(model, BATCH))
    model[3].bias.grad.data[0] = torch.nan
    with refused(model, optimizer, "parameter 5 is not finite"):
        optimizer.step()


@pytest.mark.parametrize("build", SIX.values())
@pytest.mark.parametrize("per_example", [True, False])
def test_a_gradient_whose_square_overflows(build, per_example):
    weight = torch.zeros(2, 2, requires_grad=True)
    options = (
        {"per_example": per_example} if build not in (NaturalGradient, KFAC) else {"fisher": "empirical"}
    )
    optimizer = build([weight], **options)
    with pytest.raises(ExgradError, match="not finite"):
        optimizer.step(lambda: (torch.full((3, 2), 1e25) @ weight).sum(1))
    assert not weight.any() and not optimizer.state


def test_errors_use_the_names_of_parameters():
    model = network()
    optimizer = ExactAdaGrad(model.named_parameters())
    with pytest.raises(ExgradError, match=r"0\.weight is not finite"):
        optimizer.backward(forward(model, BATCH)[0] * torch.inf)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda losses: losses.mean(), "reduction"),
        (lambda losses: losses[:, None].expand(-1, 2), "shape"),
        (lambda losses: losses[:0], "empty"),
        (lambda losses: losses.detach(), "graph"),
        (lambda losses: losses.tolist(), "(?i)tensor"),
    ],
)
def test_bad_losses(trained, spoil, message):
    model, optimizer = trained
    losses, outputs = forward(model, BATCH)
    with refused(model, optimizer, message):
        optimizer.backward(spoil(losses), outputs)


def test_a_freed_graph(trained):
    model, optimizer = trained
    losses, outputs = forward(model, BATCH)
    losses.mean().backward()
    model.zero_grad()
    with refused(model, optimizer, "freed"):
        optimizer.backward(losses, outputs)


@pytest.mark.parametrize("name", ["NaturalGradient", "NaturalGradient-improved", "KFAC", "KFAC-sampled"])
def test_missing_outputs(name):
    model, optimizer = fresh(EVERY[name])
    with refused(model, optimizer, r"backward\(losses, outputs\)"):
        optimizer.backward(forward(model, BATCH)[0])
    with refused(model, optimizer, "outputs"):
        optimizer.backward(forward(model, BATCH)[0], model(BATCH[0]))


INVALID = [
    *((kind, "lr", value) for kind in SIX.values() for value in (-1, float("nan"), "0.1", None)),
    *((kind, "weight_decay", -0.1) for kind in SIX.values()),
    (ExactAdaGrad, "eps", -1),
    (ExactAdaGrad, "mixing", "other"),
    (ExactAdaGrad, "per_example", "no"),
    *((ExactAdam, "betas", value) for value in ((0.9, 1), (-0.1, 0.9), 0.9, (0.9,))),
    *((FullMatrixAdaGrad, "window", value) for value in (0, 2.5, True)),
    (ExactAdam, "statistic", "median"),
    (FullMatrixAdaGrad, "eps", 0),
    (ExactShampoo, "max_dim", 0),
    (ExactShampoo, "refresh_every", 0),
    (NaturalGradient, "damping", 0),
    (NaturalGradient, "fisher", "true"),
    (NaturalGradient, "samples", 0),
    (KFAC, "fisher", "improved"),
    (KFAC, "decay", 1),
    (KFAC, "seed", 0.5),
]


@pytest.mark.parametrize(("kind", "name", "value"), INVALID)
def test_invalid_hyper_parameters(kind, name, value):
    with pytest.raises(ExgradError, match=f"{name} is "):
        fresh(kind, **{name: value})
    model, optimizer = fresh(kind)
    with pytest.raises(ExgradError, match=f"{name} is "):
        optimizer.add_param_group({"params": [torch.ones(1, requires_grad=True)], name: value})
    assert len(optimizer.param_groups) == 1
    optimizer.backward(*forward(model, BATCH))
    optimizer.param_groups[0][name] = value
    with refused(model, optimizer, f"{name} is "):
        optimizer.step()


@pytest.mark.parametrize(
    ("kind", "option"),
    [(NaturalGradient, {"damping": 7}), (FullMatrixAdaGrad, {"eps": 7}), (ExactAdam, {"per_example": False})],
)
def test_options_that_cannot_differ_by_group(kind, option):
    model = network()
    with pytest.raises(ExgradError, match="differs between the parameter groups"):
        kind([{"params": model[0].parameters(), **option}, {"params": model[3].parameters()}])


@pytest.mark.parametrize("params", [[], network(), torch.ones(2)], ids=["empty", "model", "tensor"])
def test_bad_params(params):
    with pytest.raises(ExgradError, match=r"model\.parameters\(\)"):
        ExactAdaGrad(params)


def test_a_full_matrix_that_does_not_fit():
    large = torch.empty(3_000_000, requires_grad=True)
    with pytest.raises(ExgradError, match=r"TB.*window="):
        FullMatrixAdaGrad([large])
    with pytest.raises(ExgradError, match="smaller window"):
        FullMatrixAdaGrad([large], window=10**7)
    FullMatrixAdaGrad([large], window=2)
    model, optimizer = fresh(FullMatrixAdaGrad)
    optimizer.add_param_group({"params": [large]})
    optimizer.backward(*forward(model, BATCH))
    with refused(model, optimizer, "window="):
        optimizer.step()


def test_a_window_shorter_than_the_batch_warns():
    with pytest.warns(UserWarning, match="window=3 is smaller than the batch of 7"):
        train(*fresh(FullMatrixAdaGrad, window=3), batches(1))


def test_a_gram_matrix_that_does_not_fit():
    weight = torch.ones(1, 200_000, requires_grad=True)
    outputs = torch.ones(5, 1) @ weight
    with pytest.raises(ExgradError, match="fisher='sampled'"):
        NaturalGradient([weight]).backward(outputs.logsumexp(1), outputs)


def test_grad_scaler_is_refused(trained):
    model, optimizer = trained
    scaler = torch.amp.GradScaler("cpu")
    losses, outputs = forward(model, BATCH)
    optimizer.backward(scaler.scale(losses), outputs)
    with refused(model, optimizer, "GradScaler"):
        scaler.step(optimizer)


@pytest.mark.parametrize("fault", ["scaler", "nan", "ordinary"])
def test_a_plain_step_after_a_refused_one(trained, fault):
    model, optimizer = trained
    twin, undisturbed = copy.deepcopy(trained)
    scaler = torch.amp.GradScaler("cpu", enabled=fault == "scaler")
    losses, outputs = forward(model, batches(1, seed=4)[0])
    optimizer.backward(scaler.scale(losses), outputs)
    if fault == "nan":
        model[3].bias.grad[0] = torch.nan
    if fault == "ordinary":
        losses.mean().backward()
    with pytest.raises(ExgradError):
        scaler.step(optimizer)
    optimizer.backward(*forward(model, BATCH))
    optimizer.step()
    assert_same(weights(model), train(twin, undisturbed, [BATCH]))


@pytest.mark.filterwarnings("ignore::exgrad.SlowPathWarning")
@pytest.mark.parametrize("cause", ["batch norm", "derivative"])
def test_kfac_names_the_weights_that_it_treats_as_diagonal(cause):
    model, inputs = network(), BATCH[0].clone().requires_grad_()
    model[1] = torch.nn.BatchNorm1d(5).double() if cause == "batch norm" else torch.nn.Identity()
    optimizer = KFAC(model.named_parameters(), fisher="empirical")

    def closure():
        outputs = model(inputs)
        if cause == "derivative":
            outputs = outputs[:, :1] + torch.autograd.grad(outputs.sum(), inputs, create_graph=True)[0]
        return outputs.square().sum(1)

    with pytest.warns(UserWarning) as caught:
        optimizer.step(closure)
        optimizer.step(closure)
    (message,) = (str(warning.message) for warning in caught if "Kronecker" in str(warning.message))
    diagonal = [
        name for name, p in model.named_parameters() if p.ndim > 1 and "diagonal" in optimizer.state[p]
    ]
    assert "0.weight" in diagonal and f"for {', '.join(diagonal)}, and" in message


def test_float16_parameters_are_refused():
    model, optimizer = fresh(ExactAdaGrad, torch.float16)
    with refused(model, optimizer, "float16"):
        train(model, optimizer, batches(1, dtype=torch.float16))


def test_group_without_torch_distributed():
    with pytest.raises(ExgradError, match="init_process_group"):
        fresh(ExactAdaGrad, group=True)


def test_foreign_states_are_refused(trained):
    model, optimizer = trained
    other = ExactAdam if isinstance(optimizer, ExactAdaGrad) else ExactAdaGrad
    for saved, message in [
        (optimizer.state_dict() | {"format_version": 2}, "newer release"),
        (torch.optim.Adam(model.parameters()).state_dict(), "no format_version"),
        (other(model.parameters()).state_dict(), f"state of {other.__name__}"),
        (type(optimizer)(list(model.parameters())[::-1]).state_dict(), "other shapes"),
    ]:
        with refused(model, optimizer, message):
            optimizer.load_state_dict(saved)


@pytest.mark.parametrize("name", torch.load(STORED, weights_only=True))
def test_a_stored_state_of_version_1_resumes(name):
    """The file holds each optimizer after `batches(3)[:2]`."""
    stored = torch.load(STORED, weights_only=True)[name]
    model, optimizer = fresh(EVERY[name])
    model.load_state_dict(stored["model"])
    optimizer.load_state_dict(stored["optimizer"])
    assert_near(optimizer.state_dict()["state"], stored["optimizer"]["state"], 0)
    before = weights(model)
    after = train(model, optimizer, batches(3)[2:])
    if "sampled" in name:  # torch does not promise the same draws in every release
        assert after.isfinite().all() and not torch.equal(after, before)
    else:
        assert_near(after, train(*fresh(EVERY[name]), batches(3)), 1e-6)
