"""The finished runs, the set-up that they belong to, and the file that keeps both."""

import inspect
import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from exgrad.atomic import replacing
from exgrad.checks import require_finite_rows, require_format_version
from exgrad.data.sources import fingerprint
from exgrad.errors import ExgradError
from exgrad.optim.comparing.rival import Rival, Run, Runs
from exgrad.optim.comparing.task import Task

Setup = dict[str, Any]
_FORMAT_VERSION = 1
_LOSSES_KEPT = 32


def digest(*values: Any) -> str:
    """A hash of how the values print, without their addresses in memory."""
    return fingerprint([re.sub(r"0x[0-9a-fA-F]+", "", repr(values))]).hex()


def describe(task: Task, rivals: dict[str, Rival], with_data: bool) -> Setup:
    """What the runs depend on. A loss that does not fit the model or the data is refused on the way."""
    setup: Setup = {"model": digest(task.runner.model, task.initial_weights, len(task.trainable()))}
    if with_data:
        setup |= task.hashes_of_data()
    losses = task.validation_losses()
    require_finite_rows(losses.isfinite(), "untrained model's validation losses")
    setup["loss"] = losses[:_LOSSES_KEPT].tolist()
    with task.runner.measuring():
        if not task.runner.forward(next(task.batches(0, 1)))[0].requires_grad:
            raise ExgradError(
                "The loss depends on no trainable parameter. Unfreeze some, and detach nothing."
            )
        if with_data:
            setup |= {f"optimizer {name!r}": _identify(rival) for name, rival in rivals.items()}
    return setup


def _identify(rival: Rival) -> str:
    """A hash of an optimizer's class, its settings, and the code of its methods if they are the user's."""
    try:
        optimizer = rival.optimizer(2.0**-10)
        groups = [group | {"params": [p.shape for p in group["params"]]} for group in optimizer.param_groups]
    except Exception as error:
        return digest(type(error).__name__)
    own = [cls for cls in type(optimizer).__mro__ if cls.__module__.split(".")[0] not in ("torch", "exgrad")]
    methods = [inspect.unwrap(f) for cls in own for f in vars(cls).values() if inspect.isfunction(f)]
    code = [(f.__code__.co_code, f.__code__.co_names, _plain(f.__code__.co_consts)) for f in methods]
    attributes = [value for name, value in vars(optimizer).items() if not name.startswith("_")]
    return digest(type(optimizer).__name__, groups, _plain(attributes), code)


def _plain(values: Any) -> list[Any]:
    return [value for value in values if isinstance(value, int | float | str | tuple)]


def require_same(setup: Setup, other: Setup, subject: str, remedy: str) -> None:
    for part in setup:
        ours = setup[part]
        theirs: Any = other.get(part, ours if part.startswith("optimizer") else None)  # a rival may be new
        if not (np.allclose(ours, theirs, rtol=1e-4) if isinstance(ours, list) else ours == theirs):
            raise ExgradError(f"{subject} has another set-up, which differs in its {part}. {remedy}")


def load(path: Path, setup: Setup) -> tuple[Setup, Runs]:
    """The runs in the file, and `setup` together with the rivals that only the file knows."""
    if not path.exists():
        return setup, {}
    try:
        stored = json.loads(path.read_bytes())
        require_format_version(stored["format_version"], _FORMAT_VERSION, str(path))
        require_same(setup, stored["setup"], str(path), "Pass another folder, or rename a changed rival.")
        return stored["setup"] | setup, {tuple(key): Run(*run) for key, run in stored["runs"]}
    except ExgradError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ExgradError(
            f"{path} cannot be read ({error!r}): it is damaged, or compare did not write it. Pass another folder."
        ) from error


def save(path: Path, setup: Setup, runs: Runs) -> None:
    stored = {"format_version": _FORMAT_VERSION, "setup": setup, "runs": list(runs.items())}
    with replacing(path) as (draft,):
        draft.write_text(json.dumps(stored))
