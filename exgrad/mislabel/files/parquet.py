"""Parquet."""

import json
from collections.abc import Mapping
from pathlib import Path

from exgrad.data import require
from exgrad.errors import ExgradError
from exgrad.mislabel.files.options import MAX_ARRAY_BYTES, ReadOptions, require_size
from exgrad.mislabel.files.table import TableFile, column_names, find_label, label_text, no_rows
from exgrad.mislabel.findings import some


def read_parquet(path: Path, options: ReadOptions) -> TableFile:
    arrow, parquet = require("pyarrow", extra="files"), require("pyarrow.parquet", extra="files")
    try:
        with parquet.ParquetFile(path) as file:
            about = file.metadata
            stored = sum(about.row_group(group).total_byte_size for group in range(about.num_row_groups))
            require_size(path, max(stored, 8 * about.num_rows * about.num_columns), MAX_ARRAY_BYTES)
            table = file.read()
    except (arrow.ArrowException, OSError) as error:
        raise ExgradError(
            f"{path} cannot be read as Parquet ({error}). Check that it was saved whole."
        ) from error
    if table.num_rows == 0:
        raise no_rows(path)
    place = find_label(table.column_names, options.label_column, path)
    labels = table.column(place)
    others = table.remove_column(place).flatten()
    features = others.rename_columns(column_names(others.column_names)).to_pandas(
        ignore_metadata=True, date_as_object=False
    )

    name, values = table.column_names[place], labels.to_pylist()
    classes = _class_names(table.schema.metadata or {}, name)
    if classes:
        values = [None if value == -1 else value for value in values]
    notes = [f"The file names its classes, from 0 on: {some(classes, 30)}."] if classes else []
    texts = list(map(label_text, values))
    return TableFile("parquet", features, values, texts, name, place, notes, columns=table.column_names)


def _class_names(metadata: Mapping[bytes, bytes], label: str) -> list[str]:
    """Hugging Face stores classes as numbers, with -1 for none, and their names apart."""
    try:
        feature = json.loads(metadata[b"huggingface"])["info"]["features"][label]
        return list(feature.get("feature", feature)["names"])
    except (AttributeError, KeyError, TypeError, ValueError):
        return []
