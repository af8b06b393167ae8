"""Large matrix products on AMD's processors with AVX-512.

Torch multiplies with MKL, which leaves those instructions unused there. It also ships oneDNN, which is then up to
twice as fast, at the price of a copy of each matrix.
"""

from functools import cache

import torch
from torch import Tensor

from exgrad.einsum.cost import Budget

# Below these, the copies and compiling a kernel for each new shape take longer than the product gains.
_FEWEST_MULTIPLICATIONS, _LEAST_DEPTH = 2**25, 128
_COPIES_SHARE = 16  # of ``max_bytes``: the costs do not count a copy, so each has to be small


def is_faster(rows: int, depth: int, columns: int, budget: Budget) -> bool:
    largest = max(rows * depth, depth * columns, rows * columns) * budget.dtype.itemsize
    return (
        (budget.device.type, budget.dtype, budget.differentiable) == ("cpu", torch.float32, False)
        and rows * depth * columns >= _FEWEST_MULTIPLICATIONS
        and depth >= _LEAST_DEPTH
        and largest * _COPIES_SHARE <= budget.max_bytes
        and is_amd_with_avx512()
    )


def product(left: Tensor, right: Tensor) -> Tensor:
    if not torch.backends.mkldnn.enabled:
        return left @ right
    if left.ndim == 3:
        products = list(map(product, left, right))
        return products[0][None] if len(products) == 1 else torch.stack(products)
    # It reads a dense matrix either way round, but refuses other layouts, such as overlapping windows.
    weight = right.mT if right.is_contiguous() else right.mT.contiguous()
    result: Tensor = torch.ops.mkldnn._linear_pointwise(left.contiguous(), weight, None, "none", [], "")
    return result


@cache
def is_amd_with_avx512() -> bool:
    # Older releases of torch do not tell.
    processor: dict[str, object] = getattr(torch.cpu, "get_capabilities", dict)()
    is_amd = "AMD" in str(processor.get("cpu_name"))
    return is_amd and bool(processor.get("avx512_f")) and torch.backends.mkldnn.is_available()
