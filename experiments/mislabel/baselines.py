"""cleanlab's label quality scores, from five-fold cross-validation on the detector's own features."""

import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import KFold
from sklearn.neural_network import MLPClassifier

from experiments import quick
from experiments.mislabel.tables import kept


def set_ups(setting, boosting):
    features = setting.features
    yield "logistic", LogisticRegression(max_iter=200), features
    # On rows of about unit length, as embeddings come, the same penalty is far stronger.
    yield "unit logistic", LogisticRegression(max_iter=200), features / np.sqrt(features.shape[1])
    # Early stopping keeps these from memorising the noise, which is cleanlab at its best.
    yield "mlp", MLPClassifier((256,), early_stopping=True, random_state=0), features
    if boosting:
        yield "boosting", HistGradientBoostingClassifier(early_stopping=True, random_state=0), features
    if "text" in getattr(setting.inputs, "columns", ()) and not setting.encoder:
        words = TfidfVectorizer(sublinear_tf=True, min_df=2).fit_transform(setting.inputs["text"])
        yield "tf-idf logistic", LogisticRegression(max_iter=200), words


def probabilities(model, inputs, labels):
    # Early stopping needs two rows of each class, so rarer ones are left out of training.
    common = np.bincount(labels)[labels] >= 5
    chances = np.zeros((len(labels), labels.max() + 1))
    for seen, unseen in KFold(5, shuffle=True, random_state=0).split(labels):
        model.fit(inputs[seen[common[seen]]], labels[seen[common[seen]]])
        chances[np.ix_(unseen, model.classes_)] = model.predict_proba(inputs[unseen])
    return {"chances": chances}


def cleanlab_scores(setting, boosting):
    """A score per set-up, higher for more suspect rows."""
    if quick.ON:  # cleanlab need not be installed
        return {"chance": np.zeros(len(setting.labels))}
    from cleanlab.rank import get_label_quality_scores

    labels, scores = setting.labels, {}
    for classifier, model, inputs in set_ups(setting, boosting):
        chances = kept(f"{setting.name} {classifier}", labels, probabilities, model, inputs, labels)[
            "chances"
        ]
        for name, method in [("confidence", "self_confidence"), ("margin", "normalized_margin")]:
            scores[f"{classifier} {name}"] = -get_label_quality_scores(labels, chances, method=method)
    return scores
