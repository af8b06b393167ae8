"""Parquet. A copy keeps the schema, unless a new value does not fit the label's type."""

import json
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from exgrad.data import require
from exgrad.mislabel.files.data_file import DataFile, Edits, ReadOptions, answers_in
from exgrad.mislabel.files.refusals import MAX_ARRAY_BYTES, no_rows, reading, require_size
from exgrad.mislabel.files.table import column_names, label_columns
from exgrad.mislabel.findings import some


def load_parquet(path: Path) -> Any:
    parquet = require("pyarrow.parquet", extra="files")
    with reading(path, "read as Parquet", "Save or copy it again."), parquet.ParquetFile(path) as file:
        about = file.metadata
        stored = sum(about.row_group(group).total_byte_size for group in range(about.num_row_groups))
        require_size(path, MAX_ARRAY_BYTES, max(stored, 8 * about.num_rows * about.num_columns))
        return file.read()


def read_parquet(path: Path, options: ReadOptions) -> DataFile:
    table = load_parquet(path)
    if table.num_rows == 0:
        raise no_rows(path)
    labels = label_columns(table.column_names, options.label_column, path)
    others = table.drop_columns(labels).flatten()
    others = others.rename_columns(column_names(others.column_names))
    inputs = others.to_pandas(ignore_metadata=True, date_as_object=False)
    answers, notes = answers_in({name: table[name].to_pylist() for name in labels}), []
    # Hugging Face stores classes as numbers, with -1 for none, and their names apart.
    with suppress(AttributeError, KeyError, TypeError, ValueError):
        feature = json.loads(table.schema.metadata[b"huggingface"])["info"]["features"][labels[0]]
        names = feature.get("feature", feature)["names"]
        notes = [f"The file names its classes, from 0 on: {some(names, 30)}."]
        answers.loc[answers["stored"] == -1, "stored"] = None
    return DataFile(inputs, labels, partial(_write, path), notes, answers=answers)


def _write(source: Path, target: Path, edits: Edits) -> None:
    table = load_parquet(source)
    for name in {column for _, column, _ in edits.cells}:
        changes = {row: value for row, column, value in edits.cells if column == name}
        table = _with_values(table, name, changes)
    kept = np.isin(np.arange(len(table)), list(edits.dropped), invert=True)
    require("pyarrow.parquet", extra="files").write_table(table.filter(kept), target)


def _with_values(table: Any, name: str, changes: dict[int, Any]) -> Any:
    arrow, old, values = require("pyarrow", extra="files"), table[name], list(changes.values())
    are_numbers = all(isinstance(value, int | float) for value in values)
    try:
        # Numbers go through a checked cast, as a plain conversion would cut 3.5 down to 3.
        new = arrow.array(values).cast(old.type) if are_numbers else arrow.array(values, old.type)
    except arrow.ArrowException:
        new = arrow.array(values, arrow.float64() if are_numbers else None)
        old = old.cast(new.type, safe=False)
        if noted := table.schema.pandas_metadata:  # or pandas would cast the column back
            noted["columns"] = [column for column in noted["columns"] if column["name"] != name]
            table = table.replace_schema_metadata(table.schema.metadata | {b"pandas": json.dumps(noted)})
    sources = np.arange(len(old))
    sources[list(changes)] = len(old) + np.arange(len(values))
    labels = arrow.chunked_array([*old.chunks, new]).take(sources)
    return table.set_column(table.column_names.index(name), table.field(name).with_type(labels.type), labels)
