"""Mislabel signals for a model that is trained in the user's own loop."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, fields
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from exgrad.checks import require_count, require_format_version, working_dtype
from exgrad.data import Data, Group, Loss, Runner
from exgrad.errors import ExgradError, warn
from exgrad.mislabel import spot_check
from exgrad.mislabel.findings import Findings
from exgrad.mislabel.labels import require_task
from exgrad.mislabel.report.tracked_cards import tracked_cards
from exgrad.mislabel.report.writing import MAX_SUSPECTS, write_report
from exgrad.mislabel.reranking import Reranker
from exgrad.mislabel.signals.checkpoint import Resolution, measure
from exgrad.mislabel.signals.history import History
from exgrad.mislabel.signals.neighbours import nearest_neighbours
from exgrad.mislabel.signals.tasks import TASKS
from exgrad.mislabel.signals.verdicts import Revision, judge

STATE_VERSION = 1
MAX_SEED = 2**32 - 1  # scikit-learn takes no larger one


class Tracker:
    """Follows every example of `data` through the training of any model.

    Call `record()` at five to twenty checkpoints, such as the ends of epochs. With z for the z-score, and
    over the checkpoints before the model began to learn labels by heart,

        score = z(noise_odds) − z(aum) − 0.5 z(neighbour_cosine).

    That is for `task="classification"`. The others are "regression", "multilabel", "tokens" (logits of shape
    `(N, positions, classes)`) and "loss", which takes any model and any `loss`.

    `data` must come in a fixed order. Neighbours are the `neighbours` nearest examples by their inputs
    (for tokens, their mean embedding at the first checkpoint), or by `features`, one row per example.
    Gradients are compared through sketches of `sketch_dim` numbers, and VoG averages over a fixed sample of
    `max_features` input entries; both are exact for models and inputs within those sizes. With `group`,
    all ranks call `record()` and `write_report()`, and all hold the same results.

    >>> x = torch.linspace(-2, 2, 60)[:, None]
    >>> y = (x[:, 0] > 0).long()
    >>> y[5] = 1
    >>> model = nn.Linear(1, 2)
    >>> optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    >>> tracker = Tracker(model, (x, y))
    >>> for epoch in range(10):
    ...     optimizer.zero_grad()
    ...     nn.functional.cross_entropy(model(x), y).backward()
    ...     optimizer.step()
    ...     tracker.record()
    >>> int(tracker.scores().argmax())
    5
    >>> tracker.next_rows([], [], size=1).tolist()
    [5]
    """

    def __init__(
        self,
        model: nn.Module,
        data: Data,
        *,
        task: str = "classification",
        loss: Loss | None = None,
        class_names: Sequence[Any] | None = None,
        features: Any = None,
        neighbours: int = 10,
        sketch_dim: int = 256,
        max_features: int | None = 1024,
        chunk_size: int | None = None,
        seed: int = 0,
        progress: bool = False,
        group: Group = None,
    ) -> None:
        require_task(task, TASKS)
        self._task = TASKS[task]
        self._neighbour_count = require_count(neighbours, "neighbours")
        self._resolution = Resolution(
            require_count(sketch_dim, "sketch_dim"),
            None if max_features is None else require_count(max_features, "max_features"),
            require_count(seed, "seed", least=0, most=MAX_SEED),
        )
        self._runner = Runner(
            model,
            data,
            loss=self._task.default_loss if loss is None else loss,
            chunk_size=chunk_size,
            progress=progress,
            group=group,
            ordered=True,
            seed=seed,
            description="Recording",
        )
        if self._runner.size < 2:
            raise ExgradError("data holds one example, which has no neighbours. Pass the whole data set.")
        self._class_names = None if class_names is None else [str(name) for name in class_names]
        with self._runner.ranks.together():
            self._features = None if features is None else _as_points(features, self._runner.size)
        self._history: History | None = None

    def record(self, lr: float = 1.0) -> None:
        """Measure the model as it stands. `lr` weights this checkpoint in `self_influence`."""
        if not 0 <= float(lr) < math.inf:
            raise ExgradError(f"lr={lr!r} cannot weight a checkpoint. Pass the current learning rate.")
        history = self._history
        new = measure(
            self._runner, self._task, self._resolution, with_points=history is None and self._features is None
        )
        classes = int(new.classes[0])
        if self._class_names is not None and len(self._class_names) != classes:
            raise ExgradError(
                f"class_names has {len(self._class_names)} entries, but the model tells {classes} classes "
                "apart. Pass one name per output."
            )
        if history is None:
            points = new.points if self._features is None else self._features
            found = nearest_neighbours(points, self._neighbour_count, self._resolution.seed)
            history = History.before(new, self._runner.ranks.gather_objects(found)[0])
        elif not history.fits(new):
            raise ExgradError(
                "The labels, or the shapes of the inputs or outputs, differ from those of the earlier "
                "checkpoints, so the two cannot be compared. Start a new Tracker when the data changes."
            )
        history.add(new, self._task, float(lr))
        self._history = history

    def scores(self) -> NDArray[np.float64]:
        """One number per example, higher for a more suspect label."""
        return self._findings().scores

    def signals(self) -> pd.DataFrame:
        """One row per example and one column per signal."""
        return self._findings().signals

    def flagged(self) -> NDArray[np.bool_]:
        """True for the highest scores, as many as labels are estimated to be wrong, which is a lower bound."""
        findings = self._findings()
        if findings.noise_rate is None:  # few flags would reassure
            warn(findings.notes[0], UserWarning)
        return findings.flagged

    def suggested_labels(self) -> NDArray[Any]:
        """The likeliest label of each example; for a flagged one, the likeliest other than its own.

        For tokens, that is the class at the position that `signals()` names.
        """
        if self._task.name == "loss":
            raise ExgradError("With task='loss' there are no labels to suggest. Use scores() or flagged().")
        return self._findings().suggested

    def audit_rows(self, size: int = spot_check.AUDIT_SIZE, *, seed: int | None = None) -> NDArray[Any]:
        """Rows for a person to check, in random order. They follow from `seed`, or else from the tracker's."""
        seed = self._resolution.seed if seed is None else seed
        return spot_check.draw_sample(self._findings().ranking, size, seed).examples

    def audited_rate(self, rows: Any, wrong: Any) -> spot_check.AuditedRate:
        """The share of wrong labels (`.value`) and its 95% interval (`.low`, `.high`), from the checked rows.

        Record no further checkpoint between `audit_rows` and this, since the strata follow the scores.
        """
        return spot_check.audited_rate(self._findings().ranking, rows, wrong)

    def next_rows(self, rows: Any, wrong: Any, size: int = 20) -> NDArray[Any]:
        """The `size` unchecked rows that are now most likely wrong, best first; with no verdict, the top scores.

        `rows` are all that were checked so far, and `wrong` holds True or False for each. They fit

            logit P(wrong) = Φ⁻¹(the score's quantile) − 1.28 + w · x,    w ~ N(0, I),

        where x holds the signals' ranks, the label, the suggestion and the neighbours with the same label.
        """
        return Reranker.of(self._findings()).next_rows(rows, wrong, size)

    def write_report(
        self, folder: str | PathLike[str], *, examples: Any = None, max_suspects: int = MAX_SUSPECTS
    ) -> Path:
        """Write report.html, summary.json and scores.csv into `folder`, and return the report's path.

        The report shows the inputs, or else `examples`: texts, pictures or a table, one row per example.
        """
        require_count(max_suspects, "max_suspects")
        findings, ranks = self._findings(), self._runner.ranks
        slopes = self._recorded().loss_slope_mean
        with ranks.together():
            cards = tracked_cards(self._runner, findings, slopes, examples, max_suspects)
            if ranks.rank == 0:
                write_report(Path(folder), findings, cards, max_suspects)
        return Path(folder) / "report.html"

    def state_dict(self) -> dict[str, Any]:
        """A copy of all that was recorded, as tensors and numbers. It fits any number of ranks."""
        recorded = {} if self._history is None else vars(self._history)
        return {
            "format_version": STATE_VERSION,
            "settings": self._settings(),
            "history": {name: tensor.clone() for name, tensor in recorded.items() if tensor is not None},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from `state_dict()` of a tracker with the same data and settings."""
        version = state.get("format_version") if isinstance(state, Mapping) else None
        require_format_version(version, STATE_VERSION, "The state")
        incomplete = ExgradError("The state is not a Tracker's, or is incomplete. Pass a state_dict() whole.")
        if version != STATE_VERSION:
            raise incomplete
        for name, mine in self._settings().items():
            if (saved := {"task": "classification", **state.get("settings", {})}.get(name)) != mine:
                raise ExgradError(
                    f"The state was recorded with {name}={saved}, but this tracker has {name}={mine}. "
                    "Build it with the same data and settings."
                )
        names = {
            field.name for field in fields(History) if field.default is MISSING or self._task.name == "tokens"
        }
        if set(state.get("history", [None])) not in (set(), names):
            raise incomplete
        tensors = {name: torch.as_tensor(t).to("cpu", copy=True) for name, t in state["history"].items()}
        self._history = History(**tensors) if tensors else None

    def _settings(self) -> dict[str, Any]:
        return {
            "examples": self._runner.size,
            "task": self._task.name,
            "neighbours": self._neighbour_count,
            **self._resolution._asdict(),
        }

    def _recorded(self) -> History:
        if self._history is None:
            raise ExgradError("Nothing has been recorded yet. Call tracker.record() after each epoch.")
        return self._history

    def _findings(self, revise: Revision | None = None) -> Findings:
        history, task = self._recorded(), self._task
        count = {"tokens": history.classes, "regression": 0, "loss": 0}.get(
            task.name, history.logit_sum.shape[1]
        )
        names = self._class_names or [str(label) for label in range(int(count or 0))]
        model = type(self._runner.model).__name__
        return judge(history, task, names, revise, seed=self._resolution.seed, model=model)


def _as_points(features: Any, size: int) -> Tensor:
    points = features.detach().cpu() if isinstance(features, Tensor) else torch.tensor(np.asarray(features))
    if points.shape[:1] != (size,) or not points.isfinite().all():
        raise ExgradError(
            f"features has shape {tuple(points.shape)} or is not finite, so it does not place the {size} "
            "examples. Pass one row of finite numbers per example of the whole data set."
        )
    return points.reshape(size, -1).to(working_dtype(points.dtype))
