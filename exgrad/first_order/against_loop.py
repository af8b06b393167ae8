"""``check``: the fast path against the plain loop, on the user's own model."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from exgrad.capture import Options
from exgrad.checks import as_float64
from exgrad.first_order.arguments import capture_of, check_losses
from exgrad.first_order.gradients import Gradients
from exgrad.first_order.trees import Wrt, resolve
from exgrad.graph.calls import no_side_effects
from exgrad.graph.side_effects import shield

_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
# A gradient this far below the largest may be zero but for rounding, so its scale is raised.
_NEGLIGIBLE = 1e-2


@dataclass(frozen=True)
class CheckResult:
    errors: dict[Any, float]
    """For each parameter, the relative difference from the loop, of the gradients or of their norms."""
    tolerance: float
    slow_parameters: list[Any]

    @property
    def ok(self) -> bool:
        return all(error <= self.tolerance for error in self.errors.values())

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        width = max(len(str(name)) for name in self.errors)
        lines = [f"{'agrees with' if self.ok else 'DIFFERS from'} the loop (tolerance {self.tolerance:g})"]
        for name, error in self.errors.items():
            notes = "  slow path" if name in self.slow_parameters else ""
            notes += "" if error <= self.tolerance else "  FAILED"
            lines.append(f"  {name!s:{width}}  {error:.1e}{notes}")
        return "\n".join(lines)


@no_side_effects
def check(losses: Tensor, wrt: Wrt) -> CheckResult:
    """Compare exgrad's gradients and norms with one ``torch.autograd.grad`` per example.

    The tolerance follows the lowest precision in the graph, TF32 included. The result prints as a table.

    It has ``ok``, ``errors`` by parameter, ``tolerance`` and ``slow_parameters``.

    >>> model = torch.nn.Linear(3, 1)
    >>> check(model(torch.randn(4, 3)).square(), model).ok
    True
    """
    layout, tensors = resolve(wrt)
    count, capture = check_losses(losses), capture_of(losses, tensors)
    graph = capture.graph
    arrays, findings = capture.run([torch.ones_like(losses)], Options())
    fast = Gradients._of(layout._replace(container="tuple"), arrays, count)
    norms = fast.norms(per_parameter=True)
    used = [at for at, edge in enumerate(graph.topology.targets) if edge]
    shield(graph, list(graph.topology.targets_at))
    # Sums of squares: of the loop's gradients, and of the errors of our gradients and our norms.
    sums = torch.zeros(3, len(tensors), dtype=torch.float64, device="cpu")
    for row in range(count):
        with torch.enable_grad():
            loss = losses[row].sum()
        looped = torch.autograd.grad(loss, [tensors[at] for at in used], retain_graph=True, allow_unused=True)
        found = fast[row].stack()
        for position, expected in zip(used, looped, strict=True):
            actual = as_float64(found[position][0])
            expected = torch.zeros_like(actual) if expected is None else as_float64(expected.to_dense())
            differences = expected, actual - expected, as_float64(norms[position][row]) - expected.norm()
            sums[:, position] += torch.stack([part.square().sum() for part in differences]).cpu()
    sizes = sums.sqrt()
    scales = sizes[0].clamp_min(_NEGLIGIBLE * sizes[0].max()).clamp_min(torch.finfo(torch.float64).tiny)
    errors = (sizes[1:].amax(0) / scales).tolist()
    tolerance = _TOLERANCES.get(graph.precision(losses.device), _TOLERANCES[torch.bfloat16])
    slow = [layout.leaves[at].name for at in sorted(findings.slow)]
    return CheckResult(dict(zip(layout.names, errors, strict=True)), tolerance, slow)
