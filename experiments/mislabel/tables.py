"""Keeping slow baselines between runs, and printing results."""

import hashlib
from pathlib import Path

import numpy as np
import pandas as pd

from experiments import quick

RUNS = quick.folder(Path(__file__).parent / "runs")


def kept(name, labels, compute, *arguments):
    """The dictionary of arrays that `compute` returns, from disk if it has seen these labels."""
    path = RUNS / f"{name} {hashlib.sha256(np.ascontiguousarray(labels)).hexdigest()[:8]}.npz"
    if not path.exists():
        RUNS.mkdir(exist_ok=True)
        np.savez(path, **compute(*arguments))
    with np.load(path) as stored:
        return dict(stored)


def show(title, rows):
    table = pd.DataFrame(rows).T
    table.loc["mean"] = table.mean()
    print(f"\n{title}\n{table.round(1).to_string()}", flush=True)
