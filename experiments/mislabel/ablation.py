"""The detector's score with parts left out, and with signals added that did not earn a place in it."""

import numpy as np
import torch
from scipy.stats import zscore
from sklearn.cluster import KMeans
from sklearn.preprocessing import normalize

from exgrad.mislabel.blend import WEIGHTS
from exgrad.mislabel.held_out import influence_logits
from exgrad.mislabel.verdicts import odds_against


def variants(setting, detector):
    signals, labels = detector.signals_.apply(zscore), torch.from_numpy(setting.labels)
    parts = {name: weight * signals[name] for name, weight in WEIGHTS.items()}
    network = detector.scores_ - zscore(sum(parts.values()))
    logits = influence_logits(torch.from_numpy(setting.features), labels)
    undirected = zscore(odds_against(logits + labels.bincount().log(), labels).numpy())

    def score(**changes):
        return zscore(sum((parts | changes).values())) + network

    return {
        "plain AUM": -signals["aum"],
        "the Tracker's score": signals["noise_odds"] - signals["aum"] - 0.5 * signals["neighbour_cosine"],
        "held_out_odds alone": signals["held_out_odds"],
        "the score": detector.scores_,
        **{f"without {name}": score(**{name: 0}) for name in WEIGHTS},
        "without the noise's direction": score(held_out_odds=undirected),
        "without the network": detector.scores_ - network,
        "with class conflict": score(more=0.3 * zscore(class_conflict(setting))),
        "with gradient clusters": score(more=0.3 * zscore(cluster_odds(setting, undirected))),
    }


def class_conflict(setting):
    """Minus the cosine between a row's gradient and its class's mean, for a linear model that knows nothing.

    Within a class these gradients share their first factor, so their cosine is that of the features.
    """
    means = np.stack([setting.features[setting.labels == k].mean(0) for k in np.unique(setting.labels)])
    return -(normalize(setting.features) * normalize(means)[setting.labels]).sum(1)


def cluster_odds(setting, odds):
    """The mean odds of each row's cluster of those gradients within its class."""
    means = np.empty(len(odds))
    for label in np.unique(setting.labels):
        rows = np.flatnonzero(setting.labels == label)
        clusters = KMeans(int(np.clip(len(rows) // 30, 1, 8)), n_init=1, random_state=0).fit_predict(
            setting.features[rows]
        )
        means[rows] = (np.bincount(clusters, odds[rows]) / np.bincount(clusters).clip(1))[clusters]
    return means
