"""Is the batch approximation bad for a language model that never sees a text twice?"""

from functools import partial
from unittest import mock

import torch

from exgrad.optim import ExactAdaGrad, ExactAdam
from experiments import quick
from experiments.optim.study import compare
from experiments.optim.tasks import text

SIZES = {
    "small": {"batch_size": 8, "steps": 500, "evaluations": 4},
    "large": {"batch_size": 64, "steps": 100, "evaluations": 2},
}
DECAY = 0.01  # AdamW's default


class MuonWithAdamW:
    """torch's Muon for the blocks' matrices, and AdamW for the rest, at one rate."""

    def __init__(self, parameters, lr, model):
        rest = [weight for name, weight in model.named_parameters() if not name.startswith("blocks")]
        self.muon = torch.optim.Muon(model.blocks.parameters(), lr, DECAY, adjust_lr_fn="match_rms_adamw")
        self.adamw = torch.optim.AdamW(rest, lr, weight_decay=DECAY)
        self.param_groups = self.muon.param_groups + self.adamw.param_groups
        self.zero_grad = model.zero_grad

    def step(self):
        # Muon orthogonalizes in bfloat16, which many CPUs emulate ten times slower than float32.
        with mock.patch.object(torch.Tensor, "bfloat16", torch.Tensor.clone):
            self.muon.step()
        self.adamw.step()


def rivals(large):
    exact = partial(ExactAdam, weight_decay=DECAY)
    return {
        "AdamW": (torch.optim.AdamW, 2**-7 if large else 2**-8),
        "Muon": (MuonWithAdamW, 2**-6 if large else 2**-7),
        "Adagrad": (torch.optim.Adagrad, 2**-5),
        "ExactAdaGrad": (ExactAdaGrad, 2**-7 if large else 2**-6),
        "ExactAdam, mean square": (exact, 2**-6 if large else 2**-7),
        "ExactAdam, variance": (partial(exact, statistic="variance"), 2**-6 if large else 2**-7),
        "ExactAdam, squared mean": (partial(exact, statistic="squared_mean"), 2**-9 if large else 2**-11),
    }


def study(size):
    compare(f"decoder-{size}", text(width=112, depth=2), rivals(size == "large"), **SIZES[size])


if __name__ == "__main__":
    quick.run_parts(__doc__, {size: partial(study, size) for size in SIZES})
