"""The pass that fills a store, in memory or in a folder that may hold part of it already.

The ranks take one batch each and then exchange their rows. Rank 0 alone writes, since network file systems do not keep
several writers of one file apart.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from exgrad.checks import require_finite_rows, require_memory
from exgrad.data import Batch, Runner
from exgrad.data.batch import leaves
from exgrad.errors import ExgradError
from exgrad.store.folder import SMALL_COLUMNS, Folder
from exgrad.store.origin import difference
from exgrad.store.probe import Probe
from exgrad.store.rows import Description, Records, gradients_differ, losses_differ, measure, rounding_of
from exgrad.store.sketches import Parameters


def build_in_memory(runner: Runner, parameters: Parameters, about: Description) -> Records:
    size = about.size * about.sketch_dim * np.dtype(about.dtype).itemsize
    require_memory(size, torch.device("cpu"), "The store", "Pass a folder, or a smaller sketch_dim.")
    store = {name: np.empty(*layout) for name, layout in about.columns().items()}
    for rows, columns in _rows(runner, parameters, about, np.ones(about.size, bool)):
        for name, values in columns.items():
            store[name][rows] = values
    return store


def build_in_folder(runner: Runner, parameters: Parameters, about: Description, path: Path) -> Description:
    """Returns the description as it is stored."""
    writes = runner.ranks.rank == 0
    folder, whole, earlier = runner.ranks.from_first(lambda: _prepare(path, about))
    if whole.any():  # first of all, so that nothing is written into another store
        _require_same_rows(runner, parameters, folder, whole, earlier)
    for rows, columns in () if whole.all() else _rows(runner, parameters, folder.about, ~whole):
        if writes:
            folder.write(rows, columns)
    if not (folder.is_complete and whole.all()):
        probe = Probe.of(runner, parameters)
        if writes:
            folder.finish(probe)
    runner.ranks.gather_objects(None)  # the others wait until the files are whole
    return folder.about


def _rounds(runner: Runner, wanted: NDArray[np.bool_]) -> Iterator[tuple[Batch, Tensor, float] | None]:
    """Each batch that has a wanted row, with its losses and their rounding, until no rank has one left.

    A rank that has run out gets None. Under FSDP2 it must go through the passes too, and gets a batch with no rows.
    """
    batches = (batch for batch in runner if wanted[batch.rows.numpy()].any())
    filler = runner.any_batch(1) if runner.is_sharded else None
    while any(runner.ranks.gather_objects((own := next(batches, None)) is not None)):
        if (batch := own or filler) is None:
            yield None
            continue
        losses, outputs = runner.forward(batch)
        rounding = rounding_of([losses, *leaves(outputs)])
        del outputs  # a language model's logits are as large as all else together
        if runner.is_sharded:
            runner.ranks.gather_objects(None)  # one whose loss has failed takes no backward pass
        yield batch if own else batch._replace(rows=batch.rows[:0]), losses, rounding
        del losses  # and with them the graph, before the next is built


def _rows(
    runner: Runner, parameters: Parameters, about: Description, wanted: NDArray[np.bool_]
) -> Iterator[tuple[NDArray[np.int64], Records]]:
    """Those of all ranks."""
    for turn in _rounds(runner, wanted):
        mine = None if turn is None else (turn[0].rows.numpy(), measure(*turn[:2], parameters, about))
        del turn
        for rows, columns in filter(None, runner.ranks.gather_objects(mine)):
            if len(rows):
                finite = np.isfinite(columns["norms"] + columns["losses"])
                finite &= np.isfinite(columns["sketches"]).all(1)
                require_finite_rows(torch.from_numpy(finite), "losses or gradients", torch.from_numpy(rows))
                yield rows, columns


def _prepare(path: Path, about: Description) -> tuple[Folder, NDArray[np.bool_], Records]:
    """What an earlier build left: its folder, which rows are whole, and all that they hold but the sketches."""
    folder = Folder.open(path)
    if folder is None:
        folder = Folder(path, about)
        folder.create()
        return folder, np.zeros(about.size, bool), {}
    if found := _first_difference(folder.about, about):
        raise _another_store(path, found)
    folder.make_missing_files()
    folder.is_complete &= folder.broken_file() is None
    return folder, folder.whole_rows(), folder.read(SMALL_COLUMNS)


def _require_same_rows(
    runner: Runner, parameters: Parameters, folder: Folder, whole: NDArray[np.bool_], earlier: Records
) -> None:
    """By every row's loss, since another loss or model may differ in only a few, and by one batch's gradients."""
    is_first = True
    for batch, losses, rounding in filter(None, _rounds(runner, whole)):
        found = measure(batch, losses, parameters if is_first else None, folder.about)
        is_first = False
        del losses
        is_stored = whole[batch.rows.numpy()]
        if not is_stored.any():
            continue
        rows, names = batch.rows.numpy()[is_stored], found.keys() & earlier.keys()
        new = {name: torch.from_numpy(found[name][is_stored]) for name in names}
        old = {name: torch.from_numpy(earlier[name][rows]) for name in names}
        differs = losses_differ(new["losses"], old["losses"], rounding) | (new["classes"] != old["classes"])
        if differs.any() or ("norms" in new and gradients_differ(new["norms"], old["norms"], rounding)):
            raise _another_store(
                folder.path,
                f"other data, another loss or another forward pass: row {rows[differs.int().argmax()]} does not give "
                "what is stored for it (random transforms repeat only under the same chunk_size and number of ranks)",
            )


def _first_difference(stored: Description, wanted: Description) -> str | None:
    if stored.origin.weights != wanted.origin.weights:
        return "other weights than this model has"
    if found := difference(stored.origin.parameters, wanted.origin.parameters):
        return f"other layers: {found}"
    if stored.size != wanted.size:
        return f"other data: {stored.size} examples, not {wanted.size}"
    if (stored.sketch_dim, stored.seed) != (wanted.sketch_dim, wanted.seed):
        return f"another map: sketch_dim={stored.sketch_dim} and seed={stored.seed}"
    return None


def _another_store(path: Path, difference: str) -> ExgradError:
    return ExgradError(
        f"{path} holds a store that was made with {difference}. The two cannot be mixed. Pass what it was made with "
        "to continue it, or else choose another folder or delete this one."
    )
