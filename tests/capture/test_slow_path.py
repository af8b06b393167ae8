"""The slow path says so before it starts."""

import platform
import subprocess
import sys
import warnings

import pytest
import torch
from torch import nn

import exgrad
from exgrad.capture import loop
from tests.support.checks import any_speed
from tests.zoo import CASES


def streamed(losses, outputs, model):
    with exgrad.stream(losses, model) as g:
        g.norms()


CALLS = {
    "gradients": lambda losses, outputs, model: exgrad.gradients(losses, model),
    "stream": streamed,
    "jacobians": lambda losses, outputs, model: exgrad.jacobians(outputs, model),
    "gauss_newton": lambda losses, outputs, model: exgrad.gauss_newton(losses, outputs, model).trace(),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(
    "name", ["batch_norm_training", "mixed_by_softmax", "custom_function_owns_a_parameter"]
)
def test_the_warning_comes_before_the_loop(name, call, monkeypatch):
    model, losses, outputs = CASES[name].build(4)
    monkeypatch.setattr(loop, "_loop", lambda *_: pytest.fail("the loop came first"))
    with warnings.catch_warnings(action="error"), pytest.raises(exgrad.SlowPathWarning):
        CALLS[call](losses, outputs, model)


@pytest.mark.parametrize("is_long", [False, True])
def test_a_long_loop_shows_its_progress(is_long, monkeypatch, capsys):
    monkeypatch.setattr("exgrad.progress.PATIENCE_SECONDS", 0 if is_long else 1e9)
    model = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3))
    with any_speed():
        exgrad.gradients(model(torch.randn(4, 2)).sin().sum(1), model)
    assert ("A backward pass for each example" in capsys.readouterr().err) == is_long


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it is glibc's heap that splits")
def test_steps_written_into_a_buffer_take_memory_in_proportion():
    program = """
import torch, exgrad
peak = lambda: int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) // 1024
layer = torch.nn.Linear(16, 16)
def forward():
    out = torch.zeros(32, 300, 16)
    for t in range(300):
        out[:, t] = layer(torch.randn(32, 16))
    return out.square().sum((1, 2))
forward().sum().backward()
exgrad.gradients(layer(torch.randn(4, 16)).sum(1), layer).norms()
before = peak()
exgrad.gradients(forward(), layer).norms()
with exgrad.stream(losses := forward(), layer) as g:
    g.norms(), losses.sum().backward()
assert peak() - before < 70, f"{peak() - before} MB for a buffer of 0.6 MB"
"""
    subprocess.run([sys.executable, "-c", program], check=True)
