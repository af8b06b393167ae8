"""What a tracker's report shows of its data, which it can only read batch by batch."""

from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from exgrad.data import Runner
from exgrad.data.batch import leaves
from exgrad.mislabel import fingerprints
from exgrad.mislabel.arrays import to_array
from exgrad.mislabel.features.cards import MAX_FIELDS, Card, batch_card, cards_of
from exgrad.mislabel.features.examples import Table
from exgrad.mislabel.features.pictures import as_pictures
from exgrad.mislabel.findings import Findings
from exgrad.mislabel.report.objections import find_objections
from exgrad.mislabel.report.page_data import Selection
from exgrad.mislabel.report.writing import make_cards


def tracked_cards(
    runner: Runner, findings: Findings, slopes: Tensor, examples: Any, limit: int
) -> dict[int, Card]:
    """Cards of the inputs, or else of `examples`. Also sets the fingerprints and objections of `findings`.

    `slopes` holds the gradient of each example's loss with respect to its input.
    """
    wanted, width = Selection.of(findings, limit).examples, slopes.shape[1]
    is_table = isinstance(examples, pd.DataFrame)
    vectors = None
    if examples is None or findings.task == "loss" or (is_table and examples.shape[1] == width):
        cards, findings.fingerprints, vectors = _read_batches(runner, findings, wanted, width)
    if examples is not None:
        cards = cards_of(examples, runner.size, wanted)
        findings.fingerprints = fingerprints.of_inputs(examples)
        findings.input_columns = list(map(str, examples.columns)) if is_table else None
    if findings.tags is not None:
        names = np.array(findings.classes, object)
        findings.targets = [fingerprints.abridged(names[tags[tags >= 0]].tolist()) for tags in findings.tags]
        if examples is not None:
            rows = examples.to_numpy() if is_table else [[example] for example in examples]
            cards = {row: card._replace(words=_words(rows[row])) for row, card in cards.items()}
        return cards
    if vectors is None or as_pictures(vectors) is not None or not (examples is None or is_table):
        return cards
    shown = pd.DataFrame(vectors) if examples is None else examples
    if not _are_the_columns(shown, vectors):
        return cards
    table = Table(shown, shown, [])
    table.feature_columns = [str(name) for name in shown.columns]
    find_objections(findings, table, vectors, slopes.numpy(), limit)
    return make_cards(findings, table, limit)


def _words(cells: Any) -> tuple[str, ...]:
    """Of the cell that has the most: a text, or a list of tokens."""
    lists = (cell.split() if isinstance(cell, str) else np.ravel(to_array(cell)) for cell in cells)
    return tuple(map(str, max(lists, key=len)))


def _read_batches(
    runner: Runner, findings: Findings, wanted: list[int], width: int
) -> tuple[dict[int, Card], NDArray[Any], NDArray[Any] | None]:
    """The wanted cards, all fingerprints, and the inputs themselves if they are vectors of `width` numbers."""
    cards: dict[int, Card] = {}
    parts = []
    for inputs, targets, numbers in runner:
        rows = numbers.numpy()
        for place in np.flatnonzero(np.isin(rows, wanted)).tolist():
            cards[int(rows[place])] = batch_card(inputs, place, as_tokens=findings.task == "tokens")
        is_vector = isinstance(inputs, Tensor) and inputs.is_floating_point() and inputs.shape[1:] == (width,)
        vectors = to_array(inputs) if is_vector and inputs.layout == torch.strided else None
        texts = _target_texts(targets if findings.task == "loss" else None, len(rows))
        parts.append((rows, fingerprints.of_batch(inputs, len(rows)), vectors, texts))

    shares = runner.ranks.gather_objects((cards, parts))
    all_rows, names, blocks, all_texts = zip(*(part for _, share in shares for part in share), strict=True)
    _, order = np.unique(np.concatenate(all_rows), return_index=True)
    findings.targets = np.concatenate(all_texts)[order].tolist() if findings.task == "loss" else None
    return (
        {row: card for share, _ in shares for row, card in share.items()},
        np.concatenate(names)[order],
        None if any(block is None for block in blocks) else np.concatenate(blocks)[order],
    )


def _target_texts(targets: Any, count: int) -> list[str]:
    tensors = [leaf for leaf in leaves(targets) if isinstance(leaf, Tensor) and leaf.shape[:1] == (count,)]
    arrays = [to_array(tensor.to_dense()).reshape(count, -1) for tensor in tensors]
    if sum(array.shape[1] for array in arrays) > MAX_FIELDS:
        return [f"…{name}" for name in fingerprints.of_batch(tensors, count)]
    return [";".join(str(v).removesuffix(".0") for one in arrays for v in one[row]) for row in range(count)]


def _are_the_columns(table: pd.DataFrame, vectors: NDArray[Any]) -> bool:
    """Whether the inputs are the table's columns in their order, however they were scaled."""
    if table.select_dtypes(["number", "bool"]).shape != vectors.shape:
        return False
    own = pd.DataFrame(table.iloc[:1000].to_numpy(np.float64, na_value=np.nan)).rank()
    with np.errstate(all="ignore"):  # a constant column has no correlation, and is no objection
        return not (own.corrwith(pd.DataFrame(vectors[:1000]).rank()).abs() < 0.9).any()
