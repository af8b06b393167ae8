"""The gradients of several outputs per example.

Outputs that pass through the same rows of a layer cannot be told apart in one backward pass. So they are arranged as
a matrix (example, column), and each column takes a pass. Each parameter gets the arrangement that is cheapest for it.
"""

from __future__ import annotations

from enum import Enum, auto
from functools import partial
from itertools import combinations, product
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from exgrad.capture import Capture, Captured, Options
from exgrad.capture.mixing import how_examples_mix
from exgrad.capture.slow import Findings
from exgrad.checks import require_memory
from exgrad.einsum.cost import DEFAULT_MAX_BYTES
from exgrad.einsum.reshaping import interleaved
from exgrad.einsum.sums import EinsumSum
from exgrad.errors import ExgradError
from exgrad.first_order.arguments import capture_of, check_losses, check_options, report_slow
from exgrad.first_order.gradients import Gradients
from exgrad.first_order.provenance import Provenance
from exgrad.first_order.trees import Wrt, resolve
from exgrad.graph.calls import no_side_effects
from exgrad.graph.columns import generic
from exgrad.graph.topology import positions_in
from exgrad.ownership.structure import Mixing, data_rows

_MOST_JOINED = 12  # vectors at the same points, joined end to end
_MOST_OF_ONE_EXAMPLE = 1024  # with more outputs, the loop takes less memory, and warns of its time


class Demand(Enum):
    """What an arrangement must do for a parameter. Each is tried only if none meets the one before."""

    PLAINLY_OWN_ROWS = auto()  # the graph's structure shows that its layers' rows have owners
    OWN_ROWS = auto()  # probing shows it
    NO_LOOP = auto()  # it also takes rows that all examples share, such as those of class prototypes


class Arrangement(NamedTuple):
    """The outputs in this shape, with these axes as columns and the others as examples."""

    columns: int
    shape: tuple[int, ...]
    axes: tuple[int, ...]

    def matrix(self, flat: Tensor) -> Tensor:
        last = tuple(range(-len(self.axes), 0))
        return flat.view(self.shape).movedim(self.axes, last).reshape(-1, self.columns)


@no_side_effects
def jacobians(
    outputs: Tensor,
    wrt: Wrt,
    *,
    strict: bool = False,
    mixing: Mixing = "exact",
    max_bytes: int | float = DEFAULT_MAX_BYTES,
) -> Gradients:
    """The Jacobian J of ``outputs`` by ``wrt``, with a row for each entry in the order of ``outputs.flatten()``.

    For outputs ``(N, C)``, row ``i * C + c`` is the gradient of ``outputs[i, c]``, and ``gram()`` is the empirical
    neural tangent kernel J Jᵀ. It takes a batched backward pass for each of the outputs that share an example's rows,
    and stays factored. The other arguments are those of ``exgrad.gradients``.

    >>> weight = torch.ones(2, 2, requires_grad=True)
    >>> jacobians(torch.tensor([[1.0, 2.0], [0.0, 3.0]]) @ weight, weight).gram()
    tensor([[5., 0., 6., 0.],
            [0., 5., 0., 6.],
            [6., 0., 9., 0.],
            [0., 6., 0., 9.]])
    """
    max_bytes = check_options(mixing, max_bytes)
    layout, tensors = resolve(wrt)
    if not isinstance(outputs, Tensor):
        raise ExgradError(f"outputs is a {type(outputs).__name__}. Pass a tensor, such as the logits.")
    if not outputs.numel():
        return Gradients._of(layout, [], 0, max_bytes)
    with torch.enable_grad():
        flat = outputs.reshape(-1)
    check_losses(flat)
    whole = capture_of(flat, tensors, mixing)

    report = partial(report_slow, layout=layout, strict=strict, can_split=True)
    options = Options(strict=strict, max_bytes=max_bytes, report=report)
    arrays: list[EinsumSum | None] = [None] * len(tensors)
    findings = Findings(len(flat))
    for arrangement, positions in _assign(flat, whole, tuple(outputs.shape)).items():
        found = _run(flat, _capture(flat, whole, arrangement, positions), arrangement, options)
        findings.extend(found.findings)
        for at in positions:
            arrays[at] = found.gradients[at]
    provenance = Provenance(
        layout.leaves, whole.graph.topology.targets, findings, how_examples_mix(whole, wrt)
    )
    return Gradients._of(layout, arrays, len(flat), max_bytes, provenance)


def _capture(flat: Tensor, whole: Capture, arrangement: Arrangement, positions: list[int]) -> Capture:
    """By the parameters at these positions. The others keep their places, as tensors that no graph has."""
    if arrangement.columns == 1 and len(positions) == len(whole.targets):
        return whole
    with torch.enable_grad():
        root = arrangement.matrix(flat) if arrangement.axes else flat
    targets = [target if at in positions else target.detach() for at, target in enumerate(whole.targets)]
    return Capture([root], [arrangement.columns], len(root), targets, whole.mixing)


def _run(flat: Tensor, capture: Capture, arrangement: Arrangement, options: Options) -> Captured:
    """With the rows in the order of ``flat``."""
    columns = arrangement.columns
    if columns == 1:
        return capture.run([torch.ones_like(flat)], options)
    uses = [capture.graph.nodes[node_id] for node_id in capture.division(at_this_point=True).boundary.uses]
    entries = len(flat) + sum(prod(shape) for node in uses for shape in node.shapes)
    subject = f"The Jacobian of {columns:,} outputs per example"
    require_memory(3 * columns * entries * flat.itemsize, flat.device, subject, "Pass fewer at a time.")
    seeds = torch.eye(columns, dtype=flat.dtype, device=flat.device)[:, None].expand(-1, capture.count, -1)
    found = capture.run([seeds], options._replace(columns=True))
    arrays = [array and interleaved(array) for array in found.gradients]
    places = arrangement.matrix(torch.arange(len(flat), device="cpu")).flatten()
    if (places.diff() < 0).any():
        arrays = [array and array.index_select(0, places.argsort().to(array.device)) for array in arrays]
    return found._replace(gradients=arrays)


def _assign(flat: Tensor, whole: Capture, shape: tuple[int, ...]) -> dict[Arrangement, list[int]]:
    """The parameters that each arrangement serves. The choice decides the cost only: every one is exact."""
    everything = list(range(len(whole.targets)))
    arrangements = _arrangements(whole, shape)
    needed: dict[Arrangement, set[int]] = {}  # with the parameters that each one serves well
    waiting = set(everything)
    for demand, arrangement in product(Demand, arrangements):
        if demand is Demand.NO_LOOP and 0 in arrangement.axes:
            continue  # the batch would pass for shared rows, at the loop's cost and with no warning
        capture = _capture(flat, whole, arrangement, everything)
        served = set(everything) - _ill_served(flat, capture, demand)
        if served & waiting:
            needed.setdefault(arrangement, set()).update(
                served & waiting if demand is Demand.NO_LOOP else served
            )
            waiting -= served
        if not waiting:
            break
    assigned: dict[Arrangement, list[int]] = {}
    dearest_first = sorted(needed, reverse=True) or arrangements[:1]  # since their passes are taken anyway
    for at in everything:
        serving = (one for one in dearest_first if at in waiting or at in needed[one])
        assigned.setdefault(next(serving), []).append(at)
    return assigned


def _arrangements(whole: Capture, shape_given: tuple[int, ...]) -> list[Arrangement]:
    """Fewest columns first. The outputs may have been flattened, so any shape in the graph of their size will do."""
    count = whole.count
    found = {Arrangement(1, (count,), ())}
    found |= {Arrangement(n, (n, count // n), (0,)) for n in range(2, _MOST_JOINED + 1) if count % n == 0}
    for shape in {shape for node in whole.graph.nodes for shape in node.shapes if prod(shape) == count}:
        long = [axis for axis, size in enumerate(shape) if size > 1]
        for axes in (axes for rank in range(1, len(long) + 1) for axes in combinations(long, rank)):
            found.add(Arrangement(prod(shape[axis] for axis in axes), tuple(shape), axes))
    may_be_one = count <= _MOST_OF_ONE_EXAMPLE and shape_given[:1] == (1,)
    return sorted(one for one in found if one.columns < count or may_be_one or not one.axes)


def _ill_served(flat: Tensor, capture: Capture, demand: Demand) -> set[int]:
    """The parameters for which each example would take its own pass through rows of data."""
    graph, division = capture.graph, capture.division(at_this_point=True)
    if demand is not Demand.PLAINLY_OWN_ROWS and division.needs_probe:
        seed = generic(flat.shape, flat).view(capture.count, -1).squeeze(1)
        division = capture.settled_division(capture.graph.seeded([seed]), Options())
    repeated = set(division.findings().slow)
    if demand is Demand.NO_LOOP:
        return repeated
    for edge in {edge for inputs in division.boundary.uses.values() for _, edge in inputs}:
        if max(data_rows(graph, edge), default=0) > 1:
            repeated.update(positions_in(graph.topology.reach(edge)))
    return repeated
