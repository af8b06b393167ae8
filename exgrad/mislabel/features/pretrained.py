"""Embeddings of texts and pictures from a named Hugging Face or timm model."""

import hashlib
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from exgrad.data import Ranks, progress_bar, require
from exgrad.data.randomness import preserved_random_state
from exgrad.errors import ExgradError
from exgrad.mislabel.training.saved_run import load_embeddings, save_embeddings

MAX_TOKENS = 256
SAVE_SECONDS = 60
_BATCH = 32
_RECIPES = b"own pooling"  # tells cached embeddings from those that were all pooled by the mean
# These families state their prompt on the model card only. The first that matches the name counts.
_PROMPTS = {
    r"e5.*instruct|e5-mistral": "Instruct: Classify the text\nQuery: ",
    r"(^|[-_/])e5-(small|base|large)": "query: ",
    r"nomic-embed-text|modernbert-embed": "classification: ",
}
_LOADING = {"use_safetensors": True, "dtype": torch.float32}  # other checkpoint formats are pickles


@dataclass
class Encoder:
    """`name` is a model on the Hugging Face hub or a folder; those that begin with `timm/` run on timm."""

    name: str
    device: torch.device
    ranks: Ranks
    progress: bool
    file: Path | None = None  # keeps what is done, for a run that is killed

    def nothing_to_embed(self) -> ExgradError:
        return ExgradError(f"The data holds neither text nor pictures for {self.name}. Name no encoder.")

    def embed_texts(self, texts: list[str]) -> NDArray[Any]:
        """Of each text's first `MAX_TOKENS` tokens, by the model's own recipe."""
        library = require("sentence_transformers", extra="pretrained")
        with self._using("text"):
            model = library.SentenceTransformer(
                self.name, device=str(self.device), trust_remote_code=False, model_kwargs=dict(_LOADING)
            )
            if tokenizer := getattr(model[0], "tokenizer", None):
                # The library does not look for the limit of a model that has a half for pictures, such as CLIP.
                config = model[0].config.get_text_config() if hasattr(model[0], "config") else None
                limits = MAX_TOKENS, model.max_seq_length, getattr(config, "max_position_embeddings", 0)
                model.max_seq_length = min(limit for limit in limits if limit and limit > 0)
                tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
                # Padding on the right moves no token, so a text gets the embedding that it would get alone.
                tokenizer.padding_side = "right"
        prompts = {name.lower(): prompt for name, prompt in model.prompts.items()}
        known = [text for family, text in _PROMPTS.items() if re.search(family, self.name.lower())]
        stated = prompts.get("classification") or model.prompts.get(model.default_prompt_name)
        prompt = next(filter(None, [stated, *known, prompts.get("document"), prompts.get("passage")]), "")

        def embed(rows: list[int]) -> Any:
            batch = [texts[row] or "." for row in rows]  # "" might have no token at all
            return model.encode(batch, prompt=prompt, convert_to_tensor=True, show_progress_bar=False)

        by_length = sorted(range(len(texts)), key=lambda row: len(texts[row]))
        return self._embed(embed, by_length, repr(texts).encode(), "text")

    def embed_pictures(self, picture: Callable[[int], Image.Image], pixels: NDArray[Any]) -> NDArray[Any]:
        """`pixels`, which may be small copies, identify the pictures."""
        forward = self._timm() if self.name.startswith("timm/") else self._vision_transformer()
        content = hashlib.sha256(np.ascontiguousarray(pixels).data).digest()

        def embed(rows: list[int]) -> Tensor:
            return forward([picture(row).convert("RGB") for row in rows])

        return self._embed(embed, list(range(len(pixels))), content, "pictures")

    def _timm(self) -> Callable[[list[Image.Image]], Tensor]:
        with self._using("pictures"):
            timm = require("timm", extra="pretrained")
            model = timm.create_model(f"hf-hub:{self.name}", pretrained=True, num_classes=0)
            model.eval().to(self.device)
            prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
        return lambda images: model(torch.stack([prepare(image) for image in images]).to(self.device))

    def _vision_transformer(self) -> Callable[[list[Image.Image]], Tensor]:
        transformers = require("transformers", extra="pretrained")
        with self._using("pictures"):
            prepare = transformers.AutoImageProcessor.from_pretrained(self.name, trust_remote_code=False)
            model, loaded = transformers.AutoModel.from_pretrained(
                self.name, trust_remote_code=False, output_loading_info=True, **_LOADING
            )
            model = getattr(model, "vision_model", model).eval().to(self.device)
            model.config.mask_ratio = 0.0  # a masked autoencoder would hide patches at random
        # A classifier's checkpoint lacks the pooler's weights: its own head reads the class token.
        has_pooler = not any("pooler" in name for name in loaded["missing_keys"])
        has_class_token = any(name.endswith("cls_token") for name, _ in model.named_parameters())

        def forward(images: list[Image.Image]) -> Tensor:
            pixels = prepare(images, return_tensors="pt")["pixel_values"].to(self.device)
            outputs = model(pixel_values=pixels)
            if has_pooler and getattr(outputs, "pooler_output", None) is not None:
                return cast(Tensor, outputs.pooler_output.flatten(1))
            states: Tensor = outputs.last_hidden_state
            if states.ndim == 4:
                return states.mean((2, 3))
            return states[:, 0] if has_class_token else states.mean(1)

        return forward

    @contextmanager
    def _using(self, kind: str) -> Iterator[None]:
        try:
            with preserved_random_state():
                torch.default_generator.manual_seed(0)  # some models shuffle their patches
                yield
        except ExgradError:
            raise
        except Exception as error:  # the hub, its client and each model family have errors of their own
            cause = (str(error).strip().splitlines() or [type(error).__name__])[0]
            raise ExgradError(
                f"{self.name} could not be used as a model for {kind}: {cause} Check its name, that it is "
                "made for this kind of data, and that the hub can be reached."
            ) from error

    def _embed(
        self, embed: Callable[[list[int]], Tensor], order: list[int], content: bytes, kind: str
    ) -> NDArray[Any]:
        """Unit vectors in row order. The ranks take batches in turn, and rank 0 saves what is done."""
        ranks, key = self.ranks, hashlib.sha256(self.name.encode() + _RECIPES + content).hexdigest()
        file = self.file if ranks.rank == 0 else None
        parts = ranks.from_first(lambda: load_embeddings(file, key) if file else [])
        done, saved_at, stride = sum(map(len, parts)), time.monotonic(), _BATCH * ranks.size
        with torch.no_grad(), progress_bar("Embedding", len(order), enabled=self.progress) as advance:
            advance(done)
            for start in range(done, len(order), stride):
                rows = order[start : start + stride][_BATCH * ranks.rank :][:_BATCH]
                with self._using(kind):
                    mine = [F.normalize(embed(rows)).cpu().numpy()] if rows else []
                parts += [part for share in ranks.gather_objects(mine) for part in share]
                if file and (time.monotonic() - saved_at >= SAVE_SECONDS or start + stride >= len(order)):
                    save_embeddings(file, key, np.concatenate(parts))
                    saved_at = time.monotonic()
                advance(stride)
        return np.concatenate(parts)[np.argsort(order)]
