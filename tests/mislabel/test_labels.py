"""Labels that are probably meant to be the same."""

import pytest

from exgrad.mislabel.labels import as_labels


@pytest.mark.parametrize("other", ["Green Tea", "greentea", "green tea.", "\uff47reen tea"])
def test_labels_spelt_alike_stay_apart_with_a_note(other):
    labels = as_labels(["green tea", "coffee", other] * 5)
    assert len(labels.classes) == 3
    (note,) = labels.notes
    assert repr(other) in note and "coffee" not in note
