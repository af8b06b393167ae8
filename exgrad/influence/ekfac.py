"""The Fisher of a data set, approximated by eigenvalue-corrected K-FAC (George et al., 2018)."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain
from typing import Literal, get_args

import numpy as np
import torch
from torch import Tensor, nn

import exgrad
from exgrad.checks import describe, require_count, require_finite_rows, working_dtype
from exgrad.data import Batch, Data, Group, Loss, Runner
from exgrad.data.layers import Layers, chosen_parameters
from exgrad.data.logits import with_logits
from exgrad.errors import ExgradError
from exgrad.factors import eigenbasis, fisher_factors
from exgrad.store.origin import Origin
from exgrad.store.probe import Probe
from exgrad.store.sketches import Parameters, for_each_part

Fisher = Literal["auto", "exact", "sampled", "empirical"]
Bases = dict[str, tuple[Tensor | None, ...] | None]
# For a batch, pairs of losses and signs. With u_i the gradient of a pair's loss i, F_i = Σ sign_i · u_i u_iᵀ.
FisherTerms = Callable[[Batch], Iterator[tuple[Tensor, Tensor]]]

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
        layers: Layers = None,
        loss: Loss | None = None,
        chunk_size: int | None = None,
        seed: int = 0,
        progress: bool = False,
        group: Group = None,
    ) -> None:
        runner = Runner(model, train, loss, chunk_size, seed, progress, group)
        with runner.measuring():
            if fisher not in get_args(Fisher):
                raise ExgradError(f"fisher={fisher!r} is not known. Pass one of {get_args(Fisher)}.")
            if max_dim is not None:
                require_count(max_dim, "max_dim", least=0)
            parameters = chosen_parameters(runner.model, layers)
            if not runner.ranks.agree(fisher, max_dim, *parameters):
                raise ExgradError(
                    "The ranks would measure different matrices. Pass the same fisher, max_dim and layers on each."
                )
            terms = partial(_terms, runner, parameters, fisher, require_count(samples, "samples"), int(seed))
            self._origin, self._examples = Origin.of(runner.model, parameters), runner.size
            self.bases: Bases = dict.fromkeys(parameters)
            if max_dim != 0:
                self.bases |= _bases(runner, parameters, terms, max_dim)
            self.eigenvalues = _diagonal(runner, parameters, terms, self.bases)
            self._probe = Probe.of(runner, parameters)

    def __repr__(self) -> str:
        factored = sum(pair is not None for pair in self.bases.values())
        return f"EKFAC({factored} parameters with factors, {len(self.bases) - factored} diagonal)"


def _terms(
    runner: Runner, parameters: Parameters, fisher: Fisher, samples: int, seed: int, batch: Batch
) -> Iterator[tuple[Tensor, Tensor]]:
    losses, outputs = runner.forward(batch)
    require_finite_rows(losses.isfinite(), "losses", batch.rows)
    if fisher == "empirical":
        return iter([(losses, torch.ones(len(losses)))])
    otherwise = (
        "To use the gradients' own outer products, pass curvature=EKFAC(model, train, fisher='empirical')."
    )
    if not isinstance(outputs, Tensor):
        raise ExgradError(
            f"The model returned {describe(outputs)}, but the Fisher needs its outputs as one tensor. {otherwise}"
        )
    losses, outputs = with_logits(losses, outputs, partial(runner.losses, batch=batch))
    width = outputs.numel() / len(losses)
    is_small = width <= _MOST_EXACT_OUTPUTS and width * runner.size <= _MOST_EXACT_COLUMNS
    draws = None if fisher == "exact" or (fisher == "auto" and is_small) else samples
    seed = int(np.random.SeedSequence([seed % 2**64, int(batch.rows[0])]).generate_state(1)[0])
    try:
        return exgrad.gauss_newton(losses, outputs, parameters, samples=draws, seed=seed)._column_losses()
    except ExgradError as error:
        raise ExgradError(
            f"The Fisher cannot be computed from the model's outputs. {error} {otherwise}"
        ) from error


def _bases(runner: Runner, parameters: Parameters, terms: FisherTerms, max_dim: int | None) -> Bases:
    """Of the parameters that have factors. Any basis is valid, so batches in which one has none do no harm."""
    totals: dict[str, list[Tensor]] = {}

    def add(part: exgrad.Gradients, _: list[str]) -> None:
        for name, pair in fisher_factors(part, len(part), max_dim).items():
            if pair is not None:
                sums = totals.setdefault(name, [torch.zeros_like(side) for side in pair])
                torch._foreach_add_(sums, pair, alpha=len(part) / runner.size)

    runner.description = "Kronecker factors"
    for losses, _ in chain.from_iterable(map(terms, runner)):
        for_each_part(losses, parameters, add)
        del losses  # and with them the graph, before the next is built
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
    return {name: tuple(side if side.ndim == 2 else None for side in pair) for name, pair in totals.items()}


def _diagonal(runner: Runner, parameters: Parameters, terms: FisherTerms, bases: Bases) -> dict[str, Tensor]:
    totals = {name: torch.zeros_like(p, dtype=working_dtype(p.dtype)) for name, p in parameters.items()}

    def add(signs: Tensor, part: exgrad.Gradients, names: list[str]) -> None:
        rotated = part.in_basis({name: bases[name] for name in names})
        for sign in signs.unique().tolist():
            rows = rotated if (signs == sign).all() else rotated[signs == sign]
            for name, moment in rows.second_moment().items():
                totals[name].add_(moment, alpha=sign * len(rows) / runner.size)

    runner.description = "Eigenvalues"
    for losses, signs in chain.from_iterable(map(terms, runner)):
        for_each_part(losses, parameters, partial(add, signs.cpu()))
        del losses
    runner.ranks.sum_(totals.values())
    _require_finite(totals.values())
    return {name: total.clamp_(min=0) for name, total in totals.items()}  # a loss need not be convex


def _require_finite(tensors: Iterable[Tensor]) -> None:
    if not all(tensor.isfinite().all() for tensor in tensors):
        raise ExgradError(
            "The Fisher is not finite, although the losses are: the gradients hold NaN, or overflow. Look for such "
            "rows with exgrad.gradients(losses, model).norms(), or run the model in float32."
        )
