"""What each signal adds to plain AUM, and what the detector's score loses without each of its parts."""

from unittest import mock

import numpy as np
import torch
from sklearn.cluster import KMeans
from sklearn.preprocessing import normalize

from exgrad.mislabel.signals import blend
from exgrad.mislabel.signals.held_out import influence_logits
from exgrad.mislabel.signals.history import z_score
from exgrad.mislabel.signals.verdicts import odds_against

LOW_IS_SUSPECT = ("aum", "neighbour_cosine")


def ablate(setting):
    """The fitted detector, every signal alone, and variants of the score. Higher is more suspect."""
    with mock.patch.object(blend, "class_scores", wraps=blend.class_scores) as spy:
        detector = setting.detector()
    signals, weights, network = spy.call_args.args
    labels = torch.from_numpy(setting.labels)
    logits = influence_logits(torch.from_numpy(setting.features), labels)
    undirected = odds_against(logits + labels.bincount().log(), labels)
    tried = {
        "class conflict": torch.from_numpy(class_conflict(setting)).double(),
        "gradient clusters": torch.from_numpy(cluster_odds(setting, undirected.numpy())),
    }
    signals = signals | tried
    alone = {name: z_score(-s if name in LOW_IS_SUSPECT else s) for name, s in signals.items()}
    variants = {
        "plain AUM": alone["aum"],
        "the Tracker's score": alone["noise_odds"] + alone["aum"] + 0.5 * alone["neighbour_cosine"],
        "the score": detector.scores_,
        **{f"without {name}": blend.class_scores(signals, weights | {name: 0}, network) for name in weights},
        "without the direction": blend.class_scores(
            signals | {"held_out_odds": undirected}, weights, network
        ),
        "without the network's term": blend.class_scores(signals, weights, 0),
        **{f"with {name}": blend.class_scores(signals, weights | {name: 0.3}, network) for name in tried},
    }
    return detector, alone, variants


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
