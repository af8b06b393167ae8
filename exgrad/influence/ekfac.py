"""The Fisher of a data set, approximated by eigenvalue-corrected K-FAC (George et al., 2018)."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

import exgrad
from exgrad.checks import describe, require_count, require_finite_rows, working_dtype
from exgrad.data import Batch, Data, Group, Loss, Runner
from exgrad.data.layers import Layer, chosen_parameters
from exgrad.data.logits import with_logits
from exgrad.errors import ExgradError
from exgrad.factors import eigenbasis, fisher_factors
from exgrad.store.origin import Origin
from exgrad.store.probe import Probe

Fisher = Literal["auto", "exact", "sampled", "empirical"]
Bases = dict[str, tuple[Tensor | None, ...] | None]

# An exact Fisher takes a backward pass for each output. On a larger data set, the error of sampling averages out.
_MOST_EXACT_OUTPUTS, _MOST_EXACT_COLUMNS = 32, 2**13


class EKFAC:
    """F ≈ (U ⊗ V) diag(Λ) (U ⊗ V)ᵀ for each parameter, where F is the mean Fisher of `train`. It takes two passes.

    U and V are the eigenvectors of K-FAC's factors, and Λ is F's own diagonal in that basis. A parameter without
    factors (a bias, a norm layer, a tied weight) keeps its basis, and so gets F's diagonal; so does a side longer than
    `max_dim`. A model that returns probabilities or their logarithms has the Fisher that it would have with logits.
    Pass the result as `curvature=` to use it for several calls with the same model and loss.

    Args:
        fisher: "exact" is the Gauss-Newton matrix, "sampled" estimates it from `samples` random columns for each
            example, and "empirical" is the mean of g_i g_iᵀ. "auto" is exact for at most 32 outputs an example and
            8,192 in the whole data set, and else sampled.

    >>> model, train = nn.Linear(4, 3), (torch.randn(20, 4), torch.arange(20) % 3)
    >>> EKFAC(model, train).eigenvalues["weight"].shape
    torch.Size([3, 4])
    """

    def __init__(
        self,
        model: nn.Module,
        train: Data,
        *,
        fisher: Fisher = "auto",
        samples: int = 1,
        max_dim: int | None = 4096,
        layers: Layer | Iterable[Layer] | None = None,
        loss: Loss | None = None,
        chunk_size: int | None = None,
        seed: int = 0,
        progress: bool = False,
        group: Group = None,
    ) -> None:
        runner = Runner(
            model, train, loss=loss, chunk_size=chunk_size, progress=progress, group=group, seed=seed
        )
        with runner.measuring():
            if fisher not in ("auto", "exact", "sampled", "empirical"):
                raise ExgradError(
                    f"fisher={fisher!r} is not known. Pass 'auto', 'exact', 'sampled' or 'empirical'."
                )
            if max_dim is not None:
                require_count(max_dim, "max_dim", least=0)
            parameters = chosen_parameters(runner.model, layers)
            if len(set(runner.ranks.gather_objects((fisher, max_dim, *parameters)))) > 1:
                raise ExgradError(
                    "The ranks would measure different matrices. Pass the same fisher, max_dim and layers on each."
                )
            source = _FisherRows(runner, parameters, fisher, require_count(samples, "samples"), int(seed))
            self._origin, self._examples = Origin.of(runner.model, parameters), runner.size
            self.bases = dict.fromkeys(parameters) if max_dim == 0 else _bases(source, max_dim)
            self.eigenvalues = _diagonal(source, self.bases)
            self._probe = Probe.of(runner, parameters)

    def __repr__(self) -> str:
        factored = sum(pair is not None for pair in self.bases.values())
        return f"EKFAC({factored} parameters with factors, {len(self.bases) - factored} diagonal)"


class _FisherRows:
    """Yields, for each batch, rows u and their signs, with Σ F_i = Σ sign·u uᵀ, and the number of examples."""

    def __init__(
        self, runner: Runner, parameters: Mapping[str, Tensor], fisher: Fisher, samples: int, seed: int
    ) -> None:
        self.runner, self.parameters = runner, parameters
        self._fisher, self._samples, self._seed = fisher, samples, seed

    def __iter__(self) -> Iterator[tuple[exgrad.Gradients, Tensor, int]]:
        return ((*self._rows(batch), len(batch.rows)) for batch in self.runner)

    def _rows(self, batch: Batch) -> tuple[exgrad.Gradients, Tensor]:
        losses, outputs = self.runner.forward(batch)
        require_finite_rows(losses.isfinite(), "losses", batch.rows)
        if self._fisher == "empirical":
            return exgrad.gradients(losses, self.parameters), torch.ones(len(losses))
        otherwise = "To use the gradients' own outer products, pass curvature=EKFAC(model, train, fisher='empirical')."
        if not isinstance(outputs, Tensor):
            raise ExgradError(
                f"The model returned {describe(outputs)}, but the Fisher needs its outputs as one tensor. {otherwise}"
            )
        losses, outputs = with_logits(losses, outputs, lambda given: self.runner.losses(given, batch))
        width = outputs.numel() / len(losses)
        is_small = width <= _MOST_EXACT_OUTPUTS and width * self.runner.size <= _MOST_EXACT_COLUMNS
        samples = None if self._fisher == "exact" or (self._fisher == "auto" and is_small) else self._samples
        seed = int(np.random.SeedSequence([self._seed % 2**64, int(batch.rows[0])]).generate_state(1)[0])
        try:
            matrices = exgrad.gauss_newton(losses, outputs, self.parameters, samples=samples, seed=seed)
        except ExgradError as error:
            raise ExgradError(
                f"The Fisher cannot be computed from the model's outputs. {error} {otherwise}"
            ) from error
        rows, signs = matrices.columns()
        return rows, signs.flatten()


def _bases(source: _FisherRows, max_dim: int | None) -> Bases:
    runner, parameters = source.runner, source.parameters
    runner.description = "Kronecker factors"
    totals: dict[str, list[Tensor]] = {}
    for rows, _, count in source:
        for name, pair in fisher_factors(rows, count, max_dim).items():
            # Any basis is valid, so batches in which a parameter has no factors do no harm.
            if pair is not None:
                sums = totals.setdefault(name, [torch.zeros_like(side) for side in pair])
                for total, side in zip(sums, pair, strict=True):
                    total.add_(side, alpha=count / runner.size)
        del rows
    # A rank without examples, or one that never used an expert, has fewer factors than the others.
    layouts = {name: [(side.shape, side.dtype) for side in pair] for name, pair in totals.items()}
    for theirs in runner.ranks.gather_objects(layouts):
        for name in theirs.keys() - totals.keys():
            totals[name] = [parameters[name].new_zeros(shape, dtype=dtype) for shape, dtype in theirs[name]]
    sides = [side for name in parameters for side in totals.get(name, ()) if side.ndim == 2]
    runner.ranks.sum_(sides)
    _require_finite(sides)
    # Each is decomposed on one rank, since eigenvectors are not unique and all must use the same.
    for at, side in enumerate(sides):
        side[:] = eigenbasis(side)[1] if at % runner.ranks.size == runner.ranks.rank else 0
    runner.ranks.sum_(sides)
    found: Bases = {
        name: tuple(side if side.ndim == 2 else None for side in pair) for name, pair in totals.items()
    }
    return {name: found.get(name) for name in parameters}


def _diagonal(source: _FisherRows, bases: Bases) -> dict[str, Tensor]:
    runner = source.runner
    runner.description = "Eigenvalues"
    totals = {
        name: torch.zeros_like(parameter, dtype=working_dtype(parameter.dtype))
        for name, parameter in source.parameters.items()
    }
    for rows, signs, _ in source:
        negative = signs.cpu() < 0
        parts = [(1, rows)]
        if negative.any():
            parts = [(sign, rows[mask]) for sign, mask in ((1, ~negative), (-1, negative)) if mask.any()]
        for sign, part in parts:
            for name, moment in part.in_basis(bases).second_moment().items():
                totals[name].add_(moment, alpha=sign * len(part) / runner.size)
        del rows, parts, part
    runner.ranks.sum_(totals.values())
    _require_finite(totals.values())
    return {name: total.clamp_(min=0) for name, total in totals.items()}  # a loss need not be convex


def _require_finite(tensors: Iterable[Tensor]) -> None:
    if not all(tensor.isfinite().all() for tensor in tensors):
        raise ExgradError(
            "The Fisher is not finite, although the losses are: the gradients hold NaN, or overflow. Look for such "
            "rows with exgrad.gradients(losses, model).norms(), or run the model in float32."
        )
