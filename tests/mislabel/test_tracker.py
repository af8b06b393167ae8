import io
import json

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from exgrad import ExgradError
from exgrad.mislabel import Tracker
from exgrad.mislabel.signals.neighbours import EXACT_UP_TO, nearest_neighbours
from exgrad.mislabel.signals.noise import estimate_noise
from tests.mislabel.problems import WRONG, blobs, mlp, stripes, tensors, track


def tracked(checkpoints=3, **options):
    model, data = mlp(), tensors()
    return track(Tracker(model, data, **options), model, *data, checkpoints), model


def test_it_finds_the_wrong_labels_and_suggests_the_true_ones():
    tracker, _ = tracked()
    assert sorted(tracker.scores().argsort()[-3:]) == WRONG
    assert np.flatnonzero(tracker.flagged()).tolist() == WRONG
    np.testing.assert_array_equal(tracker.suggested_labels(), blobs()[2])


def test_recording_leaves_training_as_it_was():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(), nn.Linear(6, 3)).double()
    before = {name: value.clone() for name, value in model.state_dict().items()}
    inputs, labels = tensors()
    tracker, random_state = Tracker(model, (inputs, labels)), torch.get_rng_state()
    with torch.no_grad():
        tracker.record()
    torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert model.training and not inputs.requires_grad
    assert all(parameter.grad is None for parameter in model.parameters())


def test_the_form_of_the_data_and_the_chunks_do_not_matter():
    expected = tracked()[0].signals()
    inputs, labels = tensors()
    for data in (
        DataLoader(TensorDataset(inputs, labels), 7),
        (inputs, nn.functional.one_hot(labels).double()),
    ):
        model = mlp()
        pd.testing.assert_frame_equal(track(Tracker(model, data), model, inputs, labels).signals(), expected)


def test_one_logit_with_its_own_loss_is_two_classes():
    inputs, labels, _ = blobs(classes=2)
    model = nn.Linear(4, 1).double()
    model.load_state_dict({"weight": torch.tensor([[-1.0, 1, 0, 0]]), "bias": torch.zeros(1)})
    tracker = Tracker(model, (inputs, labels[:, None] * 1.0), loss=nn.BCEWithLogitsLoss(reduction="none"))
    tracker.record()
    np.testing.assert_allclose(tracker.signals()["aum"], (2 * labels - 1) * (inputs[:, 1] - inputs[:, 0]))
    assert np.flatnonzero(tracker.flagged()).tolist() == WRONG


def test_checkpoints_after_memorising_do_not_dilute_the_score():
    inputs, labels, truth = blobs(90, wrong=range(0, 90, 7))
    model = nn.Linear(90, 3, bias=False).double()  # on one-hot inputs, its weights are the logits
    tracker = Tracker(model, (torch.eye(90).double(), labels), features=inputs)
    for learned, sureness in [(truth, 2), (labels, 9), (labels, 20)]:
        model.load_state_dict({"weight": sureness * torch.eye(3)[:, learned]})
        tracker.record()
    assert (tracker.signals()["aum"] > 0).all()
    assert not tracker.flagged()[labels == truth].any() and tracker.flagged().sum() >= 11


def test_a_saved_state_continues_to_the_same_result():
    expected = tracked(4)[0]
    first, model = tracked(2)
    state, file = first.state_dict(), io.BytesIO()
    first.record()  # must not reach into the state
    torch.save(state, file)
    second = Tracker(model, tensors())
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    track(second, model, *tensors(), 2)
    pd.testing.assert_frame_equal(second.signals(), expected.signals(), check_exact=True)
    np.testing.assert_array_equal(second.scores(), expected.scores())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 2}, "newer release"),
        ({"history": {"labels": torch.zeros(3)}}, "incomplete"),
        ({"settings": {"examples": 7}}, "examples=7.*examples=120"),
    ],
)
def test_a_state_that_does_not_fit_is_refused(change, message):
    tracker, _ = tracked(1)
    with pytest.raises(ExgradError, match=message):
        tracker.load_state_dict(tracker.state_dict() | change)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda x, y: x[50].fill_(torch.nan), r"rows \[50\] are not finite"),
        (lambda x, y: y[0].fill_(2), "differ"),
    ],
)
def test_a_failed_record_keeps_the_earlier_ones(damage, message):
    model, data = mlp(), tensors()
    tracker = track(Tracker(model, data, chunk_size=32), model, *data)
    before = tracker.signals()
    damage(*data)
    with pytest.raises(ExgradError, match=message):
        tracker.record()
    pd.testing.assert_frame_equal(tracker.signals(), before, check_exact=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m, x, y: Tracker(m, (x, y)).scores(), "Nothing has been recorded"),
        (lambda m, x, y: Tracker(m, DataLoader(TensorDataset(x, y), shuffle=True)), "shuffles"),
        (lambda m, x, y: Tracker(m, (x, y), neighbours=0), "neighbours=0"),
        (lambda m, x, y: Tracker(m, (x, y), features=x[:5]), "one row of finite numbers"),
        (lambda m, x, y: Tracker(m, (x, y), class_names="ab").record(), "2 entries.*3 classes"),
        (lambda m, x, y: Tracker(m, (x, y)).record(lr=-1), "learning rate"),
        (lambda m, x, y: Tracker(m, (x, y.where(y > 0, -100))).record(), "labelled examples only"),
        (
            lambda m, x, y: Tracker(m, (x, x[:, 0]), loss=lambda o, t: o[:, 0] - t).record(),
            "no label to judge",
        ),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ExgradError, match=message):
        call(mlp(), *tensors())


def test_the_report_shows_inputs_or_what_it_is_given(tmp_path):
    tracker, _ = tracked(class_names=["ant", "bee", "cat"])
    page = tracker.write_report(tmp_path).read_text()
    assert f"{tensors()[0][40, 0]:.5f}" in page
    scores = pd.read_csv(tmp_path / "scores.csv")
    np.testing.assert_array_equal(scores["row"], np.argsort(-tracker.scores()))
    assert scores.set_index("row").loc[3, ["label", "suggested_label"]].tolist() == ["bee", "ant"]
    assert json.loads((tmp_path / "summary.json").read_text())["held_out_accuracy"] is None
    assert (
        '"text 40"' in tracker.write_report(tmp_path, examples=[f"text {n}" for n in range(120)]).read_text()
    )


def test_a_convolutional_model_gets_pictures_in_its_report(tmp_path):
    pixels, labels = stripes(20)
    model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.Flatten(), nn.Linear(200, 2))
    tracker = Tracker(model, (pixels[:, None] / 255, labels))
    tracker.record()
    assert tracker.write_report(tmp_path).read_text().count('"picture":"data:image/png') == 20


def test_neighbours_beyond_the_exact_size_are_nearly_all_the_true_ones():
    points = torch.randn(EXACT_UP_TO + 1000, 12, generator=torch.Generator().manual_seed(0)) + 1000
    found = nearest_neighbours(points, 10, seed=0)
    true = torch.cdist(points[:300].double(), points.double()).argsort(1)[:, 1:11]
    assert (found[:300, :, None] == true[:, None, :]).any(2).float().mean() > 0.97
    assert (found.sort(1).values.diff(dim=1) > 0).all() and (
        found != torch.arange(len(points))[:, None]
    ).all()


def test_the_noise_estimate_recovers_rate_and_direction():
    inputs, labels, truth = blobs(3000, wrong=np.random.default_rng(0).permutation(3000)[:600])
    neighbours = nearest_neighbours(torch.from_numpy(inputs), 10, seed=0)
    noise = estimate_noise(torch.eye(3)[truth], torch.from_numpy(labels), neighbours)
    assert noise.rate == pytest.approx(0.2, abs=0.025)
    np.testing.assert_allclose(noise.transitions, 0.8 * np.eye(3) + 0.2 * np.roll(np.eye(3), 1, 1), atol=0.05)


def test_a_class_that_is_never_predicted_is_not_called_wrong():
    inputs, labels, _ = blobs(wrong=[])
    model = nn.Linear(4, 3).double()
    model.load_state_dict({"weight": torch.eye(3, 4), "bias": torch.tensor([0, 0, -50.0])})
    tracker = Tracker(model, (inputs, labels))
    tracker.record()
    assert not tracker.flagged().any()


def test_a_label_that_is_only_ever_noise_is_flagged():
    inputs, labels, _ = blobs(classes=2, wrong=[])
    labels[WRONG] = 2
    model = nn.Linear(4, 3).double()
    model.load_state_dict({"weight": torch.eye(3, 4), "bias": torch.tensor([0, 0, -50.0])})
    tracker = Tracker(model, (inputs, labels))
    tracker.record()
    assert tracker.flagged().any() and set(np.flatnonzero(tracker.flagged())) <= set(WRONG)
