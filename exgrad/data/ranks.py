"""The few collectives that the tools need, on `torch.distributed`."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from exgrad.errors import ExgradError

Group: TypeAlias = "dist.ProcessGroup | bool | None"
T = TypeVar("T")

# How many `together()` blocks are open on each group, whichever `Ranks` opened them.
_open_blocks: Counter[int] = Counter()
_KNOWN_TO_ALL = "_known_to_all_ranks"


class Ranks:
    """The processes of `group`. `True` is the default group; `None` and `False` are this process alone.

    >>> ranks = Ranks(None)
    >>> ranks.rank, ranks.size, ranks.gather_objects("mine")
    (0, 1, ['mine'])
    """

    def __init__(self, group: Group = None) -> None:
        self.group: dist.ProcessGroup | None = None
        self.rank, self.size = 0, 1
        if group is None or group is False:
            return
        if not (dist.is_available() and dist.is_initialized()):
            raise ExgradError(
                "group= was given, but torch.distributed is not initialized. "
                "Call torch.distributed.init_process_group() first, or leave group= out."
            )
        chosen = dist.group.WORLD if group is True else group
        if not isinstance(chosen, dist.ProcessGroup):
            raise ExgradError(
                f"group={group!r} is not a process group that this rank belongs to. "
                "Pass torch.distributed.group.WORLD, or a group from new_group() on its members only."
            )
        self.group = chosen
        self.rank, self.size = dist.get_rank(chosen), dist.get_world_size(chosen)

    def sum_(self, tensors: Iterable[Tensor]) -> None:
        """Replace each tensor by its sum over the ranks, in one flat all-reduce per dtype."""
        if self.size == 1:
            return
        by_dtype: dict[torch.dtype, list[Tensor]] = defaultdict(list)
        for tensor in tensors:
            by_dtype[tensor.dtype].append(tensor.detach())
        self._check_in()
        device = self._device()
        for alike in by_dtype.values():
            flat = torch.cat([tensor.reshape(-1).to(device) for tensor in alike])
            dist.all_reduce(flat, group=self.group)
            for tensor, total in zip(alike, flat.split([t.numel() for t in alike]), strict=True):
                tensor.copy_(total.view(tensor.shape))

    def gather_objects(self, obj: T) -> list[T]:
        """Every rank's `obj`, in rank order. Objects travel pickled."""
        if self.size == 1:
            return [obj]
        self._check_in()
        return self._all_gather(obj)

    def from_first(self, compute: Callable[[], T]) -> T:
        """What `compute` returns on rank 0, which alone calls it. Rounding may differ between machines."""
        result: Any = compute() if self.rank == 0 else None
        return cast(T, self.gather_objects(result)[0])

    def agree(self, *values: object) -> bool:
        """Whether all ranks have passed the same hashable values."""
        return len(set(self.gather_objects(values))) == 1

    @contextmanager
    def together(self) -> Iterator[None]:
        """A block that fails on all ranks if it fails on one, instead of leaving the others waiting.

        The failing rank raises its own exception, the others an `ExgradError` that quotes it. Blocks nest,
        and may hold `sum_` and `gather_objects`, each of which then costs one more tiny all-reduce.
        """
        if self.size == 1:
            yield
            return
        _open_blocks[id(self.group)] += 1
        try:
            yield
        except Exception as error:
            if not getattr(error, _KNOWN_TO_ALL, False):
                self._failures(error)
                setattr(error, _KNOWN_TO_ALL, True)
            raise
        else:
            self._check_in()
        finally:
            _open_blocks[id(self.group)] -= 1

    def _check_in(self) -> None:
        """Meet a rank that has left the open block with an exception, wherever the others have got to."""
        if _open_blocks[id(self.group)] and (failures := self._failures(None)):
            error = ExgradError("\n".join(failures))
            setattr(error, _KNOWN_TO_ALL, True)
            raise error

    def _failures(self, error: Exception | None) -> list[str]:
        failed = torch.tensor([int(error is not None)], device=self._device())
        dist.all_reduce(failed, group=self.group)
        if not failed.item():
            return []
        mine = "" if error is None else f"rank {self.rank} failed with {type(error).__name__}: {error}"
        return [message for message in self._all_gather(mine) if message]

    def _all_gather(self, obj: T) -> list[T]:
        gathered: list[Any] = [None] * self.size
        dist.all_gather_object(gathered, obj, group=self.group)
        return gathered

    def _device(self) -> torch.device:
        """The accelerator, unless the group's backend can only send from the CPU."""
        backend = str(dist.get_backend(self.group))
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        if accelerator is None or backend in ("gloo", "mpi", "cpu:gloo"):
            return torch.device("cpu")
        return torch.device(accelerator.type, torch.accelerator.current_device_index())
