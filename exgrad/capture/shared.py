"""Below the cut: each example's gradient by a shared tensor, pulled back to the targets that it is made from."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from math import prod

import torch
from torch import Tensor

from exgrad.capture import kinds, nodes
from exgrad.capture.backward import for_each_column, gradients_at
from exgrad.capture.cut import Cut
from exgrad.capture.gathering import Gathering
from exgrad.capture.graph import Link
from exgrad.capture.rules import RULES, Rule
from exgrad.capture.rules.base import axis_names
from exgrad.capture.terms import merged
from exgrad.capture.views import through_view
from exgrad.einsum.memory import require_room
from exgrad.einsum.network import Network
from exgrad.einsum.operands import Operand, Shape
from exgrad.einsum.total import Total, reshape
from exgrad.recording import atomic

_MOST_TERMS, _MOST_FACTORS = 4, 4  # beyond these, planning products of terms costs more than it saves


def pull_back(state: Gathering, cut: Cut) -> None:
    graph, leading = state.graph, len(state.leading)
    for vertex in sorted(cut.shared, reverse=True):
        for output in range(len(graph.shapes(vertex)) if graph.below[vertex] & ~state.lost else 0):
            link = Link(vertex, output)
            if not (terms := state.pending.get(link)):
                continue
            # A weight's transpose counts as the weight, which spares every linear layer this check.
            internal = graph.kinds[vertex] == "T" and vertex in graph.parameter_views
            if not internal and (graph.has_complex_input(vertex) or _is_hooked(state, link, terms[0])):
                _by_autograd(state, link, _total(state, link, terms))
            elif graph.kinds[vertex] in kinds.VIEWS:
                for slot, source in graph.live_inputs(vertex):
                    pulled = [through_view(graph, link, slot, term, leading) for term in terms]
                    state.pending.setdefault(source, []).extend([term for term in pulled if term is not None])
            elif not _by_rule(state, link, total := _total(state, link, terms)):
                _by_autograd(state, link, total)
    for link, targets in graph.targets_at.items():
        state.deliver(targets, state.pending.get(link, ()))


def _is_hooked(state: Gathering, link: Link, term: Network) -> bool:
    return _has_hooks(state.graph.edge(link), state.graph.shape(link), next(term.tensors()).device)


@atomic
def _has_hooks(edge: nodes.Edge, shape: Shape, device: torch.device) -> bool:
    """Only autograd can run hooks. A tensor's hooks show in that they replace a gradient sent through them."""
    zero = torch.zeros((), dtype=nodes.output_dtype(*edge), device=device)
    return nodes.replaces_gradients(edge, zero.expand(shape)) or nodes.has_hooks(edge[0])


def _total(state: Gathering, link: Link, terms: Sequence[Network]) -> Total:
    shape = state.graph.shape(link)
    return Total(merged([reshape(term, len(state.leading), shape) for term in terms], state.dtype(link)))


def _by_rule(state: Gathering, link: Link, total: Total) -> bool:
    """The rules serve here too, with the example as one of δ's leading axes."""
    graph, vertex = state.graph, link.vertex
    rule = RULES.get(graph.kinds[vertex])
    if rule is None or (link.output and graph.kinds[vertex] not in kinds.REDUCTIONS):
        return False
    delta: Operand = total
    if prod(total.shape) <= max(tensor.numel() for tensor in total.tensors()):
        delta = (
            total.stored
            if total.stored is not None
            else total.form(state.dtype(link), state.options.max_bytes)
        )
    elif not _stays_simple(rule, total):
        return False
    deltas = [delta if output == link.output else None for output in range(len(graph.shapes(vertex)))]
    inputs = [(slot, source) for slot, source in graph.live_inputs(vertex) if state.is_wanted(source)]
    written = [rule.write(state.use(vertex, slot, source, deltas, state.leading)) for slot, source in inputs]
    if None in written or not all(
        _is_finite(term.network, delta) for terms in written for term in terms or ()
    ):
        return False
    for (_, source), terms in zip(inputs, written, strict=True):
        networks = [network for term in terms or () for network in _inlined(term.network, delta)]
        state.add(source, networks, rule.name)
    return True


def _is_finite(network: Network, delta: Operand) -> bool:
    """An infinite slope may be masked further down, which autograd does by selecting, where a product gives NaN."""
    return all(
        part.isfinite().all() for part in network.operands if isinstance(part, Tensor) and part is not delta
    )


def _stays_simple(rule: Rule, total: Total) -> bool:
    factors = max(len(term.operands) for term in total.terms)
    return rule.symbolic and len(total.terms) <= _MOST_TERMS and factors <= _MOST_FACTORS


def _inlined(network: Network, delta: Operand) -> list[Network]:
    """δ's terms in δ's place. The other factors are copied, since a step or a forward pass may change them."""
    others = [(operand, axes) for operand, axes in network.factors() if operand is not delta]
    if not isinstance(delta, Total) or len(others) == len(network.operands):
        return [network]
    rest = Network(tuple(operand for operand, _ in others), tuple(axes for _, axes in others), ()).map(
        Tensor.clone
    )
    (indices,) = [axes for operand, axes in network.factors() if operand is delta]
    return [term.relabel(indices, tuple(network.sizes)).join(rest, network.output) for term in delta.terms]


def _by_autograd(state: Gathering, link: Link, total: Total) -> None:
    """In batched passes: one column for each example, or for each entry of the tensor if those are fewer."""
    graph, options, leading = state.graph, state.options, state.leading
    shape, lengths = graph.shape(link), total.shape[: len(leading)]
    targets = {
        end: mask for end, mask in graph.targets_at.items() if mask & graph.below[link.vertex] & ~state.lost
    }
    entries = sum(prod(graph.shape(end)) for end in targets) + prod(shape)
    dtype = state.dtype(link)
    remedy = "It comes from an operation on parameters that has no rule. Use a smaller batch."
    require_room(min(prod(lengths), prod(shape)) * entries * dtype.itemsize, total.device, remedy)
    dense = total.form(dtype, options.max_bytes).reshape(*lengths, -1)
    by_entry = prod(shape) < prod(lengths)
    seeds = torch.eye(prod(shape), dtype=dtype, device=total.device) if by_entry else dense
    run = partial(gradients_at, graph, links=list(targets), create_graph=options.create_graph)
    seeds = seeds.view(-1, *shape).to(nodes.output_dtype(*graph.edge(link)))
    gradients = for_each_column(run, [(link, seeds)])
    for mask, gradient in zip(targets.values(), gradients, strict=True):
        if gradient is None:
            continue
        axes = axis_names(gradient.ndim - 1)
        if by_entry:
            term = Network((dense, gradient), ((*leading, "entry"), ("entry", *axes)), leading + axes)
        else:
            term = Network.of(gradient.unflatten(0, lengths), leading + axes)
        state.deliver(mask, [term])
        state.rules.append((mask, "batched autograd"))
