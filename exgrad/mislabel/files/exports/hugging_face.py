"""Hugging Face's folders: pictures with a metadata file in the folder or in each split's, or Parquet shards."""

import re
from collections.abc import Callable
from pathlib import Path

import pandas as pd

from exgrad.mislabel.files.splits import are_splits
from exgrad.mislabel.files.table import MissingLabels, TableFile

_METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
_SHARD = re.compile(r"\w+-\d{5}-of-\d{5}.*\.parquet")


def table_parts(folder: Path) -> list[Path]:
    files = sorted(file for depth in ("*", "*/*", "*/*/*") for file in folder.glob(depth))
    files = [file for file in files if not any(part[0] in "._" for part in file.relative_to(folder).parts)]
    return [file for file in files if file.name in _METADATA or _SHARD.fullmatch(file.name)]


def join_parts(folder: Path, read: Callable[[Path], TableFile]) -> TableFile:
    """One table of all parts that have labels, with paths that count from `folder`."""
    parts, errors = {}, []
    for file in table_parts(folder):
        try:
            parts[file] = read(file)
        except MissingLabels as error:  # as in many a test split
            errors.append(error)
    if not parts:
        raise errors[0]
    frames, votes, unlabelled, start = [], [], set(), 0
    for file, part in parts.items():
        frame, within = part.features.copy(), file.relative_to(folder)
        for name in frame.filter(regex="(^|_)file_name$"):
            frame[name] = [cell and (within.parent / str(cell).strip()).as_posix() for cell in frame[name]]
        names = [name for name in (*within.parent.parts, file.name.split("-")[0]) if are_splits([name])]
        frames.append(
            frame.assign(split=names[-1]) if names and len(parts) > 1 and "split" not in frame else frame
        )
        votes += [vote._replace(row=start + vote.row) for vote in part.votes]
        unlabelled |= {start + row for row in part.unlabelled}
        start += len(frame)
    notes = [note for part in parts.values() for note in part.notes]
    return next(iter(parts.values()))._replace(
        features=pd.concat(frames, ignore_index=True),
        label_values=[value for part in parts.values() for value in part.label_values],
        labels=[label for part in parts.values() for label in part.labels],
        notes=[*dict.fromkeys(notes), *(f"Left out: {error}" for error in errors)],
        lines=None,
        votes=votes,
        unlabelled=frozenset(unlabelled),
        parts=tuple(parts.items()),
    )
