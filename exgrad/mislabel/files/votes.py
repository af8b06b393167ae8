"""Files with the labels of several annotators: a row per vote, or a row per item with a cell per annotator."""

import re
from pathlib import Path

import pandas as pd

from exgrad.errors import ExgradError
from exgrad.mislabel import fingerprints
from exgrad.mislabel.features.bookkeeping import bookkeeping, names_an_annotator
from exgrad.mislabel.features.columns import IDENTIFIER
from exgrad.mislabel.files.data_file import DataFile, ReadOptions
from exgrad.mislabel.files.image_table import holds_paths
from exgrad.mislabel.files.names import find_name, fold, label_text, tidy
from exgrad.mislabel.findings import some

# As R, pandas and spreadsheets write a gap.
_NO_VOTE = {"", "NA", "NaN", "nan", "NULL", "null", "#N/A", "<NA>"}
_SAMPLE = 5_000
_REPEATED = 0.1  # the share of rows that repeat another's inputs, from which a file looks like votes


def group_votes(
    answers: pd.DataFrame, inputs: pd.DataFrame, file: DataFile, options: ReadOptions, path: Path
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The answers that are votes, with annotator and item, and inputs in which an item's row has all that is known."""
    if options.task != "classification":
        raise ExgradError(
            f"{path} is read as the labels of several annotators, which are combined only if they are classes, and "
            f"not for --task {options.task}. Leave that option out, or save one label per row, in one column."
        )
    # A column of whole numbers turns into floats once it has a gap.
    votes = answers.assign(label=answers["label"].str.replace(r"^(-?\d+)\.0$", r"\1", regex=True))
    votes = votes[(votes["label"] != "") & ~votes["row"].isin(file.void)]
    if "annotator" not in votes:
        votes, inputs = _by_rows(votes, inputs, file, options, path)
    elif len(file.label_names) > 1:
        marks = votes.groupby("row")["label"].sum()
        if marks.str.fullmatch("0*10*").all() and marks.str.len().eq(len(file.label_names)).all():
            raise ExgradError(
                f"In {path}, {some(file.label_names)} are a column per class, but --label takes a column per "
                "annotator. Name one of them, or save the classes in one column."
            )
        votes = votes[~votes["label"].isin(_NO_VOTE)]
    return votes.assign(item=votes.groupby("item")["row"].transform("min")), inputs


def _by_rows(
    votes: pd.DataFrame, inputs: pd.DataFrame, file: DataFile, options: ReadOptions, path: Path
) -> tuple[pd.DataFrame, pd.DataFrame]:
    who = find_name(file.inputs, options.annotator or "", path, "Check --annotator.")
    item = options.item and find_name(file.inputs, options.item, path, "Check --item.")
    inputs = inputs.drop(columns=who, errors="ignore")
    keys = _texts(file.inputs[item]) if item else pd.Series(fingerprints.of_table(_of_the_item(inputs)))
    votes = votes.assign(item=votes["row"].map(keys), annotator=votes["row"].map(_texts(file.inputs[who])))
    if blank := votes["row"][(votes["item"] == "") | (votes["annotator"] == "")].tolist():
        raise ExgradError(
            f"In {path}, these rows have a label but no annotator or item: {some(blank)}. Fill them in."
        )
    filled = inputs.apply(lambda column: _texts(column) if column.dtype.kind == "O" else column)
    filled = filled.mask(filled == "")
    spellings = filled.groupby(keys).nunique()[keys.value_counts().sort_index() > 1]
    of_votes = {*_bookkeeping(inputs), *spellings.columns[(spellings > 1).mean() > 0.2]}
    left_out = [name for name in inputs if name in of_votes or (name == item and keys.str.isdigit().all())]
    if len(left_out) == inputs.shape[1]:
        cause = f", as {some(left_out)} only tell of the labelling" if left_out else ""
        raise ExgradError(
            f"In {path}, no column is left that describes an item{cause}. "
            "Check --item, or add the items' texts, pictures or features."
        )
    if left_out:
        file.notes.append(f"Left out as they tell only of the labelling: {some(left_out, 30)}.")
    if keys.is_unique:
        file.notes.append("No item has two votes. If some do, name the column that tells which: --item NAME.")
    elif (again := votes.duplicated(["item", "annotator"]).sum()) and not item:
        file.notes.append(
            f"Repeated votes of an annotator on equal inputs: {again:,}. If they are on other items, pass --item."
        )
    # Some files give an item's content in one of its rows only.
    return votes, inputs.where(filled.notna()).drop(columns=left_out).groupby(keys).transform("first")


def _texts(column: pd.Series) -> pd.Series:
    return pd.Series([tidy(label_text(cell)) for cell in column.tolist()], column.index, dtype=object)


def _bookkeeping(inputs: pd.DataFrame) -> list[str]:
    return [name for name in bookkeeping(inputs.columns, of_votes=True) if not holds_paths(inputs[name])]


def _of_the_item(inputs: pd.DataFrame) -> pd.DataFrame:
    """Without the columns that differ between two votes on one item."""
    counters = [name for name in inputs if IDENTIFIER.search(name) and _texts(inputs[name]).is_unique]
    return inputs.drop(columns=[*_bookkeeping(inputs), *counters])


def vote_hints(labels: pd.Series, inputs: pd.DataFrame, label_name: str) -> list[str]:
    """Notes for a file that looks like votes, but is read as one label per row. `labels` are by row."""
    content = _of_the_item(inputs) if inputs.shape[1] < 200 else inputs.iloc[:, :0]
    named = sorted(filter(names_an_annotator, inputs.columns), key=lambda name: "session" in name)
    for name in named or (content.columns if content.shape[1] == 2 else []):
        items = fingerprints.of_table(content.drop(columns=name, errors="ignore"))
        rows = pd.DataFrame({"item": items, "annotator": _texts(inputs[name])})
        repeats = rows["item"].duplicated().mean() - rows.duplicated().mean()
        are_few = rows["annotator"].nunique() <= rows["item"].nunique()
        if are_few and (repeats > 0 if named else repeats > _REPEATED > rows.duplicated().mean()):
            return [
                f"This looks like a row per vote, with the annotator in {name!r}. To combine the votes on each item, "
                f"and to rate the annotators, pass --annotator {name!r}."
            ]
    stem = re.sub(r"[\W_]*(\d+|\b[a-z]|_[a-z])$", "", fold(label_name))
    labels, others = labels.iloc[:_SAMPLE].str.removesuffix(".0"), []
    for name, column in content.loc[labels.index].items():
        if fold(name).startswith(stem) or names_an_annotator(name) or not labels.str.isdigit().any():
            cells = _texts(column).str.removesuffix(".0")
            given = ~cells.isin(_NO_VOTE)
            by_chance = cells[given].map(labels[given].value_counts(normalize=True)).fillna(0).mean()
            if (cells == labels)[given].mean() > by_chance + (1 - by_chance) / 3:
                others.append(name)
    together = ",".join([label_name, *others])
    hint = f"If {some(others)} hold the labels of other annotators, combine them: --label {together!r}."
    return [hint] if others else []
