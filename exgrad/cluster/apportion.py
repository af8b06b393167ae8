"""Sharing out a whole number among clusters."""

import heapq
import math
from collections.abc import Sequence


def apportion(total: int, costs: Sequence[float], least: Sequence[int], most: Sequence[int]) -> list[int]:
    """The integers least ≤ b ≤ most that add up to `total` and minimise Σ costs² / b.

    Without rounding and bounds, b is proportional to `costs`. The objective is convex, so greed is optimal.

    >>> apportion(10, [6.0, 3.0, 0.0], least=[1, 1, 1], most=[9, 9, 9])
    [6, 3, 1]
    """
    counts = list(least)

    def claim(k: int) -> tuple[float, float, int]:
        divisor = math.sqrt(counts[k] * (counts[k] + 1))
        return -costs[k] / divisor, -most[k] / divisor, k  # ties, as at zero cost, go by size

    claims = [claim(k) for k in range(len(counts)) if counts[k] < most[k]]
    heapq.heapify(claims)
    for _ in range(total - sum(counts)):
        k = heapq.heappop(claims)[-1]
        counts[k] += 1
        if counts[k] < most[k]:
            heapq.heappush(claims, claim(k))
    return counts
