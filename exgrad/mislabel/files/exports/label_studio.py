"""Label Studio. In JSON, a task has its `data`, and `annotations` in which `result` holds an answer per question."""

from pathlib import Path
from typing import Any

import pandas as pd

from exgrad.errors import ExgradError
from exgrad.mislabel.files.names import fold, label_text, tidy
from exgrad.mislabel.files.refusals import reading
from exgrad.mislabel.findings import some


def _key(task: dict[str, Any]) -> str:
    return "annotations" if "annotations" in task else "completions"  # the older name


def is_task(record: dict[str, Any]) -> bool:
    return isinstance(record.get("data"), dict) and isinstance(record.get(_key(record)), list)


def read_answers(tasks: list[Any], label: str | None, path: Path) -> tuple[str, pd.DataFrame]:
    """The question that `label` names, or else the only one, and its answers. Skips and predictions do not count."""
    questions: dict[str, list[tuple[int, str, Any, str]]] = {}
    with reading(path, "read as Label Studio's tasks", "Export them again as JSON."):
        for row, task in enumerate(tasks):
            for number, annotation in enumerate(task.get(_key(task)) or []):
                who = annotation.get("completed_by") or f"annotation {number + 1}"
                who = who.get("email") or who.get("id") if isinstance(who, dict) else who
                skipped = annotation.get("was_cancelled") or annotation.get("skipped")
                for place, result in enumerate([] if skipped else annotation["result"]):
                    if "value" in result and result.get("type") != "textarea":  # no relation, and no comment
                        answer = row, f"{_key(task)}.{number}.result.{place}.value", result["value"], str(who)
                        questions.setdefault(tidy(result["from_name"]), []).append(answer)
    named = [name for name in questions if fold(name) == fold(label or "label")]
    fitting = named if named or label else list(questions)
    if len(fitting) != 1:
        raise ExgradError(
            f"The annotations in {path} answer {some(list(questions)) or 'no question with a label'}. Name the "
            "question whose answers are the labels: --label NAME."
        )
    return fitting[0], pd.DataFrame(questions[fitting[0]], columns=["row", "column", "stored", "annotator"])


def unannotated(table: pd.DataFrame) -> set[int]:
    """CSV and JSON-MIN have a row per annotation, and one for each task that has none."""
    is_export = "annotation_id" in table and "lead_time" in table
    return set(table.index[table["annotation_id"].map(label_text) == ""]) if is_export else set()
