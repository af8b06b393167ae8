"""What is kept of the checkpoints: running sums, whose size does not grow with the model."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from exgrad.mislabel.signals.checkpoint import Checkpoint
from exgrad.mislabel.signals.noise import Noise, estimate_noise
from exgrad.mislabel.signals.tasks import Task

_MEMORISING = 0.97  # of the best agreement between predictions and the neighbours' labels


@dataclass
class History:
    """All fields are tensors, and all but the first three and the last have one row per example."""

    best_agreement: Tensor
    trusted: Tensor  # how many checkpoints came before the model began to memorise labels
    rates: Tensor  # the learning rate at each checkpoint
    labels: Tensor
    neighbours: Tensor
    margins: Tensor  # these three have one column per checkpoint
    cosines: Tensor
    norms: Tensor
    logit_sum: Tensor
    trusted_logits: Tensor  # the mean over the trusted checkpoints
    slope_counts: Tensor
    logit_slope_mean: Tensor
    logit_slope_scatter: Tensor  # the sum of squared deviations from the mean
    loss_slope_mean: Tensor
    loss_slope_scatter: Tensor
    sketch_mean: Tensor
    sketch_scatter: Tensor  # summed over the sketch's entries
    rivals: Tensor | None = None  # only for tokens: those of the latest checkpoint
    classes: Tensor | None = None  # likewise: how many there are

    @classmethod
    def before(cls, first: Checkpoint, neighbours: Tensor) -> "History":
        none_yet = first.norms.new_zeros(len(first.labels), 0)
        return cls(
            best_agreement=torch.tensor(0.0, dtype=torch.float64),
            trusted=torch.tensor(0),
            rates=torch.zeros(0, dtype=torch.float64),
            labels=first.labels,
            neighbours=neighbours,
            margins=none_yet,
            cosines=none_yet,
            norms=none_yet,
            logit_sum=torch.zeros_like(first.logits),
            trusted_logits=torch.zeros_like(first.logits),
            slope_counts=first.slope_counts,
            logit_slope_mean=torch.zeros_like(first.logit_slopes),
            logit_slope_scatter=torch.zeros_like(first.logit_slopes),
            loss_slope_mean=torch.zeros_like(first.loss_slopes),
            loss_slope_scatter=torch.zeros_like(first.loss_slopes),
            sketch_mean=torch.zeros_like(first.sketches),
            sketch_scatter=torch.zeros_like(first.norms),
        )

    def __len__(self) -> int:
        return len(self.rates)

    def fits(self, new: Checkpoint) -> bool:
        pairs = (
            (new.logits, self.logit_sum),
            (new.sketches, self.sketch_mean),
            (new.loss_slopes, self.loss_slope_mean),
        )
        return torch.equal(new.labels, self.labels) and all(a.shape == b.shape for a, b in pairs)

    def add(self, new: Checkpoint, task: Task, lr: float) -> None:
        """Take in a checkpoint, whose large arrays are overwritten."""
        self.rates = torch.cat([self.rates, self.rates.new_tensor([lr])])
        self.margins = torch.column_stack([self.margins, task.margins(new.logits, self.labels)])
        self.cosines = torch.column_stack([self.cosines, _neighbour_cosine(new.sketches, self.neighbours)])
        self.norms = torch.column_stack([self.norms, new.norms])
        self.logit_slope_scatter += _update_mean(self.logit_slope_mean, new.logit_slopes, len(self))
        self.loss_slope_scatter += _update_mean(self.loss_slope_mean, new.loss_slopes, len(self))
        self.sketch_scatter += _update_mean(self.sketch_mean, new.sketches, len(self)).sum(1)

        if new.rivals.shape[1]:
            self.rivals, self.classes = new.rivals, new.classes[0].clone()

        # Learning an example's wrong label by heart moves its prediction away from its neighbours' labels.
        # So does learning a small class, but that raises the agreement beyond chance.
        self.logit_sum += new.logits
        agreement, beyond_chance = task.agreement(new.logits, self.labels, self.neighbours)
        before = task.agreement(self.trusted_logits, self.labels, self.neighbours)[1]
        self.best_agreement = self.best_agreement.clamp_min(agreement)
        if agreement >= _MEMORISING * self.best_agreement or beyond_chance >= _MEMORISING * before:
            self.trusted, self.trusted_logits = torch.tensor(len(self)), self.logit_sum / len(self)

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


def _update_mean(mean: Tensor, new: Tensor, count: int) -> Tensor:
    """Welford's step, in place. Returns what the sum of squared deviations gains."""
    deviation = new.sub_(mean)
    mean.add_(deviation, alpha=1 / count)
    return deviation.square_().mul_((count - 1) / count)


def _neighbour_cosine(sketches: Tensor, neighbours: Tensor) -> Tensor:
    # Dividing by the largest entry first keeps a well-fitted example's tiny gradient from underflowing.
    largest = sketches.abs().amax(1, keepdim=True).clamp_min(torch.finfo(sketches.dtype).tiny)
    directions = F.normalize(sketches / largest)
    around = F.embedding_bag(neighbours, directions, mode="mean")
    return around.mul_(directions).sum(1)
