"""`--apply`: a copy of the data in which only the decided rows differ."""

import os
import re
import shlex
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import pandas as pd
from PIL import Image

from exgrad.atomic import replacing
from exgrad.errors import ExgradError
from exgrad.mislabel import fingerprints
from exgrad.mislabel.corrections.copies.arrays import write_npz
from exgrad.mislabel.corrections.copies.edits import Edits, spelled
from exgrad.mislabel.corrections.copies.folder import write_folder
from exgrad.mislabel.corrections.copies.tables import write_table
from exgrad.mislabel.corrections.decisions import DataLabels
from exgrad.mislabel.corrections.inputs import array_as_inputs, table_as_inputs
from exgrad.mislabel.corrections.matching import Data
from exgrad.mislabel.corrections.outcomes import edits_for
from exgrad.mislabel.corrections.votes import edits_for_votes
from exgrad.mislabel.files.arrays import read_npz
from exgrad.mislabel.files.contents import folder_fingerprints, table_fingerprints
from exgrad.mislabel.files.delimited import read_delimited
from exgrad.mislabel.files.folder import list_images
from exgrad.mislabel.files.image_table import image_files
from exgrad.mislabel.files.opening import as_table, used_columns
from exgrad.mislabel.files.options import ReadOptions
from exgrad.mislabel.files.table import TableFile
from exgrad.mislabel.files.votes import find_items


def apply_command(path: Path, options: ReadOptions, out: Path, pictures: list[str] | None) -> str:
    """The command that corrects `path`, to be run wherever decisions.csv is."""
    path, out = Path(os.path.abspath(path)), out.resolve()
    # A folder cannot hold its own copy, and a table's paths count from where the table is.
    if out.is_relative_to(path.resolve()) or (pictures and _lies_beside(pictures[0], path)):
        out = path.parent
    words = ["exgrad", "mislabels", str(path)]
    for name, value in options._asdict().items():
        if name != "ignore" and value != ReadOptions._field_defaults[name]:
            words += [f"--no-{name}"] if value is False else [f"--{name}", "tab" if value == "\t" else value]
    for name in options.ignore if options.annotator else ():  # they decide which rows are one item
        words += ["--ignore", name]
    return " ".join(map(_quoted, [*words, "--apply", "decisions.csv", "--out", str(out)]))


def _lies_beside(picture: str, table: Path) -> bool:
    if table.is_dir() or os.path.isabs(picture) or not os.access(table.parent, os.W_OK):
        return False
    roots = (table.parent, *table.parent.iterdir())
    return any(os.path.isfile(root / picture.replace("\\", "/")) for root in roots)


def _quoted(word: str) -> str:
    if os.name != "nt":
        return shlex.quote(word)
    return word if re.fullmatch(r"[\w.:\\/-]+", word) else '"' + word.replace('"', '""') + '"'


def write_corrected_copy(path: Path, options: ReadOptions, decisions: Path, out: Path) -> list[str]:
    """Returns what to tell the user. `out` is a folder, or a file of `path`'s type."""
    if not path.exists():
        raise ExgradError(f"{path} does not exist. Check the path.")
    copy = _place_of_copy(path, out, decisions)
    if table := as_table(path, options):
        edits, notes = _correct_table(table, path, options, decisions, copy)
    else:
        edits, notes = (_correct_folder if path.is_dir() else _correct_npz)(path, options, decisions, copy)
    dropped = f", dropped {_counted(len(edits.dropped), 'row')}" if edits.dropped else ""
    return [
        f"Changed {_counted(len(edits.labels), 'label')}{dropped}, and wrote {copy}",
        *(f"Note: {note}" for note in notes),
    ]


def _counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _place_of_copy(path: Path, out: Path, decisions: Path) -> Path:
    if path.is_dir():
        copy = out / f"{Path(os.path.abspath(path)).name}.corrected"
        if copy.resolve().is_relative_to(path.resolve()):
            raise ExgradError(
                f"The corrected copy would lie inside {path}. Choose another folder with --out."
            )
        return copy
    ending = "".join(path.suffixes[-2:]) if path.suffix.lower() == ".gz" else path.suffix
    names_file = out.name.lower().endswith(ending.lower()) and not out.is_dir()
    copy = out if names_file else out / f"{path.name.removesuffix(ending)}.corrected{ending}"
    sources = [source for source in (path, decisions) if source.exists()]
    if copy.resolve().exists() and any(map(copy.resolve().samefile, sources)):
        raise ExgradError(f"The corrected copy would overwrite {copy}. Choose another name with --out.")
    return copy


def _correct_folder(path: Path, options: ReadOptions, decisions: Path, copy: Path) -> tuple[Edits, list[str]]:
    if options.task != "classification":
        raise ExgradError(f"The labels in {path} are its subfolders, which are classes. Leave out --task.")
    files = list_images(path)
    data = Data(
        DataLabels(files.labels, options),
        cache(lambda: folder_fingerprints(path, files)),
        lambda _: [fingerprints.of_rows(Image.open(path / name) for name in files.paths)],
    )
    edits, notes = edits_for(decisions, data)
    write_folder(path, copy, files, edits)
    return edits, notes


def _correct_npz(path: Path, options: ReadOptions, decisions: Path, copy: Path) -> tuple[Edits, list[str]]:
    inputs, cells = read_npz(path, options)
    data = Data(
        DataLabels(cells, options),
        cache(lambda: fingerprints.of_inputs(inputs)),
        lambda _: array_as_inputs(inputs),
    )
    edits, notes = edits_for(decisions, data)
    with replacing(copy) as (draft,):
        write_npz(path, draft, options, edits)
    return edits, notes


def _correct_table(
    table: TableFile, path: Path, options: ReadOptions, decisions: Path, copy: Path
) -> tuple[Edits, list[str]]:
    def as_inputs(named: list[str]) -> Iterator[Any]:
        is_csv = table.format == "delimited" and not table.parts
        exact = read_delimited(path, options, as_text=True) if is_csv else table
        return table_as_inputs(exact.features, pd.Series(exact.label_values, name=exact.label_name), named)

    if items := find_items(table, used_columns(table, options, path), options, path):
        edits, notes = edits_for_votes(decisions, items, table_fingerprints(table, path), as_inputs)
        stored = [vote.value for vote in table.votes] or table.label_values
        stored = [*stored, *items.votes["label"].unique()]  # a class 2 may only occur as 2.0
    else:
        labels = DataLabels(table.labels, options, table.delimiter)
        edits, notes = edits_for(
            decisions, Data(labels, cache(lambda: table_fingerprints(table, path)), as_inputs)
        )
        stored = table.label_values
    edits = edits._replace(labels=spelled(edits.labels, stored, options, table.delimiter))
    notes += write_table(path, copy, table, edits)
    pictures = {} if table.parts else image_files(table, path)
    if pictures and image_files(table, copy).keys() != pictures.keys():
        notes.append(
            f"The copy's paths still count from {path.resolve().parent}. Move it there before using it."
        )
    return edits, notes
