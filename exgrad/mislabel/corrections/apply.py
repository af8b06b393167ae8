"""`--apply`: a copy of the data in which only the decided rows differ. All decisions must fit, or none is taken."""

import os
import re
import shlex
from contextlib import nullcontext
from pathlib import Path

import pandas as pd

from exgrad.atomic import replacing
from exgrad.errors import ExgradError
from exgrad.mislabel.corrections.decisions import DataLabels, Decision, Label, later_downloads, read_decisions
from exgrad.mislabel.corrections.matching import find_rows
from exgrad.mislabel.files.data_file import Edits, ReadOptions
from exgrad.mislabel.files.dataset import Dataset
from exgrad.mislabel.files.image_table import image_files
from exgrad.mislabel.files.names import fold
from exgrad.mislabel.files.spelling import new_cells


def apply_command(path: Path, options: ReadOptions, out: Path, pictures: list[str] | None) -> str:
    """The command that corrects `path`, to be run wherever decisions.csv is."""
    path, out = Path(os.path.abspath(path)), out.resolve()
    # A folder cannot hold its own copy, and a table's paths count from where the table is.
    relative = pd.DataFrame([name for name in (pictures or [])[:1] if not os.path.isabs(name)])
    lie_beside = path.is_file() and os.access(path.parent, os.W_OK) and image_files(relative, path)
    if out.is_relative_to(path.resolve()) or lie_beside:
        out = path.parent
    words = ["exgrad", "mislabels", str(path)]
    for name, value in options._asdict().items():
        if name != "ignore" and value != ReadOptions._field_defaults[name]:
            words += [f"--no-{name}"] if value is False else [f"--{name}", "tab" if value == "\t" else value]
    for name in options.ignore if options.annotator else ():  # they decide which rows are one item
        words += ["--ignore", name]
    return " ".join(map(_quoted, [*words, "--apply", "decisions.csv", "--out", str(out)]))


def _quoted(word: str) -> str:
    if os.name != "nt":
        return shlex.quote(word)
    return word if re.fullmatch(r"[\w.:\\/-]+", word) else '"' + word.replace('"', '""') + '"'


def write_corrected_copy(path: Path, options: ReadOptions, download: Path, out: Path) -> list[str]:
    """Returns what to tell the user. `out` is a folder, or a file of `path`'s type."""
    copy = _place_of_copy(path, out, download)
    decisions = read_decisions(download)
    data = Dataset(path, options._replace(as_text=any(made.input_fingerprint for made in decisions)))
    if isinstance(data.inputs, pd.Series) and options.task != "classification":
        raise ExgradError(f"The labels in {path} are its subfolders, which are classes. Leave out --task.")
    labels = DataLabels(data)
    _require_newest(download, decisions, labels)
    edits = _edits(download, find_rows(download, decisions, labels), labels)
    with nullcontext([copy]) if path.is_dir() else replacing(copy) as (draft,):
        data.file.write(draft, edits)
    pictures = image_files(data.inputs, path) if data.is_table and path.is_file() else {}
    if pictures and image_files(data.inputs, copy).keys() != pictures.keys():
        edits.notes.append(f"The copy's paths still count from {path.resolve().parent}. Move it there.")
    changed = _counted(len(edits.cells), "vote" if data.has_votes else "label")
    dropped = f", dropped {_counted(len(edits.dropped), 'row')}" if edits.dropped else ""
    return [f"Changed {changed}{dropped}, and wrote {copy}", *(f"Note: {note}" for note in edits.notes)]


def _counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _place_of_copy(path: Path, out: Path, download: Path) -> Path:
    if path.is_dir():
        copy = out / f"{Path(os.path.abspath(path)).name}.corrected"
        if copy.resolve().is_relative_to(path.resolve()):
            raise ExgradError(f"The copy would lie inside {path}. Choose another folder with --out.")
        return copy
    ending = "".join(path.suffixes[-2:]) if path.suffix.lower() == ".gz" else path.suffix
    names_file = out.name.lower().endswith(ending.lower()) and not out.is_dir()
    copy = out if names_file else out / f"{path.name.removesuffix(ending)}.corrected{ending}"
    if copy.resolve().exists() and any(map(copy.resolve().samefile, filter(Path.exists, (path, download)))):
        raise ExgradError(f"The corrected copy would overwrite {copy}. Choose another name with --out.")
    return copy


def _require_newest(path: Path, decisions: list[Decision], labels: DataLabels) -> None:
    for other in later_downloads(path):
        try:
            theirs = read_decisions(other)
            if not ({made.data for made in theirs} & {made.data for made in decisions}) - {""}:
                find_rows(other, theirs, labels)
        except (ExgradError, OSError):  # not decisions, or not on this data
            continue
        if {made[:4] for made in theirs} == {made[:4] for made in decisions}:
            return
        raise ExgradError(
            f'{other} is newer than {path}, and holds other decisions on this data. Pass --apply "{other}". '
            "If you do mean the older file, move the newer one to another folder."
        )


def _edits(path: Path, rows: dict[Decision, int], labels: DataLabels) -> Edits:
    """A decision sets every answer on its item: the row's one label, or all votes."""
    outcomes: dict[int, Label | None] = {}
    for made, row in rows.items():
        outcome = _outcome(path, made, labels, row)
        if outcomes.setdefault(row, outcome) != outcome:
            raise ExgradError(f"{path} has two different decisions for row {row}. Delete one of them.")
    data, dropped = labels.data, {item for item, outcome in outcomes.items() if outcome is None}
    decided = data.answers[data.answers["item"].isin(outcomes)]
    dropped |= set(decided["row"][decided["item"].isin(dropped)].tolist())
    if len(dropped) == len(data.inputs):
        raise ExgradError(f"{path} drops every row, so nothing would be left. Keep at least one.")
    changes = {
        place: outcomes[item]
        for place, item, old in decided[["item", "label"]].itertuples()
        if outcomes[item] not in (None, labels.as_value(old))
    }
    changed = decided.loc[list(changes)]
    values = new_cells(data.answers, changes, data.number_style)
    cells = list(zip(changed["row"].tolist(), changed["column"], values, strict=True))
    notes = []
    if moved := sum(made.number != row for made, row in rows.items()):
        notes.append(f"Rows that have moved since the report, and were found by their content: {moved:,}.")
    if unsure := sum(not (made.fingerprint or made.input_fingerprint) for made in rows):
        notes.append(f"Decisions without a fingerprint, checked by row number and label only: {unsure:,}.")
    return Edits(cells, frozenset(dropped), notes)


def _outcome(path: Path, made: Decision, labels: DataLabels, row: int) -> Label | None:
    """The row's label from now on, or None if it is dropped."""
    match fold(made.decision):
        case "keep":
            return labels.read(made.label) if labels.data.has_votes else labels.values[row]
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
