"""Padded batches, and one loss for each example, for the tasks that model families come with."""

import torch
import torch.nn.functional as F
from torch import nn

import exgrad

LENGTHS = [8, 3, 6, 8, 4]
N, T = len(LENGTHS), max(LENGTHS)


def text():
    """Each text ends with token 2, and is padded with 0."""
    lengths = torch.tensor(LENGTHS)[:, None]
    mask = torch.arange(T) < lengths
    ids = torch.randint(4, 60, (N, T)).scatter(1, lengths - 1, 2) * mask
    return {"input_ids": ids, "attention_mask": mask.long()}


def labels_of(batch):
    return batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)


def classified(logits):
    return F.cross_entropy(logits, torch.randint(logits.shape[1], (len(logits),)), reduction="none")


def projected(*outputs):
    """A loss that depends on every entry, for a model without a head."""
    return sum((output * torch.randn_like(output)).reshape(N, -1).sum(1).sin() for output in outputs)


def without_batch_statistics(model):
    """BatchNorm in training mode really mixes the examples."""
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.eval()
    return model


def causal_lm(model):
    batch = text()
    return exgrad.losses.causal_lm(model(**batch, use_cache=False).logits, labels_of(batch))


def masked_lm(model):
    batch = text()
    return exgrad.losses.tokens(model(**batch).logits[:, :T], labels_of(batch))


def text_classes(model):
    return classified(model(**text()).logits)


def translation(model, **inputs):
    labels = labels_of(text())[:, :5].contiguous()
    return exgrad.losses.tokens(model(**inputs or text(), labels=labels, use_cache=False).logits, labels)


def pictures(size=32):
    return torch.randn(N, 3, size, size)


def picture_classes(model):
    return classified(without_batch_statistics(model)(pictures()).logits)


def picture_outputs(model):
    outputs = without_batch_statistics(model)(pictures())
    return projected(
        *(outputs[name] for name in ("logits", "pred_boxes", "predicted_depth") if name in outputs)
    )


def video_classes(model):
    return classified(model(torch.randn(N, 4, 3, 32, 32)).logits)


def speech_ctc(model):
    lengths = 40 * torch.tensor(LENGTHS) + 200
    mask = torch.arange(lengths.max()) < lengths[:, None]
    logits = without_batch_statistics(model)(torch.randn(mask.shape), attention_mask=mask.long()).logits
    frames = model._get_feat_extract_output_lengths(lengths)
    targets = torch.randint(1, logits.shape[-1], (N, 3))
    steps = logits.log_softmax(-1).transpose(0, 1)
    return F.ctc_loss(steps, targets, frames, torch.full((N,), 3), reduction="none")


def transcription(model):
    return translation(model, input_features=torch.randn(N, 8, 24))


def spectrogram_classes(model):
    return classified(model(torch.randn(N, 32, 32)).logits)


def matched_pairs(model):
    """Each text with its own picture. A contrastive loss would really mix the examples."""
    outputs = model(**text(), pixel_values=pictures())
    return (outputs.text_embeds * outputs.image_embeds).sum(1)


def captions(model, tokens_of_a_picture=4):
    """Pictures take the places of some tokens. One example has none, and one has two."""
    batch = text()
    batch["input_ids"][0, :] = batch["input_ids"][2:, :tokens_of_a_picture] = model.config.image_token_id
    logits = model(**batch, pixel_values=pictures(), use_cache=False).logits
    return exgrad.losses.causal_lm(logits, labels_of(batch))
