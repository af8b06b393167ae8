"""The result files: summary.json and scores.csv, which are written together with the page."""

import json
import re
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from exgrad.mislabel.findings import Findings
from exgrad.mislabel.storage import replacing

FORMAT_VERSION = 1
RESULT_FILES = ("report.html", "summary.json", "scores.csv")
_FORMULA = re.compile(r"(?![+-]\d+([.,]\d+)?\Z)'*\s*[=+\-@\t\r]")


def as_cell(text: str) -> str:
    """Text that no spreadsheet takes for a formula. Plain numbers, such as the label -1, need no guard."""
    return "'" + text if _FORMULA.match(text) else text


def write_results(folder: Path, findings: Findings, page: str) -> None:
    contents = (
        page,
        json.dumps(summarise(findings), indent=2, allow_nan=False) + "\n",
        _score_table(findings).to_csv(index=False, float_format="%.8g", lineterminator="\r\n"),
    )
    with replacing(*(folder / name for name in RESULT_FILES)) as drafts:
        for draft, content in zip(drafts, contents, strict=True):
            draft.write_bytes(content.encode(errors="replace"))


def summarise(findings: Findings) -> dict[str, Any]:
    names, flagged = findings.classes, findings.flagged
    sizes = np.bincount(findings.labels, minlength=len(names))
    suspects = np.bincount(findings.labels[flagged], minlength=len(names))
    pairs = Counter(zip(findings.labels[flagged], findings.suggested[flagged], strict=True))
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
        "classes": [
            {"label": name, "rows": int(size), "flagged": int(count)}
            for name, size, count in zip(names, sizes, suspects, strict=True)
        ],
        "confusions": [
            {"label": names[given], "suggested_label": names[suggested], "rows": count}
            for (given, suggested), count in pairs.most_common()
        ],
        "unlabelled_rows": findings.unlabelled_rows,
    }


def _score_table(findings: Findings) -> pd.DataFrame:
    cells = np.array([as_cell(name) for name in findings.classes], dtype=object)
    verdicts = {
        "row": findings.rows,
        "label": cells[findings.labels],
        "suggested_label": cells[findings.suggested],
        "score": findings.scores,
        "flagged": findings.flagged,
    }
    table = pd.concat([pd.DataFrame(verdicts), findings.signals], axis=1)
    if findings.paths is not None:
        table["path"] = pd.Series([as_cell(path) for path in findings.paths], dtype=object)
    return table.iloc[findings.ranking]
