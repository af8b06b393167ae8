"""Slow, plain reference values from torch.autograd alone, and the comparison that the tests share."""

import math
import warnings
from collections.abc import Mapping

import torch
from torch import nn

FIRST_ORDER = {torch.float64: 1e-9, torch.float32: 1e-4, torch.bfloat16: 3e-2}
DIRECT_CURVATURE = {torch.float64: 1e-8, torch.float32: 1e-4}
ITERATIVE_CURVATURE = {torch.float64: 1e-5, torch.float32: 1e-3}


def parameters_of(wrt):
    """A dict of tensors from a module, a dict, a sequence or one tensor."""
    if isinstance(wrt, nn.Module):
        return {name: p for name, p in wrt.named_parameters() if p.requires_grad}
    return leaves(wrt)


def leaves(tree):
    if isinstance(tree, torch.Tensor):
        return {0: tree}
    return dict(tree) if isinstance(tree, Mapping) else dict(enumerate(tree))


def flatten(tree, lead=1):
    """Join a tree's leaves into one last axis, after `lead` leading axes."""
    return torch.cat([leaf.reshape(*leaf.shape[:lead], -1) for leaf in leaves(tree).values()], -1)


def spans(wrt):
    """Each parameter's slice of the flat axis."""
    result, start = {}, 0
    for name, p in parameters_of(wrt).items():
        result[name] = slice(start, start + p.numel())
        start += p.numel()
    return result


def unflatten(flat, wrt):
    parameters = parameters_of(wrt)
    return {
        name: flat[..., span].reshape((*flat.shape[:-1], *parameters[name].shape))
        for name, span in spans(wrt).items()
    }


def _flat_gradient(scalar, tensors, create_graph=False):
    found = torch.autograd.grad(
        scalar, tensors, retain_graph=True, create_graph=create_graph, allow_unused=True
    )
    dense = [torch.zeros_like(t) if g is None else g.to_dense() for g, t in zip(found, tensors, strict=True)]
    return torch.cat([g.reshape(-1) for g in dense])


def loop(losses, wrt, create_graph=False):
    """One backward pass per example: a dict of (N, *shape)."""
    tensors = list(parameters_of(wrt).values())
    return unflatten(torch.stack([_flat_gradient(x, tensors, create_graph) for x in losses.reshape(-1)]), wrt)


def jacobian(values, tensors):
    """(values.numel(), P), from one vectorised pass where torch can do that, and a plain pass confirms it."""
    values = values.reshape(-1)
    if not values.requires_grad:
        return values.new_zeros(len(values), sum(t.numel() for t in tensors))
    basis = torch.eye(len(values), dtype=values.dtype, device=values.device)
    try:
        with warnings.catch_warnings(action="ignore"):
            found = torch.autograd.grad(
                values, tensors, basis, retain_graph=True, allow_unused=True, is_grads_batched=True
            )
        blocks = [
            t.new_zeros(len(values), t.numel()) if g is None else g.reshape(len(values), -1)
            for g, t in zip(found, tensors, strict=True)
        ]
        rows, weights = torch.cat(blocks, 1), torch.linspace(1, 2, len(values)).to(values)
        error = weights.to(rows) @ rows - _flat_gradient(weights @ values, tensors)
        if (
            error.norm() <= 1e-3 * rows.norm()
        ):  # torch vectorises group norm's second derivative wrongly, for one
            return rows
    except RuntimeError:
        pass
    return torch.stack([_flat_gradient(value, tensors) for value in values])


def hessians(losses, wrt):
    """(N, P, P): the Hessian of each loss."""
    tensors = list(parameters_of(wrt).values())
    return torch.stack([jacobian(_flat_gradient(x, tensors, True), tensors) for x in losses.reshape(-1)])


def gauss_newton(losses, outputs, wrt):
    """(N, P, P): Jᵀ (∂²loss_i/∂outputs²) J, over the outputs of the whole batch."""
    j = jacobian(outputs, list(parameters_of(wrt).values()))
    return j.T @ hessians(losses, outputs) @ j


def outer_moments(stacked, max_dim=None):
    """The pair mean G Gᵀ, mean Gᵀ G of one parameter's (N, *shape) gradients."""
    matrices = stacked.reshape(len(stacked), stacked.shape[1] if stacked.ndim > 1 else 1, -1)
    pair = (matrices @ matrices.mT).mean(0), (matrices.mT @ matrices).mean(0)
    return tuple(side.diagonal() if max_dim is not None and len(side) > max_dim else side for side in pair)


def _size(tensor):
    return torch.linalg.vector_norm(tensor.detach().cpu().double()).item()


def relative_errors(actual, expected, floor=0.0):
    """Per leaf, the norm of the difference over the expected norm, or over `floor` if that is larger."""
    actual, expected = leaves(actual), leaves(expected)
    assert list(actual) == list(expected), f"keys {list(actual)}, expected {list(expected)}"
    errors = {}
    for name, want in expected.items():
        got = actual[name]
        assert got.shape == want.shape, f"{name}: shape {tuple(got.shape)}, expected {tuple(want.shape)}"
        assert got.layout == torch.strided, f"{name} is not dense"
        errors[name] = _size(got.cpu().double() - want.cpu().double()) / max(_size(want), floor, 1e-300)
    return errors


def assert_close(actual, expected, tolerance, what="result", scale=0.0):
    """Every leaf is within `tolerance` of its own size.

    A leaf that is zero up to rounding (a key's bias in attention, a bias before a norm layer) has no size
    of its own, so small leaves are measured against a fraction of the whole tree. `scale` is the size to
    use when the whole result may vanish, as a variance does.
    """
    whole = math.hypot(*map(_size, leaves(expected).values()))
    fraction = 1e-4 if tolerance < 1e-6 else 3e-2
    errors = relative_errors(actual, expected, floor=max(fraction * whole, scale))
    wrong = {name: f"{error:.2g}" for name, error in errors.items() if not error <= tolerance}
    assert not wrong, f"{what}: relative errors {wrong} exceed {tolerance:g}"
