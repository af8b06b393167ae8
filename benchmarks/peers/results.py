"""The JSON file that runs are merged into: records[workload][quantity][contender]."""

import json
import os
import platform
import re
from importlib import metadata
from pathlib import Path

import torch

FORMAT_VERSION = 1
PACKAGES = ("opacus", "backpack-for-pytorch", "torchjd", "jax")


def machine(device, threads):
    if device.type == "cpu":
        cpuinfo = Path("/proc/cpuinfo")
        found = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
        # Virtual machines give one name to several generations.
        processor = (
            f"{found[1] if found else platform.processor()} with {torch.backends.cpu.get_cpu_capability()}"
        )
    else:
        processor = getattr(torch.get_device_module(device), "get_device_name", str)(device)
    return {
        "processor": processor,
        "device": device.type,
        "threads": threads,
        "torch": str(torch.__version__),
    }


def peer_versions():
    found = {name: next(iter(metadata.distributions(name=name)), None) for name in PACKAGES}
    return {name: package.version for name, package in found.items() if package}


def load(path, machine=None):
    """The stored results, or empty ones. Given a `machine`, refuse those of another."""
    if not path.exists():
        return {"format_version": FORMAT_VERSION, "machine": machine, "peers": {}, "records": {}}
    stored = json.loads(path.read_text())
    if stored["format_version"] > FORMAT_VERSION:
        raise ValueError(
            f"{path} was written by a newer benchmark. Update it, or pass another --results file."
        )
    if machine and stored["machine"] != machine:
        raise ValueError(
            f"{path} holds figures of {stored['machine']}, not {machine}. Pass another --results file."
        )
    return stored


def merge(path, machine, workload, quantity, records):
    stored = load(path, machine)
    stored["peers"] |= peer_versions()
    merged = stored["records"].setdefault(workload, {}).setdefault(quantity, {})
    for contender, record in records.items():
        if record["status"] == "missing" and contender in merged:
            continue  # a run without the peers installed must not erase their figures
        merged[contender] = {k: float(f"{v:.4g}") if isinstance(v, float) else v for k, v in record.items()}
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps(stored, indent=1, allow_nan=False) + "\n")
    os.replace(partial, path)
