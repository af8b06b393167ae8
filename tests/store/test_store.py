"""What a store holds, and what it refuses."""

import copy
import json
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from exgrad import ExgradError, influence
from exgrad.cluster import cluster_gradients
from exgrad.store import GradientStore
from tests.cluster.problems import loop_gradients
from tests.store.problems import (
    OPTIONS,
    contents,
    counting,
    counting_backward,
    edit_index,
    files,
    half_build,
    problem,
)

COLUMNS = ["sketches", "norms", "losses", "classes", "digests", "checksums"]


@pytest.fixture
def built(tmp_path):
    model, data = problem()
    return model, data, contents(GradientStore.build(model, data, tmp_path, **OPTIONS))


def test_norms_losses_and_small_gradients_are_exact(device):
    model, data = problem()
    store = GradientStore.build(copy.deepcopy(model).to(device), data, sketch_dim=80, chunk_size=7)
    flat = loop_gradients(model.eval(), data)
    losses = F.cross_entropy(model(data[0]), data[1], reduction="none").detach()
    expected = {"sketches": F.pad(flat, (0, 80 - flat.shape[1])), "norms": flat.norm(dim=1), "losses": losses}
    assert_close(contents(store), expected)
    assert len(store) == 40


def test_sketches_keep_inner_products_on_average():
    model, data = problem(size=6)
    flat = loop_gradients(model.eval(), data)
    stores = [GradientStore.build(model, data, sketch_dim=50, seed=seed) for seed in range(60)]
    grams = torch.stack([torch.tensor(store.sketches @ store.sketches.T) for store in stores])
    assert ((grams.mean(0) - flat @ flat.T).abs() < 4 * grams.std(0) / 60**0.5).all()
    assert (grams.mean(0) - flat @ flat.T).norm() < 0.1 * (flat @ flat.T).norm()


def test_a_folder_holds_plain_files_with_the_same_numbers(built, tmp_path):
    model, data, expected = built
    loader = DataLoader(TensorDataset(*data), batch_size=3)
    with counting(model) as sizes:
        assert_close(contents(GradientStore.build(model, loader, sketch_dim=16)), expected)
    assert sum(sizes) == 40 + 2 * 3 and model.training
    store = GradientStore(str(tmp_path))
    assert_close(contents(store), expected)
    assert isinstance(store.sketches, np.memmap) and not store.sketches.flags.writeable
    assert_close({name: torch.tensor(np.load(tmp_path / f"{name}.npy")) for name in expected}, expected)
    assert json.loads((tmp_path / "store.json").read_text())["format_version"] == 1
    rows, blocks = map(torch.cat, zip(*store.chunks(7), strict=True))
    assert rows.tolist() == list(range(40)) and blocks.equal(expected["sketches"])


def test_half_precision_is_stored_in_float32(tmp_path):
    model, (inputs, targets) = problem(dtype=torch.float32)
    expected = GradientStore.build(model, (inputs, targets), **OPTIONS)
    store = GradientStore.build(model.bfloat16(), (inputs.bfloat16(), targets), tmp_path, **OPTIONS)
    assert_close(contents(store), contents(expected), rtol=0.1, atol=0.1)


@pytest.mark.parametrize("chunk_size", [8, 5])
def test_a_stopped_build_does_not_open_and_resumes(tmp_path, chunk_size):
    model, data = problem()
    half_build(model, data, tmp_path)
    for verify in (True, False):
        with pytest.raises(ExgradError, match="incomplete"):
            GradientStore(tmp_path, verify=verify)
    with counting_backward(model) as sizes:
        store = GradientStore.build(model, data, tmp_path, sketch_dim=16, chunk_size=chunk_size)
    assert (
        sum(sizes[:-2]) == {8: 8 + 16, 5: 5 + 20}[chunk_size]
    )  # one batch is checked, and two are the probe
    assert_close(contents(GradientStore(tmp_path)), contents(GradientStore.build(model, data, **OPTIONS)))
    assert store.folder == tmp_path


def test_a_build_resumes_under_other_padding(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.EmbeddingBag(9, 4, padding_idx=0), nn.Linear(4, 3))
    texts = [(torch.randint(1, 9, (1 + row,)), row % 3) for row in range(20)]

    def collate(items):
        ids, labels = zip(*items, strict=True)
        return nn.utils.rnn.pad_sequence(list(ids), batch_first=True), torch.tensor(labels)

    loader = DataLoader(texts, collate_fn=collate)
    half_build(model, loader, tmp_path, batches=2)
    resumed = GradientStore.build(model, loader, tmp_path, sketch_dim=16, chunk_size=3)
    assert_close(contents(resumed), contents(GradientStore.build(model, loader, **OPTIONS)))


def flip_last_byte(path):
    raw = path.read_bytes()
    path.write_bytes(raw[:-1] + bytes([raw[-1] ^ 1]))


DAMAGE = {
    "flipped": flip_last_byte,
    "cut": lambda path: path.write_bytes(path.read_bytes()[:-8]),
    "grown": lambda path: path.write_bytes(path.read_bytes() + bytes(8)),
    "emptied": lambda path: path.write_bytes(b""),
    "header": lambda path: path.write_bytes(path.read_bytes().replace(b"}", b"(", 1)),
    "deleted": Path.unlink,
    "zeroed": lambda path: np.save(path, np.zeros_like(np.load(path))),
    "reordered": lambda path: np.save(path, np.roll(np.load(path), 1, 0)),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_found_and_mended(built, tmp_path, damage):
    model, data, expected = built
    for column in COLUMNS:
        DAMAGE[damage](tmp_path / f"{column}.npy")
        with pytest.raises(ExgradError, match="damaged"):
            GradientStore(tmp_path)
        GradientStore.build(model, data, tmp_path, **OPTIONS)
        assert_close(contents(GradientStore(tmp_path)), expected)


def test_an_index_that_is_damaged_or_newer_is_refused(built, tmp_path):
    model, data, _ = built
    original = (tmp_path / "store.json").read_bytes()
    for changes, message in [
        ({"seed": 1}, "damaged"),
        ({"size": "x"}, "damaged"),
        ({"format_version": 2}, "newer"),
    ]:
        edit_index(tmp_path, **changes)
        with pytest.raises(ExgradError, match=message):
            GradientStore(tmp_path)
        (tmp_path / "store.json").write_bytes(original)
    for text, cause in [
        (original[:40], "no JSON object .*line 3"),
        (b"[]", "no JSON object"),
        (b"{}", "no 'format_version'"),
        (b"\xff\xfe\xfd", "no JSON object"),
        (original.replace(b'"seed": 0', b'"seed": 0.0'), "values were changed"),
    ]:
        (tmp_path / "store.json").write_bytes(text)
        with pytest.raises(ExgradError, match=f"damaged.*{cause}"):
            GradientStore.build(model, data, tmp_path, **OPTIONS)


def test_calling_a_half_built_store_complete_does_not_make_it_so(tmp_path):
    half_build(*problem(), tmp_path)
    edit_index(tmp_path, complete=True)
    with pytest.raises(ExgradError, match="16 of its rows, first row 24"):
        GradientStore(tmp_path)


class StraightThrough(nn.Module):
    """The values of tanh, with another gradient."""

    def forward(self, x):
        return x + (x.tanh() - x).detach()


def with_activation(model, activation):
    return nn.Sequential(*model[:2], activation, model[3])


def with_one_row_doubled(its_outputs):
    def loss(outputs, targets):
        factors = 1 + torch.isclose(outputs, its_outputs).all(1)
        return factors * F.cross_entropy(outputs, targets, reduction="none")

    return loss


@pytest.mark.parametrize("finished", [False, True])
def test_a_folder_is_not_mixed_with_anything_else(tmp_path, finished):
    model, (inputs, targets) = problem()
    half_build(model, (inputs, targets), tmp_path)
    if finished:
        GradientStore.build(model, (inputs, targets), tmp_path, **OPTIONS)
    other_buffers, changed, relabelled = copy.deepcopy(model), inputs.clone(), targets.clone()
    other_buffers[1].running_mean += 1
    changed[20] += 1
    relabelled[20] = 0
    before = files(tmp_path)
    for change, message in [
        ({"model": problem(seed=1)[0]}, "other weights"),
        ({"model": other_buffers}, "other weights"),
        ({"layers": "3"}, "other layers"),
        ({"seed": 1}, "another map"),
        ({"sketch_dim": 9}, "another map"),
        ({"data": (inputs[1:], targets[1:])}, "40 examples"),
        ({"data": (changed, targets)}, "row 20"),
        ({"data": (inputs, relabelled)}, "row 20"),
        ({"loss": lambda *both: 2 * F.cross_entropy(*both, reduction="none")}, "another loss"),
        ({"loss": with_one_row_doubled(model.eval()(inputs[20:21]))}, "row 20"),
        ({"model": with_activation(model, nn.ReLU())}, "another forward pass"),
        ({"model": with_activation(model, StraightThrough())}, "another forward pass"),
    ]:
        with pytest.raises(ExgradError, match=message):
            GradientStore.build(
                **{"model": model, "data": (inputs, targets), "folder": tmp_path} | OPTIONS | change
            )
        assert files(tmp_path) == before


def test_other_files_are_left_alone(tmp_path):
    model, data = problem()
    np.save(tmp_path / "losses.npy", np.ones(3))
    before = files(tmp_path)
    with pytest.raises(ExgradError, match="would overwrite"):
        GradientStore.build(model, data, tmp_path)
    with pytest.raises(ExgradError, match="could not be read or written"):
        GradientStore.build(model, data, tmp_path / "losses.npy")
    for path in (tmp_path / "absent", tmp_path / "losses.npy", "~no-such-user/store"):
        with pytest.raises(ExgradError, match="holds no gradient store: it is no folder"):
            GradientStore(path)
    with pytest.raises(ExgradError, match="not a path"):
        GradientStore(model)
    assert files(tmp_path) == before


def test_a_store_too_large_is_refused_at_once(tmp_path):
    for folder, message in [(None, "Pass a folder"), (tmp_path, "is free in")]:
        with pytest.raises(ExgradError, match=message):
            GradientStore.build(*problem(), folder, sketch_dim=2**50)
    assert files(tmp_path) == {}


def test_a_row_that_is_not_finite_is_named_and_can_be_mended(tmp_path):
    model, (inputs, targets) = problem()
    broken = inputs.clone()
    broken[35] = torch.nan
    with pytest.raises(ExgradError, match=r"rows \[35\]"):
        GradientStore.build(model, (broken, targets), tmp_path, **OPTIONS)
    with counting_backward(model) as sizes:
        GradientStore.build(model, (inputs, targets), tmp_path, **OPTIONS)
    assert sum(sizes[:-2]) == 16


def test_a_folder_keeps_the_sketches_out_of_memory(tmp_path):
    model, data = problem(size=3000, dtype=torch.float32)
    GradientStore.build(model, problem(size=256, dtype=torch.float32)[1])
    tracemalloc.start()  # which sees NumPy's arrays
    store = GradientStore.build(model, data, tmp_path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < store.sketches.nbytes / 8


def test_clustering_a_store_is_clustering_its_gradients():
    model, data = problem()
    store = GradientStore.build(model, data, sketch_dim=100)
    with counting(model) as sizes:
        found = cluster_gradients(model, store, n_clusters=6, within_class=True)
    expected = cluster_gradients(model, data, n_clusters=6, within_class=True)
    assert sizes == [8] and found.labels.equal(expected.labels)
    assert_close(found.variances, expected.variances)
    short = cluster_gradients(model, store, n_clusters=6, sketch_dim=10).features
    assert short.shape == (40, 10)
    assert_close(short.norm(dim=1), store.norms)


def test_the_tools_refuse_another_models_store():
    model, data = problem()
    store = GradientStore.build(model, data, layers=model[3])
    for tool in (cluster_gradients, lambda *given, **options: influence.top(*given, data, **options)):
        tool(model, store, layers="3")
        with pytest.raises(ExgradError, match="other weights"):
            tool(problem(seed=1)[0], store)
        with pytest.raises(ExgradError, match="other layers"):
            tool(model, store, layers="0")
    with pytest.raises(ExgradError, match="no inputs"):
        cluster_gradients(model, store, on="inputs")


def test_the_tools_refuse_another_forward_pass_and_another_loss(built, tmp_path):
    model, data, _ = built
    queries, curvature = problem(3, seed=1)[1], influence.EKFAC(model, data)
    weighted = nn.CrossEntropyLoss(torch.tensor([1.0, 1.0, 5.0]).double(), reduction="none")
    scaled = nn.Sequential(*model)
    scaled.register_forward_pre_hook(lambda _, given: 1.01 * given[0])
    for train, options in [(GradientStore(tmp_path), {}), (data, {"curvature": curvature})]:
        influence.scores(nn.Sequential(*model), train, queries, query_loss=weighted, **options)
        for other in (scaled, *(with_activation(model, new) for new in (nn.GELU(), StraightThrough()))):
            with pytest.raises(ExgradError, match="another forward pass"):
                influence.scores(other, train, queries, **options)
        with pytest.raises(ExgradError, match="another loss"):
            influence.scores(model, train, queries, loss=weighted, **options)
    for other, loss in [(scaled, None), (model, weighted)]:
        with pytest.raises(ExgradError, match="made with another"):
            cluster_gradients(other, GradientStore(tmp_path), loss=loss)


@pytest.mark.parametrize("chunk_size", [1, 8])
def test_the_probe_holds_no_example(tmp_path, chunk_size):
    model, data = problem()
    GradientStore.build(model, data, tmp_path, sketch_dim=4, chunk_size=chunk_size)
    assert torch.cdist(torch.load(tmp_path / "probe.pt")["inputs"], data[0]).min() > 0.01


@pytest.mark.parametrize("damage", ["flipped", "cut", "emptied", "deleted"])
def test_a_damaged_probe_is_found_and_mended(built, tmp_path, damage):
    before = files(tmp_path)
    DAMAGE[damage](tmp_path / "probe.pt")
    with pytest.raises(ExgradError, match=r"probe\.pt"):
        GradientStore(tmp_path)
    GradientStore.build(*built[:2], tmp_path, **OPTIONS)
    assert files(tmp_path) == before


def test_a_model_that_is_random_in_eval_mode_is_not_taken_for_another():
    model, data = problem()
    model.register_forward_hook(lambda _, given, outputs: outputs + torch.randn_like(outputs))
    store = GradientStore.build(model, data, **OPTIONS)
    assert influence.scores(model, store, problem(3, seed=1)[1]).shape == (3, 40)


def stored_problem():
    """Numbers that no random generator decides."""
    model = nn.Linear(4, 3)
    nn.utils.vector_to_parameters(torch.arange(15.0).remainder(7) / 8 - 0.25, model.parameters())
    return model, (torch.arange(24.0).remainder(5).view(6, 4) / 4, torch.arange(6) % 3)


def test_format_1_opens_and_its_map_is_still_ours(tmp_path):
    model, data = stored_problem()
    folder = shutil.copytree(Path(__file__).parent / "store-v1", tmp_path / "store")
    before = files(folder)
    assert_close(contents(GradientStore(folder)), contents(GradientStore.build(model, data, sketch_dim=6)))
    GradientStore.build(model, data, folder, sketch_dim=6)
    assert files(folder) == before


def test_a_store_without_a_probe_is_checked_by_its_own_examples(tmp_path):
    model, data = stored_problem()
    folder = shutil.copytree(Path(__file__).parent / "store-v1", tmp_path / "store")
    influence.scores(model, GradientStore(folder), data)
    model.register_forward_hook(lambda _, given, outputs: 2 * outputs)
    with pytest.raises(ExgradError, match="another forward pass"):
        influence.scores(model, GradientStore(folder), data)
    with pytest.raises(ExgradError, match="another forward pass"):
        GradientStore.build(model, data, folder, sketch_dim=6)
