"""From a path to a table, by the reader that its name calls for."""

from pathlib import Path

import pandas as pd

from exgrad.errors import ExgradError
from exgrad.mislabel.files.delimited import read_delimited
from exgrad.mislabel.files.exports.hugging_face import join_parts, table_parts
from exgrad.mislabel.files.exports.label_cells import with_plain_labels
from exgrad.mislabel.files.images import ENDINGS
from exgrad.mislabel.files.json_records import read_json
from exgrad.mislabel.files.names import fold
from exgrad.mislabel.files.options import ReadOptions
from exgrad.mislabel.files.parquet import read_parquet
from exgrad.mislabel.files.splits import are_splits
from exgrad.mislabel.files.table import MissingLabels, TableFile
from exgrad.mislabel.files.token_labels import labels_of_tokens
from exgrad.mislabel.files.votes import with_vote_columns
from exgrad.mislabel.files.weka import read_arff
from exgrad.mislabel.files.workbook import read_workbook
from exgrad.mislabel.findings import some

_TEXT_READERS = {
    **dict.fromkeys([".csv", ".tsv", ".tab", ".txt", ".data", ".dat"], read_delimited),
    **dict.fromkeys([".train", ".valid", ".test", ".ft"], read_delimited),  # fastText's
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], read_json),
    ".arff": read_arff,
}
_BINARY_READERS = {".parquet": read_parquet, ".pq": read_parquet, ".xlsx": read_workbook}


def as_table(path: Path, options: ReadOptions) -> TableFile | None:
    """None for an .npz, and for a folder whose classes are its subfolders, if only beside a table of captions."""
    if not path.is_dir():
        return None if path.suffix.lower() == ".npz" and path.exists() else open_table(path, options)
    try:
        return open_table(path, options) if table_parts(path) else None
    except MissingLabels:
        folders = {file.parent.name for file in path.rglob("*") if file.suffix.lower() in ENDINGS}
        if options.label or len(folders) < 2 or are_splits(folders):
            raise
        return None


def open_table(path: Path, options: ReadOptions) -> TableFile:
    if not path.exists():
        raise ExgradError(f"{path} does not exist. Check the path.")
    if path.is_dir():
        return join_parts(path, lambda part: open_table(part, options))
    ending = Path(path.name.lower().removesuffix(".gz")).suffix
    if ending in (".conll", ".conllu", ".iob", ".iob2", ".bio"):
        raise labels_of_tokens(path)
    reader = _TEXT_READERS.get(ending) or _BINARY_READERS.get(path.suffix.lower())
    if reader is None:
        raise ExgradError(
            f"{path} is not of a type that can be read, going by its name. Save it as .csv, .tsv, .json, "
            ".jsonl or .arff (each also as .gz), .parquet, .xlsx or .npz, or pass a folder of images. Pickles "
            "are never loaded."
        )
    return with_plain_labels(with_vote_columns(reader(path, options), options, path), options.task)


def used_columns(table: TableFile, options: ReadOptions, path: Path) -> pd.DataFrame:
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
