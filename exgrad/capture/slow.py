"""Why a parameter takes a backward pass per example, and what its user can do about that."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from exgrad.checks import describe_bytes
from exgrad.errors import ExgradError
from exgrad.graph.graph import Graph
from exgrad.graph.nodes import CUSTOM
from exgrad.graph.passes import post_hooks
from exgrad.graph.topology import Edge, Mask, positions_in
from exgrad.ops import OPS
from exgrad.ownership.structure import data_rows


class SlowReason(NamedTuple):
    cause: str
    remedy: str
    mixes: bool = False  # each loss depends on other examples too


class Findings:
    """What the reading of one pass finds out besides the gradients."""

    def __init__(self, count: int) -> None:
        self._count = count
        self.reported: set[int] = set()
        self.rules: list[tuple[Mask, str]] = []
        self.costs: list[tuple[Mask, str]] = []  # what took more than the pass, or holds more than factors
        self.slow: dict[int, SlowReason] = {}  # by a target's position
        self.needs_loop: Mask = 0  # the targets that need the loop over the whole graph
        self.mixes = False

    def note_slow(self, targets: Mask, reason: SlowReason) -> None:
        if targets and self._count > 1:  # for one example, a pass per example is the fast path
            self.slow = dict.fromkeys(positions_in(targets), reason) | self.slow
            self.mixes |= reason.mixes

    def leave_to_loop(self, targets: Mask, reason: SlowReason) -> None:
        self.note_slow(targets, reason)
        self.needs_loop |= targets

    def unreported(self) -> dict[int, SlowReason]:
        new = {at: reason for at, reason in self.slow.items() if at not in self.reported}
        self.reported.update(new)
        return new

    def note_loop(self) -> None:
        others = [(targets & ~self.needs_loop, rule) for targets, rule in self.rules]
        self.rules = [*others, (self.needs_loop, "loop")]

    def costs_of_loops(self) -> list[tuple[Mask, str]]:
        cost = f"so it took {self._count} backward passes, and all {self._count} gradients are held"
        return [(1 << at, f"{reason.cause}, {cost}") for at, reason in self.slow.items()]

    def extend(self, other: Findings) -> None:
        """With those of another pass, for other targets."""
        self.rules += other.rules
        self.costs += other.costs
        self.slow |= other.slow
        self.mixes |= other.mixes


BATCH_NORM = SlowReason(
    "BatchNorm in training mode mixes examples after it", "Call model.eval(), or use GroupNorm", mixes=True
)
UNCLAIMED_ROWS = SlowReason(
    "BatchNorm in training mode or attention gives a gradient to rows that no loss claims",
    "Give every row a loss, which may be zero",
    mixes=True,
)
DATA_PARALLEL = SlowReason(
    "nn.DataParallel copies them to each device", "Use DistributedDataParallel, or call model.module"
)
SEVERAL_OUTPUTS = SlowReason(
    "examples are mixed, since several losses come from each row of the batch",
    "Sum the losses that share rows, such as a sequence's tokens, into one, or pass them to exgrad.jacobians",
    mixes=True,
)
NONLINEAR_HOOK = SlowReason(
    "a hook on an activation treats the batch's gradient otherwise than one example's, as clipping does",
    "Remove that hook, and use clip() on the gradients instead",
)
COMPLEX = SlowReason("complex arithmetic has no rule", "Write it with real and imaginary parts")


def mixed(where: str) -> SlowReason:
    remedy = "Sum the losses that share rows, such as a sequence's tokens, into one"
    return SlowReason(f"examples are mixed {where}", remedy, mixes=True)


def unread(graph: Graph, node_id: int, edge: Edge) -> SlowReason:
    """For an input of a node that no rule has covered."""
    node = graph.nodes[node_id]
    if post_hooks(node):
        return SlowReason(
            f"a hook on the grad_fn of {node.name} may change its gradients", "Remove that hook"
        )
    if node.op_type != CUSTOM and data_rows(graph, edge):
        return mixed(f"in {node.name}")
    remedy = OPS[node.op_type].remedy
    return SlowReason(f"{node.name} has no rule", remedy if isinstance(remedy, str) else remedy(node))


def no_loop(reasons: Iterable[SlowReason]) -> ExgradError:
    causes = " ".join(f"{reason.cause}. {reason.remedy}." for reason in dict.fromkeys(reasons))
    return ExgradError(
        "Some parameters need a backward pass per example, which a sharded model or a freed graph rules out: "
        + causes
    )


def no_probe(graph: Graph, obstacles: Iterable[int]) -> ExgradError:
    return ExgradError(
        f"{_named(graph, obstacles)} may mix the examples, and only more backward passes could tell, which the "
        "ranks of a sharded model cannot take each on their own. If they do not mix, pass mixing='shares'."
    )


def carries_batch(graph: Graph, edge: Edge, count: int) -> bool:
    """Whether a shared tensor looks computed from the examples' data, as a contrastive loss's other side is.

    Either way its per-example gradients are exact. This only decides whether to call them slow.
    """
    return count > 1 and any(rows % count == 0 for rows in data_rows(graph, edge))


def probing(graph: Graph, obstacles: Iterable[int], passes: int) -> str:
    return (
        f"{passes} more backward passes tested who owns each row, since {_named(graph, obstacles)} may mix the "
        "examples, and only the gradients' values can tell"
    )


def _named(graph: Graph, node_ids: Iterable[int]) -> str:
    return (
        ", ".join(list(dict.fromkeys(graph.nodes[node_id].name for node_id in node_ids))[:3]) or "a product"
    )


def batched_passes(name: str, columns: int, size: int) -> str:
    return (
        f"{name} works on parameters alone and has no rule, so {columns} gradients went back through it in a batch, "
        f"and {describe_bytes(size)} of them are held"
    )


def copies_of_delta(name: str, count: int) -> str:
    return f"the examples share the rows of {name}, so its output's gradient is held {count} times"
