"""From a file or a folder to the examples and labels that are judged."""

from pathlib import Path

import numpy as np
import pandas as pd

from exgrad.errors import ExgradError
from exgrad.mislabel.features.columns import as_strings
from exgrad.mislabel.features.duplicates import duplicate_notes
from exgrad.mislabel.features.examples import Examples, as_examples, table_examples
from exgrad.mislabel.files.cells import interpret
from exgrad.mislabel.files.data_file import ReadOptions
from exgrad.mislabel.files.dataset import Dataset
from exgrad.mislabel.files.image_table import take_pictures
from exgrad.mislabel.files.images import load_images
from exgrad.mislabel.files.names import are_splits
from exgrad.mislabel.files.token_labels import require_whole_rows
from exgrad.mislabel.files.votes import vote_hints
from exgrad.mislabel.findings import Findings, some
from exgrad.mislabel.labels import Labels, as_labels, as_votes


class LabelledData:
    """Arrays, `paths` and `splits` have an entry for each of `rows`: those of the file's that are judged."""

    def __init__(self, path: Path, options: ReadOptions) -> None:
        data = Dataset(path, options)
        self.size, self.notes, self.number_style = len(data.inputs), data.file.notes, data.number_style
        self.rows = np.unique(data.counted["item"])
        self.unlabelled_rows = np.setdiff1d(np.arange(self.size), data.counted["row"]).tolist()
        self.fingerprints = data.fingerprints[self.rows]
        self.lines = None if data.file.lines is None else np.array(data.file.lines)[self.rows]
        self.splits = data.file.splits and [data.file.splits[row] for row in self.rows]
        self.paths: list[str] | None = None  # of images, as the folder or the table names them
        self.labels = self._labels(data)
        self.examples = self._examples(data)
        if rows := self.unlabelled_rows:
            self.notes.append(f"Rows without a label: {len(rows):,}. They were not scored: {some(rows)}.")

    def describe(self, findings: Findings) -> None:
        """Have `findings` name the rows as the file does."""
        findings.rows, findings.unlabelled_rows, findings.paths = self.rows, self.unlabelled_rows, self.paths
        findings.splits, findings.lines, findings.fingerprints = self.splits, self.lines, self.fingerprints
        findings.number_style = self.number_style._asdict() if self.number_style else None
        findings.notes += self.notes + duplicate_notes(findings)

    def _labels(self, data: Dataset) -> Labels:
        answers, task, plain = data.counted, data.options.task, data.counted["plain"].tolist()
        if data.is_table:
            require_whole_rows(plain, answers["text"].tolist(), data.file.inputs.shape[1], data.path)
        if wrong := next((str(label)[:60] for label in plain if isinstance(label, dict)), None):
            raise ExgradError(f"A label is {wrong}, not a value or a list. Name one of its keys: --label.")
        if task == "classification" and any(isinstance(label, list) and len(label) > 1 for label in plain):
            raise ExgradError(
                f"{data.path} has lists of labels, not one class per row. Pass --task multilabel."
            )
        if data.has_votes:
            items = np.unique(answers["item"], return_inverse=True)[1]
            annotators, names = pd.factorize(answers["annotator"])
            return as_votes(items, annotators, names, answers["label"].to_numpy())
        if task == "classification":
            if padded := sorted(text for text in set(answers["text"]) if text != text.strip()):
                self.notes.append(f"The spaces around these labels were dropped: {some(padded)}.")
            if data.is_table:
                self.notes += vote_hints(
                    answers.set_index("row")["label"], data.inputs, data.file.label_names[0]
                )
        return as_labels(answers["label"].to_numpy(), task)

    def _examples(self, data: Dataset) -> Examples:
        inputs = data.inputs.take(self.rows, axis=0) if len(self.rows) < self.size else data.inputs
        if isinstance(inputs, np.ndarray):
            return as_examples(inputs, self.labels)
        if isinstance(inputs, pd.Series):
            self.paths = inputs.index.tolist()
            return load_images(inputs)
        sources, cells = take_pictures(inputs, data.path, self.notes)
        table = interpret(cells, data.options.decimal, data.file.delimiter, self.notes)
        for name, column in table.select_dtypes(exclude="number").items():
            values = column.dropna().map(str).unique()
            if 2 <= len(values) <= 10 and are_splits(values):
                self.splits = as_strings(table.pop(name)).tolist()
                self.notes.append(f"Read as the split of each row: {name!r}.")
                break
        if sources is None:
            return table_examples(table, self.labels, cells)
        self.paths = sources.index.tolist()
        return table_examples(table, self.labels, cells, load_images(sources))
