"""Hugging Face's encoder-decoders and packed batches. They are known by their attributes alone."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from exgrad.data.batch import Batch


def packed_positions(batch: Batch) -> Tensor | None:
    """The ``position_ids`` of a batch whose collator has packed several examples into a row."""
    positions = batch.inputs.get("position_ids") if isinstance(batch.inputs, Mapping) else None
    is_packed = isinstance(positions, Tensor) and len(positions) == 1 and len(batch.rows) > 1
    return positions if is_packed and isinstance(batch.targets, Tensor) and len(batch.targets) == 1 else None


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
