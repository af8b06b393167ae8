"""A store's files: store.json, a .npy file for each column, and probe.pt.

Every row has a checksum, which covers its place and the store's description too. So the rows that are whole can be told
after any kind of interruption or damage, whatever order the writes reached the disk in.
"""

import json
import math
import os
import shutil
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from exgrad.atomic import replacing
from exgrad.checks import describe, describe_bytes, require_format_version
from exgrad.errors import ExgradError
from exgrad.store.origin import Origin
from exgrad.store.probe import Probe
from exgrad.store.rows import Description, Records, hash_rows

FORMAT_VERSION = 1
BLOCK_BYTES = 2**24
_INDEX, _PROBE = "store.json", "probe.pt"
_BUILD_AGAIN = "Call GradientStore.build again with the same arguments, which computes only what is missing."
SMALL_COLUMNS = "norms", "losses", "classes", "digests"
_WRITTEN = 2**32  # added to each checksum, so that the zeros of a new file never pass for one


def folder_path(folder: Any) -> Path:
    if not isinstance(folder, str | os.PathLike):
        raise ExgradError(
            f"folder is {describe(folder)}, not a path. Open a store with GradientStore(folder), and make one with "
            "GradientStore.build(model, data, folder)."
        )
    return Path(os.path.expanduser(folder)).absolute()  # which, like a shell, keeps an unknown ~name


class Folder:
    """Rows go through plain files. A map would keep them in memory, and turn a disk's error into a crash."""

    def __init__(self, path: Path, about: Description) -> None:
        self.path, self.about = path, about
        self.is_complete = False
        self._probe_checksum: int | None = None  # if the store has that file
        self._columns = about.columns() | {"checksums": ((about.size,), np.dtype("<i8"))}

    @classmethod
    def open(cls, path: Path) -> Self | None:
        """None if the folder holds no store."""
        with _reporting(path):
            if not (path / _INDEX).exists():
                return None
            text = (path / _INDEX).read_bytes()
        version, cause = None, "its values were changed after it was written"
        try:
            index = json.loads(text)
            version = index["format_version"]
            origin = Origin(index["weights"], index["parameters"])
            about = Description._make([*(index[name] for name in Description._fields[:-1]), origin])
            if version == FORMAT_VERSION and index["checksum"] == _checksum(about):
                folder = cls(path, about)
                folder.is_complete, folder._probe_checksum = index["complete"] is True, index.get("probe")
                return folder
        except (ValueError, KeyError, TypeError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else f"it is no JSON object ({error})"
        require_format_version(version, FORMAT_VERSION, f"The store in {path}")
        raise ExgradError(
            f"{path / _INDEX} is damaged, or is not the file of a gradient store: {cause}. Restore it, or build the "
            "store again in an empty folder."
        )

    def require_whole(self, verify: bool) -> None:
        if not self.is_complete:
            fault = "incomplete: its build stopped or is still running"
        elif broken := self.broken_file():
            fault = f"damaged: {broken} is missing, unreadable, cut short or replaced"
        elif verify and len(rows := np.flatnonzero(~self.whole_rows())):
            fault = f"damaged: {len(rows)} of its rows, first row {rows[0]}, changed after they were written"
        else:
            return
        raise ExgradError(f"The store in {self.path} is {fault}. {_BUILD_AGAIN}")

    def create(self) -> None:
        """Begin a store. The index comes first, so that a later build knows the other files as its own."""
        with _reporting(self.path):
            files = [*map(self._file, self._columns), self.path / _PROBE]
            if taken := [file.name for file in files if file.exists()]:
                raise ExgradError(
                    f"{self.path} holds {taken[0]} but no {_INDEX}, so that file belongs to something else or "
                    "to a damaged store, and building would overwrite it. Choose an empty folder."
                )
            self.path.mkdir(parents=True, exist_ok=True)
            self._require_room(list(self._columns))
            self._write_index(complete=False, probe=None)
            self.make_missing_files()

    def make_missing_files(self) -> None:
        """Empty ones, also in place of those that are broken."""
        with _reporting(self.path):
            broken = [name for name in self._columns if not self._is_intact(name)]
            self._require_room(broken)
            for name in broken:
                self._file(name).unlink(missing_ok=True)  # an open store may still map it
                shape, dtype = self._columns[name]
                np.lib.format.open_memmap(self._file(name), "w+", dtype, shape)

    def broken_file(self) -> str | None:
        if self._probe_checksum not in (None, zlib.crc32(self._probe_file())):
            return _PROBE
        return next((self._file(name).name for name in self._columns if not self._is_intact(name)), None)

    def probe(self) -> Probe | None:
        return None if self._probe_checksum is None else Probe.loaded(self._probe_file())

    def read(self, names: Iterable[str], start: int = 0, count: int | None = None) -> Records:
        records = {}
        for name in names:
            (size, *row), dtype = self._columns[name]
            width = math.prod(row)
            with _reporting(self.path):
                offset = self._offset(name) + start * width * dtype.itemsize
                values = np.fromfile(self._file(name), dtype, (count or size) * width, offset=offset)
            records[name] = values.reshape(-1, *row)
        return records

    def whole_rows(self) -> NDArray[np.bool_]:
        whole = np.zeros(self.about.size, bool)
        step = max(1, min(2**16, BLOCK_BYTES // (4 * self.about.sketch_dim)))
        for start in range(0, len(whole), step):
            rows = np.arange(start, min(start + step, len(whole)))
            records = self.read(self._columns, start, len(rows))
            whole[rows] = records["checksums"] == self._checksums(rows, records)
        return whole

    def write(self, rows: NDArray[np.int64], columns: Records) -> None:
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

    def _is_intact(self, name: str) -> bool:
        """False if a column's file is missing, cut short or something else."""
        try:
            array = np.lib.format.open_memmap(self._file(name), "r")
        except Exception:  # NumPy parses the header as Python, and so can fail in any way
            return False
        fits = (array.shape, array.dtype) == self._columns[name] and array.flags.c_contiguous
        return fits and array.offset == self._offset(name)

    def _probe_file(self) -> bytes:
        with _reporting(self.path):
            return (self.path / _PROBE).read_bytes() if (self.path / _PROBE).exists() else b""

    def _checksums(self, rows: NDArray[np.int64], columns: Records) -> NDArray[np.int64]:
        small = [rows, *(columns[name] for name in SMALL_COLUMNS)]
        joined = np.concatenate([np.ascontiguousarray(values[:, None]).view(np.uint8) for values in small], 1)
        return hash_rows([joined, columns["sketches"]], len(rows), _checksum(self.about)) + _WRITTEN

    def _write_index(self, complete: bool, probe: int | None) -> None:
        state = {"complete": complete, "checksum": _checksum(self.about), "probe": probe}
        index = {
            "format_version": FORMAT_VERSION,
            **state,
            **self.about._asdict(),
            **self.about.origin._asdict(),
        }
        del index["origin"]
        with replacing(self.path / _INDEX) as (draft,):
            draft.write_text(json.dumps(index, indent=1), "utf-8")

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
