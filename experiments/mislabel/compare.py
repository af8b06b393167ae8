"""Average precision of the detector, its parts and cleanlab; how good the flags are; and simulated audits.

python -m experiments.mislabel.compare FOLDER [real encoded made injected]

FOLDER holds letter.csv.gz (with a column `label`), and weak_trec.csv.gz, weak_chemprot.csv.gz and
noisy_ag_news.csv.gz (with `text`, `label` and `true_label`).
"""

import argparse
from pathlib import Path

import numpy as np
from scipy.stats import binomtest
from sklearn.metrics import average_precision_score

from experiments.mislabel.ablation import variants
from experiments.mislabel.baselines import cleanlab_scores
from experiments.mislabel.settings import GROUPS
from experiments.mislabel.tables import show

LOW_IS_SUSPECT = ("aum", "neighbour_cosine")
AUDITS = 200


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
    parts, alone, peers, flagged, audited = {}, {}, {}, {}, {}
    for setting in GROUPS[group](folder):
        detector, name = setting.detector(), setting.name
        parts[name] = precisions(setting, variants(setting, detector))
        alone[name] = precisions(
            setting, {key: -s if key in LOW_IS_SUSPECT else s for key, s in detector.signals_.items()}
        )
        # Boosting on many classes takes minutes a set, so only one group gets it.
        cleanlab = cleanlab_scores(setting, boosting=group == "real")
        peers[name] = precisions(setting, {"exgrad": detector.scores_, **cleanlab})
        flagged[name], audited[name] = flags(detector, setting.wrong), audits(detector, setting.wrong)
    show(f"{group}: average precision against cleanlab, %", peers)
    show(f"{group}: ablation", parts)
    show(f"{group}: each signal alone", alone)
    show(f"{group}: flags", flagged, mean=False)
    show(f"{group}: {AUDITS} audits of 200 rows", audited, mean=False)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("groups", nargs="*", default=list(GROUPS))
    asked = parser.parse_args()
    for group in asked.groups:
        compare(group, asked.folder)
