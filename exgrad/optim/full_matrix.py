"""AdaGrad with the whole matrix of gradient outer products, or a low-rank window of it."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.optim.optimizer import ParamsT

from exgrad import Gradients
from exgrad.checks import as_float64, require_memory
from exgrad.data import Group
from exgrad.errors import warn
from exgrad.optim.base import PerExampleOptimizer
from exgrad.optim.engine.batch import Batch
from exgrad.optim.engine.rules import FLAG, LIMIT, POSITIVE, shared
from exgrad.optim.engine.slots import Slot, slots_of
from exgrad.optim.linalg import rounding
from exgrad.optim.linalg.rows import Float64Space
from exgrad.solvers.dense import eigen

_FLOAT64_ENTRIES_AT_ONCE = 2**20


class FullMatrixAdaGrad(PerExampleOptimizer):
    """S += Σ g_i g_iᵀ;  θ −= lr · (S^½ + eps·I)⁻¹ Σ g_i, with one P x P matrix over all parameters.

    With `window`, S sums only the last so many gradients (examples, or steps if `per_example=False`), and
    takes window x P memory. Make it at least the batch size.

    >>> weight = torch.zeros(2, requires_grad=True)
    >>> optimizer = FullMatrixAdaGrad([weight], lr=1.0)
    >>> optimizer.backward(torch.tensor([[30.0, 40.0], [-4.0, 3.0]]) @ weight)
    >>> optimizer.step()
    >>> [round(entry, 3) for entry in weight.tolist()]  # each of two orthogonal gradients, at length 1
    [0.2, -1.4]
    """

    _rules = PerExampleOptimizer._rules | {"eps": shared(POSITIVE), "window": LIMIT, "per_example": FLAG}
    _follows_sum = True

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.01,
        eps: float = 1e-3,
        window: int | None = None,
        *,
        weight_decay: float = 0.0,
        per_example: bool = True,
        mixing: str = "exact",
        group: Group = None,
    ) -> None:
        options: dict[str, Any] = {"weight_decay": weight_decay, "per_example": per_example, "mixing": mixing}
        super().__init__(params, lr, group=group, eps=eps, window=window, **options)
        self._require_memory()

    def statistics(self, g: Gradients) -> dict[str, Any]:
        return {"rows": g}

    def _check_step(self, batch: Batch, slots: list[Slot]) -> None:
        if self._members() != slots_of(self)[0].peek("members"):
            self._require_memory()
        window = self._option("window")
        if self._option("per_example") and window is not None and window < batch.size:
            warn(
                f"window={window} is smaller than the batch of {batch.size} examples, so the gradients that "
                "it leaves out are divided by eps alone and may blow up the step. Raise window or eps.",
                UserWarning,
            )

    def directions(self, batch: Batch, slots: list[Slot]) -> list[Tensor]:
        window, space = self._option("window"), self._space()
        state = slots_of(self)[0].state
        state["members"] = self._members()
        grads = {slot.name: slot.grad for slot in slots}
        if self._option("per_example"):
            pieces = _last(batch["rows"], window)
            rows = torch.cat([space.in_model.flatten(g.stack(), len(g)) for g in pieces])
        else:
            rows = space.in_model.flatten(grads, 1)
        # Summed again in float64, the gradient agrees with S even in its weakest directions.
        gradient, total = space.flatten(grads), rows.to(space.device).sum(0, dtype=torch.float64)
        if (multiple := rounding.multiple_of(total, gradient, space.eps)) is not None:
            gradient = multiple * total
        spectrum = _of_window(state, rows, gradient, window) if window else _of_sum(state, rows, gradient)
        direction = space.unflatten(_divide(gradient, spectrum, self._option("eps"), space.eps))
        for slot in slots:
            slot.count_step()
        return [direction[slot.name] for slot in slots]

    def _state_dtype(self, key: str, saved: Tensor, parameter: Tensor) -> torch.dtype:
        # A square root turns float32's rounding error of 1e-7 into 3e-4, which is about eps.
        return torch.float64 if key in ("sum", "gram") else super()._state_dtype(key, saved, parameter)

    def _blank_state(self, slot: Slot) -> dict[str, Any]:
        if slot.index:
            return {"step": 0}
        size, window = self._space().size, self._option("window")
        square = slot.zeros(window or size, window or size, dtype=torch.float64)
        matrices = {"rows": slot.zeros(window, size), "gram": square} if window else {"sum": square}
        return {"step": 0, "members": self._members(), **matrices}

    def _space(self) -> Float64Space:
        slots = slots_of(self)
        return Float64Space({slots[index].name: slots[index].parameter for index in self._members()})

    def _members(self) -> list[int]:
        """The parameters that the columns stand for. One that becomes trainable later joins at the end."""
        slots = slots_of(self)
        known: list[int] = slots[0].peek("members", [])
        return known + [s.index for s in slots if s.parameter.requires_grad and s.index not in known]

    def _require_memory(self) -> None:
        if not self._members():
            return
        space, window = self._space().in_model, self._option("window")
        # An eigendecomposition holds about four matrices, and moving the window two copies of it.
        needed = 32 * (window or space.size) ** 2 + 2 * (window or 0) * space.size * space.dtype.itemsize
        remedy = f"Pass {'a smaller ' if window else ''}window= to keep only the last so many gradients."
        require_memory(needed, space.device, f"Full-matrix AdaGrad on {space.size:,} entries", remedy)


def _last(pieces: list[Gradients], count: int | None) -> Iterator[Gradients]:
    """The last `count` examples, or all."""
    surplus = sum(map(len, pieces)) - count if count else 0
    for g in pieces:
        if surplus < len(g):
            yield g[max(surplus, 0) :]
        surplus -= len(g)


class _Spectrum(NamedTuple):
    """S = V σ² Vᵀ, as far as it is not zero."""

    roots: Tensor  # σ
    coordinates: Tensor  # Vᵀ g
    expand: Callable[[Tensor], Tensor]  # from coordinates, in rows, to vectors over the parameters


def _divide(gradient: Tensor, spectrum: _Spectrum, eps: float, precision: float) -> Tensor:
    """(S^½ + eps·I)⁻¹ g, for gradients that were rounded to `precision`."""
    roots, coordinates, expand = spectrum
    precision = max(precision, rounding.FLOAT64_EPS**0.5)  # S holds squares
    noise = precision * roots[-1:].sum()
    divided, is_signal = coordinates / (roots + eps), roots > noise
    parts = [divided * is_signal, coordinates * is_signal, (divided - coordinates / eps) * ~is_signal]
    inside, spanned, below_noise = expand(torch.stack(parts))
    outside = gradient - spanned
    # S holds this gradient, so what lies outside its span is as a rule rounding error, which 1/eps would blow up.
    if noise > 0.1 * eps and rounding.is_rounding_error(outside, gradient, precision):
        direction: Tensor = inside
    else:
        direction = inside + outside / eps + below_noise
    # A gradient is rounded by about a tenth of that noise in any one direction.
    uncertainty = (0.1 * noise / (roots + eps)).where(is_signal | (noise <= 0.1 * eps), 1)
    rounding.warn_if_inaccurate(rounding.share(divided * uncertainty, direction), "eps")
    return direction


def _of_sum(state: dict[str, Any], rows: Tensor, gradient: Tensor) -> _Spectrum:
    rows, old = as_float64(rows), state.get("sum", gradient.new_zeros(0, 0))
    joining = len(gradient) - len(old)
    state["sum"] = pad(old, (0, joining, 0, joining)).addmm_(rows.T, rows)
    roots, vectors = _nonzero_roots(state["sum"])
    return _Spectrum(roots, gradient @ vectors, lambda coordinates: coordinates @ vectors.T)


def _of_window(state: dict[str, Any], rows: Tensor, gradient: Tensor, window: int) -> _Spectrum:
    """With W the window's rows and W Wᵀ = U σ² Uᵀ, the eigenvectors of S are Wᵀ U / σ."""
    old, old_gram = state.get("rows", rows[:0]), state.get("gram", gradient.new_zeros(0, 0))
    # Rows of zeros fill the window at first, so that the state has one shape for a checkpoint to load into.
    kept, dropped = window - len(rows), len(old) + len(rows) - window
    rows = torch.cat([pad(old, (0, rows.shape[1] - old.shape[1], -dropped, 0)), rows])
    gram = pad(old_gram, (-dropped, window - kept, -dropped, window - kept))
    first = min([kept, *gram.diagonal().nonzero()[:1, 0].tolist()])
    chunks = rows[first:].split(max(_FLOAT64_ENTRIES_AT_ONCE // (window - first), 1), dim=1)

    products = gradient.new_zeros(window - first)
    for columns, entries in zip(chunks, gradient.split(chunks[0].shape[1]), strict=True):
        columns = as_float64(columns)
        gram[kept:, first:].addmm_(columns[kept - first :], columns.T)
        products.addmv_(columns, entries)
    gram[:kept, kept:] = gram[kept:, :kept].T
    state["rows"], state["gram"] = rows, gram

    roots, vectors = _nonzero_roots(gram[first:, first:])

    def expand(coordinates: Tensor) -> Tensor:
        weights = coordinates / roots @ vectors.T
        return torch.cat([weights @ as_float64(columns) for columns in chunks], dim=1)

    return _Spectrum(roots, products @ vectors / roots, expand)


def _nonzero_roots(matrix: Tensor) -> tuple[Tensor, Tensor]:
    values, vectors = eigen(matrix)
    is_nonzero = values > 10 * rounding.FLOAT64_EPS * values[-1]
    return values[is_nonzero].sqrt(), vectors[:, is_nonzero]
