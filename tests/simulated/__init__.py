"""A simulated accelerator, named "sim", on the backend that torch reserves for third parties.

Real: the values, torch's dispatcher, the autograd nodes that a GPU builds, and autograd's device thread.
Simulated: the kernels, which run on the CPU, and the choice among them. So it tells nothing about speed.
A process can hold only one such device, and cannot remove it: run `pytest --device simulated-cuda`.
"""

import importlib

import torch

FLAVOURS = {"simulated-cuda": "cuda", "simulated-mps": "mps"}
SPARSE_CASES = "embedding_sparse", "embedding_bag_sparse"  # their loop needs sparse tensors, which it lacks


def device_named(name):
    """A torch device from its usual name, or from one of `FLAVOURS`, which installs the simulation."""
    if name not in FLAVOURS:
        return torch.device(name)
    for module in (FLAVOURS[name], "autocast"):
        importlib.import_module(f"{__name__}.{module}")
    return torch.device("sim", 0)
