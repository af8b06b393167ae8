"""A program written against a release keeps working, and what it stored still opens.

Each folder here was written by the commit that it is named after. The files of `exgrad mislabels` are in
tests/mislabel/stored.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch

import exgrad
from tests.released import snapshot

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/interface.json"))

# CHANGELOG.md has the upgrade step for each.
CHANGED_DEFAULTS = {
    "correction KEYWORD_ONLY 0.0": "correction KEYWORD_ONLY 1.0",
    "unbiased KEYWORD_ONLY False": "unbiased KEYWORD_ONLY True",
}


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


def stored_by(release, name):
    states = torch.load(release / "states.pt", weights_only=True)
    if name not in states:
        pytest.skip("this release had no such format")
    return states[name]


def test_the_releases_are_there():
    assert {"eadd9e7", "e6a0c2d"} <= {folder.name for folder in RELEASES}


def test_every_name_and_argument_is_still_there(release):
    today, broken = snapshot.interface(), []
    for name, released in json.loads((release / "interface.json").read_text()).items():
        arguments = today.get(name, [])
        released = [CHANGED_DEFAULTS.get(argument, argument) for argument in released]
        positional = [argument for argument in released if "POSITIONAL" in argument]
        # A new argument is harmless if it has a default, and comes after the old positional ones.
        required = [
            argument for argument in arguments if len(argument.split()) == 2 and "VAR_" not in argument
        ]
        kept = arguments[: len(positional)] == positional and set(released) <= set(arguments)
        if name not in today or not kept or not set(required) <= set(released):
            broken.append((name, released, today.get(name)))
    assert broken == []


@pytest.mark.parametrize("name", snapshot.OPTIMIZERS)
def test_an_optimizer_goes_on_as_it_would_have(release, name):
    stored = stored_by(release, name)
    model, inputs, labels = snapshot.problem()
    model.load_state_dict(stored["model"])
    optimizer = getattr(exgrad.optim, name)(model.parameters())
    optimizer.load_state_dict(stored["state"])
    snapshot.step(optimizer, model, inputs[12:], labels[12:])
    torch.testing.assert_close(model.state_dict(), stored["next"])


def test_a_sampler_draws_what_it_would_have(release):
    stored = stored_by(release, "sampler")
    sampler = exgrad.cluster.StratifiedSampler(
        exgrad.cluster.Clustering.from_state_dict(stored["clustering"]), 6
    )
    sampler.load_state_dict(stored["state"])
    assert list(sampler) == stored["next"]


def test_a_tracker_has_the_signals_that_it_had(release):
    stored = stored_by(release, "tracker")
    model, inputs, labels = snapshot.problem()
    tracker = exgrad.mislabel.Tracker(model, (inputs, labels), sketch_dim=4)
    tracker.load_state_dict(stored["state"])
    signals = tracker.signals()
    torch.testing.assert_close(
        {name: torch.tensor(signals[name].to_numpy()) for name in stored["signals"]}, stored["signals"]
    )


def test_a_monitor_has_its_history_and_goes_on(release):
    stored = stored_by(release, "monitor")
    model, inputs, labels = snapshot.problem()
    model.load_state_dict(stored["model"])
    monitor, optimizer = snapshot.monitor_of(model)
    monitor.load_state_dict(stored["state"])
    history = snapshot.watch(monitor, optimizer, model, inputs, labels)
    for key, column in stored["history"].items():
        torch.testing.assert_close(history[key][: len(column)], column, equal_nan=True)
        if key != "sharpness":  # e6a0c2d took only a step's last batch for it
            torch.testing.assert_close(history[key], stored["next"][key], equal_nan=True)


@pytest.mark.parametrize("name", snapshot.ONLINE_SAMPLERS)
def test_an_online_sampler_draws_and_weights_as_it_would_have(release, name):
    stored = stored_by(release, name)
    sampler = exgrad.cluster.OnlineSampler(24, 4, keep=0.5)  # the state has its own correction
    sampler.load_state_dict(stored["state"])
    count = 8 if torch.__version__ >= "2.13" else 2  # earlier releases of torch draw a new epoch otherwise
    torch.testing.assert_close(snapshot.draw(sampler, 8)[:count], stored["next"][:count])


def test_a_store_opens_gives_the_same_scores_and_is_left_as_it_is(release, tmp_path):
    stored = stored_by(release, "store")
    folder = shutil.copytree(release / "store", tmp_path / "store")
    assert len(exgrad.store.GradientStore(folder)) == 24
    torch.testing.assert_close(snapshot.build_store(folder), stored)
    for file in (release / "store").iterdir():
        assert (folder / file.name).read_bytes() == file.read_bytes()
