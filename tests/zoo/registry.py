"""What a case is, and the kit that its function builds it from."""

import zlib
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel


class Path(Enum):
    FAST = "no slow parameter and no warning"
    ANY = "right, at any speed"
    WARNING = "right, with SlowPathWarning"
    RIGHT_OR_ERROR = "right, or an ExgradError"
    ERROR = "an ExgradError"


class Run(NamedTuple):
    model: nn.Module
    losses: torch.Tensor
    outputs: torch.Tensor


class Kit:
    """Sizes and random data: n examples, t positions, widths d, wide and narrow, and c classes."""

    def __init__(self, n, dtype, device, coincide=False, primitive=False, nudge=0.0):
        self.n, self.dtype, self.device = n, dtype, device
        self.t, self.d, self.wide, self.narrow, self.c = (n,) * 5 if coincide else (6, 4, 7, 2, 3)
        self.primitive, self.nudge = primitive, nudge

    def randn(self, *shape):
        return torch.randn(shape, dtype=torch.float64).to(self.device, self.dtype)

    def randint(self, high, *shape):
        return torch.randint(high, shape).to(self.device)

    def arange(self, size):
        return torch.arange(size, device=self.device)

    def permutation(self, size):
        return torch.randperm(size).to(self.device)

    def vectors(self):
        return self.randn(self.n, self.d)

    def sequences(self):
        return self.randn(self.n, self.t, self.d)

    def lengths(self):
        """Unequal and unsorted, with ties in a larger batch."""
        return self.t - (self.arange(self.n) * 2 + 2) % (self.t - 1)

    def valid(self):
        """(n, t): true before each example's padding."""
        return self.arange(self.t) < self.lengths()[:, None]

    def adopt(self, model):
        """Move a model off its initial values, whose zeros and ones hide mistakes, and to the device."""
        with torch.no_grad():
            for p in model.parameters():
                p.add_(0.3 * torch.randn_like(p))
            for name, buffer in model.named_buffers():
                if "running_" in name:
                    buffer.add_(torch.rand_like(buffer))
            model.to(self.device, self.dtype)
            for p in model.parameters():
                p.add_(self.nudge * direction(p))
        return model

    def model(self, **parts):
        """A module with these attributes; a tuple is the shape of a bare parameter."""
        model = nn.Module()
        for name, part in parts.items():
            setattr(model, name, nn.Parameter(0.5 * torch.randn(part)) if isinstance(part, tuple) else part)
        return self.adopt(model)

    def chain(self, *layers):
        return self.adopt(nn.Sequential(*layers))

    def readout(self, hidden):
        """Logits from any batch-first activation, through fixed weights."""
        if hidden.shape == (self.n, self.c):
            return hidden
        rows = hidden.reshape(self.n, -1)
        return rows @ (self.randn(rows.shape[1], self.c) / rows.shape[1] ** 0.5)

    def cross_entropy(self, logits):
        return F.cross_entropy(logits, self.randint(logits.shape[1], len(logits)), reduction="none")


def frozen(module, *names):
    for name in names:
        getattr(module, name).requires_grad_(False)
    return module


def direction(parameter):
    """The fixed direction in which `nudge` moves a parameter."""
    steps = torch.arange(parameter.numel(), dtype=parameter.dtype, device=parameter.device)
    return (1 + steps * steps).sin().reshape(parameter.shape) * parameter.requires_grad


@dataclass(frozen=True)
class Case:
    """`function(kit)` returns (model, activation), to be classified, or (model, losses, outputs)."""

    name: str
    function: Callable
    path: Path = Path.FAST
    one_pass: bool = False  # structure alone shows who owns each row, so no probe may run
    curvature: bool = True  # false where a second derivative has no clear meaning
    may_refuse: tuple = ()  # which of "hessians" and "gauss_newton" may raise instead
    true_derivative: bool = True  # false where the graph departs from the function: detach, hooks
    dtypes: tuple = (torch.float64, torch.float32)
    rounds_to: torch.dtype | None = None  # a coarser type that the model uses inside
    min_batch: int = 1
    message: str = ""  # a pattern that the error must contain

    def build(
        self,
        batch_size,
        dtype=torch.float64,
        device="cpu",
        *,
        coincide=False,
        primitive=False,
        nudge=0.0,
        seed=0,
    ):
        """Run the model, with the same values for the same `seed`.

        `coincide` makes every size equal to the (even) batch size. `primitive` avoids fused kernels, so that
        torch can differentiate twice. `nudge` moves the parameters, for finite differences.
        """
        kit = Kit(batch_size, dtype, device, coincide, primitive, nudge)
        with ExitStack() as stack:
            stack.enter_context(torch.random.fork_rng())
            torch.manual_seed(zlib.crc32(self.name.encode()) + seed)
            if primitive:
                stack.enter_context(sdpa_kernel(SDPBackend.MATH))
                stack.enter_context(torch.backends.mkldnn.flags(enabled=False, allow_tf32=None))
                stack.enter_context(torch.backends.cudnn.flags(enabled=False, allow_tf32=False))
            result = self.function(kit)
            if len(result) == 3:
                return Run(*result)
            logits = kit.readout(result[1])
            return Run(result[0], kit.cross_entropy(logits), logits)


CASES: dict[str, Case] = {}


def case(path=Path.FAST, *, variants=None, **traits):
    """Register a function under its name, or once per variant: a suffix and the function's keywords."""

    def register(function):
        for suffix, keywords in (variants or {"": {}}).items():
            name = f"{function.__name__}_{suffix}".rstrip("_")
            assert name not in CASES, name
            CASES[name] = Case(name, lambda kit, keywords=keywords: function(kit, **keywords), path, **traits)
        return function

    return register


def select(condition):
    """The names of the cases that meet a condition."""
    return [name for name, entry in CASES.items() if condition(entry)]
