"""What only CUDA's and ROCm's kernels bring: fused cells, attention with dropout, TF32 and atomic adds."""

import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.modules._functions import SyncBatchNorm
from torch.nn.parallel._functions import Broadcast

import exgrad
from benchmarks import workloads
from benchmarks.peers import agreement
from exgrad import sharpness
from tests.device_check import speed
from tests.device_check.zoo import compare
from tests.simulated.memory import hardware
from tests.support import oracle
from tests.support.checks import count_passes
from tests.zoo import CASES

pytestmark = pytest.mark.skipif(not hardware.has_tf32, reason="for the simulated CUDA device")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_as_the_loop(losses, wrt):
    oracle.assert_close(exgrad.grad(losses, wrt), oracle.loop(losses, wrt), 1e-4)


@pytest.mark.filterwarnings("ignore::exgrad.SlowPathWarning")
@pytest.mark.parametrize("cudnn", [False, True])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_bias_without_its_weight(kind, cudnn, device):
    rnn = kind(3, 4).to(device)
    rnn.weight_ih_l0.requires_grad_(False)
    with torch.backends.cudnn.flags(enabled=cudnn):
        losses = rnn(torch.randn(5, 4, 3).to(device))[0].square().sum((0, 2))
    assert_as_the_loop(losses, {"input": rnn.bias_ih_l0, "hidden": rnn.bias_hh_l0})


@pytest.mark.parametrize(
    "name",
    [
        "recurrent_lstm_batch_first",
        "recurrent_gru_stacked_bidirectional",
        "packed_unsorted_rnn",
        "resnet_in_eval_mode",
        "batch_norm_training",
    ],
)
def test_rocm(name, device, monkeypatch):
    monkeypatch.setattr(hardware, "is_rocm", True)
    assert compare(CASES[name], device) == []


@pytest.mark.parametrize("backend", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
def test_hessians_through_each_attention_kernel(backend, device):
    weight = (torch.randn(4, 4) / 2).to(device, torch.float16).requires_grad_()
    x, v = torch.randn(3, 2, 5, 4).to(weight), torch.randn(4, 4).to(weight)

    def losses(chosen):
        with sdpa_kernel(chosen):
            return F.scaled_dot_product_attention(*[x @ weight] * 3, is_causal=True).square().mean((1, 2, 3))

    wrt = {"w": weight}
    slopes = (oracle.loop(losses(SDPBackend.MATH), wrt, create_graph=True)["w"] * v).sum((1, 2))
    products = exgrad.hessians(losses(getattr(SDPBackend, backend)), wrt).matvec({"w": v})
    oracle.assert_close(products, oracle.loop(slopes, wrt), 2e-2)


def test_hessians_of_a_transformer_layer_that_trains_with_dropout(device):
    """The gradient's change along v, under the same masks, is the Hessian product."""
    layer = nn.TransformerEncoderLayer(4, 2, 8, 0.3, "gelu", batch_first=True).to(device)
    x, readout, weight = (
        torch.randn(3, 5, 4).to(device),
        torch.randn(4).to(device),
        layer.self_attn.in_proj_weight,
    )
    start, v = weight.detach().clone(), torch.randn(weight.shape).to(device)

    def losses(step):
        torch.manual_seed(1)
        weight.data = start + step * v
        return (layer(x) @ readout).square().mean(1)

    high, low = (oracle.loop(losses(step), {"w": weight})["w"] for step in (2e-3, -2e-3))
    oracle.assert_close(exgrad.hessians(losses(0), weight).matvec(v), (high - low) / 4e-3, 1e-2)


def test_a_stacked_lstm_with_dropout_is_exact_and_names_its_remedy(device):
    lstm = nn.LSTM(3, 4, 2, dropout=0.5).to(device)
    losses = lstm(torch.randn(5, 4, 3).to(device))[0].square().sum((0, 2))
    with pytest.warns(exgrad.SlowPathWarning, match="one module for each layer"):
        assert_as_the_loop(losses, lstm)


def test_an_rnn_in_eval_mode_is_refused_with_a_remedy_that_works(device):
    model, x = nn.Sequential(nn.Linear(3, 3), nn.LSTM(3, 4)).to(device), torch.randn(5, 4, 3).to(device)
    with pytest.raises(exgrad.ExgradError, match=r"Call train\(\) on"):
        exgrad.gradients(model.eval()(x)[0].sum((0, 2)), model)
    assert_as_the_loop(model.train()(x)[0].sum((0, 2)), model)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (nn.LSTM, {}),
        (nn.LSTM, {"proj_size": 2, "bias": False}),
        (nn.GRU, {"num_layers": 2, "bidirectional": True}),
        (nn.RNN, {"bias": False}),
    ],
)
def test_recurrences_under_autocast(kind, options, device):
    rnn, x = kind(3, 4, **options).to(device), torch.randn(5, 4, 3).to(device)
    direction = {name: torch.randn(p.shape).to(device) for name, p in rnn.named_parameters()}
    with torch.autocast(device.type, torch.float16):
        outputs = rnn(x)[0]
    assert outputs.dtype == torch.float16
    losses, full = (own.float().square().sum((0, 2)) for own in (outputs, rnn(x)[0]))
    oracle.assert_close(exgrad.grad(losses, rnn, strict=True), oracle.loop(losses, rnn), 1e-2)
    oracle.assert_close(*(exgrad.hessians(own, rnn).matvec(direction) for own in (losses, full)), 2e-2)


def test_cudnns_ctc_loss_has_no_second_derivative_either(device):
    layer, targets = nn.Linear(3, 4).to(device), torch.tensor([1, 2, 3, 1, 2, 2], dtype=torch.int32)
    logits = layer(torch.randn(5, 3, 3).to(device))
    losses = F.ctc_loss(logits.log_softmax(2), targets, [5] * 3, [2] * 3, reduction="none")
    assert "CudnnCtcLoss" in losses.grad_fn.name()
    assert_as_the_loop(losses, layer)
    direction = {name: torch.ones_like(p) for name, p in layer.named_parameters()}
    for matrices in (
        lambda: exgrad.hessians(losses, layer),
        lambda: exgrad.gauss_newton(losses, logits, layer),
    ):
        for read in (lambda h: h.trace(), lambda h: h.matvec(direction), lambda h: h.mean().eigenvalues()):
            with pytest.raises(exgrad.ExgradError, match=r"ctc_loss.*exgrad\.gradients"):
                read(matrices())


def test_the_speed_part_of_the_check_agrees_under_tf32(device):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.Flatten(), nn.Linear(32, 10))
    work = workloads.classifier(model, 4, 3, 6, 6).to(device)
    with mock.patch.object(agreement, "TOLERANCE", 1e-5):  # so that this small model's rounding would show
        assert speed.compare("norms", work)["exgrad"]["status"] == "ok"


def test_check_allows_for_tf32(device):
    model, losses, _ = CASES["cnn"].build(5, torch.float32, device)
    result = exgrad.check(losses, model)
    assert result.ok and max(result.errors.values()) > 1e-5


def test_a_tool_on_an_rnn_after_the_newer_precision_flag(device, request):
    class Reader(nn.GRU):
        def forward(self, x):
            return super().forward(x)[1][0]

    request.addfinalizer(lambda: setattr(torch.backends.cudnn, "allow_tf32", True))
    torch.backends.cudnn.conv.fp32_precision = "ieee"
    model, data = Reader(3, 4, batch_first=True), (torch.randn(6, 5, 3), torch.arange(6) % 4)
    expected = sharpness.gradient_noise_scale(model, data, unbiased=False)
    assert sharpness.gradient_noise_scale(model.to(device), data, unbiased=False) == pytest.approx(
        expected, rel=1e-3
    )


@pytest.mark.parametrize("masked", [False, True])
def test_atomic_adds_do_not_look_like_mixing(masked, device):
    """With a block mask over the whole batch, only the probe of the whole graph can tell."""
    layer, x = nn.Linear(4, 4).to(device), torch.randn(6, 8, 4).to(device).requires_grad_()
    order = torch.randperm(6).to(device)
    h, mask = layer(x)[order][:, None], None
    if masked:
        h, mask = h.reshape(1, 1, 48, 4), torch.block_diag(*torch.ones(6, 8, 8)).bool().to(device)
    losses = F.scaled_dot_product_attention(h, h, h, mask).reshape(6, -1).square().sum(1)[order.argsort()]
    passes = count_passes(losses)
    with warnings.catch_warnings(action="error"):
        exgrad.gradients(losses, layer)
    assert len(passes) == 1 or masked
    assert_as_the_loop(losses, layer)
    oracle.assert_close(exgrad.input_gradients(losses, x), torch.autograd.grad(losses.sum(), x)[0], 1e-4)


def test_the_memory_guard_asks_the_device(device, monkeypatch):
    layer = nn.Linear(2, 1).to(device)
    g = exgrad.gradients(layer(torch.randn(20_000, 2).to(device)), layer)
    monkeypatch.setattr(hardware, "free_bytes", 2**28)
    with pytest.raises(exgrad.ExgradError, match="Gram matrix"):
        g.gram()


def test_data_parallel_is_exact_and_names_its_remedy(device):
    """Its replicas get their parameters from this node."""
    layer = nn.Linear(3, 2).to(device)
    with mock.patch.object(
        Broadcast, "forward", staticmethod(lambda ctx, _, *inputs: tuple(map(torch.clone, inputs)))
    ):
        weight, bias = Broadcast.apply([0], layer.weight, layer.bias)
    losses = F.linear(torch.randn(4, 3).to(device), weight, bias).square().sum(1)
    with (
        mock.patch.object(Broadcast, "backward", staticmethod(lambda ctx, *deltas: (None, *deltas))),
        pytest.warns(exgrad.SlowPathWarning, match="DistributedDataParallel"),
    ):
        assert_as_the_loop(losses, layer)


def test_sync_batch_norm_is_refused_before_any_collective(device):
    layer = nn.Linear(3, 2).to(device)
    with mock.patch.object(SyncBatchNorm, "forward", staticmethod(lambda ctx, x: x.clone())):
        losses = SyncBatchNorm.apply(layer(torch.randn(4, 3).to(device))).sum(1)
    with pytest.raises(exgrad.ExgradError, match="GroupNorm"):
        exgrad.gradients(losses, layer)
