"""Natural gradient with a Kronecker-factored Fisher (Martens and Grosse, 2015)."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from exgrad import Gradients
from exgrad.data import Group
from exgrad.errors import warn
from exgrad.factors import fisher_factors
from exgrad.optim.base import PerExampleOptimizer
from exgrad.optim.engine.batch import Batch
from exgrad.optim.engine.changes import Factors
from exgrad.optim.engine.examples import Reading, ReducedExamples
from exgrad.optim.engine.fisher import blank_counts, request_rows
from exgrad.optim.engine.rules import COUNT, FRACTION, LIMIT, POSITIVE, SEED, one_of, shared
from exgrad.optim.engine.slots import Slot, slots_of
from exgrad.optim.linalg.kronecker import SIDES, blank_sides, by_side, precondition
from exgrad.solvers.dense import diagonal


class KFAC(PerExampleOptimizer):
    """θ −= lr · (L ⊗ R + damping·I)⁻¹ mean g_i, for each parameter.

    L and R are running averages, at rate `decay`, of the second moments of a layer's output gradients and
    inputs. A parameter with no such form (a bias, a norm layer, a tied weight) uses the Fisher's diagonal,
    and a side longer than `max_dim` its own diagonal. Eigenvectors are computed every `refresh_every` steps.

    >>> layer = torch.nn.Linear(2, 1, bias=False)
    >>> optimizer = KFAC(layer.parameters(), lr=1.0, damping=1e-6)
    >>> inputs = torch.tensor([[1.0, 0.0], [1.0, 1.0]])
    >>> outputs = layer(inputs)
    >>> optimizer.backward((outputs - torch.tensor([[1.0], [3.0]])).square(), outputs)
    >>> optimizer.step()
    >>> [round(entry, 2) for entry in layer.weight[0].tolist()]  # least squares in one step
    [1.0, 2.0]
    """

    _rules = PerExampleOptimizer._rules | {
        "fisher": shared(one_of("exact", "sampled", "empirical")),
        "samples": shared(COUNT),
        "seed": shared(SEED),
        "damping": POSITIVE,
        "decay": FRACTION,
        "max_dim": LIMIT,
        "refresh_every": COUNT,
    }

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.03,
        damping: float = 0.1,
        fisher: str = "exact",
        *,
        decay: float = 0.95,
        max_dim: int | None = 1024,
        refresh_every: int = 1,
        samples: int = 1,
        seed: int = 0,
        weight_decay: float = 0.0,
        mixing: str = "exact",
        group: Group = None,
    ) -> None:
        factors: dict[str, Any] = {"decay": decay, "max_dim": max_dim, "refresh_every": refresh_every}
        source: dict[str, Any] = {"fisher": fisher, "samples": samples, "seed": seed, "mixing": mixing}
        super().__init__(
            params, lr, group=group, damping=damping, weight_decay=weight_decay, **factors, **source
        )

    def statistics(self, g: Gradients) -> dict[str, Any]:
        """Here `g` holds the Fisher's rows."""
        pairs = fisher_factors(g, len(g), self._option("max_dim"))
        others = [name for name, pair in pairs.items() if pair is None]
        return by_side(pairs) | {"diagonal": g.select(others).second_moment() if others else {}}

    def _request(self, examples: ReducedExamples) -> Reading:
        read_rows, _ = request_rows(examples, slots_of(self)[0])

        def read(hooks: Factors) -> Batch:
            rows = read_rows()
            batch = Batch.of(self.statistics(rows), rows)
            for mean in (*batch.means["left"].values(), *batch.means["diagonal"].values()):
                mean.mul_(len(rows) / examples.size)  # an example's rows add up
            return batch.scaled(hooks)

        return read

    def _check_step(self, batch: Batch, slots: list[Slot]) -> None:
        weights = [slot for slot in slots if slot.parameter.ndim > 1 and slot.parameter.numel() > 1]
        diagonals = batch.means.get("diagonal", {})
        if names := [s.name for s in weights if s.name in diagonals and s.peek("diagonal") is None]:
            warn(
                f"KFAC has no Kronecker factors for {', '.join(names)}, and uses only the Fisher's diagonal there. "
                "Such a weight comes before a BatchNorm in training mode, is used in several ways (tied, or in a "
                "derivative by the inputs), or is not that of a plain linear or convolutional layer. Pass "
                "mixing='split' for the first, and otherwise use ExactShampoo, NaturalGradient or LevenbergMarquardt.",
                UserWarning,
            )

    def directions(self, batch: Batch, slots: list[Slot]) -> list[Tensor]:
        for slot in slots:
            state, decay = slot.state, slot.options["decay"]
            latest = {key: tree[slot.name] for key, tree in batch.means.items() if slot.name in tree}
            if "diagonal" in latest or "diagonal" in state or "left" not in latest | state:
                _fold_into_diagonal(latest, slot.grad)
                _fold_into_diagonal(state, slot.grad)
            weight = (1 - decay) / (1 - decay ** slot.count_step())  # unbiased from the first step
            for key, mean in latest.items():
                slot.buffer(key, like=mean).lerp_(mean, weight)
        slots_of(self)[0].count_step("steps_taken")
        return precondition(slots, _damped_product, "damping", batch.masked)

    def _blank_state(self, slot: Slot) -> dict[str, Any]:
        statistics = blank_sides(slot) if slot.parameter.ndim > 1 else {"diagonal": slot.zeros()}
        return blank_counts(slot) | statistics


def _damped_product(left: Tensor, right: Tensor, damping: float) -> Tensor:
    return left * right + damping


def _fold_into_diagonal(statistics: dict[str, Any], like: Tensor) -> None:
    """A parameter that once lacks the Kronecker form, as control flow can cause, stays diagonal for good."""
    total = statistics.setdefault("diagonal", torch.zeros_like(like))
    if "left" in statistics:
        total += torch.outer(*(diagonal(statistics.pop(side)) for side in SIDES)).view(like.shape)
    for side in SIDES:
        statistics.pop(f"{side}_basis", None)
