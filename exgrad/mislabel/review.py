"""What a person who checks labels can ask of a `Tracker` and of a `MislabelDetector`."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from exgrad.checks import require_count
from exgrad.errors import ExgradError
from exgrad.mislabel import spot_check
from exgrad.mislabel.findings import Findings
from exgrad.mislabel.reranking import rerank


class Reviewable(ABC):
    @abstractmethod
    def _judged(self) -> Findings: ...

    def audit_rows(self, size: int = spot_check.AUDIT_SIZE, *, seed: int | None = None) -> NDArray[Any]:
        """Rows for a person to check, in random order: from all over the ranking, and a few more from its top.

        They follow from `seed`, or else from that of the run. A larger audit holds every smaller one.
        """
        findings = self._judged()
        seed = findings.seed if seed is None else require_count(seed, "seed", least=0)
        return spot_check.draw_sample(findings.ranking, require_count(size, "size"), seed).examples

    def audited_rate(self, rows: Any, wrong: Any) -> spot_check.AuditedRate:
        """The share of wrong labels in all the data (`.value`), with its 95% interval (`.low`, `.high`).

        `rows` are those of `audit_rows` that were checked, and `wrong` holds True or False for each. Record no
        further checkpoint between the two calls, since the strata follow the scores.
        """
        ranking = self._judged().ranking
        return spot_check.audited_rate(ranking, *_checked(rows, wrong, len(ranking)))

    def next_rows(self, rows: Any, wrong: Any, size: int = 20) -> NDArray[Any]:
        """The `size` unchecked rows that are now most likely wrong, best first; with no verdict, the top scores.

        `rows` are all that were checked so far, and `wrong` holds True or False for each. They fit

            logit P(wrong) = Φ⁻¹(the score's quantile) − 1.28 + w · x,    w ~ N(0, I),

        where x holds the signals' ranks, the label, the suggestion and the neighbours with the same label.
        """
        findings = self._judged()
        return rerank(findings, *_checked(rows, wrong, len(findings.rows)))[: require_count(size, "size")]


def _checked(rows: Any, wrong: Any, size: int) -> tuple[NDArray[Any], NDArray[Any]]:
    rows, wrong = np.asarray(rows), np.asarray(wrong)
    in_range = not rows.size or (rows.dtype.kind in "iu" and rows.min() >= 0 and rows.max() < size)
    if rows.ndim != 1 or not in_range:
        raise ExgradError(f"rows is not a list of row numbers from 0 to {size - 1}. Pass the checked rows.")
    if len(np.unique(rows)) < len(rows):
        raise ExgradError("rows names a row twice, which would count it double. Pass each row once.")
    if wrong.shape != rows.shape or not all(verdict in (0, 1) for verdict in wrong.tolist()):
        raise ExgradError(
            f"wrong has shape {wrong.shape} and type {wrong.dtype}, not one True or False for each of the "
            f"{len(rows)} rows. Pass True where the label is wrong, and leave unchecked rows out of both."
        )
    return rows.astype(np.int64), wrong.astype(bool)
