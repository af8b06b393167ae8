"""The diagonal D of the damping λ·D², which follows the units of each parameter entry."""

from torch import Tensor

_HIGHEST_FLOOR = 3
_FEW_ENTRIES, _WIDEST_BAND = 10, 100
_MOST_OWN_SCALES = 64


def scales(norms: Tensor, largest_norms: Tensor, largest: Tensor) -> Tensor:
    """From the norms of J's columns, and the largest norm and magnitude that each entry has had."""
    # Marquardt's D_j = ‖J_j‖ lets an entry with little effect run away. Under this floor, moving an entry by its own
    # magnitude costs as much as it does for a typical one.
    effects = norms * largest
    floor = _upper_median(effects[effects > 0]) / largest
    own = norms.maximum(floor.fmin(_HIGHEST_FLOOR * largest_norms))
    # Many entries with similar scales are a network's weights, which train faster with one scale for all.
    has_effect = own > 1e-150
    common = _upper_median(own[has_effect]).nan_to_num(1)
    band = min(max(1, len(own) / _FEW_ENTRIES), _WIDEST_BAND)
    return common.clamp(own / band, own * band).where(has_effect, common)


def pooled(values: Tensor, sizes: list[int]) -> Tensor:
    """One value for all entries of a large tensor, so that its part of J D⁻² Jᵀ stays factored."""
    values = values.clone()
    for part in values.split(sizes):
        if len(part) > _MOST_OWN_SCALES:
            part.fill_(part.square().mean().sqrt())
    return values


def _upper_median(values: Tensor) -> Tensor:
    return -(-values).median()
