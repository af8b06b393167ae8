"""What a tracker's report shows of its data, which it can only read batch by batch."""

from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from exgrad.data import Stream
from exgrad.mislabel import fingerprints
from exgrad.mislabel.arrays import to_array
from exgrad.mislabel.features.cards import Card, batch_card, cards_of
from exgrad.mislabel.features.examples import Table
from exgrad.mislabel.features.pictures import as_pictures
from exgrad.mislabel.findings import Findings
from exgrad.mislabel.report.objections import find_objections
from exgrad.mislabel.report.writing import make_cards, shown_examples


def tracked_cards(
    stream: Stream, findings: Findings, slopes: Tensor, examples: Any, limit: int
) -> dict[int, Card]:
    """Cards of the inputs, or else of `examples`. Also sets the fingerprints and objections of `findings`.

    `slopes` holds the gradient of each example's loss with respect to its input.
    """
    wanted, width = shown_examples(findings, limit), slopes.shape[1]
    vectors = None
    if examples is None:
        cards, findings.fingerprints, vectors = _read_inputs(stream, wanted, width)
    else:
        cards = cards_of(examples, stream.size, wanted)
        findings.fingerprints = fingerprints.of_inputs(examples)
        if isinstance(examples, pd.DataFrame) and examples.shape[1] == width:
            _, _, vectors = _read_inputs(stream, [], width)
    if vectors is None or as_pictures(vectors) is not None:
        return cards
    shown = pd.DataFrame(vectors) if examples is None else examples
    if not _are_the_columns(shown, vectors):
        return cards
    table = Table(shown, shown, [])
    table.feature_columns = [str(name) for name in shown.columns]
    findings.against = find_objections(findings, table, vectors, slopes.numpy(), limit)
    return make_cards(findings, table, limit)


def _read_inputs(
    stream: Stream, wanted: list[int], width: int
) -> tuple[dict[int, Card], NDArray[Any], NDArray[Any] | None]:
    """The wanted cards, all fingerprints, and the inputs themselves if they are vectors of `width` numbers."""
    cards: dict[int, Card] = {}
    parts = []
    for batch in stream:
        inputs, rows = batch.inputs, batch.rows.numpy()
        cards |= {
            int(rows[place]): batch_card(inputs, place)
            for place in np.flatnonzero(np.isin(rows, wanted)).tolist()
        }
        is_vector = isinstance(inputs, Tensor) and inputs.is_floating_point() and inputs.shape[1:] == (width,)
        vectors = to_array(inputs) if is_vector and inputs.layout == torch.strided else None
        parts.append((rows, fingerprints.of_batch(inputs, len(rows)), vectors))

    shares = stream.ranks.gather_objects((cards, parts))
    all_rows, names, blocks = zip(*(part for _, share in shares for part in share), strict=True)
    _, order = np.unique(np.concatenate(all_rows), return_index=True)
    return (
        {row: card for share, _ in shares for row, card in share.items()},
        np.concatenate(names)[order],
        None if any(block is None for block in blocks) else np.concatenate(blocks)[order],
    )


def _are_the_columns(table: pd.DataFrame, vectors: NDArray[Any]) -> bool:
    """Whether the inputs are the table's columns in their order, however they were scaled."""
    if table.select_dtypes(["number", "bool"]).shape != vectors.shape:
        return False
    own = pd.DataFrame(table.iloc[:1000].to_numpy(np.float64, na_value=np.nan)).rank()
    with np.errstate(all="ignore"):  # a constant column has no correlation, and is no objection
        return not (own.corrwith(pd.DataFrame(vectors[:1000]).rank()).abs() < 0.9).any()
