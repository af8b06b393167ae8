"""From a file or a folder to examples and their labels."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from exgrad.errors import ExgradError
from exgrad.mislabel import fingerprints
from exgrad.mislabel.features.examples import Examples, as_examples, with_columns
from exgrad.mislabel.files.arrays import read_npz
from exgrad.mislabel.files.cells import interpret
from exgrad.mislabel.files.contents import folder_fingerprints, table_fingerprints
from exgrad.mislabel.files.delimited import read_delimited
from exgrad.mislabel.files.folder import list_images
from exgrad.mislabel.files.image_table import take_pictures
from exgrad.mislabel.files.images import load_images
from exgrad.mislabel.files.json_records import read_json
from exgrad.mislabel.files.names import encodable, fold
from exgrad.mislabel.files.number_style import NumberStyle
from exgrad.mislabel.files.options import ReadOptions
from exgrad.mislabel.files.parquet import read_parquet
from exgrad.mislabel.files.splits import split_column
from exgrad.mislabel.files.table import TableFile
from exgrad.mislabel.files.targets import read_labels
from exgrad.mislabel.files.weka import read_arff
from exgrad.mislabel.files.workbook import read_workbook
from exgrad.mislabel.findings import some
from exgrad.mislabel.labels import Labels

_TEXT_READERS = {
    **dict.fromkeys([".csv", ".tsv", ".tab", ".txt", ".data", ".dat"], read_delimited),
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], read_json),
    ".arff": read_arff,
}
_BINARY_READERS = {".parquet": read_parquet, ".pq": read_parquet, ".xlsx": read_workbook}


class LabelledData(NamedTuple):
    """All but `size` and `notes` have one entry per labelled row."""

    examples: Examples
    labels: Labels
    rows: NDArray[Any]  # among all rows of the file
    fingerprints: NDArray[Any]
    size: int
    notes: list[str]
    paths: list[str] | None = None  # of images, as the folder or the table names them
    splits: list[str] | None = None
    lines: NDArray[Any] | None = None
    number_style: NumberStyle | None = None

    @property
    def unlabelled_rows(self) -> list[int]:
        return [int(row) for row in np.setdiff1d(np.arange(self.size), self.rows)]


def read_data(path: Path, options: ReadOptions) -> LabelledData:
    if not (path.is_dir() or (path.suffix.lower() == ".npz" and path.exists())):
        return _from_table(open_table(path, options), path, options)
    if options.ignore:
        raise ExgradError(f"{path} has no named columns that --ignore could leave out. Drop that option.")
    if path.is_dir():
        return _from_folder(path, options)
    values, cells = read_npz(path, options)
    rows, labels, notes = read_labels(cells, options)
    examples = as_examples(values[rows] if len(rows) < len(cells) else values, labels)
    return LabelledData(examples, labels, rows, fingerprints.of_inputs(values)[rows], len(cells), notes)


def open_table(path: Path, options: ReadOptions) -> TableFile:
    if not path.exists():
        raise ExgradError(f"{path} does not exist. Check the path.")
    ending = Path(path.name.lower().removesuffix(".gz")).suffix
    reader = _TEXT_READERS.get(ending) or _BINARY_READERS.get(path.suffix.lower())
    if reader is None:
        raise ExgradError(
            f"{path} is not of a type that can be read, going by its name. Save it as .csv, .tsv, .json, "
            ".jsonl or .arff (each also as .gz), .parquet, .xlsx or .npz, or pass a folder of images. Pickles "
            "are never loaded."
        )
    return reader(path, options)


def _from_folder(folder: Path, options: ReadOptions) -> LabelledData:
    files = list_images(folder)
    rows, labels, notes = read_labels(files.labels, options)
    names = [encodable(files.paths[row]) for row in rows]
    examples = load_images([folder / files.paths[row] for row in rows], names)
    contents = folder_fingerprints(folder, files)[rows]
    splits = files.splits and [encodable(files.splits[row]) for row in rows]
    return LabelledData(
        examples, labels, rows, contents, len(files.paths), files.notes + notes, names, splits
    )


def _from_table(table: TableFile, path: Path, options: ReadOptions) -> LabelledData:
    if options.task == "classification" and any(
        isinstance(cell, list) and len(cell) > 1 for cell in table.label_values
    ):
        raise ExgradError(f"The labels in {path} are lists, not one class per row. Pass --task multilabel.")
    rows, labels, label_notes = read_labels(table.labels, options, table.delimiter)
    pictures, features, notes = take_pictures(_without(table, options, path), path)
    values, cell_notes = interpret(features, options.decimal, table.delimiter)
    values = values.take(rows) if len(rows) < len(values) else values
    notes, splits, names = table.notes + notes + cell_notes + label_notes, None, None
    if (column := split_column(values)) is not None:
        splits = [cell.strip() if isinstance(cell, str) else "" for cell in values.pop(column)]
        notes.append(f"Read as the split of each row: {column!r}.")
    if pictures is None:
        examples = as_examples(values, labels)
    else:
        sources = [source for row in rows if (source := pictures.sources[row]) is not None]
        if len(sources) < len(rows):
            without = [int(row) for row in rows if pictures.sources[row] is None]
            raise ExgradError(
                f"In {path}, these rows have a label but no picture: {some(without)}. Remove them."
            )
        names = [pictures.names[row] for row in rows]
        examples = with_columns(load_images(sources, names), values, labels)
    examples.show_cells(features.select_dtypes(exclude="number").take(rows))
    style = (
        NumberStyle.of(table.labels, options.decimal, table.delimiter)
        if options.task == "regression"
        else None
    )
    contents = table_fingerprints(table, path)[rows]
    lines = None if table.lines is None else np.array(table.lines)[rows]
    return LabelledData(
        examples, labels, rows, contents, len(table.labels), notes, names, splits, lines, style
    )


def _without(table: TableFile, options: ReadOptions, path: Path) -> pd.DataFrame:
    features = table.features
    known = {fold(name) for name in features.columns} | {fold(table.label_name)}
    ignored = {
        fold(name)
        for entry in options.ignore
        for name in ([entry] if fold(entry) in known else entry.split(","))
    }
    if unknown := sorted(ignored - known - {""}):
        raise ExgradError(
            f"--ignore names {some(unknown)}, which {path} does not have. "
            f"Its other columns are {some(list(features.columns), 60)}."
        )
    return features.loc[:, [fold(name) not in ignored for name in features.columns]]
