"""Files with the labels of several annotators: a row per vote, or a row per item with a cell per annotator."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from exgrad.errors import ExgradError
from exgrad.mislabel import fingerprints
from exgrad.mislabel.features.bookkeeping import bookkeeping, names_an_annotator
from exgrad.mislabel.features.columns import IDENTIFIER
from exgrad.mislabel.files.image_table import holds_paths
from exgrad.mislabel.files.names import fold, tidy
from exgrad.mislabel.files.options import ReadOptions
from exgrad.mislabel.files.table import TableFile, Vote, label_text
from exgrad.mislabel.findings import some

# As R, pandas and spreadsheets write a gap.
_NO_VOTE = {"", "NA", "NaN", "nan", "NULL", "null", "#N/A", "<NA>"}
_SAMPLE = 5_000
_REPEATED = 0.1  # the share of rows that repeat another's inputs, from which a file looks like votes


class Items(NamedTuple):
    """An item is known by the first of its rows that has a vote."""

    votes: pd.DataFrame  # with the columns item (that row), row, annotator and label
    features: pd.DataFrame  # a row for each of the file's; an item's holds what all of its rows say
    notes: list[str]

    def fingerprints(self, of_rows: NDArray[Any]) -> NDArray[Any]:
        """For each of the file's rows. An item's covers its votes, as a decision is about them."""
        parts = of_rows[self.votes["row"]] + "/" + self.votes["annotator"] + "/" + self.votes["label"]
        joined = parts.groupby(self.votes["item"]).agg(lambda texts: repr(sorted(texts)))
        found = of_rows.copy()
        found[joined.index] = fingerprints.of_rows(joined)
        return found


def with_vote_columns(table: TableFile, options: ReadOptions, path: Path) -> TableFile:
    """If --label names several columns, of which the first has been read as the label."""
    wanted = options.label_column
    if "," not in wanted or fold(wanted) == fold(table.label_name):
        return table
    others = [
        _column(table.features, name, "--label", path) for name in wanted.split(",")[1:] if name.strip()
    ]
    cells = {table.label_name: table.label_values} | {name: table.features[name].tolist() for name in others}
    votes = [
        Vote(row, name, value, name)
        for name, values in cells.items()
        for row, value in enumerate(values)
        if label_text(value).strip() not in _NO_VOTE
    ]
    marks = (sorted(map(label_text, row)) for row in zip(*cells.values(), strict=True))
    if all(row == ["0"] * len(others) + ["1"] for row in marks):
        raise ExgradError(
            f"In {path}, {some(list(cells))} are a column per class, but --label takes a column per annotator. "
            "Name one of them, or save the classes in one column."
        )
    return table._replace(features=table.features.drop(columns=others), votes=votes)


def _column(table: pd.DataFrame, wanted: str, option: str, path: Path) -> str:
    for name in sorted(table.columns, key=lambda name: name != wanted):
        if fold(name) == fold(wanted):
            return str(name)
    raise ExgradError(
        f"{option} names {wanted.strip()!r}, which is not among the other columns of {path}: "
        f"{some(list(table.columns), 60)}."
    )


def find_items(table: TableFile, features: pd.DataFrame, options: ReadOptions, path: Path) -> Items | None:
    """None for a table with one label per row. `features` are its columns that were not ignored."""
    in_cells = len({vote.row for vote in table.votes}) < len(table.votes) or "," in options.label_column
    if options.item and not (options.annotator or table.votes):
        raise ExgradError(
            "--item groups the votes of several annotators. Name their column too: --annotator COLUMN."
        )
    if not (options.annotator or (table.votes and in_cells)):
        return None
    if options.task != "classification":
        raise ExgradError(
            f"{path} is read as the labels of several annotators, which are combined only if they are classes, and "
            f"not for --task {options.task}. Leave that option out, or save one label per row, in one column."
        )
    notes: list[str] = []
    if table.votes:
        cells = [(vote.row, vote.row, vote.annotator, label_text(vote.value)) for vote in table.votes]
        votes = pd.DataFrame(cells, columns=["item", "row", "annotator", "label"], dtype=object)
    else:
        votes, features, notes = _by_rows(table, features, options, path)
    # A column of whole numbers turns into floats once it has a gap.
    votes["label"] = [re.sub(r"^(-?\d+)\.0$", r"\1", tidy(label)) for label in votes["label"]]
    votes = votes[(votes["label"] != "") & ~votes["row"].isin(table.unlabelled)].astype({"row": int})
    votes["item"] = votes.groupby("item")["row"].transform("min")
    return Items(votes, features, notes)


def _by_rows(
    table: TableFile, features: pd.DataFrame, options: ReadOptions, path: Path
) -> tuple[pd.DataFrame, pd.DataFrame, list[str]]:
    who = _column(table.features, options.annotator or "", "--annotator", path)
    item = options.item and _column(table.features, options.item, "--item", path)
    features = features.drop(columns=who, errors="ignore")
    keys = _texts(table.features[item]) if item else pd.Series(fingerprints.of_table(_inputs(features)))
    annotators, has_label = _texts(table.features[who]), _texts(pd.Series(table.labels)) != ""
    if blank := np.flatnonzero(has_label & ((keys == "") | (annotators == ""))).tolist():
        raise ExgradError(
            f"In {path}, these rows have a label but no annotator or item: {some(blank)}. Fill them in."
        )
    votes = pd.DataFrame({"item": keys, "row": keys.index, "annotator": annotators, "label": table.labels})
    cells = features.apply(lambda column: _texts(column) if column.dtype.kind == "O" else column)
    spellings = cells.mask(cells == "").groupby(keys).nunique()[keys.value_counts().sort_index() > 1]
    of_votes = {*_bookkeeping(features), *spellings.columns[(spellings > 1).mean() > 0.2]}
    of_votes |= {item} if keys.str.isdigit().all() else set()
    left_out = [name for name in features.columns if name in of_votes]
    if len(left_out) == features.shape[1]:
        cause = f", as {some(left_out)} only tell of the labelling" if left_out else ""
        raise ExgradError(
            f"In {path}, no column is left that describes an item{cause}. "
            "Check --item, or add the items' texts, pictures or features."
        )
    notes = [f"Left out as they tell only of the labelling: {some(left_out, 30)}."] if left_out else []
    if keys.is_unique:
        notes.append(
            "No item has more than one vote. If some do, name the column that tells which: --item COLUMN."
        )
    elif (again := votes[has_label].duplicated(["item", "annotator"]).sum()) and not item:
        notes.append(
            f"Repeated votes of an annotator on equal inputs: {again:,}. If they are on other items, pass --item."
        )
    # Some files give an item's content in one of its rows only.
    kept = features.drop(columns=left_out)
    kept = kept.mask(cells[kept.columns] == "").groupby(keys).transform("first")
    return votes, kept, notes


def _texts(column: pd.Series) -> pd.Series:
    return pd.Series([tidy(label_text(cell)) for cell in column.tolist()], dtype=object)


def _bookkeeping(features: pd.DataFrame) -> list[str]:
    return [name for name in bookkeeping(features.columns, of_votes=True) if not holds_paths(features[name])]


def _inputs(features: pd.DataFrame) -> pd.DataFrame:
    """Without the columns that differ between two votes on one item."""
    counters = [
        name for name in features.columns if IDENTIFIER.search(name) and _texts(features[name]).is_unique
    ]
    return features.drop(columns=[*_bookkeeping(features), *counters])


def vote_hints(table: TableFile, features: pd.DataFrame) -> list[str]:
    """Notes for a file that looks like votes, but is read as one label per row."""
    inputs = _inputs(features) if features.shape[1] < 200 else features.iloc[:, :0]
    named = sorted(filter(names_an_annotator, features.columns), key=lambda name: "session" in name)
    for name in named or (list(inputs.columns) if inputs.shape[1] == 2 else []):
        rows = pd.DataFrame({"item": fingerprints.of_table(inputs.drop(columns=name, errors="ignore"))})
        rows["annotator"] = _texts(features[name])
        repeats = rows["item"].duplicated().mean() - rows.duplicated().mean()
        are_few = rows["annotator"].nunique() <= rows["item"].nunique()
        if are_few and (repeats > 0 if named else repeats > _REPEATED > rows.duplicated().mean()):
            return [
                f"This looks like a row per vote, with the annotator in {name!r}. To combine the votes on each item, "
                f"and to rate the annotators, pass --annotator {name!r}."
            ]
    stem = re.sub(r"[\W_]*(\d+|\b[a-z]|_[a-z])$", "", fold(table.label_name))
    labels, hints = _texts(pd.Series(table.labels[:_SAMPLE])).str.removesuffix(".0"), []
    for name in inputs.columns:
        if fold(name).startswith(stem) or names_an_annotator(name) or not labels.str.isdigit().any():
            cells = _texts(inputs[name][:_SAMPLE]).str.removesuffix(".0")
            both = ~cells.isin(_NO_VOTE) & (labels != "")
            by_chance = cells[both].map(labels[both].value_counts(normalize=True)).fillna(0).mean()
            if (cells == labels)[both].mean() > by_chance + (1 - by_chance) / 3:
                hints.append(name)
    if hints:
        together = ",".join([table.label_name, *hints])
        return [f"If {some(hints)} hold the labels of other annotators, combine them: --label {together!r}."]
    return []
