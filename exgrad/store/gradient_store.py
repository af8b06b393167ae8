"""`GradientStore`: how one is built, opened and read."""

import os
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from exgrad.checks import require_count, require_memory
from exgrad.data import Data, Group, Loss, Runner
from exgrad.data.layers import Layers, chosen_parameters
from exgrad.errors import ExgradError
from exgrad.store.building import build_in_folder, build_in_memory
from exgrad.store.folder import BLOCK_BYTES, SMALL_COLUMNS, Folder, folder_path
from exgrad.store.origin import Origin
from exgrad.store.probe import Probe
from exgrad.store.rows import Description, Records
from exgrad.store.sketches import require_same_map
from exgrad.streaming import Shards


class GradientStore:
    """The sketch, the exact norm and the loss of every example's gradient. `GradientStore(folder)` opens one.

    `.sketches` is a read-only NumPy array (N, sketch_dim), memory-mapped if the store has a folder. The inner products
    of its rows are those of the gradients in expectation. `.norms` and `.losses` are tensors (N,) on the CPU.

    Opening reads the files once to check every row. With `verify=False` it checks only their shapes and lengths, and
    that the build ended.

    >>> data = torch.randn(20, 100), torch.arange(20) % 3
    >>> store = GradientStore.build(nn.Linear(100, 3), data, sketch_dim=64)
    >>> store, store.sketches.shape, store.norms.shape
    (GradientStore(20 examples, sketch_dim=64), (20, 64), torch.Size([20]))
    """

    def __init__(self, folder: str | os.PathLike[str], *, verify: bool = True) -> None:
        path = folder_path(folder)
        if (files := Folder.open(path)) is None:
            raise ExgradError(
                f"{path} holds no gradient store: it is no folder with a store.json. Check the path, which all ranks "
                "must share, or make one with GradientStore.build(model, data, folder)."
            )
        files.require_whole(verify)
        records = files.read(SMALL_COLUMNS) | {"sketches": np.load(path / "sketches.npy", "r")}
        self._adopt(files.about, records, files.probe(), path)

    @classmethod
    def build(
        cls,
        model: nn.Module,
        data: Data,
        folder: str | os.PathLike[str] | None = None,
        *,
        sketch_dim: int = 4096,
        layers: Layers = None,
        loss: Loss | None = None,
        chunk_size: int | None = None,
        seed: int = 0,
        progress: bool = False,
        group: Group = None,
    ) -> Self:
        """Measure `data` in one pass, and keep the result in memory or in `folder`.

        If `folder` holds an unfinished or damaged store of the same model, loss, data and map, only the missing rows
        get a backward pass. Any other store there is refused and left as it is.

        Args:
            sketch_dim: numbers per example. With at most that many parameter entries, gradients are kept whole.
            layers: use only these modules or parameters, given as objects or by name.
            seed: with `sketch_dim` it fixes the map.
            group: the ranks that share out `data`. Under FSDP2 they are those that the model is sharded over.
        """
        if isinstance(model, nn.Module) and (
            shards := Shards([p for p in model.parameters() if p.requires_grad])
        ):
            group = shards.group
        runner = Runner(
            model, data, loss, chunk_size, seed, progress, group, ordered=True, takes_sharded=True
        )
        runner.description = "Sketching"
        with runner.measuring():
            path = None if folder is None else folder_path(folder)
            parameters = chosen_parameters(runner.model, layers)
            dtype = "float64" if any(p.dtype == torch.float64 for p in parameters.values()) else "float32"
            entries = sum(map(torch.numel, parameters.values()))
            sketch_dim = require_count(sketch_dim, "sketch_dim")
            require_same_map(runner.ranks, sketch_dim, seed, parameters, path is None)
            origin = Origin.of(runner.model, parameters)
            mine = Description(runner.size, sketch_dim, int(seed), dtype, entries, origin)
            about = runner.ranks.gather_objects(mine)[0]
            if path is None:
                store, records = cls.__new__(cls), build_in_memory(runner, parameters, about)
                store._adopt(about, records, Probe.of(runner, parameters), None)
                return store
            about = build_in_folder(runner, parameters, about, path)
            store = cls(path, verify=False)
            if store._about != about:
                raise ExgradError(
                    f"{path} holds another store than rank 0 built. Pass a folder that all ranks share."
                )
            return store

    def _adopt(self, about: Description, records: Records, probe: Probe | None, folder: Path | None) -> None:
        self.folder = folder
        self.sketches: NDArray[Any] = records["sketches"]
        self.sketches.setflags(write=False)
        self.norms, self.losses = torch.from_numpy(records["norms"]), torch.from_numpy(records["losses"])
        self._about, self._origin, self._probe = about, about.origin, probe
        self._classes, self._digests = torch.from_numpy(records["classes"]), records["digests"]

    def __len__(self) -> int:
        return self._about.size

    def __repr__(self) -> str:
        where = "" if self.folder is None else f", in {self.folder}"
        return f"GradientStore({len(self)} examples, sketch_dim={self._about.sketch_dim}{where})"

    def chunks(self, size: int | None = None) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields `(rows, sketches)` as tensors, for `size` examples at a time: by default about 16 MB."""
        step = max(1, BLOCK_BYTES // self.sketches[0].nbytes) if size is None else require_count(size, "size")
        for start in range(0, len(self), step):
            block = torch.from_numpy(np.array(self.sketches[start : start + step]))
            yield torch.arange(start, start + len(block)), block

    @cached_property
    def _second_moment(self) -> Tensor:
        """The mean of s_i s_iᵀ, in float64. It costs far more than a search, so it is kept."""
        dim = self._about.sketch_dim
        remedy = "Pass curvature=None, or build a store with a smaller sketch_dim."
        require_memory(4 * 8 * dim**2, torch.device("cpu"), "The sketches' curvature", remedy)
        total = torch.zeros(dim, dim, dtype=torch.float64)
        for _, block in self.chunks():
            wide = block.double().numpy()  # NumPy knows that the product is symmetric, and does half the work
            total += torch.from_numpy(wide.T @ wide)
        return total.div_(len(self))
