"""Hugging Face's encoder-decoders, whose decoder reads the labels. They are known by their attributes alone."""

from typing import Any

from torch import Tensor, nn


def is_encoder_decoder(model: Any) -> bool:
    """Whether it predicts a sequence from another. A classifier on such a body feeds its own decoder."""
    return bool(getattr(getattr(model, "config", None), "is_encoder_decoder", False)) and (
        hasattr(model, "can_generate") and model.can_generate()
    )


def decoder_keywords(model: nn.Module, keywords: dict[str, Any], labels: Any) -> dict[str, Any]:
    """What the model needs besides `keywords`, if its collator left the decoder's inputs out."""
    given = any(keywords.get(name) is not None for name in ("decoder_input_ids", "decoder_inputs_embeds"))
    if given or not isinstance(labels, Tensor) or not is_encoder_decoder(model):
        return {}
    shift = getattr(model, "prepare_decoder_input_ids_from_labels", None)
    # Some models, such as Whisper, shift the labels only on the way to a loss of their own.
    return {"labels": labels} if shift is None else {"decoder_input_ids": shift(labels=labels)}
