"""cleanlab's label quality scores, from five-fold cross-validation on the detector's own features."""

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import KFold
from sklearn.neural_network import MLPClassifier

from experiments.mislabel.tables import kept


def probabilities(setting, boosting):
    features = setting.features
    set_ups = {
        "logistic": (LogisticRegression(max_iter=200), features),
        # On rows of about unit length, as embeddings come, the same penalty is far stronger.
        "unit logistic": (LogisticRegression(max_iter=200), features / np.sqrt(features.shape[1])),
        # Early stopping keeps these from memorising the noise, which is cleanlab at its best.
        "mlp": (MLPClassifier((256,), early_stopping=True, random_state=0), features),
    }
    if boosting:
        set_ups["boosting"] = HistGradientBoostingClassifier(early_stopping=True, random_state=0), features
    if isinstance(setting.inputs, pd.DataFrame) and not setting.encoder:
        words = TfidfVectorizer(sublinear_tf=True, min_df=2).fit_transform(setting.inputs["text"])
        set_ups["tf-idf logistic"] = LogisticRegression(max_iter=200), words
    # Early stopping needs two rows of each class, so rarer ones are left out of training.
    common = np.bincount(setting.labels)[setting.labels] >= 5
    found = {}
    for name, (model, inputs) in set_ups.items():
        found[name] = np.zeros((len(features), setting.labels.max() + 1))
        for seen, unseen in KFold(5, shuffle=True, random_state=0).split(features):
            model.fit(inputs[seen[common[seen]]], setting.labels[seen[common[seen]]])
            found[name][np.ix_(unseen, model.classes_)] = model.predict_proba(inputs[unseen])
    return found


def cleanlab_scores(setting, boosting):
    """A score per set-up, higher for more suspect rows."""
    from cleanlab.rank import get_label_quality_scores

    return {
        f"{classifier} {name}": -get_label_quality_scores(setting.labels, chances, method=method)
        for classifier, chances in kept(
            f"{setting.name} cleanlab", setting.labels, probabilities, setting, boosting
        ).items()
        for name, method in [("confidence", "self_confidence"), ("margin", "normalized_margin")]
    }
