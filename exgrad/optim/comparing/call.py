"""`compare`: its arguments, and the order of its runs."""

import math
from collections.abc import Callable, Mapping
from numbers import Real
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

from exgrad.checks import describe, require_count
from exgrad.data import Data, Group, Loss, Ranks, progress_bar
from exgrad.errors import ExgradError
from exgrad.optim.comparing import record
from exgrad.optim.comparing.rival import Rival
from exgrad.optim.comparing.search import runs_so_far
from exgrad.optim.comparing.task import Task

if TYPE_CHECKING:
    from exgrad.optim.comparing.result import Comparison

_FIRST_RATE = 0.01
_WARM_UP = 0.05


def compare(
    make_model: Callable[[], nn.Module],
    train: Data,
    validation: Data,
    optimizers: Mapping[str, Callable[..., Any]],
    *,
    steps: int,
    batch_size: int,
    seeds: int = 3,
    folder: str | PathLike[str] | None = None,
    first_rates: Mapping[str, float] | None = None,
    schedule: Callable[[int], float] | None = None,
    evaluations: int = 10,
    loss: Loss | None = None,
    chunk_size: int | None = None,
    seed: int = 0,
    progress: bool = True,
    group: Group = None,
) -> "Comparison":
    """Tune each optimizer's rate on one seed, and train it at that rate on `seeds` others.

    All rivals get the same weights, batches and schedule. The result prints as its `.table`, and has `.curves`,
    `.search`, `.against(name)` and `.plot()`. Two rivals are level if the differences d of their final validation
    losses, seed by seed, have |mean d| ≤ t · std d / √seeds, where t is Student's 97.5% quantile.

    Args:
        optimizers: by name, a class or function `make(parameters, lr)`. It also gets `model`, if it has that keyword.
        folder: keeps each finished run, so that the same call resumes. Rivals and seeds may be added.
        first_rates: by name, where a search starts instead of 0.01. Rates are powers of 2.
        schedule: the rate's factor at each step from 0. By default it rises for 5% of them, then falls linearly.
        evaluations: how often a run measures the validation loss, in chunks of `chunk_size`.
        group: ranks that share the runs. Each passes all the data.

    >>> import torch
    >>> x = torch.linspace(-1, 1, 32)[:, None]
    >>> data = x, (x[:, 0] > 0).long()
    >>> rivals = {"sgd": torch.optim.SGD, "uphill": lambda p, lr: torch.optim.SGD(p, lr, maximize=True)}
    >>> result = compare(lambda: nn.Linear(1, 2), data, data, rivals, steps=3, batch_size=8, progress=False)
    >>> result.table["loss"].idxmin()
    'sgd'
    """
    from exgrad.optim.comparing.result import Comparison  # pandas is slow to import

    ranks = Ranks(group)
    with ranks.together():
        _check_makers(make_model, optimizers)
        if not isinstance(folder, str | PathLike | None):
            raise ExgradError(f"folder={folder!r} is no place to keep the runs. Pass a path.")
        starts = _starts(optimizers, first_rates or {})
        factors = _factors(schedule, require_count(steps, "steps"))
        evaluations = require_count(evaluations, "evaluations")
        stops = {math.ceil(steps * stop / evaluations) for stop in range(1, evaluations + 1)}
        seed = require_count(seed, "seed", least=0, most=2**30)
        reporting_seeds = range(seed + 1, seed + 1 + require_count(seeds, "seeds"))
        task = Task(make_model, train, validation, require_count(batch_size, "batch_size"), loss, chunk_size)
        rivals = {name: Rival(name, make, task) for name, make in optimizers.items()}
        setup: record.Setup = {"steps": int(steps), "batch size": task.batch_size, "seed": seed}
        setup |= {"schedule": record.digest(factors), "evaluations": len(stops)}
        setup |= record.describe(task, rivals, with_data=folder is not None or ranks.size > 1)
        for rank, theirs in enumerate(ranks.gather_objects(setup | {"runs": (starts, seeds)})):
            remedy = "Make the same call on every rank, with all the data."
            record.require_same(setup | {"runs": (starts, seeds)}, theirs, f"Rank {rank}", remedy)

        path = Path(folder, "comparison.json") if folder is not None and ranks.rank == 0 else None
        setup, runs = ranks.gather_objects(record.load(path, setup) if path else (setup, {}))[0]
        if path and not runs:  # a folder that cannot be written to should cost no training
            record.save(path, setup, runs)
        while True:
            tuning, reported = runs_so_far(runs, starts, seed, reporting_seeds)
            due = [key for key in tuning + reported if key not in runs]
            if not due:
                break
            finished = {}
            if ranks.rank < len(due):
                name, exponent, its_seed = key = due[ranks.rank]
                label = f"{name}, rate {2.0**exponent:.2g}, seed {its_seed}"
                with progress_bar(label, steps, enabled=progress and ranks.rank == 0) as advance:
                    finished[key] = rivals[name].run(2.0**exponent, its_seed, factors, stops, advance)
            for found in ranks.gather_objects(finished):
                runs |= found
            if path:
                record.save(path, setup, runs)
    return Comparison({key: runs[key] for key in tuning}, {key: runs[key] for key in reported})


def _check_makers(make_model: Any, optimizers: Any) -> None:
    if isinstance(make_model, nn.Module) or not callable(make_model):
        raise ExgradError(
            f"make_model is {describe(make_model)}, but each run needs a new model. Pass a function that builds one."
        )
    if not isinstance(optimizers, Mapping) or {isinstance(name, str) for name in optimizers} != {True}:
        raise ExgradError("optimizers names no rivals. Pass a dict, such as {'adamw': torch.optim.AdamW}.")


def _starts(optimizers: Mapping[str, Any], first_rates: Any) -> dict[str, int]:
    if not isinstance(first_rates, Mapping) or not all(
        name in optimizers and isinstance(rate, Real) and 1e-30 < float(rate) < 1e30
        for name, rate in first_rates.items()
    ):
        raise ExgradError(f"first_rates={first_rates!r} cannot be used. Map rivals' names to positive rates.")
    return {name: round(math.log2(first_rates.get(name, _FIRST_RATE))) for name in optimizers}


def _factors(schedule: Any, steps: int) -> list[float]:
    if schedule is None:
        rising = math.ceil(_WARM_UP * steps)
        return [min((step + 1) / rising, (steps - step) / (steps - rising + 1)) for step in range(steps)]
    factors = [float(schedule(step)) for step in range(steps)] if callable(schedule) else []
    if not any(factors) or not all(0 <= factor < math.inf for factor in factors):
        raise ExgradError(
            "schedule does not give each step a factor for the rate, finite, not negative and not always zero. "
            "Pass a function of the step, such as lambda step: 1.0."
        )
    return factors
