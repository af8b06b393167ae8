"""Two gloo processes against one."""

from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from exgrad.mislabel import MislabelDetector, Tracker
from tests.mislabel.problems import blobs, descend, mlp, tensors, track
from tests.support.ranks import error_of, run_on_ranks

SIZE = 91  # odd, so that DistributedSampler pads
HIDDEN = 40  # enough parameters to be sketched


def results(tracker):
    return tracker.signals().assign(score=tracker.scores(), flagged=tracker.flagged()).to_numpy(float)


def on_each_rank(rank, folder):
    inputs, labels = tensors(SIZE)
    dataset, mine = TensorDataset(inputs, labels), slice(30, None) if rank else slice(30)
    shares = {
        "sampler": DataLoader(dataset, 16, sampler=DistributedSampler(dataset)),
        "uneven slices": (inputs[mine], labels[mine]),
        "all on both": (inputs, labels),
    }
    found = {}
    for name, data in shares.items():
        model = mlp(HIDDEN)
        wrapped = DistributedDataParallel(model) if name == "sampler" else model
        tracker = track(Tracker(wrapped, data, chunk_size=16, group=dist.group.WORLD), model, inputs, labels)
        found[name] = results(tracker)
    found["state"] = tracker.state_dict()
    tracker.write_report(Path(folder) / f"report{rank}")
    found["unwritable"] = error_of(tracker.write_report, Path(folder) / "report0" / "scores.csv")

    own = inputs[mine].clone()
    tracker = Tracker(model, (own, labels[mine]), group=True)
    own[5] = torch.nan if rank == 1 else own[5]
    found["failure"] = error_of(tracker.record)

    table, classes, _ = blobs()
    found["detector"] = MislabelDetector(0, checkpoints=3, group=True).fit(table, classes).scores_
    found["other data"] = error_of(MislabelDetector(0, group=True).fit, table[rank:], classes[rank:])
    return found


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def ranks(folder):
    return run_on_ranks(on_each_rank, 2, args=(str(folder),))


def alone():
    model, data = mlp(HIDDEN), tensors(SIZE)
    return track(Tracker(model, data), model, *data), model


@pytest.mark.parametrize("share", ["sampler", "uneven slices", "all on both"])
def test_the_tracker_matches_one_process(ranks, share):
    np.testing.assert_allclose(ranks[0][share], results(alone()[0]), rtol=1e-8, atol=1e-8)
    np.testing.assert_array_equal(ranks[0][share], ranks[1][share])


def test_a_state_from_two_ranks_continues_on_one(ranks):
    expected, model = alone()
    continued = Tracker(model, tensors(SIZE))
    continued.load_state_dict(ranks[1]["state"])
    descend(model, *tensors(SIZE))
    for tracker in (expected, continued):
        tracker.record()
    np.testing.assert_allclose(results(continued), results(expected), rtol=1e-8, atol=1e-8)


def test_rank_zero_writes_the_whole_report(ranks, folder, tmp_path):
    assert not (folder / "report1").exists()
    expected = alone()[0].write_report(tmp_path).read_text().splitlines()
    assert (folder / "report0" / "report.html").read_text().splitlines() == expected


def test_a_failure_on_one_rank_is_raised_on_both(ranks):
    for found in ranks:
        assert "rows [35] are not finite" in found["failure"]
        assert "Nothing could be written" in found["unwritable"]
        assert "different data" in found["other data"]


def test_the_detector_matches_one_process(ranks):
    expected = MislabelDetector(0, checkpoints=3).fit(*blobs()[:2]).scores_
    for found in ranks:
        np.testing.assert_allclose(found["detector"], expected, rtol=1e-8, atol=1e-8)
