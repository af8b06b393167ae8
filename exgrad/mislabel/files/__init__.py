"""From a file or a folder to examples and their labels."""

from collections.abc import Sequence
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
from exgrad.mislabel.files.folder import list_images
from exgrad.mislabel.files.image_table import take_pictures
from exgrad.mislabel.files.images import load_images
from exgrad.mislabel.files.names import encodable
from exgrad.mislabel.files.number_style import NumberStyle
from exgrad.mislabel.files.opening import as_table, used_columns
from exgrad.mislabel.files.opening import open_table as open_table
from exgrad.mislabel.files.options import ReadOptions
from exgrad.mislabel.files.splits import split_column
from exgrad.mislabel.files.table import TableFile
from exgrad.mislabel.files.targets import read_labels
from exgrad.mislabel.files.token_labels import require_whole_rows
from exgrad.mislabel.files.votes import find_items, vote_hints
from exgrad.mislabel.findings import some
from exgrad.mislabel.labels import Labels, as_votes


class LabelledData(NamedTuple):
    """Arrays and lists of texts, but for `notes`, have one entry per labelled row."""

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
    further_rows: Sequence[int] = ()  # those with further votes on the items in `rows`

    @property
    def unlabelled_rows(self) -> list[int]:
        return [int(row) for row in np.setdiff1d(np.arange(self.size), [*self.rows, *self.further_rows])]


def read_data(path: Path, options: ReadOptions) -> LabelledData:
    if table := as_table(path, options):
        return _from_table(table, path, options)
    if options.ignore or options.annotator or options.item:
        raise ExgradError(
            f"{path} has no named columns, as --ignore, --annotator and --item need. Leave those out."
        )
    if path.is_dir():
        return _from_folder(path, options)
    values, cells = read_npz(path, options)
    rows, labels, notes = read_labels(cells, options)
    examples = as_examples(values[rows] if len(rows) < len(cells) else values, labels)
    return LabelledData(examples, labels, rows, fingerprints.of_inputs(values)[rows], len(cells), notes)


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
    stored = [vote.value for vote in table.votes] or table.label_values
    require_whole_rows(stored, table.labels, table.features.shape[1], path)
    if wrong := next((cell for cell in stored if isinstance(cell, dict)), None):
        raise ExgradError(
            f"A label is {str(wrong)[:60]}, not a value or a list. Name one of its keys: --label."
        )
    if options.task == "classification" and any(isinstance(cell, list) and len(cell) > 1 for cell in stored):
        raise ExgradError(f"The labels in {path} are lists, not one class per row. Pass --task multilabel.")
    features, contents = used_columns(table, options, path), table_fingerprints(table, path)
    if items := find_items(table, features, options, path):
        features, contents, votes = items.features, items.fingerprints(contents), items.votes
        rows, numbers = np.unique(votes["item"], return_inverse=True)
        annotators, people = pd.factorize(votes["annotator"])
        labels, label_notes = as_votes(numbers, annotators, people, votes["label"].to_numpy()), items.notes
    else:
        rows, labels, label_notes = read_labels(table.labels, options, table.delimiter, table.unlabelled)
        label_notes += vote_hints(table, features) if options.task == "classification" else []
    pictures, features, notes = take_pictures(features, path)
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
    further = items.votes["row"].tolist() if items else []
    lines = None if table.lines is None else np.array(table.lines)[rows]
    return LabelledData(
        examples, labels, rows, contents[rows], len(table.labels), notes, names, splits, lines, style, further
    )
