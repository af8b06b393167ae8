"""A store's files: store.json, a .npy file for each column, and probe.pt.

Every row has a checksum, which covers its place and the store's description too. So the rows that are whole can be told
after any kind of interruption or damage, whatever order the writes reached the disk in.
"""

import json
import math
import os
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from exgrad.atomic import replacing
from exgrad.checks import describe, describe_bytes, require_format_version
from exgrad.errors import ExgradError
from exgrad.store.origin import Origin
from exgrad.store.probe import Probe
from exgrad.store.rows import Columns, Description, hash_rows

FORMAT_VERSION = 1
BLOCK_BYTES = 2**24
_INDEX, _PROBE = "store.json", "probe.pt"
_WRITTEN = 2**32  # added to each checksum, so that the zeros of a new file never pass for one


class Index(NamedTuple):
    about: Description
    is_complete: bool
    probe: int | None  # the checksum of that file, if the store has one


def folder_path(folder: Any) -> Path:
    if not isinstance(folder, str | os.PathLike):
        raise ExgradError(
            f"folder is {describe(folder)}, not a path. Open a store with GradientStore(folder), and make one with "
            "GradientStore.build(model, data, folder)."
        )
    return Path(folder).expanduser().absolute()


def read_index(path: Path) -> Index | None:
    """None if the folder holds no store."""
    with _reporting(path):
        if not (path / _INDEX).exists():
            return None
        text = (path / _INDEX).read_bytes()
    damaged = ExgradError(
        f"{path / _INDEX} is damaged, or is not the file of a gradient store. Restore it, or build the store "
        "again in an empty folder."
    )
    try:
        index = json.loads(text)
    except ValueError as error:
        raise damaged from error
    if not isinstance(index, dict):
        raise damaged
    require_format_version(index.get("format_version"), FORMAT_VERSION, f"The store in {path}")
    try:
        origin = Origin(index["weights"], index["parameters"])
        about = Description._make([*(index[name] for name in Description._fields[:-1]), origin])
        if index["format_version"] == FORMAT_VERSION and index["checksum"] == _checksum(about):
            return Index(about, index["complete"] is True, index.get("probe"))
    except KeyError as error:
        raise damaged from error
    raise damaged


class Folder:
    """Rows are read and written as plain files, which unlike a map keeps them out of this process's memory."""

    def __init__(self, path: Path, about: Description) -> None:
        self.path, self.about = path, about
        self._columns = about.columns() | {"checksums": ((about.size,), np.dtype("<i8"))}

    def create(self) -> None:
        """Begin a store. The index comes first, so that a later build knows the other files as its own."""
        with _reporting(self.path):
            if taken := [
                file.name for file in (*map(self._file, self._columns), self.path / _PROBE) if file.exists()
            ]:
                raise ExgradError(
                    f"{self.path} holds {taken[0]} but no {_INDEX}, so that file belongs to something else or "
                    "to a damaged store, and building would overwrite it. Choose an empty folder."
                )
            self.path.mkdir(parents=True, exist_ok=True)
            self._require_room(list(self._columns))
            self._write_index(complete=False, probe=None)

    def replace_broken_files(self) -> None:
        with _reporting(self.path):
            broken = [name for name in self._columns if self.mapped(name) is None]
            self._require_room(broken)
            for name in broken:
                self._file(name).unlink(missing_ok=True)  # an open store may still map it
                shape, dtype = self._columns[name]
                np.lib.format.open_memmap(self._file(name), "w+", dtype, shape)

    def mapped(self, name: str) -> np.memmap[Any, Any] | None:
        """A column, read-only, or None if its file is missing, cut short or something else."""
        try:
            array = np.lib.format.open_memmap(self._file(name), "r")
        except Exception:  # NumPy parses the header as Python, and so can fail in any way
            return None
        fits = (array.shape, array.dtype) == self._columns[name] and array.flags.c_contiguous
        return array if fits and array.offset == self._offset(name) else None

    def broken_file(self, index: Index) -> str | None:
        if index.probe is not None and zlib.crc32(self._probe_file()) != index.probe:
            return _PROBE
        return next((self._file(name).name for name in self._columns if self.mapped(name) is None), None)

    def probe(self) -> Probe:
        return Probe.loaded(self._probe_file())

    def read(self, name: str, start: int = 0, stop: int | None = None) -> NDArray[Any]:
        (size, *row), dtype = self._columns[name]
        count, width = (size if stop is None else stop) - start, math.prod(row)
        with _reporting(self.path):
            offset = self._offset(name) + start * width * dtype.itemsize
            return np.fromfile(self._file(name), dtype, count * width, offset=offset).reshape(count, *row)

    def whole_rows(self) -> NDArray[np.bool_]:
        size, whole = self.about.size, []
        step = max(1, min(2**16, BLOCK_BYTES // (4 * self.about.sketch_dim)))
        for start in range(0, size, step):
            stop = min(size, start + step)
            columns = {name: self.read(name, start, stop) for name in self._columns}
            whole.append(columns["checksums"] == self._checksums(np.arange(start, stop), columns))
        return np.concatenate(whole)

    def write(self, rows: NDArray[np.int64], columns: Columns) -> None:
        columns = columns | {"checksums": self._checksums(rows, columns)}
        starts = np.flatnonzero(np.diff(rows, prepend=-2) != 1)  # of runs of adjacent rows
        with _reporting(self.path):
            for name, (_, dtype) in self._columns.items():
                values, offset = np.ascontiguousarray(columns[name], dtype), self._offset(name)
                with self._file(name).open("r+b") as file:
                    for row, run in zip(rows[starts].tolist(), np.split(values, starts[1:]), strict=True):
                        file.seek(offset + row * values[:1].nbytes)
                        file.write(run.data)

    def finish(self, probe: Probe | None) -> None:
        with _reporting(self.path):
            for name in self._columns:
                with self._file(name).open("r+b") as file:
                    os.fsync(file.fileno())
            if saved := probe and probe.saved():
                with replacing(self.path / _PROBE) as (draft,):
                    draft.write_bytes(saved)
            self._write_index(complete=True, probe=zlib.crc32(saved) if saved else None)

    def _probe_file(self) -> bytes:
        with _reporting(self.path):
            return (self.path / _PROBE).read_bytes() if (self.path / _PROBE).exists() else b""

    def _checksums(self, rows: NDArray[np.int64], columns: Columns) -> NDArray[np.int64]:
        small = [rows, *(columns[name] for name in ("norms", "losses", "classes", "digests"))]
        joined = np.concatenate([np.ascontiguousarray(values[:, None]).view(np.uint8) for values in small], 1)
        return hash_rows([joined, columns["sketches"]], len(rows), _checksum(self.about)) + _WRITTEN

    def _write_index(self, complete: bool, probe: int | None) -> None:
        fields = {name: value for name, value in self.about._asdict().items() if name != "origin"}
        index = {
            "format_version": FORMAT_VERSION,
            "complete": complete,
            "checksum": _checksum(self.about),
            "probe": probe,
        }
        with replacing(self.path / _INDEX) as (draft,):
            draft.write_text(json.dumps(index | fields | self.about.origin._asdict(), indent=1), "utf-8")

    def _require_room(self, names: list[str]) -> None:
        if (needed := sum(map(self._bytes, names))) > (free := shutil.disk_usage(self.path).free):
            raise ExgradError(
                f"The store needs {describe_bytes(needed)}, but only {describe_bytes(free)} is free in {self.path}. "
                "Choose another folder, or a smaller sketch_dim."
            )

    def _file(self, name: str) -> Path:
        return self.path / f"{name}.npy"

    def _bytes(self, name: str) -> int:
        shape, dtype = self._columns[name]
        return math.prod(shape) * dtype.itemsize

    def _offset(self, name: str) -> int:
        return self._file(name).stat().st_size - self._bytes(name)


def _checksum(about: Description) -> int:
    return zlib.crc32(json.dumps(about).encode())


@contextmanager
def _reporting(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ExgradError(
            f"The folder {path} could not be read or written: {error.strerror or error}. Check its permissions and "
            "free space, or choose another. A build keeps the rows that it has finished."
        ) from error
