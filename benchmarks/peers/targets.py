"""Every target, judged from the stored records."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from benchmarks.memory import MIB
from benchmarks.workloads import FAMILIES, FURTHER, HESSIAN, MAIN, TRAINED

from .races import COMPILED, FIRST_ORDER, MAX_BYTES, RACES, REDUCED, SCALED, is_peer

SPEED_UPS = {  # times faster than the fastest eager peer
    "norms": dict(zip(MAIN, (1.7, 1.5, 1.4), strict=True)),
    "second_moment": dict(zip(MAIN, (1.4, 3, 2.5), strict=True)),
    "gram": dict(zip(MAIN, (50, 2.5, 1.6), strict=True)),
    "stack": dict(zip(MAIN, (3, 1.4, 1.5), strict=True)),
    "families:norms": dict.fromkeys(FAMILIES, 1),
    "private_step": dict.fromkeys(MAIN, 1.3),
    "hessian_diagonal": dict.fromkeys(HESSIAN, 3),
    "hessian_norms": dict.fromkeys(TRAINED, 1),
    "gauss_newton_norms": dict.fromkeys(HESSIAN, 10),
    "matvec": dict.fromkeys(HESSIAN, 1),
    "mean_matvec": dict.fromkeys(RACES["mean_matvec"].workloads, 1.5),
    "lazy_norm": {"bilinear": 300},
}
for _quantity in FIRST_ORDER:
    SPEED_UPS[_quantity] |= dict.fromkeys(FURTHER, 1)


def fastest_peer(records, *, compiled=False):
    """Among those that gave the right answer. Passes, unlike seconds, can be compared between runs."""
    timed = [name for name, record in records.items() if "passes" in record and is_peer(name)]
    peers = [name for name in timed if (name in COMPILED) == compiled]
    return min(peers, key=lambda name: records[name]["passes"], default=None)


def speed_up(records, *, compiled=False):
    return records[fastest_peer(records, compiled=compiled)]["passes"] / records["exgrad"]["passes"]


def ratio(field, above, below):
    return lambda records: records[above][field] / records[below][field]


def scratch_mib(records):
    return (records["exgrad"]["peak_bytes"] - records["exgrad"]["result_bytes"]) / MIB


@dataclass(frozen=True)
class Target:
    title: str
    workload: str
    quantity: str
    figure: Callable  # of the race's records
    bound: float
    at_least: bool = False

    def judge(self, stored):
        """The figure and whether it meets the bound; both None if something it needs was not measured."""
        records = stored["records"].get(self.workload, {}).get(self.quantity, {})
        if any(name.startswith("exgrad") and record["status"] != "ok" for name, record in records.items()):
            return None, False
        try:
            value = self.figure(records)
        except KeyError:
            return None, None
        return value, value >= self.bound if self.at_least else value <= self.bound


EAGER, AGAINST_COMPILED = (
    "times faster than the fastest eager peer",
    "times faster than the fastest compiled peer",
)
SPEED_TARGETS = [
    Target(EAGER, workload, quantity, speed_up, bound, at_least=True)
    for quantity, bounds in SPEED_UPS.items()
    for workload, bound in bounds.items()
] + [
    Target(AGAINST_COMPILED, workload, quantity, partial(speed_up, compiled=True), 1, at_least=True)
    for quantity in FIRST_ORDER
    for workload in RACES[quantity].workloads
]


def _upper_bounds(title, figure, bound, quantities, workloads=MAIN):
    return [
        Target(title, workload, quantity, figure, bound) for quantity in quantities for workload in workloads
    ]


COST_TARGETS = [
    *_upper_bounds("plain passes", ratio("passes", "exgrad", "plain"), 1.3, ["norms"]),
    *_upper_bounds("plain passes", ratio("passes", "exgrad", "plain"), 2.5, ["norms"], ["tiny-mlp"]),
    *_upper_bounds("plain passes", ratio("passes", "exgrad", "plain"), 1.3, ["norms"], ["lstm"]),
    *[
        Target("plain passes", workload, "families:norms", ratio("passes", "exgrad", "plain"), bound)
        for workload, bound in zip(FAMILIES, (1.1, 1.1, 1.4, 1.5, 1.5), strict=True)
    ],
    *_upper_bounds("plain passes", ratio("passes", "exgrad", "plain"), 150, ["hessian_norms"], TRAINED),
    *_upper_bounds("plain passes, Kronecker to 4096", ratio("passes", "exgrad", "plain"), 1.3, ["sketch"]),
    *_upper_bounds(
        "torch.optim.Adagrad steps", ratio("passes", "exgrad", "torch.optim"), 1.7, ["adagrad_step"]
    ),
    *_upper_bounds(
        "peak memory over a plain pass's",
        ratio("peak_bytes", "exgrad", "plain"),
        2,
        REDUCED,
        [*MAIN, *FURTHER],
    ),
    *_upper_bounds(
        "time at ten times the batch",
        ratio("passes", "exgrad-10x", "exgrad"),
        12,
        [f"scaling:{q}" for q in SCALED],
    ),
    *_upper_bounds(
        "MiB of scratch under max_bytes", scratch_mib, MAX_BYTES / MIB, [f"scratch:{q}" for q in REDUCED]
    ),
]
TARGETS = SPEED_TARGETS + COST_TARGETS
