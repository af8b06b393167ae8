"""A run's state on disk, so that a killed run can go on. It holds arrays and JSON, never a pickle."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from exgrad.atomic import replacing
from exgrad.checks import require_format_version
from exgrad.errors import ExgradError
from exgrad.mislabel.training.learner import Design
from exgrad.mislabel.training.pilot import Recipe

FORMAT_VERSION = 1


class SavedRun(NamedTuple):
    recipe: Recipe
    learner: dict[str, Tensor]  # empty before the first checkpoint
    tracker: dict[str, Any]


def fingerprint(features: Tensor, labels: Tensor, *settings: Any) -> str:
    digest = hashlib.sha256(repr((tuple(features.shape), settings)).encode())
    for tensor in (features, labels):
        digest.update(tensor.cpu().contiguous().numpy().data)
    return digest.hexdigest()


def save_run(path: Path, key: str, recipe: Recipe, learner: dict[str, Tensor], tracker: Any) -> None:
    plan = recipe._asdict() | {"column_weights": recipe.column_weights.tolist()}
    settings = tracker | {"history": {}}
    about = {"format_version": FORMAT_VERSION, "fingerprint": key, "plan": plan, "tracker": settings}
    arrays: dict[str, Any] = {f"learner/{name}": tensor.numpy() for name, tensor in learner.items()}
    arrays |= {f"history/{name}": tensor.numpy() for name, tensor in tracker["history"].items()}
    with replacing(path) as (draft,), draft.open("wb") as file:
        np.savez(file, about=json.dumps(about), **arrays)


def load_run(path: Path, key: str) -> SavedRun | None:
    """None if no run was saved, or one of other data or settings."""
    if not path.exists():
        return None
    with restoring(path), np.load(path, allow_pickle=False) as stored:
        about = json.loads(str(stored["about"]))
        version, arrays = int(about["format_version"]), dict(stored)
    require_format_version(
        version, FORMAT_VERSION, str(path), "Upgrade exgrad, or delete it to start afresh."
    )
    with restoring(path):
        if about["fingerprint"] != key:
            return None
        parts: dict[str, dict[str, Tensor]] = {"learner": {}, "history": {}}
        for name in arrays.keys() - {"about"}:
            part, tensor = name.split("/")
            parts[part][tensor] = torch.from_numpy(arrays[name])
        plan = about["plan"]
        plan |= {"design": Design(*plan["design"]), "column_weights": torch.tensor(plan["column_weights"])}
        return SavedRun(Recipe(**plan), parts["learner"], about["tracker"] | {"history": parts["history"]})


@contextmanager
def restoring(path: Path | None) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # damage surfaces in zipfile, zlib, NumPy's parser or torch
        cause = (str(error).splitlines() or [type(error).__name__])[0][:200]
        raise ExgradError(
            f"{path} is damaged, or no saved run ({cause}). Delete it to start afresh."
        ) from error


def embeddings_file(state_file: Path) -> Path:
    return state_file.with_suffix(".embeddings.npz")


def save_embeddings(path: Path, key: str, vectors: NDArray[Any]) -> None:
    with replacing(path) as (draft,), draft.open("wb") as file:
        np.savez(file, format_version=FORMAT_VERSION, fingerprint=key, vectors=vectors)


def load_embeddings(path: Path, key: str) -> list[NDArray[Any]]:
    """The file is a mere cache: if it does not fit, the work is done again."""
    with suppress(Exception), np.load(path, allow_pickle=False) as stored:
        if stored["format_version"] == FORMAT_VERSION and stored["fingerprint"] == key:
            return [stored["vectors"]]
    return []
