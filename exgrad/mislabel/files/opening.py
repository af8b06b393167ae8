"""From a path to its content, by the reader that its name calls for."""

from pathlib import Path

from exgrad.errors import ExgradError
from exgrad.mislabel.files.arrays import read_npz
from exgrad.mislabel.files.data_file import DataFile, ReadOptions
from exgrad.mislabel.files.delimited import read_delimited
from exgrad.mislabel.files.exports.hugging_face import join_parts, table_parts
from exgrad.mislabel.files.exports.label_studio import unannotated
from exgrad.mislabel.files.folder import read_folder, walk
from exgrad.mislabel.files.images import ENDINGS
from exgrad.mislabel.files.json_records import read_json
from exgrad.mislabel.files.names import MissingName, are_splits
from exgrad.mislabel.files.parquet import read_parquet
from exgrad.mislabel.files.token_labels import labels_of_tokens
from exgrad.mislabel.files.weka import read_arff
from exgrad.mislabel.files.workbook import read_workbook

_TEXT_READERS = {
    **dict.fromkeys([".csv", ".tsv", ".tab", ".txt", ".data", ".dat"], read_delimited),
    **dict.fromkeys([".train", ".valid", ".val", ".dev", ".test", ".ft"], read_delimited),  # fastText's
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], read_json),
    ".arff": read_arff,
}
_BINARY_READERS = {".parquet": read_parquet, ".pq": read_parquet, ".xlsx": read_workbook, ".npz": read_npz}


def open_file(path: Path, options: ReadOptions) -> DataFile:
    if not path.exists():
        raise ExgradError(f"{path} does not exist. Check the path.")
    if path.is_dir():
        return _open_folder(path, options)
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
    file = reader(path, options)
    if reader in (read_delimited, read_json):
        file.void |= unannotated(file.inputs)
    return file


def _open_folder(folder: Path, options: ReadOptions) -> DataFile:
    files = [file.relative_to(folder) for file in walk(folder)]
    if parts := table_parts(folder, files):
        try:
            return join_parts(folder, parts, lambda part: open_file(part, options))
        except MissingName:  # the subfolders may be the classes, beside a table of captions
            classes = {file.parent.name for file in files if file.suffix.lower() in ENDINGS}
            if options.label or len(classes) < 2 or are_splits(classes):
                raise
    return read_folder(folder, files)
