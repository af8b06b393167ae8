"""The consensus of people's votes, against the majority, Dawid-Skene and cleanlab's CROWDLAB.

python -m experiments.mislabel.real_votes FOLDER

FOLDER holds the files of Hutto and Gilbert's (2014) sentiment ratings, which the source distribution of vaderSentiment
has in additional_resources/hutto_ICWSM_2014.tar.gz. The sign of a rating is a vote. The raters are not named, so a
place in the list stands for one. Each text gets a few votes from its first ten places, and the truth is the commonest
vote in the next ten.
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd

from exgrad.mislabel import MislabelDetector
from exgrad.mislabel.features.examples import as_examples
from exgrad.mislabel.labels import as_vote_table
from experiments import datasets, quick
from experiments.mislabel.tables import show
from experiments.mislabel.votes import cleanlab, dawid_skene

CORPORA = "tweets", "movieReviewSnippets", "amazonReviewSnippets", "nytEditorialSnippets"
ROWS, PLACES = 2000, 10


def read(folder, corpus):
    """The texts that have 20 ratings or more, and their votes as the classes 0, 1 and 2."""

    def last_column(kind):
        lines = (folder / f"{corpus}_{kind}.txt").read_text("utf-8-sig", "replace").strip().split("\n")
        return [line.split("\t", 2 if kind == "GroundTruth" else 3)[-1] for line in lines]

    pairs = zip(last_column("GroundTruth"), map(json.loads, last_column("anonDataRatings")), strict=True)
    pairs = [(text, ratings[: 2 * PLACES]) for text, ratings in pairs if len(ratings) >= 2 * PLACES][:ROWS]
    return pd.DataFrame({"text": [text for text, _ in pairs]}), 1 + np.sign([ratings for _, ratings in pairs])


def accuracies(inputs, ratings, count, with_cleanlab=True):
    tally = (ratings[:, PLACES:, None] == np.unique(ratings)).sum(1)
    truth, is_clear = tally.argmax(1), (tally == tally.max(1, keepdims=True)).sum(1) == 1
    order = np.random.default_rng(count).random((len(ratings), PLACES)).argsort(1)
    table = pd.DataFrame(ratings[:, :PLACES]).where(order < count)
    found = {"exgrad": MislabelDetector().fit_votes(inputs, table).consensus_}
    found["Dawid-Skene"] = dawid_skene(as_vote_table(table).votes)
    if with_cleanlab:
        found |= cleanlab(table, as_examples(inputs, found["Dawid-Skene"]).features(None, 0).numpy())
    return {method: 100 * np.mean((labels == truth)[is_clear]) for method, labels in found.items()}


if __name__ == "__main__":
    parser = quick.parser(__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=Path())
    asked = parser.parse_args()
    if asked.quick:
        images, digits = (np.asarray(part)[:100] for part in datasets.digits())
        results = {"digits": accuracies(images, np.tile(digits[:, None] % 3, 2 * PLACES), 3, False)}
    else:
        results = {
            f"{corpus}, {count} votes": accuracies(*read(asked.folder, corpus), count)
            for corpus in CORPORA
            for count in (2, 3, 5)
        }
    show("Right labels, %", results)
