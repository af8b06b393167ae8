"""Mislabel signals for a model that is trained in the user's own loop."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from exgrad.checks import require_count, require_format_version, require_size, working_dtype
from exgrad.data import Data, Group, Loss, Runner
from exgrad.errors import ExgradError, warn
from exgrad.mislabel.findings import Findings
from exgrad.mislabel.labels import require_task
from exgrad.mislabel.report.tracked_cards import tracked_cards
from exgrad.mislabel.report.writing import MAX_SUSPECTS, write_report
from exgrad.mislabel.review import Reviewable
from exgrad.mislabel.signals.checkpoint import measure
from exgrad.mislabel.signals.history import History
from exgrad.mislabel.signals.neighbours import nearest_neighbours
from exgrad.mislabel.signals.tasks import DEFAULT_LOSSES, TASKS
from exgrad.mislabel.signals.verdicts import JUDGES, Verdict, caveats

STATE_VERSION = 1
MAX_SEED = 2**32 - 1  # scikit-learn takes no larger one


class Tracker(Reviewable):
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
        self._task = task
        seed = require_count(seed, "seed", least=0, most=MAX_SEED)
        loss = DEFAULT_LOSSES.get(task) if loss is None else loss
        self._runner = Runner(model, data, loss, chunk_size, seed, progress, group, ordered=True)
        self._runner.description = "Recording"
        if self._runner.size < 2:
            raise ExgradError("data holds one example, which has no neighbours. Pass the whole data set.")
        self._settings: dict[str, Any] = {
            "examples": self._runner.size,
            "task": task,
            "neighbours": require_count(neighbours, "neighbours"),
            "sketch_dim": require_count(sketch_dim, "sketch_dim"),
            "max_features": None if max_features is None else require_count(max_features, "max_features"),
            "seed": seed,
        }
        self._class_names = None if class_names is None else [str(name) for name in class_names]
        with self._runner.ranks.together():
            self._features = None if features is None else _as_points(features, self._runner.size)
        self._history: History | None = None

    def record(self, lr: float = 1.0) -> None:
        """Measure the model as it stands. `lr`, the learning rate, weights this checkpoint in `self_influence`."""
        lr = require_size(lr, "The learning rate lr", zero=True)
        with_points = self._history is None and self._features is None
        new = measure(self._runner, self._settings, with_points)
        if self._class_names is not None and len(self._class_names) != new.classes[0]:
            raise ExgradError(
                f"class_names has {len(self._class_names)} entries, but the model tells {new.classes[0]} classes "
                "apart. Pass one name per output."
            )
        if (history := self._history) is None:
            points = new.points if self._features is None else self._features
            search = partial(nearest_neighbours, points, self._settings["neighbours"], self._settings["seed"])
            history = History(new.labels, self._runner.ranks.from_first(search), new.slope_counts)
        elif not history.fits(new):
            raise ExgradError(
                "The labels, or the shapes of the inputs or outputs, differ from those of the earlier "
                "checkpoints, so the two cannot be compared. Start a new Tracker when the data changes."
            )
        history.add(new, self._task, lr)
        self._history = history

    def scores(self) -> NDArray[np.float64]:
        """One number per example, higher for a more suspect label."""
        return self._judged().scores

    def signals(self) -> pd.DataFrame:
        """One row per example and one column per signal."""
        return self._judged().signals

    def flagged(self) -> NDArray[np.bool_]:
        """True for the highest scores, as many as labels are estimated to be wrong, which is a lower bound."""
        findings = self._judged()
        if findings.noise_rate is None:  # few flags would reassure
            warn(findings.notes[0], UserWarning)
        return findings.flagged

    def suggested_labels(self) -> NDArray[Any]:
        """The likeliest label of each example; for a flagged one, the likeliest other than its own.

        For tokens, that is the class at the position that `signals()` names.
        """
        if self._task == "loss":
            raise ExgradError("With task='loss' there are no labels to suggest. Use scores() or flagged().")
        return self._judged().suggested

    def write_report(
        self, folder: str | PathLike[str], *, examples: Any = None, max_suspects: int = MAX_SUSPECTS
    ) -> Path:
        """Write report.html, summary.json and scores.csv into `folder`, and return the report's path.

        The report shows the inputs, or else `examples`: texts, pictures or a table, one row per example.
        """
        require_count(max_suspects, "max_suspects")
        findings, slopes = self._judged(), self._recorded().loss_slope_mean
        with self._runner.ranks.together():
            cards = tracked_cards(self._runner, findings, slopes, examples, max_suspects)
            if self._runner.ranks.rank == 0:
                write_report(Path(folder), findings, cards, max_suspects)
        return Path(folder) / "report.html"

    def state_dict(self) -> dict[str, Any]:
        """A copy of all that was recorded, as tensors and numbers. It fits any number of ranks."""
        recorded = {} if self._history is None else vars(self._history)
        history = {name: tensor.clone() for name, tensor in recorded.items() if tensor is not None}
        return {"format_version": STATE_VERSION, "settings": dict(self._settings), "history": history}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from `state_dict()` of a tracker with the same data and settings."""
        version = state.get("format_version") if isinstance(state, Mapping) else None
        require_format_version(version, STATE_VERSION, "The state")
        incomplete = ExgradError("The state is not a Tracker's, or is incomplete. Pass a state_dict() whole.")
        if version != STATE_VERSION:
            raise incomplete
        for name, mine in self._settings.items():
            if (saved := {"task": "classification", **state.get("settings", {})}.get(name)) != mine:
                raise ExgradError(
                    f"The state was recorded with {name}={saved}, but this tracker has {name}={mine}. "
                    "Build it with the same data and settings."
                )
        names = {
            field.name for field in fields(History) if field.default is not None or self._task == "tokens"
        }
        if set(state.get("history", [None])) not in (set(), names):
            raise incomplete
        tensors = {name: torch.as_tensor(t).to("cpu", copy=True) for name, t in state["history"].items()}
        self._history = History(**tensors) if tensors else None

    def _recorded(self) -> History:
        if self._history is None:
            raise ExgradError("Nothing has been recorded yet. Call tracker.record() after each epoch.")
        return self._history

    def _judged(self, verdict: Verdict | None = None) -> Findings:
        """By the tracker's own verdict, or by the detector's."""
        history = self._recorded()
        verdict = verdict or JUDGES[self._task](history)
        count = (
            history.logit_sum.shape[1] if self._task in ("classification", "multilabel") else history.classes
        )
        classes = self._class_names or [str(label) for label in range(count or 0)]
        return Findings(
            task=self._task,
            classes=classes,
            rows=np.arange(len(history.labels)),
            labels=verdict.labels.numpy().copy(),
            suggested=verdict.suggested.numpy().copy(),
            scores=verdict.scores.numpy(),
            flagged=verdict.flagged.numpy(),
            signals=pd.DataFrame({name: values.numpy() for name, values in verdict.signals.items()}),
            tags=history.labels.numpy() if self._task == "tokens" else None,
            margins=verdict.margins.numpy(),
            neighbours=history.neighbours.numpy(),
            noise_rate=verdict.rate,
            seed=self._settings["seed"],
            model=type(self._runner.model).__name__,
            notes=caveats(history, verdict, classes),
        )


def _as_points(features: Any, size: int) -> Tensor:
    points = features.detach().cpu() if isinstance(features, Tensor) else torch.tensor(np.asarray(features))
    if points.shape[:1] != (size,) or not points.isfinite().all():
        raise ExgradError(
            f"features has shape {tuple(points.shape)} or is not finite, so it does not place the {size} "
            "examples. Pass one row of finite numbers per example of the whole data set."
        )
    return points.reshape(size, -1).to(working_dtype(points.dtype))
