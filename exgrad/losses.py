"""Losses of sequences, documents or tokens. They fit any tool's ``loss=``, and are the ``losses`` of other calls."""

import operator
from typing import Any, Literal, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from exgrad.checks import describe, working_dtype
from exgrad.errors import ExgradError

__all__ = ["causal_lm", "tokens"]

Reduction: TypeAlias = Literal["mean", "sum", "none"]


def tokens(
    logits: Tensor, labels: Tensor, *, reduction: Reduction = "mean", ignore_index: int = -100
) -> Tensor:
    """``(N,)``: the cross-entropy of ``(N, T, C)`` logits, by each sequence's mean or sum over its labelled positions.

    Position t predicts label t, as in token classification, masked language models and encoder-decoders. A sequence
    without a label has the loss zero. ``reduction="none"`` gives ``(N, T)``, with zeros where there is no label.
    Logits in half precision give losses in float32.

    >>> tokens(torch.zeros(2, 3, 4), torch.tensor([[0, 3, -100], [-100, -100, -100]]), reduction="sum")
    tensor([2.7726, 0.0000])
    """
    labels = _checked_labels(logits, labels)
    return _reduced(_cross_entropy(logits, labels, ignore_index), labels != ignore_index, reduction)


def causal_lm(
    logits: Tensor,
    labels: Tensor,
    *,
    reduction: Reduction = "mean",
    ignore_index: int = -100,
    position_ids: Tensor | None = None,
) -> Tensor:
    """``tokens``, with position t predicting label t + 1: the labels are the input ids, as Hugging Face lays them out.

    With ``reduction="none"``, entry t is the loss of the prediction made at position t, so the last one is zero.

    With ``position_ids``, rows hold packed documents, and there is one loss for each document, in order. A document
    begins with each row, and wherever the position does not go up by one. None predicts the next one's first token.

    >>> causal_lm(torch.zeros(1, 3, 4), torch.tensor([[0, 3, -100]]), reduction="none")
    tensor([[1.3863, 0.0000, 0.0000]])
    >>> ids, positions = torch.tensor([[0, 3, 1, 2, 2]]), torch.tensor([[0, 1, 2, 0, 1]])
    >>> causal_lm(torch.zeros(1, 5, 4), ids, position_ids=positions, reduction="sum")
    tensor([2.7726, 1.3863])
    """
    labels, starts = _checked_labels(logits, labels), None
    if position_ids is not None:
        starts = _document_starts(position_ids, labels)
        labels = labels.masked_fill(starts, ignore_index)
    elif reduction != "none" and _looks_packed(labels, ignore_index):
        raise ExgradError(
            "labels is one row with single unlabelled tokens at its start and within, as a collator that packs "
            "documents makes, and they would all become one loss. Pass position_ids=batch['position_ids'], or give a "
            "tool the DataLoader with that collator. If it is one sequence, pass position_ids=torch.arange(T)."
        )
    # Shifting the logits instead would copy them, and their gradient.
    following = F.pad(labels, (0, 1), value=ignore_index)[:, 1:]
    each = _cross_entropy(logits, following, ignore_index)
    return _reduced(each, following != ignore_index, reduction, starts)


def _cross_entropy(logits: Tensor, labels: Tensor, ignore_index: int) -> Tensor:
    rows = logits.flatten(0, 1).to(working_dtype(logits.dtype))
    try:
        each = F.cross_entropy(rows, labels.flatten(), reduction="none", ignore_index=ignore_index)
    except IndexError as error:
        raise ExgradError(
            f"A label is not among the {logits.shape[2]} classes of the logits ({error}). Give padding the label "
            f"{ignore_index}, or pass its label as ignore_index, and check that the tokenizer is the model's."
        ) from error
    return each.view(labels.shape)


def _reduced(each: Tensor, is_labelled: Tensor, reduction: str, starts: Tensor | None = None) -> Tensor:
    if reduction not in ("mean", "sum", "none"):
        raise ExgradError(
            f"reduction is {reduction!r}. Pass 'mean' or 'sum' for one loss per sequence, or 'none' for one per token."
        )
    if reduction == "none":
        return each
    sums = _sums(each, starts)
    return sums if reduction == "sum" else sums / _sums(is_labelled.long(), starts).clamp_min(1)


def _sums(values: Tensor, starts: Tensor | None) -> Tensor:
    """Over each row, or each document."""
    if starts is None:
        return values.sum(1)
    documents = starts.flatten().cumsum(0) - 1
    return values.new_zeros(int(starts.sum())).index_add(0, documents, values.flatten())


def _document_starts(position_ids: Any, labels: Tensor) -> Tensor:
    """By the rule that Hugging Face's attention masks follow."""
    length = labels.shape[1]
    if not isinstance(position_ids, Tensor) or position_ids.shape not in (
        labels.shape,
        (1, length),
        (length,),
    ):
        raise ExgradError(
            f"position_ids is {describe(position_ids)}, but labels has the shape {tuple(labels.shape)}. Pass each "
            "token's position within its document, in that shape."
        )
    positions = position_ids.to(labels.device).expand(labels.shape)
    return positions.diff(prepend=positions[:, :1]) != 1


def _looks_packed(labels: Tensor, ignore_index: int) -> bool:
    """Packing takes the label off each document's first token, whereas a prompt's mask covers many in a row."""
    if len(labels) != 1 or torch.compiler.is_compiling() or torch._C._functorch.is_batchedtensor(labels):
        return False  # the last two cannot branch on values
    labelled = (labels[0] != ignore_index).nonzero().flatten().tolist()
    return labelled[:1] == [1] and max(map(operator.sub, labelled[1:], labelled), default=0) == 2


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
