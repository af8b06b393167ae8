"""Finds the owners below one node of which too little is known, by calling that node alone on random gradients."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from math import prod

import numpy as np
import torch
from torch import Tensor

from exgrad.einsum.memory import to_device
from exgrad.graph.nodes import CUSTOM, Grads, Node, Shape
from exgrad.ops.base import OPS, SHARED, UNKNOWN, Table, Unowned
from exgrad.ops.tables import NOBODY, reshaped
from exgrad.ownership.weighting import ScalingTest, weights_for

_ATOMIC_ADDS = 64  # roundings that their order may cost


def is_linear(node: Node) -> bool:
    """Whether its derivative is the same nearby, so that what a probe finds also holds for second derivatives."""
    varying = {slot: 1 for slot, (grad_fn, _) in enumerate(node.inputs) if grad_fn is not None}
    return not OPS[node.op_type].curvature(node, varying)


class NodeProbe:
    """``tables`` has the owners of those outputs that get a gradient."""

    def __init__(self, node: Node, tables: Mapping[int, Table], count: int, device: torch.device) -> None:
        self._node, self._tables, self._device = node, tables, device
        self._weights = weights_for(count, device)

    def owners(self, slot: int, shape: Shape) -> Table | Unowned:
        """Of what the node returns for an input of this shape. That may still have the axes it was broadcast along."""
        results = [result for returned in self._results if (result := returned[slot]) is not None]
        if self._results and not results and self._node.op_type == CUSTOM:  # its author's way to say zero
            return np.full([1] * len(shape), NOBODY)
        if len(results) < len(self._scales) or results[0].is_complex() or results[0].layout != torch.strided:
            return UNKNOWN
        plain, *weighted = [result.clone() if result._is_zerotensor() else result for result in results]
        if not plain.numel() or plain.ndim < len(shape):
            return UNKNOWN
        guess = self._guess(tuple(plain.shape)) if plain.is_cpu else None  # elsewhere a wrong one is a wait
        if guess is not None and self._confirms(guess, plain, weighted):
            return guess
        noises = (
            [None]
            if plain.is_cpu or not plain.ndim
            else [None, _ATOMIC_ADDS * torch.finfo(torch.float32).eps]
        )
        for noise in noises:
            evidence = ScalingTest(plain[None], self._weights, noise)
            for number, result in enumerate(weighted):
                evidence.observe(number, result[None])
            if (table := evidence.verdict()) is not None:
                return table
        return SHARED

    def _confirms(self, guess: Table, plain: Tensor, weighted: list[Tensor]) -> bool:
        """That is far quicker than reading the owners off."""
        owners, scales = to_device(guess, plain.device), self._scales.to(plain)
        if guess.min() == NOBODY and (plain * (owners == NOBODY)).any():
            return False
        return all(
            torch.equal(plain * own[owners], one) for own, one in zip(scales[1:], weighted, strict=True)
        )

    def _guess(self, shape: Shape) -> Table | None:
        """Most nodes leave the entries, or at least the rows, where they are."""
        (output, table), *_ = self._tables.items()
        above = self._node.shapes[output]
        if prod(above) == prod(shape):
            return reshaped(table, above, shape)
        if above and table.size == len(table) and prod(shape) % above[0] == 0:
            return reshaped(table.reshape(-1, 1), (above[0], prod(shape) // above[0]), shape)
        return None

    @cached_property
    def _scales(self) -> Tensor:
        """(pass, example), from the plain pass on, and with a last column of zeros for NOBODY.

        Random gradients have no symmetry to fool the test, so only half precision needs a pass to confirm it.
        """
        coarse = any(self._node.dtype(output).itemsize < 4 for output in self._tables)
        values = self._weights.values[: None if coarse else self._weights.digits]
        return torch.nn.functional.pad(torch.cat([torch.ones_like(values[:1]), values]), (0, 1))

    @cached_property
    def _results(self) -> list[Grads]:
        """For each pass. There are none if the node fails, and then the real pass will tell why."""
        node, generator, parts = self._node, torch.Generator().manual_seed(0), {}
        for output, table in self._tables.items():
            # A product of random rows and columns is as generic, and much quicker to draw.
            shape, dtype = node.shapes[output], node.dtype(output)
            rows, columns = (
                to_device(torch.rand(size, generator=generator, device="cpu") + 0.5, self._device).to(dtype)
                for size in ((*shape[:-1], 1) if shape else (), shape[-1:])
            )
            parts[output] = rows, columns, to_device(table, self._device)
        results = []
        try:
            for scales in self._scales:
                deltas = {
                    at: rows * scales[owners].to(rows.dtype) * columns
                    for at, (rows, columns, owners) in parts.items()
                }
                with torch.no_grad():
                    results.append(node.backward(node.with_zeros(deltas)))
        except Exception:
            return []
        return results
