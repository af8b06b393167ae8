"""The result files: what summary.json and scores.csv hold."""

import json
import re
from collections import Counter
from typing import Any

import numpy as np
import pandas as pd

from exgrad.mislabel.findings import Findings

FORMAT_VERSION = 1
RESULT_FILES = ("report.html", "summary.json", "scores.csv")
# These columns keep their places in every task, and new ones come after them.
_FIRST_SIGNALS = (
    "noise_odds",
    "aum",
    "neighbour_cosine",
    "vog",
    "loss_vog",
    "gradient_variance",
    "self_influence",
    "gradient_norm",
)
_FORMULA = re.compile(r"(?![+-]\d+([.,]\d+)?\Z|-\d(\.\d+)?e[+-]\d+\Z)'*\s*[=+\-@\t\r]")


def as_cell(text: str) -> str:
    """Text that no spreadsheet takes for a formula. Plain numbers, such as the label -1, need no guard."""
    return "'" + text if _FORMULA.match(text) else text


def summarise(findings: Findings) -> dict[str, Any]:
    flagged, groups = findings.flagged, findings.duplicate_groups()
    suspects = np.flatnonzero(flagged).tolist() if findings.classes else []
    pairs = Counter((findings.label_text(example), findings.suggested_text(example)) for example in suspects)
    duplicates = {
        "groups": len(groups),
        "rows": sum(map(len, groups)),
        "conflicting": len(findings.conflicts()),
        "across_splits": len(findings.across_splits()),
    }
    return {
        "format_version": FORMAT_VERSION,
        "source": findings.source,
        "seed": findings.seed,
        "rows": len(findings.rows) + len(findings.unlabelled_rows),
        "labelled": len(findings.rows),
        "unlabelled": len(findings.unlabelled_rows),
        "flagged": int(flagged.sum()),
        "estimated_noise_rate": findings.noise_rate,
        "model": findings.model,
        "held_out_accuracy": findings.held_out_accuracy,
        "held_out_rows": findings.held_out_rows,
        "checkpoints": findings.margins.shape[1],
        "signals": list(findings.signals.columns),
        "notes": findings.notes,
        "classes": _class_records(findings) if findings.classes else [],
        "confusions": [
            {"label": a, "suggested_label": b, "rows": rows} for (a, b), rows in pairs.most_common()
        ],
        "unlabelled_rows": findings.unlabelled_rows,
        "task": findings.task,
        "noise_rate_is_lower_bound": True,
        "held_out_r2": findings.held_out_r2,
        "duplicates": None if findings.duplicates is None else duplicates,
        "annotators": annotator_records(findings),
        "splits": None if findings.splits is None else dict(Counter(findings.splits)),
    }


def annotator_records(findings: Findings) -> Any:
    if findings.annotators is None:
        return None
    table = findings.annotators.set_axis(findings.annotators.index.to_flat_index().map(str))
    return json.loads(table.reset_index(names="annotator").to_json(orient="records", double_precision=4))


def _class_records(findings: Findings) -> list[dict[str, Any]]:
    labels = findings.labels
    rows, classes = labels.nonzero() if labels.ndim == 2 else (labels >= 0, labels[labels >= 0])
    sizes, flagged = Counter(classes.tolist()), Counter(classes[findings.flagged[rows]].tolist())
    return [
        {"label": name, "rows": sizes[place], "flagged": flagged[place]}
        for place, name in enumerate(findings.classes)
        if sizes[place] or findings.task != "tokens"  # not a whole vocabulary
    ]


def score_table(findings: Findings) -> pd.DataFrame:
    def cells(texts: Any) -> pd.Series:
        return pd.Series([as_cell(text) for text in texts], dtype=object)

    examples = range(len(findings.rows))
    columns = {
        "row": findings.rows,
        "label": cells(map(findings.label_text, examples)),
        "suggested_label": cells(map(findings.suggested_text, examples)),
        "score": findings.scores,
        "flagged": findings.flagged,
        **{name: findings.signals.get(name, np.nan) for name in _FIRST_SIGNALS},
        "path": findings.paths and cells(findings.paths),
        **dict(findings.signals.items()),
        "duplicate_group": findings.duplicates,
        "split": findings.splits and cells(findings.splits),
        "line": findings.lines,
    }
    filled = {name: values for name, values in columns.items() if values is not None}
    return pd.DataFrame(filled).iloc[findings.ranking]
