"""Hugging Face's folders: pictures with a metadata file in the folder or in each split's, or Parquet shards."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import pandas as pd

from exgrad.errors import ExgradError
from exgrad.mislabel.files.data_file import DataFile, Edits
from exgrad.mislabel.files.folder import copying
from exgrad.mislabel.files.names import MissingName, are_splits
from exgrad.mislabel.findings import some

_METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
_SHARD = re.compile(r"(\w+)-\d{5}-of-\d{5}")


def _split(file: Path) -> str:
    """As in train-00000-of-00002.parquet, train.parquet or train/0000.parquet."""
    shard = _SHARD.match(file.name)
    names = [name for name in (*file.parent.parts, file.stem) if are_splits([name])]
    return shard[1] if shard else "".join(names[-1:])


def table_parts(folder: Path, files: list[Path]) -> list[Path]:
    """Those of `files`, which count from `folder`, that hold its table."""
    metadata = [file for file in files if file.name in _METADATA]
    shards = [file for file in files if file.suffix == ".parquet" and _split(file) and not metadata]
    subsets = {Path(*(name for name in file.parent.parts if not are_splits([name]))) for file in shards}
    if len(subsets) > 1:
        names = some(sorted(subset.as_posix() for subset in subsets))
        raise ExgradError(f"{folder} holds several data sets, in {names}. Pass the folder of one.")
    return metadata or shards


def join_parts(folder: Path, files: list[Path], read: Callable[[Path], DataFile]) -> DataFile:
    """One table of all parts that have labels, with paths that count from `folder`."""
    parts, errors = {}, []
    for file in files:
        try:
            parts[file] = read(folder / file)
        except MissingName as error:  # as in many a test split
            errors.append(error)
    if not parts:
        raise errors[0]
    start = 0
    for file, part in parts.items():  # rows are counted on from one part to the next
        part.inputs.index += start
        part.answers["row"] += start
        part.void = {start + row for row in part.void}
        start += len(part.inputs)
        for name, cells in part.inputs.filter(regex="(^|_)file_name$").items():
            part.inputs[name] = [cell and (file.parent / str(cell).strip()).as_posix() for cell in cells]
    notes = [*dict.fromkeys(note for part in parts.values() for note in part.notes)]
    splits = [_split(file) for file, part in parts.items() for _ in part.inputs.index]
    return replace(
        next(iter(parts.values())),
        inputs=pd.concat([part.inputs for part in parts.values()]),
        answers=pd.concat([part.answers for part in parts.values()], ignore_index=True),
        write=partial(_write, folder, parts),
        notes=notes + [f"Left out: {error}" for error in errors],
        lines=None,
        void={row for part in parts.values() for row in part.void},
        splits=splits if len(set(splits)) > 1 else None,
    )


def _write(folder: Path, parts: dict[Path, DataFile], target: Path, edits: Edits) -> None:
    """A dropped row takes its picture along, unless another row names it too."""
    pictures = pd.concat([part.inputs.get("file_name", pd.Series()) for part in parts.values()]).dropna()
    is_dropped = pictures.index.isin(list(edits.dropped))
    gone = set(pictures[is_dropped]) - set(pictures[~is_dropped])
    edited = edits.dropped | {row for row, *_ in edits.cells}
    parts = {file: part for file, part in parts.items() if not edited.isdisjoint(part.inputs.index)}
    with copying(folder, target, {folder / name for name in (*gone, *parts)}) as draft:
        for file, part in parts.items():
            rows = part.inputs.index
            cells = [(row - rows[0], column, value) for row, column, value in edits.cells if row in rows]
            dropped = frozenset(row - rows[0] for row in edits.dropped if row in rows)
            (draft / file).parent.mkdir(parents=True, exist_ok=True)
            part.write(draft / file, Edits(cells, dropped, edits.notes))
