"""Files in version 1 of each format keep opening. Never write the files in stored/ again."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from exgrad import ExgradError
from exgrad.mislabel import MislabelDetector, Tracker
from exgrad.mislabel.training.learner import Design, Learner
from exgrad.mislabel.training.saved_run import load_run
from tests.mislabel.problems import mlp, tensors

STORED = Path(__file__).parent / "stored"
DATA = tensors(36, wrong=[3])


def stored_tracker():
    tracker = Tracker(mlp(), DATA)
    tracker.load_state_dict(torch.load(STORED / "tracker-v1.pt", weights_only=True))
    return tracker


def test_a_stored_tracker_gives_the_stored_results(tmp_path):
    stored_tracker().write_report(tmp_path)
    old, new = (pd.read_csv(path) for path in (STORED / "scores-v1.csv", tmp_path / "scores.csv"))
    pd.testing.assert_frame_equal(new.iloc[:, : old.shape[1]], old, rtol=1e-6)
    old, new = (
        json.loads(path.read_text()) for path in (STORED / "summary-v1.json", tmp_path / "summary.json")
    )
    assert new.pop("estimated_noise_rate") == pytest.approx(old.pop("estimated_noise_rate"))
    assert {key: new[key] for key in old} == old


def test_a_stored_tracker_goes_on_recording():
    tracker, (inputs, labels) = stored_tracker(), DATA
    before = tracker.signals()["aum"]
    tracker.record()
    logits = mlp()(inputs).detach()
    margins = logits[range(36), labels] - logits.scatter(1, labels[:, None], -torch.inf).amax(1)
    np.testing.assert_allclose(tracker.signals()["aum"], (3 * before + margins.numpy()) / 4)


def test_a_stored_run_restores_its_model_and_its_records():
    run, (inputs, labels) = load_run(STORED / "run-v1.npz", "fingerprint"), DATA
    assert run.recipe.design == Design(0, 0.5) and run.recipe.epochs == 5
    learner = Learner(run.recipe.design, inputs.float(), labels, 3, seed=1)
    learner.load(run.learner)
    assert (learner.model(inputs.float()).argmax(1) != labels).nonzero().tolist() == [[3]]
    tracker = Tracker(learner.model, (inputs.float(), labels))
    tracker.load_state_dict(run.tracker)
    assert tracker.scores().argmax() == 3
    assert load_run(STORED / "run-v1.npz", "of other data") is None


def test_a_newer_or_damaged_run_is_refused(tmp_path):
    np.savez(tmp_path / "run.npz", about=json.dumps({"format_version": 2}))
    with pytest.raises(ExgradError, match="newer release"):
        load_run(tmp_path / "run.npz", "fingerprint")
    (tmp_path / "run.npz").write_bytes((STORED / "run-v1.npz").read_bytes()[:999])
    with pytest.raises(ExgradError, match="damaged"):
        load_run(tmp_path / "run.npz", "fingerprint")


def test_damage_anywhere_in_a_saved_run_gives_a_message_or_does_no_harm(tmp_path):
    whole = (STORED / "run-v1.npz").read_bytes()
    expected = load_run(STORED / "run-v1.npz", "fingerprint").tracker["history"]
    for place in range(0, len(whole), 149):
        (tmp_path / "run.npz").write_bytes(whole[:place] + bytes([whole[place] ^ 0x55]) + whole[place + 1 :])
        try:
            history = load_run(tmp_path / "run.npz", "fingerprint").tracker["history"]
        except ExgradError as error:
            assert "damaged" in str(error)
        else:
            assert all(
                torch.equal(history[name], expected[name]) for name in history.keys() & expected.keys()
            )


@pytest.mark.parametrize("lost", ["learner/0.weight.exp_avg", "history/margins"])
def test_a_saved_run_that_lacks_a_part_gives_a_message_and_no_draft_stays(lost, tmp_path):
    (tmp_path / ".run.npz.0badcafe.draft").write_text("of a run that was killed while it saved")
    detector = MislabelDetector(0, checkpoints=2, state_file=tmp_path / "run.npz").fit(*DATA)
    assert [path.name for path in tmp_path.iterdir()] == ["run.npz"]
    with np.load(tmp_path / "run.npz") as stored:
        arrays = {name: stored[name] for name in stored if name != lost}
    np.savez(tmp_path / "run.npz", **arrays)
    with pytest.raises(ExgradError, match=r"damaged.*Delete it"):
        detector.fit(*DATA)
