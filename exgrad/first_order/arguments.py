"""What every entry point does first and last: check the losses, open their graph, and report the slow path."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import get_args

from torch import Tensor

from exgrad.capture import Capture, slow
from exgrad.capture.slow import SlowReason
from exgrad.errors import ExgradError, SlowPathWarning, warn
from exgrad.first_order.self_check import try_rules_once
from exgrad.first_order.trees import Layout
from exgrad.graph.checkpoints import keep_selective_caches
from exgrad.ops.wrong_derivatives import refuse_wrong_derivatives
from exgrad.ownership.owners import ONE_EACH
from exgrad.ownership.structure import Mixing

_MOST_NAMES = 6


def check_options(mixing: object, max_bytes: float) -> int:
    """Returns ``max_bytes`` as an integer."""
    if mixing not in (choices := get_args(Mixing)):
        raise ExgradError(f"mixing is {mixing!r}. Pass one of {listed(choices)}.")
    if not (isinstance(max_bytes, (int, Real)) and max_bytes >= 1):
        raise ExgradError(f"max_bytes is {max_bytes!r}. Pass a positive number of bytes.")
    return int(min(max_bytes, sys.maxsize))


def is_empty(losses: object) -> bool:
    """As a draw of Poisson sampling may be."""
    return isinstance(losses, Tensor) and losses.shape in ((0,), (0, 1))


def check_losses(losses: Tensor) -> int:
    """Returns the number of examples."""
    if not isinstance(losses, Tensor):
        raise ExgradError(
            f"losses is a {type(losses).__name__}. Pass a tensor of shape (N,), as torch.stack gives."
        )
    shape = tuple(losses.shape)
    if not shape:
        raise ExgradError(
            "losses has shape (), expected (N,): the batch was already averaged. Pass reduction='none' to the loss."
        )
    if shape[0] == 0:
        raise ExgradError(f"losses has shape {shape}: the batch is empty. Pass at least one example.")
    if losses.numel() != shape[0]:
        raise ExgradError(
            f"losses has shape {shape}, expected (N,): there are several numbers per example. Reduce over the "
            "other axes, as with losses.flatten(1).sum(1) or .mean(1)."
        )
    if losses.is_complex():
        raise ExgradError(
            "losses is complex, and only real numbers have gradients. Pass losses.real or .abs()."
        )
    if not losses.requires_grad:
        raise ExgradError(
            "losses has no graph: it was computed under no_grad or inference_mode, or detached, or nothing in it "
            "is trainable. Run the forward pass with gradients enabled, and do not detach the result."
        )
    return shape[0]


def capture_of(
    losses: Tensor, tensors: Sequence[Tensor], mixing: Mixing = "exact", is_sharded: bool = False
) -> Capture:
    try_rules_once(losses.device)
    capture = Capture([losses], [ONE_EACH], max(1, len(losses)), tensors, mixing, is_sharded)
    if capture.is_empty:
        raise ExgradError(
            "Nothing in wrt is in the losses' graph: they came from another model or a copy, or a step in between "
            "detached them. Pass the very tensors that the forward pass used."
        )
    refuse_wrong_derivatives(capture.graph.topology)
    if "torch._dynamo" in sys.modules:  # which any checkpoint imports
        keep_selective_caches(saved for node in capture.graph.nodes for saved in node.packed())
    return capture


def report_slow(
    reasons: Mapping[int, SlowReason], layout: Layout, strict: bool = False, can_split: bool = False
) -> None:
    """``can_split`` says that the caller takes ``mixing=``."""
    if not reasons:
        return
    findings = []
    for reason in dict.fromkeys(reasons[position] for position in sorted(reasons)):
        names = [layout.leaves[position].name for position in sorted(reasons) if reasons[position] == reason]
        findings.append(
            f"{listed(names)}: {reason.cause}. {reason.remedy}, or leave these parameters out of wrt."
        )
        if can_split and reason is slow.BATCH_NORM:
            findings.append("mixing='split' gives each example's share of the sum instead.")
    if any(reason.mixes for reason in reasons.values()):
        findings.append("While the examples mix, clip is refused, whichever parameters wrt has.")
    if strict:
        raise ExgradError(
            f"strict=True, but one backward pass per example is needed for {' '.join(findings)}"
        )
    warn(
        f"The result is exact, but takes one backward pass per example for {' '.join(findings)}",
        SlowPathWarning,
    )


def listed(names: Sequence[object]) -> str:
    more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(map(repr, names[:_MOST_NAMES])) + more
