"""The model behind its wrappers, and the parameters that `layers=` stands for."""

from collections.abc import Iterable
from typing import TypeAlias

from torch import Tensor, nn

from exgrad.errors import ExgradError

Layer: TypeAlias = str | nn.Module | Tensor | type[nn.Module]
Layers: TypeAlias = Layer | Iterable[Layer] | None
_COMPILED = "_orig_mod"  # the name under which torch.compile's wrapper holds a model


def unwrapped(model: nn.Module) -> nn.Module:
    """Without DistributedDataParallel and torch.compile, in any order, so that parameters keep their own names."""
    if isinstance(model, nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    compiled = model._modules.get(_COMPILED)
    return model if compiled is None else unwrapped(compiled)


def chosen_parameters(model: nn.Module, layers: Layers) -> dict[str, Tensor]:
    if layers is None:
        layers = model
    is_one = isinstance(layers, str | nn.Module | Tensor) or not isinstance(layers, Iterable)
    chosen = {id(tensor) for layer in ([layers] if is_one else layers) for tensor in _tensors(model, layer)}  # type: ignore[union-attr]
    parameters: dict[str, Tensor] = {
        name: parameter
        for name, parameter in model.named_parameters()
        if id(parameter) in chosen and parameter.requires_grad
    }
    if not parameters:
        raise ExgradError(
            "There is no trainable parameter to take gradients by: the layers have none, or all are frozen. "
            "Choose other layers, or call requires_grad_() on them."
        )
    return parameters


def _tensors(model: nn.Module, layer: object) -> list[Tensor]:
    if isinstance(layer, type) and issubclass(layer, nn.Module):
        return [p for module in model.modules() if isinstance(module, layer) for p in module.parameters()]
    known: dict[str, object] = {
        **dict(model.named_modules(remove_duplicate=False)),
        **dict(model.named_parameters(remove_duplicate=False)),
    }
    if isinstance(layer, str):
        found = known.get(layer, known.get(layer.removeprefix(f"{_COMPILED}.")))
    else:
        inner = unwrapped(layer) if isinstance(layer, nn.Module) else layer
        found = inner if any(part is inner for part in known.values()) else None
    if isinstance(found, nn.Module):
        return list(found.parameters())
    if isinstance(found, Tensor):
        return [found]
    shown = repr(layer) if isinstance(layer, str) else f"a {type(layer).__name__}"
    raise ExgradError(
        f"layers= holds {shown}, which is no part of the model. Pass its modules or parameters, a class of "
        f"modules, or names, such as {list(known)[-1]!r}."
    )
