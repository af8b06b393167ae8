"""Wall time and peak memory of `exgrad mislabels` on Fashion-MNIST with 10% flips, from an .npz of pictures.

python -m benchmarks.mislabels 6000 60000 [--processes 2] [--threads 1]
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import average_precision_score

from experiments import datasets, quick
from experiments.mislabel.labellers import flip_uniformly


def measure(rows, processes, threads, folder):
    inputs, truth = (part[:rows].numpy() for part in datasets.fashion_mnist())
    labels = flip_uniformly(truth, 0.1, seed=0)
    np.savez(folder / "data.npz", X=(255 * inputs).round().astype(np.uint8).reshape(-1, 28, 28), y=labels)
    torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={processes}", "--master-addr=127.0.0.1"]
    command = ["-m", "exgrad", "mislabels", folder / "data.npz", "--out", folder, "--quiet"]
    limits = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"], str(threads))

    start = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, *torchrun * (processes > 1), *command], env=os.environ | limits
    )
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start
    if status:
        raise SystemExit("The run failed.")
    scores = pd.read_csv(folder / "scores.csv").sort_values("row")
    precision = average_precision_score(labels != truth, scores["score"])
    print(
        f"{rows} rows, {processes} x {threads} threads: {seconds:.1f} s, {usage.ru_maxrss / 1e6:.2f} GB in "
        "the largest process, average precision "
        f"{precision:.3f}, {scores['flagged'].mean():.1%} flagged",
        flush=True,
    )


if __name__ == "__main__":
    parser = quick.parser(__doc__)
    parser.add_argument("rows", type=int, nargs="*", default=quick.either([6000], [100]))
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--threads", type=int, default=2)
    asked = parser.parse_args()
    for rows in asked.rows:
        with tempfile.TemporaryDirectory() as folder:
            measure(rows, asked.processes, asked.threads, Path(folder))
