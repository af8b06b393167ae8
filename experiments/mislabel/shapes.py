"""Regression on counts, zeros, prices and heavy tails: flags on clean labels, and slipped decimal points found.

python -m experiments.mislabel.shapes
"""

import numpy as np

from exgrad.mislabel import MislabelDetector
from experiments import quick
from experiments.mislabel.tables import show


def targets(signal, rng):
    size = len(signal)
    amounts = np.exp(5 + 0.7 * signal + 0.25 * rng.normal(size=size)).round(2)
    return {
        "rare counts": rng.poisson(0.3 * np.exp(0.5 * signal)),
        "counts": rng.poisson(np.exp(0.5 + signal)),
        "overdispersed counts": rng.negative_binomial(1, 1 / (1 + np.exp(1.5 + signal))),
        "mostly zero": amounts * (signal + rng.logistic(size=size) > 1.3),
        "zero at random": amounts * (rng.random(size) < 0.4),
        "prices": np.exp(12 + signal + 0.2 * rng.normal(size=size)).round(-2),
        "Pareto": np.exp(0.5 * signal) * (1 + rng.pareto(1.5, size)),
        "Student's t, 2 degrees": 3 * signal + rng.standard_t(2, size),
        "Cauchy": 3 * signal + rng.standard_cauchy(size),
        "similar prices": np.exp(12 + 0.3 * signal + 0.15 * rng.normal(size=size)).round(-2),
    }


def measure(size, seed, only=None):
    rng = np.random.default_rng(seed)
    inputs = rng.normal(size=(size, 6))
    rows = {}
    for name, clean in targets(inputs[:, :3] @ [0.8, -0.5, 0.3], rng).items():
        if only and name != only:
            continue
        detector = MislabelDetector(seed, task="regression")
        rows[name] = {"clean rows flagged, %": 100 * detector.fit(inputs, clean).flagged_.mean()}
        if name in ("prices", "similar prices", "mostly zero"):
            slipped = rng.choice(np.flatnonzero(clean), size // 50, replace=False)
            labels = clean.copy()
            labels[slipped] *= np.resize([10, 0.1], len(slipped))
            flagged = detector.fit(inputs, labels).flagged_
            found = flagged[slipped].sum()
            rows[name] |= {"slips": len(slipped), "found": found, "false flags": flagged.sum() - found}
    return rows


if __name__ == "__main__":
    parser = quick.parser(__doc__)
    parser.add_argument("--rows", type=int, default=800)
    parser.add_argument("--seed", type=int, default=6, help="the defaults were chosen with 0 to 5")
    asked = parser.parse_args()
    rows = measure(100, asked.seed, "counts") if asked.quick else measure(asked.rows, asked.seed)
    show("Regression by the shape of the labels", rows)
