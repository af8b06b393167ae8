"""A file as the options say to read it. The report and `--apply` both start here, so they see the same rows."""

import math
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from exgrad.errors import ExgradError
from exgrad.mislabel import fingerprints
from exgrad.mislabel.files.cells import TextColumn, decimal_mark
from exgrad.mislabel.files.data_file import ReadOptions
from exgrad.mislabel.files.image_table import image_files
from exgrad.mislabel.files.names import find_name, fold, label_text, listed_names, tidy
from exgrad.mislabel.files.number_style import NumberStyle
from exgrad.mislabel.files.opening import open_file
from exgrad.mislabel.files.spelling import plain_labels
from exgrad.mislabel.files.votes import group_votes
from exgrad.mislabel.findings import some
from exgrad.mislabel.labels import DETECTOR_TASKS, require_task


class Dataset:
    """`answers` has the file's, each also as a `plain` value, as `text`, and as a `label` that is "" for none.

    An answer is about an `item`, which is known by its row, or by its first row with a vote. `inputs` lacks
    the ignored columns.
    """

    def __init__(self, path: Path, options: ReadOptions) -> None:
        require_task(options.task, DETECTOR_TASKS)
        if options.decimal not in (None, ".", ","):
            raise ExgradError(f"--decimal {options.decimal!r} is not a decimal mark. Pass '.' or ','.")
        self.path, self.options, self.file = path, options, open_file(path, options)
        self.is_table = isinstance(self.file.inputs, pd.DataFrame)
        self.inputs = self._without_ignored()
        self.number_style: NumberStyle | None = None
        plain = plain_labels(self.file.answers["stored"].tolist(), options.task)
        texts = list(map(label_text, plain))
        labels = self._numbers(texts) if options.task == "regression" else list(map(tidy, texts))
        read = pd.DataFrame({"plain": plain, "text": texts, "label": labels}, dtype=object)
        self.answers = answers = self.file.answers.join(read).assign(item=self.file.answers["row"])
        self.has_votes = bool(options.annotator) or not answers["row"].is_unique
        if self.has_votes:
            self.answers, self.inputs = group_votes(self.answers, self.inputs, self.file, options, path)
        elif options.item and "annotator" not in answers:
            raise ExgradError("--item groups annotators' votes. Name their column too: --annotator COLUMN.")

    def _numbers(self, texts: list[str]) -> list[Any]:
        cells = pd.Series(texts, name=self.file.label_names[0], dtype=object)
        column = TextColumn(cells, self.file.notes)
        if not column.readings:
            raise ExgradError(
                f"The labels are not numbers ({some(sorted(set(texts)), 5)}), as --task regression needs. "
                "Name another column with --label, or another task."
            )
        mark = self.options.decimal or decimal_mark(self.file.inputs if self.is_table else pd.DataFrame())
        numbers = column.numbers(mark, self.file.delimiter, scale_matters=True).tolist()
        self.number_style = NumberStyle.of(texts, numbers, mark)
        return [number if math.isfinite(number) else "" for number in numbers]

    def _without_ignored(self) -> Any:
        options, inputs = self.options, self.file.inputs
        if not self.is_table:
            if options.ignore or options.annotator or options.item:
                raise ExgradError(
                    f"{self.path} has no named columns, as --ignore, --annotator and --item need. Leave those out."
                )
            return inputs
        names = [*inputs, *self.file.label_names]
        ignored = {fold(name): name for entry in options.ignore for name in listed_names(entry, names)}
        for name in ignored.keys() - map(fold, names):
            find_name(names, ignored[name], self.path, "Check --ignore.")
        return inputs.loc[:, [fold(name) not in ignored for name in inputs]]

    @cached_property
    def counted(self) -> pd.DataFrame:
        """The answers that are judged. Among sets of labels, an empty cell says that none applies."""
        has_label = (self.answers["label"] != "") | (self.options.task == "multilabel")
        return self.answers[has_label & ~self.answers["row"].isin(self.file.void)]

    @cached_property
    def fingerprints(self) -> NDArray[Any]:
        """For each of the file's rows. They cover all columns, so that --ignore does not change them."""
        inputs = self.file.inputs
        if isinstance(inputs, np.ndarray):
            return fingerprints.of_inputs(inputs)
        if isinstance(inputs, pd.Series):
            return _of_files(inputs)
        # Many data sets have an images/1.png, so the pictures that a table names count as its content.
        files = image_files(inputs, self.path)
        pictures = {f"{name} (file)": _of_files(column) for name, column in files.items()}
        found = fingerprints.of_table(inputs.assign(**pictures), self.file.label_names[0])
        if self.has_votes:  # a decision on an item is about its votes
            votes = self.answers
            parts = found[votes["row"]].astype(object) + "/" + votes["annotator"] + "/" + votes["label"]
            joined = parts.groupby(votes["item"]).agg(lambda texts: repr(sorted(texts)))
            found[joined.index] = fingerprints.of_rows(joined)
        return found


def _of_files(files: pd.Series) -> NDArray[Any]:
    return fingerprints.of_rows(file.read_bytes() if file and file.is_file() else b"" for file in files)
