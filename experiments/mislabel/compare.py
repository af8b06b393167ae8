"""Average precision of the detector, its parts and cleanlab; how good the flags are; and simulated audits.

python -m experiments.mislabel.compare FOLDER [real encoded made voted injected]

FOLDER holds letter.csv.gz (with a column `label`), and weak_trec.csv.gz, weak_chemprot.csv.gz and
noisy_ag_news.csv.gz (with `text`, `label` and `true_label`).
"""

from collections import defaultdict
from itertools import islice
from pathlib import Path

import numpy as np
from scipy.stats import binomtest
from sklearn.metrics import average_precision_score

from experiments import quick
from experiments.mislabel.ablation import ablate
from experiments.mislabel.baselines import cleanlab_scores
from experiments.mislabel.settings import GROUPS
from experiments.mislabel.tables import show

AUDITS = quick.either(200, 2)


def precisions(setting, scores):
    return {name: 100 * average_precision_score(setting.wrong, values) for name, values in scores.items()}


def flags(detector, wrong):
    return {
        "wrong": 100 * wrong.mean(),
        "estimated": 100 * detector.noise_rate_,
        "precision": 100 * wrong[detector.flagged_].sum() / max(1, detector.flagged_.sum()),
        "recall": 100 * detector.flagged_[wrong].mean(),
    }


def audits(detector, wrong):
    """Against Wilson's interval for a uniform sample of the same size."""
    samples = (detector.audit_rows(seed=seed) for seed in range(AUDITS))
    values, low, high = np.array([detector.audited_rate(rows, wrong[rows]) for rows in samples]).T
    rng = np.random.default_rng(0)
    counts = (rng.choice(wrong, 200, replace=False).sum() for _ in range(AUDITS))
    uniform = [binomtest(count, 200).proportion_ci(method="wilson") for count in counts]
    return {
        "wrong": 100 * wrong.mean(),
        "mean estimate": 100 * values.mean(),
        "covered": 100 * np.mean((low <= wrong.mean()) & (wrong.mean() <= high)),
        "width": 100 * np.mean(high - low),
        "uniform width": 100 * np.mean(np.diff(uniform)),
    }


def compare(group, folder):
    tables = defaultdict(dict)
    for setting in islice(GROUPS[group](folder), quick.either(None, 1)):
        detector, alone, variants = ablate(setting)
        # Boosting on hundreds of features takes minutes a set, so not every group gets it.
        cleanlab = precisions(setting, cleanlab_scores(setting, boosting=group in ("real", "voted")))
        rows = {
            "average precision against cleanlab": {
                **precisions(setting, {"exgrad": detector.scores_}),
                "cleanlab's best": max(cleanlab.values()),
                **cleanlab,
            },
            "ablation": precisions(setting, variants),
            "each signal alone": precisions(setting, alone),
            "each signal added to AUM": precisions(
                setting, {key: s + alone["aum"] for key, s in alone.items()}
            ),
            "flags": flags(detector, setting.wrong),
            f"{AUDITS} audits of 200 rows": audits(detector, setting.wrong),
        }
        for title, row in rows.items():
            tables[title][setting.name] = row
    for title, rows in tables.items():
        show(f"{group}: {title}, %", rows)


if __name__ == "__main__":
    parser = quick.parser(__doc__)
    parser.add_argument("folder", type=Path, nargs=quick.either(None, "?"), default=Path())
    parser.add_argument("groups", nargs="*", default=quick.either(list(GROUPS), ["injected"]))
    asked = parser.parse_args()
    for group in asked.groups:
        compare(group, asked.folder)
