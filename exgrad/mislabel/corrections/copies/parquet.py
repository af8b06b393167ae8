"""Parquet files keep their schema, unless a new value does not fit the label's type."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from exgrad.data import require
from exgrad.mislabel.corrections.copies.edits import Edits, by_column
from exgrad.mislabel.files.table import TableFile


def write_parquet(source: Path, target: Path, table: TableFile, edits: Edits) -> None:
    arrow, parquet = require("pyarrow", extra="files"), require("pyarrow.parquet", extra="files")
    with parquet.ParquetFile(source) as file:
        whole = file.read()
    for column, labels in by_column(table, edits):
        whole = _with_labels(arrow, whole, column, labels)
    parquet.write_table(
        whole.filter(np.isin(np.arange(len(whole)), list(edits.dropped), invert=True)), target
    )


def _with_labels(arrow: Any, whole: Any, table: TableFile, changes: dict[int, Any]) -> Any:
    old, values = whole.column(table.label_place), list(changes.values())
    try:
        # Numbers go through a checked cast, as a plain conversion would cut 3.5 down to 3.
        are_numbers = all(isinstance(value, int | float) for value in values)
        new = arrow.array(values).cast(old.type) if are_numbers else arrow.array(values, old.type)
    except arrow.ArrowException:
        new = arrow.array(values, arrow.float64() if are_numbers else None)
        old = old.cast(new.type, safe=False)
        whole = whole.replace_schema_metadata(_without_type(whole.schema.metadata or {}, table.label_name))
    sources = np.arange(len(old))
    sources[list(changes)] = len(old) + np.arange(len(values))
    labels = arrow.chunked_array([*old.chunks, new]).take(sources)
    return whole.set_column(table.label_place, whole.field(table.label_place).with_type(labels.type), labels)


def _without_type(metadata: dict[bytes, Any], name: str) -> dict[bytes, Any]:
    """pandas would cast the column back to the type that it noted."""
    if b"pandas" not in metadata:
        return metadata
    noted = json.loads(metadata[b"pandas"])
    noted["columns"] = [column for column in noted["columns"] if column["name"] != name]
    return metadata | {b"pandas": json.dumps(noted)}
