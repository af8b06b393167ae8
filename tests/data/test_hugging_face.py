"""Batches as Hugging Face's collators make them, against the model's own loss on each example alone."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

import exgrad
from exgrad import ExgradError
from exgrad.data import Runner
from tests.data.test_stream import losses_of

TEXTS = [[3, 4, 5, 2], [6, 2], [7, 8, 9, 10, 2], [5, 5, 2], [11, 3, 2]]
PAIRS = [{"input_ids": text, "labels": answer} for text, answer in zip(TEXTS, TEXTS[::-1], strict=True)]
SIDES = {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in [("layers", 1), ("attention_heads", 2), ("ffn_dim", 8)]
}
SPECIAL = {
    "vocab_size": 12,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "decoder_start_token_id": 1,
}
SIZES = {
    "T5": {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2},
    "Bart": {"d_model": 8, "max_position_embeddings": 8, **SIDES},
    "Whisper": {
        "d_model": 8,
        "num_mel_bins": 4,
        "max_source_positions": 3,
        "max_target_positions": 8,
        **SIDES,
    },
    "GPT2": {"n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 8},
}


@pytest.fixture(scope="module")
def hf():
    import transformers

    return transformers


@pytest.fixture(scope="module")
def tokenizer(hf):
    from tokenizers import Tokenizer, models

    words = models.WordLevel({str(number): number for number in range(12)}, unk_token="1")
    return hf.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words), pad_token="0")


def create(hf, family, head):
    torch.manual_seed(0)
    kind = getattr(hf, family + head)
    return kind(kind.config_class(**SIZES[family], **SPECIAL)).eval()


def alone(model, examples):
    return torch.stack(
        [model(**{k: torch.as_tensor(v)[None] for k, v in one.items()}).loss for one in examples]
    )


@pytest.mark.parametrize("family", ["T5", "Bart"])
@pytest.mark.parametrize("collator_has_model", [False, True])
def test_encoder_decoders(hf, tokenizer, family, collator_has_model):
    model = create(hf, family, "ForConditionalGeneration")
    collate = hf.DataCollatorForSeq2Seq(tokenizer, model if collator_has_model else None)
    expected, batch = alone(model, PAIRS), collate(PAIRS)
    pair = {name: value for name, value in batch.items() if name != "labels"}, batch["labels"]
    for data in (DataLoader(PAIRS, 2, collate_fn=collate), batch, pair):
        torch.testing.assert_close(losses_of(Runner(model, data)), expected)


def test_a_tool_on_t5(hf, tokenizer):
    model = create(hf, "T5", "ForConditionalGeneration")
    g = [torch.autograd.grad(loss, [*model.parameters()], retain_graph=True) for loss in alone(model, PAIRS)]
    g = torch.stack([torch.cat([part.flatten() for part in one]) for one in g])
    loader = DataLoader(PAIRS, 3, collate_fn=hf.DataCollatorForSeq2Seq(tokenizer))
    expected = g.var(0, correction=0).sum() / g.mean(0).square().sum()
    measured = exgrad.sharpness.gradient_noise_scale(model, loader, unbiased=False)
    assert measured == pytest.approx(float(expected), rel=1e-4)


def test_whisper_which_shifts_its_labels_itself(hf):
    model = create(hf, "Whisper", "ForConditionalGeneration")
    examples = [{"input_features": torch.randn(4, 6), "labels": torch.tensor(text[:2])} for text in TEXTS]
    torch.testing.assert_close(losses_of(Runner(model, DataLoader(examples, 2))), alone(model, examples))


def test_a_classifier_on_an_encoder_decoder(hf, tokenizer):
    model = create(hf, "Bart", "ForSequenceClassification")
    examples = [{"input_ids": text, "labels": len(text) % 3} for text in TEXTS]
    loader = DataLoader(examples, 2, collate_fn=hf.DataCollatorWithPadding(tokenizer))
    torch.testing.assert_close(losses_of(Runner(model, loader)), alone(model, examples))


def test_a_causal_language_model(hf, tokenizer):
    model = create(hf, "GPT2", "LMHeadModel")
    collate = hf.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    loader = DataLoader([{"input_ids": text} for text in TEXTS], 3, collate_fn=collate)
    expected = alone(model, [{"input_ids": text, "labels": text} for text in TEXTS])
    torch.testing.assert_close(losses_of(Runner(model, loader, loss=exgrad.losses.causal_lm)), expected)
    with pytest.raises(ExgradError, match=r"loss=exgrad\.losses\.causal_lm"):
        losses_of(Runner(model, loader))
    with pytest.raises(ExgradError, match="batch_size=None"):
        Runner(model, list(loader))


def test_the_empty_draw_of_dp_sgd_needs_no_forward_pass(hf):
    model = create(hf, "GPT2", "LMHeadModel")
    with exgrad.stream(torch.empty(0), model, strict=True) as g:
        clipped = g.clip(1.0).sum()
    zeros = {name: torch.zeros_like(parameter) for name, parameter in model.named_parameters()}
    torch.testing.assert_close(clipped.result(), zeros, rtol=0, atol=0)


def test_a_collator_that_packs(hf):
    model = create(hf, "GPT2", "LMHeadModel")
    examples = [{"input_ids": text} for text in TEXTS]
    loader = DataLoader(examples, 2, collate_fn=hf.DataCollatorWithFlattening())
    expected = alone(model, [{"input_ids": text, "labels": text} for text in TEXTS])
    torch.testing.assert_close(losses_of(Runner(model, loader, loss=exgrad.losses.causal_lm)), expected)
    with pytest.raises(ExgradError, match="the DataLoader with that collator"):
        losses_of(Runner(model, next(iter(loader)), loss=exgrad.losses.causal_lm))


def test_question_answering(hf):
    model = create(hf, "GPT2", "ForQuestionAnswering")
    examples = [
        {"input_ids": text[:2], "start_positions": at % 2, "end_positions": 1}
        for at, text in enumerate(TEXTS)
    ]

    def loss(outputs, span):
        pairs = zip((outputs.start_logits, outputs.end_logits), span, strict=True)
        return sum(F.cross_entropy(*pair, reduction="none") for pair in pairs) / 2

    loader = DataLoader(examples, 2, collate_fn=hf.default_data_collator)
    torch.testing.assert_close(losses_of(Runner(model, loader, loss=loss)), alone(model, examples))
