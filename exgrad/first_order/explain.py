"""The table that ``Gradients.explain`` prints."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from functools import reduce

from exgrad.checks import describe_bytes
from exgrad.einsum.cost import Cost
from exgrad.einsum.explanation import Explanation, describe
from exgrad.first_order.arguments import listed
from exgrad.first_order.parameter import ParameterGradients, Work
from exgrad.first_order.provenance import Provenance
from exgrad.first_order.trees import Layout
from exgrad.graph.topology import Mask


def explained(
    works: Mapping[ParameterGradients, Work | Iterable[Work]], layout: Layout, provenance: Provenance
) -> str:
    found: dict[int, tuple[str, list[str], Cost]] = {}  # the FLOPs are for each entry
    for g, work in works.items():
        parts = [describe(one, g.budget) for one in (work if isinstance(work, Iterable) else [work])]
        steps = [step for steps, _ in parts for step in steps]
        steps += [f"all this once for a bundle of {len(g.members)} small parameters"] * bool(g.members)
        cost = reduce(Cost.then, [cost for _, cost in parts], Cost())
        equation = " + ".join(dict.fromkeys(term.equation for term in g.array.terms))
        found |= dict.fromkeys(g.members or [g.position], (equation, steps, cost.repeated(1 / g.leaf.size)))
    masks = {leaf.name: 1 << at for at, leaf in enumerate(provenance.leaves)}
    masks = {name: masks.get(name, 0) for name in layout.names}
    rows, notes = [("parameter", "rule", "FLOPs", "scratch bytes")], [""]
    for position, leaf in enumerate(layout.leaves):
        equation, steps, cost = found.get(position, ("zero", ["nothing to do"], Cost()))
        rules = [rule for targets, rule in provenance.findings.rules if targets & masks[leaf.name]]
        named = ", ".join(dict.fromkeys(rules)).replace("_", " ") or "none"
        rows.append((str(leaf.name), named, f"{cost.flops * leaf.size:.3g}", describe_bytes(cost.scratch)))
        notes.append(f"\n    equation  {equation}\n    order     " + f";\n{'':14}".join(steps))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return Explanation("\n".join([*_extra_costs(provenance, masks), *map(str.__add__, lines, notes)]))


def _extra_costs(provenance: Provenance, masks: Mapping[object, Mask]) -> Iterator[str]:
    """A sentence for each thing that took more than the one backward pass, or holds more than its factors."""
    affected: dict[str, Mask] = {}
    for targets, cost in provenance.findings.costs + provenance.findings.costs_of_loops():
        affected[cost] = affected.get(cost, 0) | targets
    for cost, targets in affected.items():
        if names := [name for name, mask in masks.items() if mask & targets]:
            yield f"For {'all parameters' if len(names) == len(masks) else listed(names)}: {cost}."
