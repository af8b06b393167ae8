import pytest
import torch

import exgrad
from exgrad import ExgradError
from exgrad.losses import causal_lm, tokens

generator = torch.Generator().manual_seed(0)
LOGITS = torch.randn(4, 5, 7, dtype=torch.float64, generator=generator)
LABELS = torch.tensor([[1, 2, 3, 4, 5], [6, 0, -100, -100, -100], [-100] * 5, [3, -100, -100, -100, -100]])


def by_hand(logits, labels, shift, reduction):
    losses = []
    for row, classes in zip(logits.log_softmax(-1), labels.tolist(), strict=True):
        terms = [-row[at, label] for at, label in enumerate(classes[shift:]) if label != -100]
        losses.append(sum(terms, 0 * row.sum()) / (max(len(terms), 1) if reduction == "mean" else 1))
    return torch.stack(losses)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize(("loss", "shift"), [(tokens, 0), (causal_lm, 1)])
def test_losses_and_their_gradients_equal_a_loop(loss, shift, reduction):
    head = torch.nn.Linear(7, 7).double()
    actual, expected = (
        loss(head(LOGITS), LABELS, reduction=reduction),
        by_hand(head(LOGITS), LABELS, shift, reduction),
    )
    torch.testing.assert_close(actual, expected)
    looped = [torch.autograd.grad(one, head.weight, retain_graph=True)[0] for one in expected]
    torch.testing.assert_close(exgrad.grad(actual, head.weight, strict=True), torch.stack(looped))
    padded = LABELS.masked_fill(LABELS < 0, 9).int()
    torch.testing.assert_close(loss(head(LOGITS), padded, reduction=reduction, ignore_index=9), expected)


@pytest.mark.parametrize("loss", [tokens, causal_lm])
def test_half_precision_and_empty_axes(loss):
    half = LOGITS.bfloat16()
    torch.testing.assert_close(loss(half, LABELS), loss(half.float(), LABELS))
    assert loss(LOGITS[:0], LABELS[:0]).shape == (0,)
    assert loss(LOGITS[:, :0], LABELS[:, :0]).tolist() == [0] * 4


@pytest.mark.parametrize("loss", [tokens, causal_lm])
@pytest.mark.parametrize(
    ("logits", "labels", "options", "message"),
    [
        (LOGITS[:, 0], LABELS[:, 0], {}, "one label per example"),
        ({"logits": LOGITS}, LABELS, {}, r"\.logits"),
        (LOGITS.transpose(1, 2), LABELS, {}, "last axis"),
        (LOGITS, None, {}, "labels is None"),
        (LOGITS, LABELS.double(), {}, "integer class"),
        (LOGITS, LABELS.clamp(min=-1), {}, "ignore_index"),
        (LOGITS, LABELS, {"reduction": "none"}, "'mean' or 'sum'"),
    ],
)
def test_bad_input(loss, logits, labels, options, message):
    with pytest.raises(ExgradError, match=message):
        loss(logits, labels, **options)
