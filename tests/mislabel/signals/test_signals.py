"""Every signal against a plain loop over the examples."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from exgrad.mislabel import Tracker
from tests.mislabel.problems import descend, mlp, tensors, track


def within_class(values, labels):
    result = np.empty_like(values)
    for label in np.unique(labels):
        alike = values[labels == label]
        result[labels == label] = (alike - alike.mean()) / alike.std()
    return result


def vog(slopes, labels):
    """`slopes[checkpoint][example]` may differ in shape from one example to the next."""
    spread = [torch.stack(own).std(0, correction=0).mean() for own in zip(*slopes, strict=True)]
    return within_class(np.array(spread), np.asarray(labels))


def looped(model, inputs, labels):
    rows = []
    for x, y in zip(inputs.clone(), labels, strict=True):
        logits = model(x.requires_grad_())
        loss = F.cross_entropy(logits, y)
        (logit_slope,) = torch.autograd.grad(logits[y], x, retain_graph=True)
        loss_slope, *parts = torch.autograd.grad(loss, [x, *model.parameters()])
        margin = logits[y] - logits[torch.arange(3) != y].max()
        rows.append((logit_slope, loss_slope, torch.cat([p.flatten() for p in parts]), margin.detach()))
    return [torch.stack(column) for column in zip(*rows, strict=True)]


def tracked_and_expected(hidden, **options):
    model, (inputs, labels), rates = mlp(hidden), tensors(45, wrong=[3]), [0.5, 0.2, 0.1]
    tracker, seen = Tracker(model, (inputs, labels), neighbours=4, chunk_size=16, **options), []
    for rate in rates:
        descend(model, inputs, labels, lr=0.1)
        tracker.record(rate)
        seen.append(looped(model, inputs, labels))
    logit_slopes, loss_slopes, g, margins = (torch.stack(column) for column in zip(*seen, strict=True))
    near = torch.cdist(inputs, inputs).argsort(1)[:, 1:5]
    return tracker.signals(), {
        "vog": vog(logit_slopes, labels),
        "loss_vog": vog(loss_slopes, labels),
        "gradient_variance": g.var(0, correction=0).sum(1),
        "neighbour_cosine": F.cosine_similarity(g[:, :, None], g[:, near], dim=3).mean((0, 2)),
        "self_influence": torch.tensor(rates, dtype=torch.float64) @ g.square().sum(2),
        "gradient_norm": g.norm(dim=2).mean(0),
        "aum": margins.mean(0),
    }


def test_all_signals_are_exact_for_a_small_model():
    signals, expected = tracked_and_expected(hidden=8)
    assert set(signals) == {"noise_odds", *expected}
    for name, values in expected.items():
        np.testing.assert_allclose(signals[name], values, rtol=1e-8, atol=1e-10, err_msg=name)


def test_sketched_signals_stay_close_and_the_others_exact():
    signals, expected = tracked_and_expected(hidden=80)
    for name in ("vog", "loss_vog", "self_influence", "gradient_norm", "aum"):
        np.testing.assert_allclose(signals[name], expected[name], rtol=1e-8, atol=1e-10, err_msg=name)
    np.testing.assert_allclose(signals["neighbour_cosine"], expected["neighbour_cosine"], atol=0.12)
    np.testing.assert_allclose(signals["gradient_variance"], expected["gradient_variance"], rtol=0.4)


def test_a_sample_of_input_entries_estimates_vog():
    signals, expected = tracked_and_expected(hidden=8, max_features=3)
    assert 0.8 < np.corrcoef(signals["loss_vog"], expected["loss_vog"])[0, 1] < 1 - 1e-9


class Reader(nn.Module):
    def __init__(self, style):
        super().__init__()
        self.style = style
        self.positions = nn.Embedding(9, 4)
        self.words = nn.Embedding(12, 4, padding_idx=0).requires_grad_(style != "frozen")
        self.head = nn.Linear(4, 2)

    def forward(self, tokens):
        positions = self.positions(torch.arange(tokens.shape[1]))
        if self.style == "time-major":
            return self.classify(self.words(tokens.T).transpose(0, 1) + positions, tokens)
        return self.classify(self.words(tokens.int() if self.style == "cast" else tokens) + positions, tokens)

    def classify(self, embedded, tokens):
        return self.head((embedded.tanh() * (tokens != 0)[..., None]).sum(1))


@pytest.mark.parametrize("style", ["plain", "frozen", "time-major", "cast"])
def test_tokens_are_differentiated_through_their_embeddings_without_padding(style):
    torch.manual_seed(0)
    model = Reader(style).double()
    # Some batches are as long as they are wide, so sizes cannot tell examples from positions.
    examples = [(torch.randint(1, 12, (2 + row % 5,)), row % 2) for row in range(16)]

    def collate(batch):
        tokens, labels = zip(*batch, strict=True)
        return nn.utils.rnn.pad_sequence(list(tokens), batch_first=True), torch.tensor(labels)

    tracker, slopes = Tracker(model, DataLoader(examples, batch_size=5, collate_fn=collate)), []
    for _ in range(3):
        descend(model, *collate(examples), lr=0.1)
        tracker.record()
        slopes.append([])
        for tokens, label in examples:
            embedded = (model.words(tokens) + model.positions.weight[: len(tokens)]).detach().requires_grad_()
            logit = model.classify(embedded[None], tokens[None])[0, label]
            slopes[-1].append(torch.autograd.grad(logit, embedded)[0])
    np.testing.assert_allclose(tracker.signals()["vog"], vog(slopes, collate(examples)[1]), atol=1e-8)
    assert not model.words._forward_hooks


def test_a_hugging_face_classifier_takes_keywords_and_an_attention_mask():
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    config = transformers.BertConfig(vocab_size=20, initializer_range=0.5, **sizes)
    model = transformers.BertForSequenceClassification(config).double().eval()
    tokens, labels = torch.randint(1, 20, (10, 6)), torch.arange(10) % 2
    mask = (torch.arange(6) < torch.randint(2, 7, (10, 1))).long()
    inputs = {"input_ids": tokens, "attention_mask": mask}
    tracker, slopes = Tracker(model, (inputs, labels)), []
    for _ in range(2):
        descend(model, inputs, labels, steps=1, lr=0.1)
        tracker.record()
        embedded = model.get_input_embeddings()(tokens).detach().requires_grad_()
        logits = model(inputs_embeds=embedded, attention_mask=mask).logits
        (slope,) = torch.autograd.grad(logits[range(10), labels].sum(), embedded)
        slopes.append([own[real.bool()] for own, real in zip(slope, mask, strict=True)])
    np.testing.assert_allclose(tracker.signals()["vog"], vog(slopes, labels), atol=1e-8)


def test_inputs_that_cannot_be_differentiated_leave_vog_empty_and_the_score_whole():
    class FromBytes(nn.Sequential):
        def forward(self, pixels):
            return super().forward(pixels.double() / 50 - 1)

    inputs, labels = tensors()
    model, pixels = FromBytes(*mlp()), (50 * (inputs + 1)).clamp(0, 255).byte()
    tracker = track(Tracker(model, (pixels, labels)), model, pixels, labels)
    assert tracker.signals()["vog"].isna().all()
    assert sorted(tracker.scores().argsort()[-3:]) == [3, 40, 77]


def test_an_input_that_the_model_ignores_does_not_count():
    class FirstOnly(nn.Sequential):
        def forward(self, inputs, ignored=None):
            return super().forward(inputs)

    inputs, labels = tensors()
    model = FirstOnly(*mlp())
    tracker = track(Tracker(model, ((inputs, inputs + 1), labels)), model, inputs, labels)
    model = mlp()
    expected = track(Tracker(model, (inputs, labels)), model, inputs, labels)
    np.testing.assert_allclose(tracker.signals()["vog"], expected.signals()["vog"])
