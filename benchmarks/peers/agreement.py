"""Compare results of up to N x P numbers through small digests, so that only one is held at a time."""

import torch

TOLERANCE = 2e-3  # in float32 a few ReLUs and max-pools fall the other way when the batch size changes


def as_tree(result):
    return result if isinstance(result, dict) else {"": result}


def projections(result):
    """Each row of each large tensor on four fixed random directions: every entry counts."""
    digest = {}
    for name, tensor in as_tree(result).items():
        if tensor.ndim > 1 and tensor[0].numel() > 256:
            directions = torch.randn(
                min(tensor[0].numel(), 2**16), 4, generator=torch.Generator().manual_seed(0)
            )
            directions = directions.to(tensor)
            blocks = tensor.flatten(1).split(len(directions), dim=1)
            tensor = torch.cat([block @ directions[: block.shape[1]] for block in blocks], dim=1)
        digest[name] = tensor.detach().to("cpu", torch.float64, copy=True)
    return digest


def sampled_positions(size):
    return torch.randperm(size, generator=torch.Generator().manual_seed(0))[:12]


def sampled_entries(result):
    """Some entries of each row, for a quantity whose slow reference can't afford all of them."""
    return projections({name: t.flatten(1)[:, sampled_positions(t[0].numel())] for name, t in result.items()})


def error(digest, reference):
    """The largest relative error of any tensor; infinite for another structure or a non-finite value."""
    if {name: t.shape for name, t in digest.items()} != {name: t.shape for name, t in reference.items()}:
        return torch.inf
    floor = 1e-6 * max(tensor.norm() for tensor in reference.values())  # some gradients are only rounding
    errors = [(digest[name] - tensor).norm() / (tensor.norm() + floor) for name, tensor in reference.items()]
    return torch.stack(errors).nan_to_num(torch.inf, torch.inf).max().item()
