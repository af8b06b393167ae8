"""Ways to make wrong labels: random flips, and the consistent errors of rules and weak classifiers."""

import numpy as np
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import GaussianNB
from sklearn.tree import DecisionTreeClassifier


def flip_uniformly(truth, share, seed):
    rng = np.random.default_rng(seed)
    classes = truth.max() + 1
    rows = rng.choice(len(truth), round(share * len(truth)), replace=False)
    labels = truth.copy()
    labels[rows] = (truth[rows] + rng.integers(1, classes, len(rows))) % classes
    return labels


def flip_to_next(truth, share, seed):
    rows = np.random.default_rng(seed).choice(len(truth), round(share * len(truth)), replace=False)
    labels = truth.copy()
    labels[rows] = (truth[rows] + 1) % (truth.max() + 1)
    return labels


def keyword_rules(texts, truth, seed, keywords=12, head_start=0):
    """The vote of a few telling words per class, with ties drawn by lot, and -1 where no word occurs."""
    rng = np.random.default_rng(seed)
    words = CountVectorizer(binary=True, min_df=0.01, stop_words="english").fit_transform(texts)
    votes = []
    for label in range(truth.max() + 1):
        inside, outside = (np.asarray(words[rows].mean(0))[0] for rows in (truth == label, truth != label))
        telling = np.argsort((outside - inside) / np.sqrt(inside + outside))[: 3 * keywords]
        votes.append(np.asarray(words[:, rng.choice(telling, keywords, replace=False)].sum(1))[:, 0])
    votes = np.column_stack(votes)
    lots = rng.random(votes.shape)
    lots[:, 0] += head_start
    return np.where(votes.any(1), (votes + lots).argmax(1), -1)


def lopsided_rules(texts, truth, seed):
    """Keyword rules in which the first class has a head start of one vote, and so absorbs rows of the others."""
    return keyword_rules(texts, truth, seed, head_start=1)


def few_shot_text(texts, truth, seed, shots=200):
    """A classifier that has seen few examples."""
    words = TfidfVectorizer(min_df=2, stop_words="english").fit_transform(texts)
    seen = np.random.default_rng(seed).choice(len(truth), shots, replace=False)
    return LogisticRegression(C=10, class_weight="balanced").fit(words[seen], truth[seen]).predict(words)


def tree_rules(inputs, truth, seed):
    """Thresholds on a few columns: a small tree that sees a third of them."""
    rng = np.random.default_rng(seed)
    columns = rng.choice(inputs.shape[1], inputs.shape[1] // 3, replace=False)
    tree = DecisionTreeClassifier(max_leaf_nodes=2 * (truth.max() + 2), random_state=seed)
    return tree.fit(inputs[:, columns], truth).predict(inputs[:, columns])


def voting_rules(inputs, truth, seed, rules=12):
    """The vote of small trees on two columns each, which abstain where they are unsure: -1 if all do."""
    rng = np.random.default_rng(seed)
    classes = truth.max() + 1
    votes = np.zeros((len(truth), classes))
    for _ in range(rules):
        columns, seen = rng.choice(inputs.shape[1], 2, replace=False), rng.choice(len(truth), 100 * classes)
        tree = DecisionTreeClassifier(max_leaf_nodes=classes + 1, class_weight="balanced", random_state=seed)
        votes += tree.fit(inputs[seen][:, columns], truth[seen]).predict_proba(inputs[:, columns]) > 0.7
    return np.where(votes.any(1), (votes + rng.random(votes.shape)).argmax(1), -1)


def few_shot_table(inputs, truth, seed, shots=8):
    """Naive Bayes that has seen a few rows of each class."""
    rng = np.random.default_rng(seed)
    seen = np.concatenate([rng.choice(np.flatnonzero(truth == label), shots) for label in np.unique(truth)])
    scaled = inputs / (inputs.std(0) + 1e-9)
    return GaussianNB(var_smoothing=0.05).fit(scaled[seen], truth[seen]).predict(scaled)
