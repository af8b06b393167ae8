"""How a text encoder's makers meant it to be used, as the files of Sentence Transformers record it."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from exgrad.data import require
from exgrad.errors import ExgradError

# These families state their prefix on the model card only. The first that matches the name counts.
_PREFIXES = {
    r"e5.*instruct|e5-mistral": "Instruct: Classify the text\nQuery: ",
    r"(^|[-_/])e5-(small|base|large)": "query: ",
    r"nomic-embed-text|modernbert-embed": "classification: ",
}
# Older files have a switch for each way to pool. Several are joined in this order.
_SWITCHES = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}


class Recipe(NamedTuple):
    pooling: list[str]
    prefix: str
    pools_prefix: bool
    lower_case: bool
    max_tokens: int | None
    head: nn.Module  # dense layers after the pooling


def read_recipe(name: str, transformers: Any) -> Recipe:
    """A model without such files gets the mean of its last layer."""

    def locate(file: str) -> str | None:
        try:
            return str(transformers.utils.cached_file(name, file))
        except OSError:
            return None

    def read(file: str) -> Any:
        return json.loads(Path(path).read_bytes()) if (path := locate(file)) else {}

    modules = [(module["type"].rsplit(".")[-1], module["path"]) for module in read("modules.json")]
    pooling = read(next((path for kind, path in modules if kind == "Pooling"), "1_Pooling") + "/config.json")
    modes = pooling.get("pooling_mode") or [
        mode for key, mode in _SWITCHES.items() if pooling.get(f"pooling_mode_{key}")
    ]
    modes = [modes] if isinstance(modes, str) else modes or ["mean"]
    if unknown := set(modes) - set(_SWITCHES.values()):
        raise ExgradError(
            f"{name} pools its tokens by {unknown.pop()!r}, which exgrad cannot. Name another encoder."
        )
    settings, reading = read("config_sentence_transformers.json"), read("sentence_bert_config.json")
    prompts = {key.lower(): prompt for key, prompt in (settings.get("prompts") or {}).items()}
    stated = prompts.get("classification") or prompts.get(str(settings.get("default_prompt_name")).lower())
    known = next((prefix for pattern, prefix in _PREFIXES.items() if re.search(pattern, name.lower())), None)
    return Recipe(
        modes,
        stated or known or prompts.get("document") or prompts.get("passage") or "",
        pooling.get("include_prompt", True),
        reading.get("do_lower_case", False),
        reading.get("max_seq_length"),
        nn.Sequential(*(_dense(path, read, locate) for kind, path in modules if kind == "Dense")),
    )


def _dense(folder: str, read: Callable[[str], Any], locate: Callable[[str], str | None]) -> nn.Module:
    settings, file = read(f"{folder}/config.json"), locate(f"{folder}/model.safetensors")
    if file is None:
        raise ExgradError(f"The encoder's layer {folder} has no safetensors weights. Name another encoder.")
    layer = nn.Linear(settings["in_features"], settings["out_features"], settings.get("bias", True))
    weights = require("safetensors.torch", extra="pretrained").load_file(file)
    layer.load_state_dict({name.removeprefix("linear."): value for name, value in weights.items()})
    activation = settings.get("activation_function", "Tanh").rsplit(".")[-1]
    return nn.Sequential(layer, getattr(nn, activation)())


def pool(states: Tensor, mask: Tensor, modes: list[str], skipped: int) -> Tensor:
    """`states` is `(text, position, width)`, padded on the right. The first `skipped` positions do not count."""
    places = torch.arange(states.shape[1], device=states.device)
    last = mask.sum(1) - 1
    real = (mask.bool() & (places >= last.clamp_max(skipped)[:, None]))[..., None]
    rising = real * (places[:, None] + 1)
    total = (states * real).sum(1)
    ways: dict[str, Callable[[], Tensor]] = {
        "cls": lambda: states[:, 0],
        "max": lambda: states.where(real, -torch.inf).amax(1),
        "mean": lambda: total / real.sum(1),
        "mean_sqrt_len_tokens": lambda: total / real.sum(1).sqrt(),
        "weightedmean": lambda: (states * rising).sum(1) / rising.sum(1),
        "lasttoken": lambda: states[torch.arange(len(states)), last],
    }
    return torch.cat([ways[mode]() for mode in modes], 1)
