"""The small model that the detector trains, with all its randomness drawn from one seed."""

import math
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn

LEARNING_RATE = 3e-3
_WIDTH = 256
_ADAM_STATE = ("step", "exp_avg", "exp_avg_sq")


class Design(NamedTuple):
    hidden_layers: int
    input_noise: float  # its standard deviation; it keeps the model from learning single rows by heart

    def __str__(self) -> str:
        shape = f"MLP with {self.hidden_layers} hidden layers"
        return (
            f"{shape if self.hidden_layers else 'logistic regression'} and input noise {self.input_noise:g}"
        )


def batch_size(rows: int) -> int:
    return min(256, max(32, rows // 20))


class Learner:
    def __init__(self, design: Design, features: Tensor, labels: Tensor, classes: int, seed: int) -> None:
        """`labels` are class numbers, a column of scaled floats, or one boolean per class."""
        self._design, self._features, self._labels = design, features, labels
        self._generator = torch.Generator().manual_seed(seed)
        layers: list[nn.Module] = []
        for fan_in, fan_out in pairwise([features.shape[1], *[_WIDTH] * design.hidden_layers, classes]):
            layer = nn.utils.skip_init(nn.Linear, fan_in, fan_out, dtype=features.dtype)
            bound = 1 / math.sqrt(fan_in) if design.hidden_layers else 0
            for parameter in layer.parameters():
                nn.init.uniform_(parameter, -bound, bound, generator=self._generator)
            layers += [layer, nn.GELU()]
        self.model = nn.Sequential(*layers[:-1]).to(features.device)
        if labels.dtype == torch.bool:  # rare classes would take the whole run to reach their own rarity
            layer.bias.data.copy_(labels.to(features).mean(0).logit(1e-4))
        self._peak_rate = LEARNING_RATE * (1 if design.hidden_layers else 3)
        self._optimizer = torch.optim.AdamW(self.model.parameters(), weight_decay=0.05, fused=True)

    def train(self, pace: list[float], transitions: Tensor | None = None) -> float:
        """Take one step per entry of `pace`, at that share of the peak learning rate. Returns the last rate.

        With `transitions`, the model predicts the true class and the loss accounts for how labels go wrong.
        """
        size, device = len(self._labels), self._features.device
        batch = batch_size(size)
        passes = math.ceil(len(pace) * batch / size)
        order = torch.cat([torch.randperm(size, generator=self._generator) for _ in range(passes)])
        chances = None if transitions is None else transitions.T.log().to(self._features)
        with torch.enable_grad():
            for share, rows in zip(pace, order.to(device).split(batch), strict=False):
                inputs, labels = self._features[rows], self._labels[rows]
                noise = torch.randn(inputs.shape, generator=self._generator, dtype=inputs.dtype).to(device)
                loss = _loss(self.model(inputs.add_(noise, alpha=self._design.input_noise)), labels, chances)
                self._optimizer.param_groups[0]["lr"] = share * self._peak_rate
                self._optimizer.zero_grad()
                loss.backward()
                self._optimizer.step()
        return pace[-1] * self._peak_rate

    def state(self) -> dict[str, Tensor]:
        state = {"generator": self._generator.get_state()}
        for name, parameter in self.model.named_parameters():
            state[name] = parameter.detach().cpu()
            state |= {f"{name}.{key}": self._optimizer.state[parameter][key].cpu() for key in _ADAM_STATE}
        return state

    def load(self, state: dict[str, Tensor]) -> None:
        self._generator.set_state(state["generator"])
        names = [name for name, _ in self.model.named_parameters()]
        self.model.load_state_dict({name: state[name] for name in names})
        moments = [{key: state[f"{name}.{key}"] for key in _ADAM_STATE} for name in names]
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": dict(enumerate(moments))})


def robust_losses(outputs: Tensor, labels: Tensor) -> Tensor:
    """For regression: nearly the absolute error, so that a wrong label pulls no harder than a right one."""
    return nn.functional.smooth_l1_loss(outputs, labels, beta=0.1, reduction="none").mean(1)


def _loss(outputs: Tensor, labels: Tensor, chances: Tensor | None) -> Tensor:
    if labels.is_floating_point():
        return robust_losses(outputs, labels).mean()
    if labels.dtype == torch.bool:
        return nn.functional.binary_cross_entropy_with_logits(outputs, labels.to(outputs))
    if chances is None:
        return nn.functional.nll_loss(outputs.log_softmax(1), labels)
    return -(outputs.log_softmax(1) + chances[labels]).logsumexp(1).mean()
