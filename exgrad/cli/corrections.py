"""`--apply`: a copy of a table in which only the relabelled cells differ."""

from pathlib import Path

from exgrad.cli.readers import open_table
from exgrad.cli.readers.delimited import read_delimited
from exgrad.cli.readers.options import ReadOptions
from exgrad.cli.readers.table import fold, tidy
from exgrad.errors import ExgradError
from exgrad.mislabel.findings import some
from exgrad.mislabel.results import as_cell
from exgrad.mislabel.storage import replacing

_COLUMNS = ["row", "label", "decision", "new_label"]


def write_corrected_copy(path: Path, options: ReadOptions, decisions: Path, out: Path) -> tuple[Path, int]:
    """Returns the copy's path, and how many labels changed. `out` is a folder, or a file of `path`'s type."""
    table = open_table(path, options)
    ending = "".join(path.suffixes[-2:]) if path.suffix.lower() == ".gz" else path.suffix
    copy = out / f"{path.name.removesuffix(ending)}.corrected{ending}"
    if out.name.lower().endswith(ending.lower()) and not out.is_dir():
        copy = out
    if not decisions.is_file():
        raise ExgradError(f"{decisions} does not exist. Download decisions.csv from the report first.")
    if copy.resolve().exists() and any(copy.resolve().samefile(source) for source in (path, decisions)):
        raise ExgradError(f"The corrected copy would overwrite {copy}. Choose another name with --out.")
    changes = _changes(decisions, [tidy(label) for label in table.labels])
    with replacing(copy) as (draft,):
        table.write_copy(draft, changes)
    return copy, len(changes)


def _changes(path: Path, labels: list[str]) -> dict[int, int]:
    """For each row to relabel, a row that has the new label: copying its cell keeps type and spelling."""
    file = read_delimited(path, ReadOptions(label="label"), as_text=True)
    columns = file.features.rename(columns=lambda name: fold(name).replace(" ", "_")).assign(
        label=file.labels
    )
    if missing := [name for name in _COLUMNS if name not in columns]:
        raise ExgradError(
            f"{path} has no column {some(missing)}, so it is not a list of decisions. Download decisions.csv "
            f"from the report, or write one with the columns {', '.join(_COLUMNS)}."
        )
    holders = {label: row for row, label in reversed(list(enumerate(labels))) if label}
    names = {label: label for label in holders} | {as_cell(label): label for label in holders}
    chosen: dict[int, str] = {}
    for number, given, decision, new in columns[_COLUMNS].map(tidy).itertuples(index=False):
        digits = number.removesuffix(".0")
        if not digits.isdecimal() or int(digits) >= len(labels):
            raise ExgradError(
                f"{path} names row {number!r}, but the data has rows 0 to {len(labels) - 1}. "
                "Apply decisions to the file that they were made for."
            )
        row = int(digits)
        if names.get(given, given) != labels[row]:
            raise ExgradError(
                f"{path} says that row {row} is labelled {given!r}, but it is labelled {labels[row]!r}: the "
                "data has changed, or a spreadsheet rewrote the label. Apply decisions to the file they "
                "were made for."
            )
        if fold(decision) not in ("keep", "relabel", ""):
            raise ExgradError(
                f"{path} has the decision {decision!r} for row {row}. Write 'keep' or 'relabel'."
            )
        if fold(decision) == "relabel" and new not in names:
            raise ExgradError(
                f"{path} relabels row {row} as {new!r}, which is not a class of the data. "
                f"Choose one of {some(sorted(holders), 30)}."
            )
        label = names[new] if fold(decision) == "relabel" else labels[row]
        if chosen.setdefault(row, label) != label:
            raise ExgradError(f"{path} has two different decisions for row {row}. Delete one of them.")
    return {row: holders[label] for row, label in chosen.items() if label != labels[row]}
