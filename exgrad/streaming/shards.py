"""Parameters that FSDP2 has sharded. The graph holds gathered copies of them, a *unit* at a time.

Every method here that communicates must be called by all ranks, in the same order.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist
from torch import Tensor

from exgrad.errors import ExgradError


def _managed() -> dict[int, tuple[Any, Any]]:
    """FSDP2's record of each parameter, and its unit, by the identity of each tensor that stands for it."""
    found: dict[int, tuple[Any, Any]] = {}
    states = sys.modules.get("torch.distributed._composable_state")
    for reference in list(states._module_state_mapping.values()) if states else ():
        state = reference()
        units = getattr(state, "_fsdp_param_groups", None) or [getattr(state, "_fsdp_param_group", None)]
        for unit in filter(None, units):
            for record in unit.fsdp_params:
                forms = "sharded_param", "_unsharded_param", "_sharded_post_forward_param"
                found |= {id(getattr(record, form, None)): (record, unit) for form in forms}
    found.pop(id(None), None)
    return found


class Shards:
    """It is false if none of the tensors is sharded, and then acts as the only rank."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        managed = _managed()
        found = [managed[id(tensor)] for tensor in tensors if id(tensor) in managed]
        if found and len(found) < len(tensors):
            raise ExgradError(
                "FSDP2 manages only some of the parameters, so it is unclear whether the ranks share the others. "
                "Call fully_shard on the whole model too, or leave those out."
            )
        self.sharded: list[Any] = list(tensors)
        self.gathered = list(tensors)
        self.units: dict[Any, list[int]] = {}  # with the positions of their parameters
        for at, (record, unit) in enumerate(found):
            self.sharded[at] = record.sharded_param
            # A unit that has not run yet has no gathered copy, and is not in the graph.
            self.gathered[at] = getattr(record, "_unsharded_param", record.sharded_param)
            self.units.setdefault(unit, []).append(at)
        self._mesh: Any = found[0][0].sharded_param.device_mesh if found else None
        if any(record.is_dtensor or record.sharded_param.device_mesh != self._mesh for record, _ in found):
            raise ExgradError(
                "The parameters are split by tensor or expert parallelism too, so no rank's graph holds an example's "
                "whole gradient. Shard them with fully_shard alone, on one mesh."
            )

    def __bool__(self) -> bool:
        return bool(self.units)

    @property
    def group(self) -> dist.ProcessGroup | None:
        """All ranks of the mesh."""
        if self._mesh.size() == dist.get_world_size():
            return dist.group.WORLD
        group: dist.ProcessGroup = self._mesh._flatten().get_group()
        return group

    @contextmanager
    def staying_gathered(self) -> Iterator[None]:
        """For a pass within the user's, which may have entered a unit, and will not gather that one again."""
        units = {unit for _, unit in _managed().values()} if self else set()
        units = {unit for unit in units if unit.is_unsharded and unit.reshard_after_backward}
        try:
            for unit in units:
                unit.reshard_after_backward = False
            yield
        finally:
            for unit in units:
                unit.reshard_after_backward = True

    def of_all_ranks(self, value: Any) -> list[Any]:
        values = [value]
        for group in self._mesh.get_all_groups() if self else ():
            lists: list[Any] = [None] * group.size()
            dist.all_gather_object(lists, values, group)
            values = [one for theirs in lists for one in theirs]
        return values

    def first_of_all_ranks(self, refusal: str | None) -> str | None:
        return next(filter(None, self.of_all_ranks(refusal)), None)

    @contextmanager
    def refusing_together(self) -> Iterator[None]:
        """A refusal within it, on any rank, is raised on all."""
        try:
            yield
        except ExgradError as error:
            self.first_of_all_ranks(str(error))
            raise
        if refusal := self.first_of_all_ranks(None):
            raise ExgradError(refusal)

    def gradient_divisor(self) -> float:
        """What FSDP2 divides the sum of the ranks' gradients by."""
        return float(next(iter(self.units)).gradient_divide_factor or self._mesh.size()) if self else 1.0

    def scattered_sum(self, position: int, own: Tensor) -> Tensor:
        """The sum of all ranks' tensors, sharded as that parameter is."""
        from torch.distributed.tensor import DTensor, Partial

        parts = DTensor.from_local(own.contiguous(), self._mesh, [Partial()] * self._mesh.ndim)
        return parts.redistribute(placements=self.sharded[position].placements)
