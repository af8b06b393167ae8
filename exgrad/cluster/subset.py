"""A weighted subset that stands in for the whole data set."""

import numpy as np
import torch
from torch import Tensor

from exgrad.checks import require_count
from exgrad.cluster.clustering import Clustering, check_clustering
from exgrad.cluster.strata import Strata
from exgrad.errors import ExgradError


def undersample(
    clustering: Clustering, size: int, *, seed: int = 0, min_rate: float = 0.25
) -> tuple[Tensor, Tensor]:
    """`(rows, weights)` of `size` distinct examples, in data set order.

    `(weights * losses[rows]).sum()` is unbiased for the mean loss. The subset is drawn like one batch of a
    `StratifiedSampler`, so cluster k gets rows in proportion to n_k √v_k, and `min_rate` means the same.

    >>> clustering = Clustering([0] * 90 + [1] * 10, variances=[0.01, 16.0])
    >>> rows, weights = undersample(clustering, 11)
    >>> clustering.labels[rows].bincount(), round(float(weights.sum()), 6)
    (tensor([3, 8]), 1.0)
    """
    check_clustering(clustering)
    size = require_count(size, "size")
    if size > len(clustering.labels):
        raise ExgradError(
            f"size={size} is more than the {len(clustering.labels)} examples, and a subset repeats none. "
            "Pass a smaller size."
        )
    strata = Strata(clustering, size, min_rate)
    rows = torch.from_numpy(np.sort(strata.draw(np.random.default_rng(require_count(seed, "seed", least=0)))))
    return rows, strata.weights[rows]
