"""Large single-precision matrix products on AMD processors with AVX-512.

Torch multiplies with MKL, which leaves those instructions unused there. oneDNN, which torch also ships, uses them
and is 1.3 to 2 times faster, at the price of a copy of each matrix.
"""

from functools import cache

import torch
from torch import Tensor

from exgrad.recording import atomic

LARGEST_COPY = 2**24  # bytes
_LEAST_MULTIPLICATIONS, _LEAST_DEPTH = 2**24, 128


@cache
def _is_faster_here() -> bool:
    capabilities = torch.cpu.get_capabilities()
    amd = "AMD" in str(capabilities.get("cpu_name"))
    return amd and bool(capabilities.get("avx512_f")) and torch.backends.mkldnn.is_available()


def suits_onednn(rows: int, depth: int, columns: int, dtype: torch.dtype) -> bool:
    return (
        dtype == torch.float32
        and rows * depth * columns >= _LEAST_MULTIPLICATIONS
        and depth >= _LEAST_DEPTH
        and max(rows * depth, depth * columns, rows * columns) * dtype.itemsize <= LARGEST_COPY
        and _is_faster_here()
    )


@atomic
def _is_enabled() -> bool:
    return bool(torch.backends.mkldnn.enabled)


def can_use_onednn(left: Tensor, right: Tensor) -> bool:
    return left.is_cpu and not (left.requires_grad or right.requires_grad) and _is_enabled()


def onednn_product(left: Tensor, right: Tensor) -> Tensor:
    # oneDNN reads a dense matrix either way round, but refuses other layouts, such as overlapping windows.
    weight = right.mT if right.is_contiguous() else right.mT.contiguous()
    product: Tensor = torch.ops.mkldnn._linear_pointwise(left.contiguous(), weight, None, "none", [], "")
    return product
