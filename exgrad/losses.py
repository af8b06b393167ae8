"""One loss for each sequence. These fit any tool's ``loss=``, and give the ``losses`` that the other calls take."""

from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from exgrad.checks import describe
from exgrad.errors import ExgradError

__all__ = ["causal_lm", "tokens"]


def tokens(
    logits: Tensor, labels: Tensor, *, reduction: Literal["mean", "sum"] = "mean", ignore_index: int = -100
) -> Tensor:
    """``(N,)``: the cross-entropy of ``(N, T, C)`` logits, by each sequence's mean or sum over its labelled positions.

    Position t predicts label t, as in token classification, masked language models and encoder-decoders. A sequence
    without a label has the loss zero. Logits in half precision give losses in float32.

    >>> tokens(torch.zeros(2, 3, 4), torch.tensor([[0, 3, -100], [-100, -100, -100]]), reduction="sum")
    tensor([2.7726, 0.0000])
    """
    return _per_sequence(logits, _checked_labels(logits, labels), reduction, ignore_index)


def causal_lm(
    logits: Tensor, labels: Tensor, *, reduction: Literal["mean", "sum"] = "mean", ignore_index: int = -100
) -> Tensor:
    """``tokens``, with position t predicting label t + 1: the labels are the input ids, as Hugging Face lays them out.

    >>> causal_lm(torch.zeros(1, 3, 4), torch.tensor([[0, 3, -100]]), reduction="sum")
    tensor([1.3863])
    """
    # Shifting the logits instead would copy them, and their gradient.
    following = F.pad(_checked_labels(logits, labels), (0, 1), value=ignore_index)[:, 1:]
    return _per_sequence(logits, following, reduction, ignore_index)


def _per_sequence(logits: Tensor, labels: Tensor, reduction: str, ignore_index: int) -> Tensor:
    if reduction not in ("mean", "sum"):
        raise ExgradError(
            f"reduction is {reduction!r}, but it says how a sequence's positions become one loss. Pass 'mean' or "
            "'sum'; either gives one number per sequence."
        )
    rows = logits.flatten(0, 1).to(torch.promote_types(logits.dtype, torch.float32))
    try:
        each = F.cross_entropy(rows, labels.flatten(), reduction="none", ignore_index=ignore_index)
    except IndexError as error:
        raise ExgradError(
            f"A label is not among the {logits.shape[2]} classes of the logits ({error}). Give padding the label "
            f"{ignore_index}, or pass its label as ignore_index, and check that the tokenizer is the model's."
        ) from error
    sums = each.view(labels.shape).sum(1)
    return sums if reduction == "sum" else sums / (labels != ignore_index).sum(1).clamp_min(1)


def _checked_labels(logits: Any, labels: Any) -> Tensor:
    if not (isinstance(logits, Tensor) and logits.ndim == 3 and logits.is_floating_point()):
        raise ExgradError(
            f"logits is {describe(logits)}, expected real numbers of shape (N, positions, classes). Of a Hugging "
            "Face model's outputs pass .logits; for one label per example, use cross_entropy(reduction='none')."
        )
    if not isinstance(labels, Tensor) or labels.is_floating_point() or labels.shape != logits.shape[:2]:
        raise ExgradError(
            f"labels is {describe(labels)}, but logits of shape {tuple(logits.shape)} need one integer class per "
            f"position, in the shape {tuple(logits.shape[:2])}. Put the classes on the logits' last axis; a batch "
            "that is a dict holds its labels under 'labels'."
        )
    return labels.to(logits.device, torch.int64)
