import json
import re

import numpy as np
import pandas as pd
import pytest

from exgrad.mislabel import Tracker
from tests.mislabel.problems import mlp, tensors, track


def page_data(report):
    return json.loads(re.search(r'id="data">(.*?)</script>', report.read_text("utf-8"))[1])


def tracked(**options):
    model, data = mlp(), tensors()
    return track(Tracker(model, data, **options), model, *data, checkpoints=5)


@pytest.mark.parametrize(
    ("order", "marked"), [([0, 1, 2, 3], [{"a"}, {"b"}, {"a", "b"}]), ([3, 2, 1, 0], [set()])]
)
def test_columns_are_marked_only_if_they_are_the_models_inputs(order, marked, tmp_path):
    table = pd.DataFrame(np.exp(tensors()[0].numpy()[:, order]), columns=list("abcd"))
    details = page_data(tracked().write_report(tmp_path, examples=table))["details"]["3"]
    assert set(details.get("against", {}).get("columns", ())) in marked


def test_a_trackers_fingerprints_do_not_depend_on_its_batches(tmp_path):
    whole, chunked = (page_data(tracked(chunk_size=size).write_report(tmp_path)) for size in (120, 7))
    assert whole["fingerprints"] == chunked["fingerprints"]
    assert len(set(re.findall(".{12}", whole["fingerprints"]))) == 120
    assert set(whole["details"]["3"]["against"]["columns"]) in ({"0"}, {"1"}, {"0", "1"})
