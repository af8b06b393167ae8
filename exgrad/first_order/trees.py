"""``wrt`` and the results that mirror it: a dict, a tuple or one tensor."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from math import prod
from operator import attrgetter
from typing import Any, Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from exgrad.checks import working_dtype
from exgrad.errors import ExgradError
from exgrad.graph.graph import sharded_error
from exgrad.graph.nodes import Shape

Wrt: TypeAlias = nn.Module | Mapping[Any, Tensor] | Iterable[Tensor] | Tensor
Tree: TypeAlias = Any  # which of the three it is depends on ``wrt``
Container: TypeAlias = Literal["dict", "tuple", "tensor"]
_SHARDING_CLASSES = {"DTensor", "FlatParameter", "FSDPModule", "FullyShardedDataParallel"}


class Leaf(NamedTuple):
    name: Any  # a key, or a position
    shape: Shape
    dtype: torch.dtype
    device: torch.device

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def sides(self) -> tuple[int, int]:
        """Its shape as a matrix."""
        return prod(self.shape[:1]), prod(self.shape[1:])

    @property
    def working(self) -> torch.dtype:
        return working_dtype(self.dtype)

    def moments(self, max_dim: int | None) -> list[Leaf]:
        """For each side a square, or only its diagonal if it is longer than ``max_dim``."""
        shapes = [(side,) if max_dim is not None and side > max_dim else (side, side) for side in self.sides]
        return [self._replace(shape=shape) for shape in shapes]

    def zeros(self, *leading: int) -> Tensor:
        return torch.zeros((*leading, *self.shape), dtype=self.dtype, device=self.device)

    def shaped(self, values: Tensor, *leading: int) -> Tensor:
        shape = (*leading, *self.shape)
        values = values if values.shape == shape else values.reshape(shape)
        return values if values.dtype is self.dtype else values.to(self.dtype)


class Layout(NamedTuple):
    """The structure of ``wrt``, without its tensors."""

    container: Container
    leaves: tuple[Leaf, ...]

    @property
    def size(self) -> int:
        return sum(leaf.size for leaf in self.leaves)

    @property
    def names(self) -> list[Any]:
        return [leaf.name for leaf in self.leaves]

    @property
    def working(self) -> torch.dtype:
        """The dtype of results that span the parameters."""
        return torch.float64 if any(leaf.dtype == torch.float64 for leaf in self.leaves) else torch.float32

    def positions(self) -> dict[Any, int]:
        return {leaf.name: at for at, leaf in enumerate(self.leaves)}

    def matches(self, other: Layout) -> bool:
        return [leaf[:2] for leaf in self.leaves] == [leaf[:2] for leaf in other.leaves]  # names and shapes

    def build(self, values: Sequence[Any]) -> Tree:
        if self.container == "dict":
            return {leaf.name: value for leaf, value in zip(self.leaves, values, strict=True)}
        return values[0] if self.container == "tensor" else tuple(values)

    def parse(self, tree: Tree, argument: str, *leadings: Shape) -> list[Tensor]:
        """A tree's tensors in order. All have their parameter's shape after the same one of ``leadings``."""
        values = self.values(tree, argument)
        for leading in leadings or ((),):
            wrong = [
                (leaf, value)
                for leaf, value in zip(self.leaves, values, strict=True)
                if not isinstance(value, Tensor) or value.shape != leading + leaf.shape
            ]
            if not wrong:
                return values
        leaf, value = wrong[0]
        found = (
            f"has shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"is {type(value).__name__}"
        )
        expected = " or ".join(str(leading + leaf.shape) for leading in leadings or ((),))
        raise ExgradError(
            f"{argument}[{leaf.name!r}] {found}, expected a tensor of shape {expected}. "
            "Give every parameter a tensor of its own shape, all with the same leading axes."
        )

    def parse_buffers(self, out: Tree, count: int) -> list[Tensor]:
        buffers = self.parse(out, "out", (count,))
        for leaf, buffer in zip(self.leaves, buffers, strict=True):
            if (buffer.dtype, buffer.device) != (leaf.dtype, leaf.device) or buffer.requires_grad:
                raise ExgradError(
                    f"out[{leaf.name!r}] is {buffer.dtype} on {buffer.device} with requires_grad="
                    f"{buffer.requires_grad}. Pass plain {leaf.dtype} tensors on {leaf.device}."
                )
        return buffers

    def values(self, tree: Tree, argument: str, kind: str = "tensor") -> list[Any]:
        names = self.names
        if self.container == "tensor":
            return [tree]
        if self.container == "dict" and isinstance(tree, Mapping):
            if tree.keys() == set(names):
                return [tree[name] for name in names]
            missing, extra = [n for n in names if n not in tree], [key for key in tree if key not in names]
            raise ExgradError(
                f"{argument} lacks the keys {missing} and has the extra keys {extra}. "
                f"It needs one {kind} for each trainable parameter, as results have."
            )
        if self.container == "tuple" and isinstance(tree, Sequence) and len(tree) == len(names):
            return list(tree)
        raise ExgradError(
            f"{argument} is a {type(tree).__name__}, but must mirror wrt. "
            f"Pass a {self.container} of {len(names)} {kind}s, as results are."
        )


def resolve(wrt: Wrt) -> tuple[Layout, list[Tensor]]:
    if isinstance(wrt, nn.Module):
        _refuse_sharded(wrt)
    container, named = named_tensors(wrt)
    return layout_of(container, named), list(named.values())


def named_tensors(wrt: Wrt) -> tuple[Container, dict[Any, Any]]:
    if isinstance(wrt, nn.Module):
        return "dict", {name: tensor for name, tensor in wrt.named_parameters() if tensor.requires_grad}
    if isinstance(wrt, Tensor):
        return "tensor", {0: wrt}
    if isinstance(wrt, Mapping):
        return "dict", dict(wrt)
    return "tuple", dict(enumerate(wrt if isinstance(wrt, Iterable) else [wrt]))


def layout_of(container: Container, named: Mapping[Any, Any]) -> Layout:
    for name, tensor in named.items():
        if not isinstance(tensor, Tensor):
            raise ExgradError(
                f"wrt holds a {type(tensor).__name__} where a tensor was expected. Pass a module, a dict of "
                "tensors, such as dict(model.named_parameters()), an iterable of tensors or one tensor."
            )
        if type(tensor) is not nn.Parameter or "ds_id" in tensor.__dict__:
            _refuse_sharded(tensor)
        if tensor.is_complex():
            raise ExgradError(
                f"The parameter {name!r} is complex, and exgrad's quantities are real. Keep its real and "
                "imaginary parts in a real parameter, and call torch.view_as_complex in the forward pass."
            )
    if not any(map(attrgetter("requires_grad"), named.values())):
        raise ExgradError(
            "wrt has no trainable parameter: it is empty, or nothing in it has requires_grad=True. "
            "Unfreeze some before the forward pass, and note that model.parameters() can be iterated only once."
        )
    leaves = [Leaf(name, tuple(tensor.shape), tensor.dtype, tensor.device) for name, tensor in named.items()]
    return Layout(container, tuple(leaves))


def _refuse_sharded(item: object) -> None:
    classes = map(attrgetter("__name__"), type(item).__mro__)
    if not _SHARDING_CLASSES.isdisjoint(classes) or hasattr(item, "ds_id"):  # DeepSpeed's mark on a shard
        raise sharded_error("A parameter in wrt")
