"""Label Studio's JSON: a task has its `data`, and `annotations` in which `result` holds an answer per question."""

from pathlib import Path
from typing import Any

from exgrad.errors import ExgradError
from exgrad.mislabel.files.names import fold
from exgrad.mislabel.files.table import Vote
from exgrad.mislabel.findings import some


def is_task(record: dict[str, Any]) -> bool:
    return isinstance(record.get("data"), dict) and isinstance(record.get("annotations"), list)


def read_answers(tasks: list[Any], label: str | None, path: Path) -> tuple[str, list[Vote]]:
    """The question that `label` names, or else the only one, and its answers. Skips and predictions do not count."""
    questions: dict[str, list[Vote]] = {}
    try:
        for row, task in enumerate(tasks):
            for number, annotation in enumerate(task.get("annotations") or []):
                who = annotation.get("completed_by", f"annotation {number + 1}")
                who = who.get("email") or who.get("id") if isinstance(who, dict) else who
                for at, result in enumerate([] if annotation.get("was_cancelled") else annotation["result"]):
                    if "value" in result:  # relations have none
                        vote = Vote(row, str(who), result["value"], f"annotations.{number}.result.{at}.value")
                        questions.setdefault(str(result["from_name"]), []).append(vote)
    except (AttributeError, KeyError, TypeError) as error:
        raise ExgradError(
            f"Task {row + 1} of {path} is not as Label Studio writes it ({error!r}). Export it again as JSON."
        ) from error
    named = [name for name in questions if fold(name) == fold(label or "label")]
    fitting = named if named or label else list(questions)
    if len(fitting) != 1:
        raise ExgradError(
            f"The annotations in {path} answer {some(list(questions)) or 'no question'}. Name the question whose "
            "answers are the labels: --label NAME."
        )
    return fitting[0], questions[fitting[0]]
