"""From decisions.csv to the edits that it asks for. All decisions must fit the data, or none is taken."""

import re
from contextlib import suppress
from pathlib import Path

from exgrad.errors import ExgradError
from exgrad.mislabel.corrections.copies.edits import Edits, Label
from exgrad.mislabel.corrections.decisions import DOWNLOADED, DataLabels, Decision, read_decisions
from exgrad.mislabel.corrections.matching import Data, find_rows
from exgrad.mislabel.files.names import fold

# Browsers name further downloads "decisions (1).csv", "decisions(1).csv" or "decisions-1.csv".
_NUMBERED = re.compile(r"^(.*?)(?:(?: ?\(|-)(\d{1,2})\)?)?\Z", re.DOTALL)


def edits_for(path: Path, data: Data) -> tuple[Edits, list[str]]:
    """What the decisions in `path` change, and notes."""
    decisions, labels = read_decisions(path), data.labels
    if newer := _newer_download(path, decisions, data):
        raise ExgradError(
            f'{newer} is newer than {path}, and holds other decisions on this data. Pass --apply "{newer}". '
            "If you do mean the older file, move the newer one to another folder."
        )
    rows = find_rows(path, decisions, data)
    outcomes: dict[int, Label | None] = {}
    for made, row in rows.items():
        outcome = _outcome(path, made, labels, labels.values[row])
        if outcomes.setdefault(row, outcome) != outcome:
            raise ExgradError(f"{path} has two different decisions for row {row}. Delete one of them.")
    dropped = frozenset(row for row, outcome in outcomes.items() if outcome is None)
    if len(dropped) == len(labels.values):
        raise ExgradError(f"{path} drops every row, so nothing would be left. Keep at least one.")
    changed = {row: new for row, new in outcomes.items() if new is not None and new != labels.values[row]}
    counts = {
        "Rows that have moved since the report, and were found by their content": sum(
            made.number != row for made, row in rows.items()
        ),
        "Decisions without a fingerprint, checked by row number and label only": sum(
            not (made.fingerprint or made.input_fingerprint) for made in rows
        ),
    }
    return Edits(changed, dropped), [f"{title}: {count:,}." for title, count in counts.items() if count]


def _newer_download(path: Path, decisions: list[Decision], data: Data) -> Path | None:
    def age(file: Path) -> float:
        """Files that were copied together have about the same time, so the number in the name counts too."""
        return float(-file.stat().st_mtime - int(_NUMBERED.findall(file.stem)[0][1] or 0))

    names = {"decisions", _NUMBERED.findall(path.stem)[0][0]}
    for other in sorted(filter(Path.is_file, path.parent.glob("*.csv")), key=age):
        if age(other) >= age(path):
            break
        with suppress(ExgradError, OSError), other.open("rb") as file:  # not decisions, or not on this data
            if _NUMBERED.findall(other.stem)[0][0] in names or DOWNLOADED.match(file.read(60)):
                theirs = read_decisions(other)
                if not ({made.data for made in theirs} & {made.data for made in decisions}) - {""}:
                    find_rows(other, theirs, data)
                return None if {made[:4] for made in theirs} == {made[:4] for made in decisions} else other
    return None


def _outcome(path: Path, made: Decision, labels: DataLabels, present: Label) -> Label | None:
    """The row's label from now on, or None if it is dropped."""
    match fold(made.decision):
        case "keep":
            return present
        case "drop":
            return None
        case "relabel":
            new = labels.read(made.new_label)
            if objection := labels.objection(new):
                raise ExgradError(f"{path} relabels row {made.row} as {made.new_label!r}, {objection}")
            return new
    raise ExgradError(
        f"{path} has the decision {made.decision!r} for row {made.row}. Write 'keep', 'relabel' or 'drop'."
    )
