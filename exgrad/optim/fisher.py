"""The Fisher matrix of a batch, as factored rows: F = Σ_r sign_r u_r u_rᵀ / N."""

from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from exgrad import Gradients, gauss_newton
from exgrad.errors import ExgradError
from exgrad.optim.base import PerExampleOptimizer
from exgrad.optim.engine.batch import Batch, Examples, Tree, used
from exgrad.optim.engine.checked import Slot
from exgrad.optim.engine.options import COUNT, POSITIVE, SEED


class FisherOptimizer(PerExampleOptimizer):
    _rules = PerExampleOptimizer._rules | {"damping": POSITIVE, "samples": COUNT, "seed": SEED}
    _same_in_all_groups: ClassVar[tuple[str, ...]] = ("fisher", "samples", "seed", "mixing")
    _added_options: ClassVar[dict[str, Any]] = {"mixing": "exact"}

    def _rows(self, examples: Examples) -> tuple[Gradients, Tensor, Tree]:
        """The rows u, their signs, and the mean gradient."""
        (losses, outputs, parameters, _), fisher, mixing = (
            examples,
            self._option("fisher"),
            self._option("mixing"),
        )
        if fisher != "empirical" and not isinstance(outputs, Tensor):
            raise ExgradError(
                f"fisher={fisher!r} needs the model's outputs as a tensor, and got {type(outputs).__name__}: "
                "losses alone do not say where the model ends. Call backward(losses, outputs) or "
                "reduce(losses, outputs) with the logits, or return (losses, outputs) from the closure."
            )
        if fisher in ("empirical", "improved"):
            g = examples.gradients(mixing)
            return g, torch.ones(len(g), device=losses.device), used(g.mean(), g)
        assert outputs is not None
        gradient = examples.mean_gradient()
        samples = self._option("samples") if fisher == "sampled" else None
        self._check_rows(outputs.numel() if samples is None else len(losses) * samples, parameters)
        curvature = gauss_newton(
            losses, outputs, parameters, samples=samples, seed=self._draw_seed(), mixing=mixing
        )
        rows, signs = curvature.columns()
        return rows, signs.flatten(), gradient

    def _check_rows(self, count: int, parameters: Tree) -> None:
        """Raise if so many rows are too many."""

    def _draw_seed(self) -> int:
        """Another seed for every step, call and rank, which a resumed run finds again."""
        seen = self._pending.batch.size if self._pending.batch else 0
        place = self._peek_shared_state().get("steps_taken", 0), seen, self._ranks().rank
        return int(np.random.SeedSequence(self._option("seed") % 2**64, spawn_key=place).generate_state(1)[0])

    def _update(self, batch: Batch, slots: list[Slot]) -> None:
        super()._update(batch, slots)
        state = self._shared_state()
        state["steps_taken"] = state.get("steps_taken", 0) + 1

    def _blank_state(self, slot: Slot) -> dict[str, Any]:
        return {"step": 0} | ({} if slot.index else {"steps_taken": 0})
