"""Ideas that need per-example gradients, each beside the plain rivals that do without them."""

import torch

import exgrad
from exgrad.optim import PerExampleOptimizer
from exgrad.sharpness import Monitor


class ClippedAdam(torch.optim.Adam):
    """Adam, with no example counting for more than the batch's `quantile` of gradient norms, or of losses."""

    def __init__(self, parameters, lr, *, by, quantile):
        super().__init__(parameters, lr)
        self.by = by
        self.quantile = quantile

    def backward(self, losses, outputs=None):
        if self.by == "loss":
            sizes = losses.detach().clamp(min=1e-12)
            (losses * (sizes.quantile(self.quantile) / sizes).clamp(max=1)).mean().backward()
            return
        weights = {str(at): weight for at, weight in enumerate(self.param_groups[0]["params"])}
        g = exgrad.gradients(losses, weights)
        sizes = g.norms().clamp(min=1e-12)
        shares = (sizes.quantile(self.quantile) / sizes).clamp(max=1) / len(sizes)
        for name, gradient in g.sum(shares).items():
            weights[name].grad = gradient


class BatchClippedAdam(torch.optim.Adam):
    """Adam on the batch's gradient, clipped so hard that every step's has the same norm."""

    def step(self):
        torch.nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 0.01)
        super().step()


class ShrunkAdam(PerExampleOptimizer):
    """Adam's step times m² / (m² + Var m), with the variance from the examples, or from successive batches."""

    def statistics(self, g):
        return {"square": g.second_moment()} if self.defaults["per_example"] else {}

    def directions(self, batch, slots):
        for slot in slots:
            step = slot.count_step()
            mean = slot.buffer("mean").lerp_(slot.grad, 0.1) / (1 - 0.9**step)
            square = slot.buffer("square").lerp_(slot.grad.square(), 0.001) / (1 - 0.999**step)
            if self.defaults["per_example"]:
                latest = (batch["square"][slot.name] - slot.grad.square()) / (batch.size - 1)
            else:
                latest = (slot.grad - mean).square()
            variance = slot.buffer("variance").lerp_(latest, 0.1).clamp(min=0) / (1 - 0.9**step)
            noise = variance * 0.1 / 1.9  # what an average with a decay of 0.9 leaves of it
            share = mean.square() / (mean.square() + noise + 1e-30)
            yield share * mean / (square.sqrt() + 1e-8)


class CarryingAdaGrad(PerExampleOptimizer):
    """ExactAdaGrad with (Σ g_i)² added under this step's root, so that no entry moves by more than the rate."""

    def statistics(self, g):
        return {"square": g.second_moment()}

    def directions(self, batch, slots):
        for slot in slots:
            squares = slot.buffer("sum").add_(batch["square"][slot.name], alpha=batch.size)
            total = batch.size * slot.grad
            yield total / ((squares + total.square()).sqrt() + 1e-10)


class GrowingAdam(torch.optim.Adam):
    """Adam that joins the batches into one update for each of `sizes`, in proportion to them."""

    def __init__(self, parameters, lr, *, sizes, steps):
        super().__init__(parameters, lr)
        spare = (sizes.cumsum(0) / sizes.sum() * (steps - len(sizes))).round().long()
        self.ends = tuple((spare + torch.arange(1, len(sizes) + 1)).tolist())
        self.seen = 0
        self.joined = 0

    def zero_grad(self):
        if not self.joined:
            super().zero_grad()

    def step(self):
        self.seen += 1
        self.joined += 1
        if self.seen in self.ends:
            for weight in self.param_groups[0]["params"]:
                weight.grad /= self.joined
            super().step()
            self.joined = 0


def noise_scales(task, *, rate, updates, batch_size):
    """The monitor's reading at each update of a pilot run of Adam."""
    torch.manual_seed(0)
    model = task["make_model"]()
    loss = task.get("loss", torch.nn.CrossEntropyLoss(reduction="none"))
    inputs, labels = task["train"]
    optimizer = torch.optim.Adam(model.parameters(), rate)
    monitor = Monitor(model, horizon=10 * batch_size)
    for step, rows in enumerate(torch.randperm(len(labels)).split(batch_size)[:updates]):
        optimizer.param_groups[0]["lr"] = rate * min((step + 1) / (0.05 * updates), 1 - step / updates)
        losses = loss(model(inputs[rows]), labels[rows])
        monitor.observe(losses)
        losses.mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    scales = torch.tensor(monitor.history()["noise_scale"].tolist())
    return scales.clamp(max=scales[scales.isfinite()].max())
