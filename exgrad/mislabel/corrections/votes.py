"""Decisions on items with several votes. Keeping or relabelling sets all of an item's votes to that label."""

from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from exgrad.mislabel.corrections.copies.edits import Edits
from exgrad.mislabel.corrections.decisions import DataLabels, read_decisions
from exgrad.mislabel.corrections.matching import Data, find_rows
from exgrad.mislabel.corrections.outcomes import edits_for
from exgrad.mislabel.files.names import fold
from exgrad.mislabel.files.options import ReadOptions
from exgrad.mislabel.files.votes import Items

_OPEN = "(the consensus)"


class _ItemLabels(DataLabels):
    """The file does not hold the consensus. An item's fingerprint shows that its votes are still the same."""

    def __init__(self, items: Items) -> None:
        firsts = set(items.votes["item"])
        super().__init__([_OPEN * (row in firsts) for row in range(len(items.features))], ReadOptions())
        self.classes = set(items.votes["label"])

    def is_label_of(self, row: int, text: str) -> bool:
        return bool(self.cells[row]) and self.read(text) in self.classes


def edits_for_votes(
    path: Path, items: Items, contents: NDArray[Any], as_inputs: Callable[[list[str]], Iterable[NDArray[Any]]]
) -> tuple[Edits, list[str]]:
    labels, votes = _ItemLabels(items), items.votes
    data = Data(labels, cache(lambda: items.fingerprints(contents)), as_inputs)
    edits, notes = edits_for(path, data)
    rows = find_rows(path, read_decisions(path), data)
    kept = {row: labels.read(made.label) for made, row in rows.items() if fold(made.decision) == "keep"}
    new = votes["item"].map(kept | edits.labels)
    differs = new.notna() & (new != votes["label"])
    dropped = frozenset(votes["row"][votes["item"].isin(edits.dropped)].tolist())
    notes.append(f"Votes that now have the label which you kept or chose for their item: {differs.sum():,}.")
    return Edits(dict(zip(votes["row"][differs].tolist(), new[differs], strict=True)), dropped), notes
