"""Duplicates, columns that give the label away, and what speaks against a label."""

import io

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy import sparse
from scipy.ndimage import gaussian_filter

from exgrad.mislabel import MislabelDetector
from exgrad.mislabel.features.duplicates import group_duplicates
from exgrad.mislabel.features.examples import as_examples
from exgrad.mislabel.labels import as_labels
from exgrad.mislabel.signals.neighbours import nearest_neighbours
from tests.mislabel.problems import blobs, sentences


def groups(inputs):
    examples = as_examples(inputs, np.arange(np.shape(inputs)[0]) % 2)
    features = examples.features(None, 0)
    neighbours = nearest_neighbours(features, 10, 0).numpy()
    found = group_duplicates(
        examples.copies(), neighbours, examples.nearly_equal(features.numpy(), neighbours)
    )
    return [np.flatnonzero(found == group).tolist() for group in range(found.max() + 1)]


@pytest.mark.parametrize(("width", "jitter"), [(1, 0), (2, 1e-4), (10, 0.03)])
def test_copies_of_rows_are_grouped_and_chance_neighbours_are_not(width, jitter):
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(1000, width))
    inputs[500] = inputs[7] + jitter * rng.normal(size=width)
    inputs[900:] = inputs[3]  # more than a row has neighbours
    assert groups(inputs) == [[3, *range(900, 1000)], [7, 500]]


def categories(size, *levels):
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {f"c{n}": rng.choice([f"v{k}" for k in range(count)], size) for n, count in enumerate(levels)}
    )


BY_CHANCE = {
    "few columns": categories(600, 2, 3, 3),
    "with different ids": categories(600, 5, 4, 6).assign(id=range(600)),
    "few equal pairs": categories(600, *[5] * 7),
    "one column": categories(600, 40),
    "columns that say the same": categories(600, 40).assign(again=lambda table: table["c0"] + "!"),
    "columns that go together": categories(600, 30, 30).assign(
        **{f"like{n}": lambda table, n=n: table["c0"].str[1:].astype(int) ** 0.5 * n for n in range(1, 6)}
    ),
    "a rounded number": categories(600, 8, 9, 4).assign(x=np.random.default_rng(1).normal(size=600).round(2)),
    "a fine number": categories(600, 8, 9, 4).assign(x=np.random.default_rng(1).normal(size=600)),
    "many short names": categories(900, 500, 2),
    "sparse": sparse.csr_array(pd.get_dummies(categories(600, 5, 4, 6)).to_numpy(float)),
}


@pytest.mark.parametrize("name", BY_CHANCE)
def test_rows_that_are_alike_by_chance_are_no_duplicates(name):
    assert groups(BY_CHANCE[name]) == []


def test_equal_categories_are_copies_if_they_are_many_or_an_identifier_recurs():
    for table in (categories(600, *[5] * 16), BY_CHANCE["with different ids"]):
        assert groups(pd.concat([table, table[7:8]])) == [[7, 600]]
    twice = np.tile(np.random.default_rng(0).normal(size=(50, 3)), (2, 1))
    assert groups(twice) == [[row, row + 50] for row in range(50)]


@pytest.mark.parametrize(("size", "width", "distance"), [(4, 10, 30), (6, 3, 1e3), (9, 6, 1e6), (30, 6, 1e6)])
def test_a_small_class_far_from_the_others_is_no_group(size, width, distance):
    inputs = np.random.default_rng(0).normal(size=(700, width))
    inputs[:size] += distance
    assert groups(inputs) == []


def test_an_identifier_does_not_hide_a_copy_nor_does_a_sparse_matrix():
    inputs = np.random.default_rng(0).normal(size=(50, 5))
    inputs[40] = inputs[2]
    assert groups(pd.DataFrame(inputs).assign(id=range(50))) == groups(sparse.csr_array(inputs)) == [[2, 40]]


def test_texts_are_copies_despite_case_and_a_word_but_not_for_sharing_common_words():
    rng = np.random.default_rng(0)
    texts = [" ".join(f"w{n}" for n in rng.integers(0, 200, 25)) for _ in range(100)]
    texts[50], texts[60] = texts[1].upper() + "!", texts[2] + " indeed"
    texts[70:72] = "w1 quite unlike anything else", "w1 nobody wrote this twice"
    assert groups(texts) == [[1, 50], [2, 60]]


def test_a_recompressed_and_darkened_picture_is_a_copy():
    smooth = gaussian_filter(np.random.default_rng(0).normal(size=(60, 32, 32)), (0, 2, 2))
    pixels = (128 + 250 * smooth).clip(0, 255).astype(np.uint8)
    Image.fromarray(pixels[4]).resize((48, 48)).save(file := io.BytesIO(), "jpeg", quality=60)
    pixels[30] = 0.9 * np.asarray(Image.open(file).resize((32, 32)))
    assert groups(pixels) == [[4, 30]]


def test_the_detector_reports_duplicates_whose_labels_conflict():
    inputs, labels, _ = blobs(wrong=[])
    inputs[[100, 101]] = inputs[[1, 0]]
    detector = MislabelDetector(0, checkpoints=2).fit(inputs, labels)
    assert (
        detector.duplicates_[[0, 101, 1, 100]].tolist() == [0, 0, 1, 1]
        and (detector.duplicates_ == -1).sum() == 116
    )
    assert "Groups of duplicates with conflicting labels: 1, such as rows [0, 101]." in detector.notes_


LABELS = np.arange(300) % 3
NOISE = np.random.default_rng(0).random(300)


@pytest.mark.parametrize(
    ("column", "finding"),
    [
        (np.where(LABELS == 2, NOISE, np.nan), "filled in only, or almost only, where the label is '2'"),
        (
            np.where((LABELS == 1) & (NOISE < 0.6), "rude", ""),
            "filled in only, or almost only, where the label is '1'",
        ),
        (np.where(LABELS == 0, np.nan, NOISE), "empty only, or almost only, where the label is '0'"),
        (LABELS + NOISE, "tells the label"),
        (np.array([*"abcdef"])[2 * LABELS + (NOISE < 0.5)], "tells the label"),
        (np.where(NOISE < 0.5, NOISE, np.nan), None),
        (LABELS + 1.3 * NOISE[::-1], None),
    ],
)
def test_a_column_that_gives_the_label_away_is_named(column, finding):
    notes = as_examples(pd.DataFrame({"x": NOISE, "extra": column}), LABELS).notes
    assert len(notes) == bool(finding)
    assert not finding or (finding in notes[0] and "--ignore 'extra'" in notes[0])


def test_a_function_of_the_value_gives_it_away_even_in_a_sorted_file():
    values = np.sort(NOISE)
    table = pd.DataFrame({"log": np.log(values), "copy": values, "flag": NOISE < 0.5, "x": NOISE + values})
    notes = as_examples(table, as_labels(values, "regression")).notes
    assert len(notes) == 2 and "copies of the label: 'copy'" in notes[0] and "--ignore 'log'" in notes[1]


def test_the_columns_and_words_of_the_true_class_speak_against_a_label():
    inputs, labels, _ = blobs()
    found = MislabelDetector(0, checkpoints=3).fit(pd.DataFrame(inputs, columns=[*"abcd"]), labels)._findings
    assert set(found.against[3]["columns"]) == {
        "a",
        "b",
    }  # the row is of the first class, labelled as the second
    texts, labels = sentences()
    labels[4] = 1
    words = MislabelDetector(0, checkpoints=3).fit(texts, labels)._findings.against[4]["words"]
    assert words and set(words) <= {"goal", "match", "team", "coach", "league"} & set(texts[4].split())
