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
        (LOGITS, LABELS, {"reduction": "max"}, "'mean' or 'sum'"),
    ],
)
def test_bad_input(loss, logits, labels, options, message):
    with pytest.raises(ExgradError, match=message):
        loss(logits, labels, **options)


@pytest.mark.parametrize(("loss", "shift"), [(tokens, 0), (causal_lm, 1)])
def test_a_loss_for_each_token(loss, shift):
    expected = torch.zeros(4, 5, dtype=torch.float64)
    for row, at in (LABELS[:, shift:] != -100).nonzero():
        expected[row, at] = -LOGITS[row, at].log_softmax(0)[LABELS[row, at + shift]]
    torch.testing.assert_close(loss(LOGITS, LABELS, reduction="none"), expected)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize("first_position", [0, 2])
def test_packed_documents_have_the_losses_that_they_have_alone(reduction, rows, first_position):
    lengths, head = [3, 1, 6, 4, 4, 2], torch.nn.Linear(7, 7).double()
    logits, labels = head(LOGITS).view(rows, -1, 7), (torch.arange(20) * 3 % 7).view(rows, -1)
    labels[0, 6] = -100
    positions = first_position + torch.cat([torch.arange(length) for length in lengths]).view(rows, -1)
    documents = zip(logits.flatten(0, 1).split(lengths), labels.flatten().split(lengths), strict=True)
    expected = torch.cat([by_hand(own[None], ids[None], 1, reduction) for own, ids in documents])
    actual = causal_lm(logits, labels, position_ids=positions, reduction=reduction)
    torch.testing.assert_close(actual, expected)
    looped = [torch.autograd.grad(one, head.weight, retain_graph=True)[0] for one in expected]
    torch.testing.assert_close(exgrad.grad(actual, head.weight, strict=True), torch.stack(looped))
    each = causal_lm(logits, labels, position_ids=positions, reduction="none")
    assert each.shape == labels.shape
    assert (each.flatten() == 0).nonzero().flatten().tolist() == [2, 3, 5, 9, 13, 17, 19]


def test_a_packed_row_needs_its_positions():
    logits, packed = LOGITS.view(1, 20, 7)[:, :7], torch.tensor([[-100, 1, 2, -100, 3, 4, -100]])
    with pytest.raises(ExgradError, match="position_ids"):
        causal_lm(logits, packed)
    with pytest.raises(ExgradError, match="position within its document"):
        causal_lm(logits, packed, position_ids=torch.arange(6))
    as_one = by_hand(logits, packed, 1, "mean")
    torch.testing.assert_close(causal_lm(logits, packed, position_ids=torch.arange(7)), as_one)
    torch.testing.assert_close(torch.vmap(causal_lm)(logits[None], packed[None])[0], as_one)
    two_turns = torch.tensor([[-100, -100, 2, -100, -100, 4, 5]])
    torch.testing.assert_close(causal_lm(logits, two_turns), by_hand(logits, two_turns, 1, "mean"))
