"""What is kept of the checkpoints: running sums, whose size does not grow with the model."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from exgrad.mislabel.signals.checkpoint import Checkpoint
from exgrad.mislabel.signals.noise import Noise, estimate_noise

_MEMORISING = 0.97  # of the best agreement between predictions and the neighbours' labels
_ZERO = torch.zeros((), dtype=torch.float64, device="cpu")  # a sum takes the type of what is added to it
_NO_COLUMNS = torch.zeros(0, dtype=torch.float32, device="cpu")


@dataclass
class History:
    """The fields' names are those of a stored state. All but the last four have one row per example."""

    labels: Tensor
    neighbours: Tensor
    slope_counts: Tensor
    margins: Tensor = _NO_COLUMNS  # these three have one column per checkpoint
    cosines: Tensor = _NO_COLUMNS
    norms: Tensor = _NO_COLUMNS
    logit_sum: Tensor = _ZERO
    trusted_logits: Tensor = _ZERO  # the mean over the trusted checkpoints
    logit_slope_mean: Tensor = _ZERO
    logit_slope_scatter: Tensor = _ZERO  # the sum of squared deviations from the mean
    loss_slope_mean: Tensor = _ZERO
    loss_slope_scatter: Tensor = _ZERO
    sketch_mean: Tensor = _ZERO
    sketch_scatter: Tensor = _ZERO  # summed over the sketch's entries
    rivals: Tensor | None = None  # only for tokens: those of the latest checkpoint
    classes: Tensor | None = None  # likewise: how many there are
    best_agreement: Tensor = _ZERO
    trusted: Tensor = _ZERO  # how many checkpoints came before the model began to memorise labels
    rates: Tensor = _NO_COLUMNS  # the learning rate at each checkpoint

    def __len__(self) -> int:
        return len(self.rates)

    def fits(self, new: Checkpoint) -> bool:
        earlier = (self.logit_sum.shape, self.sketch_mean.shape, self.loss_slope_mean.shape)
        shapes = (new.logits.shape, new.sketches.shape, new.loss_slopes.shape)
        return torch.equal(new.labels, self.labels) and shapes == earlier

    def add(self, new: Checkpoint, task: str, lr: float) -> None:
        """Take in a checkpoint, whose large arrays are overwritten."""
        self.rates = torch.cat([self.rates, _ZERO.new_tensor([lr])])
        self.margins = torch.cat([self.margins, new.margins[:, None]], 1)
        self.cosines = torch.cat([self.cosines, _neighbour_cosine(new.sketches, self.neighbours)], 1)
        self.norms = torch.cat([self.norms, new.norms[:, None]], 1)
        self.logit_slope_mean, gain = _next_mean(self.logit_slope_mean, new.logit_slopes, len(self))
        self.logit_slope_scatter = gain.add_(self.logit_slope_scatter)
        self.loss_slope_mean, gain = _next_mean(self.loss_slope_mean, new.loss_slopes, len(self))
        self.loss_slope_scatter = gain.add_(self.loss_slope_scatter)
        self.sketch_mean, gain = _next_mean(self.sketch_mean, new.sketches, len(self))
        self.sketch_scatter = gain.sum(1) + self.sketch_scatter
        if task == "tokens":
            self.rivals, self.classes = new.rivals, new.classes[0].clone()

        # Learning an example's wrong label by heart moves its prediction away from its neighbours' labels.
        # So does learning a small class, but that raises the agreement beyond chance.
        agreement, beyond_chance = self._agreement(new.logits, task)
        before = self._agreement(self.trusted_logits, task)[1] if self.trusted else -torch.inf
        self.logit_sum = new.logits.add_(self.logit_sum)
        self.best_agreement = self.best_agreement.clamp_min(agreement)
        if agreement >= _MEMORISING * self.best_agreement or beyond_chance >= _MEMORISING * before:
            self.trusted, self.trusted_logits = torch.tensor(len(self)), self.logit_sum / len(self)

    def _agreement(self, logits: Tensor, task: str) -> tuple[float, float]:
        """How well the predictions agree with the neighbours' labels: in all, and beyond chance."""
        if task in ("tokens", "loss"):
            return 0.0, 0.0
        if task == "classification":
            predicted, around = logits.argmax(1, keepdim=True), self.labels[self.neighbours]
            shares = around.flatten().bincount(minlength=logits.shape[1]).double() / around.numel()
            agreement = float((around == predicted).double().mean())
            return agreement, agreement - float(shares[predicted].mean())
        predicted = logits.sigmoid() if task == "multilabel" else logits
        around = F.embedding_bag(self.neighbours, self.labels.to(logits.dtype), mode="mean")
        centred = [(values - values.mean(0)).double().flatten() for values in (predicted, around)]
        correlation = float(F.cosine_similarity(centred[0], centred[1], dim=0, eps=1e-30))
        return correlation, correlation

    def noise(self) -> Noise:
        return estimate_noise(self.trusted_logits, self.labels, self.neighbours)

    def signals(self) -> dict[str, Tensor]:
        count = len(self)
        squared_norms = self.norms.double().square()
        # The sketches give the share of the second moment that is variance, the exact norms its size.
        sketched = self.sketch_scatter + count * self.sketch_mean.square().sum(1)
        share = torch.where(sketched > 0, self.sketch_scatter / sketched, 0)
        return {
            "aum": self.margins.double().mean(1),
            "neighbour_cosine": self.cosines.double().mean(1),
            "vog": self._variability(self.logit_slope_scatter),
            "loss_vog": self._variability(self.loss_slope_scatter),
            "gradient_variance": share * squared_norms.mean(1),
            "self_influence": squared_norms @ self.rates,
            "gradient_norm": self.norms.double().mean(1),
        }

    def _variability(self, scatter: Tensor) -> Tensor:
        if scatter.shape[1] == 0:
            return torch.full((len(scatter),), torch.nan, dtype=torch.float64)
        spread = scatter.sqrt().sum(1).double() / self.slope_counts.clamp_min(1)
        classes = self.labels if self.labels.ndim == 1 else torch.zeros(len(spread))
        for label in classes.unique():
            alike = classes == label
            spread[alike] = z_score(spread[alike], resolution=10 * torch.finfo(scatter.dtype).eps)
        return spread


def z_score(values: Tensor, resolution: float = 0.0) -> Tensor:
    """Zeros where the values differ by no more than `resolution` times their size."""
    spread = values.std(correction=0)
    varies = spread > resolution * values.abs().max()
    return (values - values.mean()) / spread if varies else torch.zeros_like(values)


def _next_mean(mean: Tensor, new: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Welford's step: the new mean, and in place of `new` what the sum of squared deviations gains."""
    deviation = new.sub_(mean)
    return mean.add(deviation, alpha=1 / count), deviation.square_().mul_((count - 1) / count)


def _neighbour_cosine(sketches: Tensor, neighbours: Tensor) -> Tensor:
    # Dividing by the largest entry first keeps a well-fitted example's tiny gradient from underflowing.
    largest = sketches.abs().amax(1, keepdim=True).clamp_min(torch.finfo(sketches.dtype).tiny)
    directions = F.normalize(sketches / largest)
    around = F.embedding_bag(neighbours, directions, mode="mean")
    return around.mul_(directions).sum(1, keepdim=True)
