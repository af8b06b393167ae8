"""A simulated accelerator, named "sim", on the backend that torch reserves for third parties.

Real: the values, torch's dispatcher, the autograd nodes that a GPU builds, and autograd's device thread.
Simulated: the kernels, which run on the CPU, and the choice among them. So it tells nothing about speed.
A process can hold only one such device, and cannot remove it: run `pytest --device simulated-cuda`.
"""

import importlib

import torch

FLAVOURS = {"simulated-cuda": "cuda", "simulated-mps": "mps"}


def device_named(name):
    """A torch device from its usual name, or from one of `FLAVOURS`, which installs the simulation."""
    if name not in FLAVOURS:
        return torch.device(name)
    importlib.import_module(f"{__name__}.{FLAVOURS[name]}")
    return torch.device("sim", 0)
