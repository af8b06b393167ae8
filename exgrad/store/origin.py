"""The weights and parameters that something was measured at, so that it is never mixed with others."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple, Self

from torch import Tensor, nn

from exgrad.checks import describe
from exgrad.data.layers import Layers, chosen_parameters, unwrapped
from exgrad.data.sources import fingerprint
from exgrad.errors import ExgradError


class Origin(NamedTuple):
    weights: str  # a hash of all that the model would save, frozen parameters and buffers included
    parameters: list[str]  # those that the gradients are taken by, in the model's order

    @classmethod
    def of(cls, model: nn.Module, parameters: Mapping[str, Tensor]) -> Self:
        return cls(_hash(model), list(parameters))

    def require(self, model: nn.Module, layers: Layers, subject: str) -> None:
        """Raise unless `model` has these weights, and `layers`, if given, means these parameters."""
        if not isinstance(model, nn.Module):
            raise ExgradError(f"model is {describe(model)}. Pass the torch.nn.Module that was measured.")
        model = unwrapped(model)
        if _hash(model) != self.weights:
            raise ExgradError(
                f"{subject} was made with other weights than this model has: it is another model, or was trained "
                "or cast since, and gradients at different weights cannot be compared. Load the weights that it "
                "was made with, or make a new one."
            )
        if layers is not None and (found := difference(self.parameters, chosen_parameters(model, layers))):
            raise ExgradError(
                f"{subject} was made for other layers: {found}. Leave layers= out, or make a new one for these."
            )

    def parameters_of(self, model: nn.Module, subject: str) -> dict[str, Tensor]:
        trainable = {_plain(name): (name, p) for name, p in model.named_parameters() if p.requires_grad}
        if missing := [name for name in self.parameters if _plain(name) not in trainable]:
            raise ExgradError(
                f"{subject} was made for other layers: it takes gradients by {missing[0]!r}, which is frozen or "
                "has another name in this model. Call requires_grad_() on it, or make a new one."
            )
        return dict(trainable[_plain(name)] for name in self.parameters)


def difference(stored: Iterable[str], chosen: Iterable[str]) -> str | None:
    old, new = list(map(_plain, stored)), list(map(_plain, chosen))
    if (name := min(set(old) ^ set(new), default=None)) is None:
        return None if old == new else "its parameters come in another order"
    return f"it {'covers' if name in old else 'leaves out'} {name!r}"


def _plain(name: str) -> str:
    """Without what the wrappers for compiling and for checkpointing add."""
    return name.replace("_orig_mod.", "").replace("_checkpoint_wrapped_module.", "")


def _hash(model: nn.Module) -> str:
    # Without the names, which wrappers such as torch.compile change.
    tensors = (value for value in model.state_dict().values() if isinstance(value, Tensor))
    return fingerprint(t.full_tensor() if hasattr(t, "full_tensor") else t for t in tensors).hex()
