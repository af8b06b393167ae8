"""The one pass that fills a store, in memory or in a folder that may hold part of it already.

The ranks take one batch each and then exchange their rows. Rank 0 alone writes, since network file systems do not keep
several writers of one file apart.
"""

from collections.abc import Iterator, Mapping
from itertools import chain, islice, repeat
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from exgrad.checks import require_finite_rows, require_memory
from exgrad.data import Batch, Stream
from exgrad.errors import ExgradError
from exgrad.store.folder import Folder, read_index
from exgrad.store.origin import difference
from exgrad.store.rows import Columns, Description, classes_of, digests_of, measure

Piece = tuple[NDArray[np.int64], Columns]


def build_in_memory(stream: Stream, parameters: Mapping[str, Tensor], about: Description) -> Columns:
    size = about.size * about.sketch_dim * np.dtype(about.dtype).itemsize
    require_memory(size, torch.device("cpu"), "The store", "Pass a folder, or a smaller sketch_dim.")
    store = {name: np.empty(*layout) for name, layout in about.columns().items()}
    pieces = (
        (batch.rows.numpy(), measure(batch, stream.forward(batch)[0], parameters, about)) for batch in stream
    )
    for rows, columns in _of_all_ranks(stream, pieces):
        for name, values in columns.items():
            store[name][rows] = values
    return store


def build_in_folder(
    stream: Stream, parameters: Mapping[str, Tensor], about: Description, path: Path
) -> Folder:
    folder, writes = Folder(path, about), stream.ranks.rank == 0
    earlier, complete = stream.ranks.gather_objects(_prepare(folder) if writes else ({}, False))[0]
    for rows, columns in _of_all_ranks(stream, _missing(stream, parameters, folder, earlier)):
        if writes:
            folder.write(rows, columns)
    if writes and not (complete and earlier["whole"].all()):
        folder.finish()
    stream.ranks.gather_objects(None)  # the others wait until the files are whole
    return folder


def _of_all_ranks(stream: Stream, pieces: Iterator[Piece | None]) -> Iterator[Piece]:
    """One more round than there are batches, in which the stream ends and makes its last checks."""
    rounds = max(stream.ranks.gather_objects(len(stream))) + 1
    for mine in islice(chain(pieces, repeat(None)), rounds):
        for rows, columns in filter(None, stream.ranks.gather_objects(mine)):
            finite = np.isfinite(columns["sketches"]).all(1) & np.isfinite(
                columns["norms"] + columns["losses"]
            )
            require_finite_rows(torch.from_numpy(finite), "losses or gradients", torch.from_numpy(rows))
            yield rows, columns


def _prepare(folder: Folder) -> tuple[Columns, bool]:
    """What an earlier build left: which rows are whole, what they were made from, and whether it ended."""
    if (found := read_index(folder.path)) is None:
        folder.create()
    elif found[0] != folder.about:
        raise _another_store(folder.path, _first_difference(found[0], folder.about))
    folder.replace_broken_files()
    whole = np.zeros(folder.about.size, bool) if found is None else folder.whole_rows()
    earlier = {name: folder.read(name) for name in ("digests", "losses", "classes")}
    return earlier | {"whole": whole}, found is not None and found[1]


def _missing(
    stream: Stream, parameters: Mapping[str, Tensor], folder: Folder, earlier: Columns
) -> Iterator[Piece | None]:
    """For each batch its rows, or None if the folder has them.

    Stored rows are known by their hashes. Their losses decide where those differ, as under other padding, and in one
    batch, since the loss function may be another.
    """
    loss_is_checked = False
    for batch in stream:
        rows, digests = batch.rows.numpy(), digests_of(batch)
        whole = earlier["whole"][rows]
        if loss_is_checked and whole.all() and (digests == earlier["digests"][rows]).all():
            yield None
            continue
        losses, outputs = stream.forward(batch)
        if whole.any():
            _require_same_examples(batch, losses, outputs, earlier, folder.path)
            loss_is_checked = True
        del outputs  # a language model's logits are as large as all else together
        piece = (
            None
            if whole.all()
            else (rows, measure(batch, losses, parameters, folder.about) | {"digests": digests})
        )
        del losses  # and with them the graph, before the next is built
        yield piece


def _require_same_examples(
    batch: Batch, losses: Tensor, outputs: object, earlier: Columns, path: Path
) -> None:
    rows = batch.rows.numpy()
    rounding = max(
        torch.finfo(t.dtype).eps for t in (losses, outputs) if isinstance(t, Tensor) and t.is_floating_point()
    )
    tolerance, stored = max(1e-3, 8 * rounding), earlier["losses"][rows]
    scale = np.abs(stored[earlier["whole"][rows]]).mean()
    same = np.isclose(losses.detach().cpu().double().numpy(), stored, rtol=tolerance, atol=tolerance * scale)
    differs = earlier["whole"][rows] & ~(same & (classes_of(batch).numpy() == earlier["classes"][rows]))
    if differs.any():
        raise _another_store(
            path,
            f"other data or another loss: row {rows[differs][0]} does not give what is stored for it (random "
            "transforms repeat only under the same chunk_size and number of ranks)",
        )


def _first_difference(stored: Description, wanted: Description) -> str:
    if stored.origin.weights != wanted.origin.weights:
        return "other weights than this model has"
    if stored.origin.parameters != wanted.origin.parameters:
        return f"other layers: {difference(stored.origin.parameters, wanted.origin.parameters)}"
    if stored.size != wanted.size:
        return f"other data: {stored.size} examples, not {wanted.size}"
    return f"another map: sketch_dim={stored.sketch_dim} and seed={stored.seed}"


def _another_store(path: Path, difference: str) -> ExgradError:
    return ExgradError(
        f"{path} holds a store that was made with {difference}. The two cannot be mixed. Pass what it was made with "
        "to continue it, or else choose another folder or delete this one."
    )
