import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.cluster import KMeans
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from exgrad import ExgradError
from exgrad.cluster import Clustering, StratifiedSampler, cluster_gradients, gradient_variance
from tests.cluster.problems import loop_gradients, objective, problem, variances_of


@pytest.fixture(scope="module")
def trained():
    """A digit classifier with 1,210 parameters, so that gradients are sketched; and the true gradients."""
    inputs, targets = load_digits(return_X_y=True)
    data = torch.tensor(inputs[:600] / 16, dtype=torch.float32), torch.tensor(targets[:600])
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 16), nn.ReLU(), nn.Linear(16, 10))
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(40):
        optimizer.zero_grad()
        F.cross_entropy(model(data[0]), data[1]).backward()
        optimizer.step()
    return model, data, loop_gradients(model, data)


@pytest.mark.parametrize("n_clusters", [1, 5, 23, 24])
def test_a_small_model_gets_exact_variances_and_no_empty_cluster(n_clusters):
    model, data = problem()
    clustering = cluster_gradients(model, data, n_clusters=n_clusters, chunk_size=7)
    assert clustering.n_clusters == n_clusters
    assert clustering.sizes.tolist() == [int((clustering.labels == k).sum()) for k in range(n_clusters)]
    torch.testing.assert_close(
        clustering.variances, variances_of(loop_gradients(model, data), clustering.labels)
    )


def test_the_partition_beats_kmeans_on_the_true_gradients(trained):
    model, data, gradients = trained
    clustering = cluster_gradients(model, data, n_clusters=16)
    kmeans = torch.from_numpy(KMeans(16, n_init=1, random_state=0).fit_predict(gradients.numpy()))
    assert objective(gradients, clustering.labels) < 0.9 * objective(gradients, kmeans)
    torch.testing.assert_close(clustering.features.norm(dim=1), gradients.norm(dim=1), rtol=1e-3, atol=1e-5)
    estimate = float((clustering.sizes * clustering.variances.sqrt()).sum())
    assert estimate == pytest.approx(objective(gradients, clustering.labels), rel=0.15)


def test_the_defaults_cut_the_variance_and_clusters_of_inputs_do_not(trained):
    model, data, _ = trained

    def reduction(**keywords):
        sampler = StratifiedSampler(cluster_gradients(model, data, **keywords), 64)
        return gradient_variance(model, data, sampler).reduction

    assert reduction() > 5
    assert reduction(on="inputs", n_clusters=32) < 2


def test_a_seed_fixes_the_result_and_nothing_else_changes(trained):
    model, data, _ = trained
    grads, state = [p.grad.clone() for p in model.parameters()], torch.get_rng_state()
    first, again, other = (cluster_gradients(model, data, n_clusters=8, seed=seed) for seed in (1, 1, 2))
    assert first.labels.equal(again.labels)
    assert not first.features.equal(other.features)
    assert model.training
    assert torch.get_rng_state().equal(state)
    assert all(p.grad.equal(grad) for p, grad in zip(model.parameters(), grads, strict=True))


def test_a_warm_start_carries_on_from_its_clusters(trained):
    model, data, _ = trained
    cold = cluster_gradients(model, data, n_clusters=12, seed=3)
    warm = cluster_gradients(model, data, warm_start=Clustering.from_state_dict(cold.state_dict()), seed=3)
    assert warm.n_clusters == 12
    assert objective(cold.features, warm.labels) <= objective(cold.features, cold.labels) * 1.001
    # A cold start ignores these labels, so only a warm one can keep the digits apart.
    by_digit = cluster_gradients(model, data, on="inputs", warm_start=Clustering(data[1]))
    assert by_digit.labels[data[1] == 0].bincount().max() > 0.9 * (data[1] == 0).sum()
    assert not by_digit.labels.equal(cluster_gradients(model, data, on="inputs", n_clusters=10).labels)
    for count in (5, 20):
        assert cluster_gradients(model, data, n_clusters=count, warm_start=cold).n_clusters == count


@pytest.mark.parametrize("on", ["gradients", "inputs"])
@pytest.mark.parametrize("warm_start", [None, Clustering(torch.arange(24) % 2)])
def test_within_class_keeps_classes_apart(on, warm_start):
    model, (inputs, _) = problem()
    targets = torch.tensor([0] * 20 + [2] * 3 + [1])
    clustering = cluster_gradients(
        model, (inputs, targets), n_clusters=7, within_class=True, on=on, warm_start=warm_start
    )
    assert clustering.n_clusters == 7
    assert all(len(targets[clustering.labels == k].unique()) == 1 for k in range(7))


def test_chosen_layers_by_name_or_object():
    model, data = problem()
    expected = loop_gradients(model, data, model[2].parameters())
    for layers in ("2", model[2], [model[2].weight, "2.bias"], model[2].parameters()):
        torch.testing.assert_close(
            cluster_gradients(model, data, n_clusters=3, layers=layers).features, expected
        )


def test_inputs_in_blobs_are_found_through_a_projection():
    generator = torch.Generator().manual_seed(0)
    blobs = torch.arange(30) % 3
    inputs = 5 * torch.randn(3, 2, 100, generator=generator)[blobs] + torch.randn(
        30, 2, 100, generator=generator
    )
    clustering = cluster_gradients(nn.Identity(), (inputs, None), n_clusters=3, on="inputs", chunk_size=7)
    assert clustering.labels.equal(clustering.labels[:3][blobs])
    assert clustering.features.shape == (30, 128)
    torch.testing.assert_close(clustering.variances, torch.full((3,), 180.0), rtol=0.2, atol=0)


def test_own_labels_are_measured():
    model, data = problem()
    clustering = cluster_gradients(model, data, labels=["dog", "cat", "emu"] * 8)
    assert clustering.labels.tolist() == [1, 0, 2] * 8
    torch.testing.assert_close(
        clustering.variances, variances_of(loop_gradients(model, data), clustering.labels)
    )


@pytest.mark.parametrize("scale", [0.0, 1.0, 1e-25, 1e15])
def test_duplicates_and_extreme_scales_still_give_every_cluster(scale):
    model, (inputs, targets) = problem()
    data = inputs[:2].repeat(6, 1).float(), targets[:2].repeat(6)

    def loss(outputs, targets):
        return scale * F.cross_entropy(outputs, targets, reduction="none")

    clustering = cluster_gradients(model.float(), data, n_clusters=4, loss=loss)
    assert clustering.n_clusters == 4
    assert scale == 0 or set(clustering.labels[::2].tolist()).isdisjoint(clustering.labels[1::2].tolist())
    assert StratifiedSampler(clustering, 3).weights.isfinite().all()


def test_a_convolutional_model_with_dropout_is_measured_in_eval_mode():
    torch.manual_seed(0)
    layers = nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Dropout(), nn.Flatten(), nn.Linear(8, 3)
    model = nn.Sequential(*layers).double()
    data = torch.randn(9, 1, 4, 4).double(), torch.arange(9) % 3
    clustering = cluster_gradients(model, DataLoader(TensorDataset(*data), batch_size=4), n_clusters=2)
    torch.testing.assert_close(clustering.features, loop_gradients(model.eval(), data))


@pytest.mark.parametrize("sketch_dim", [8, 128])
def test_non_finite_gradients_are_named_by_row(sketch_dim):
    model, (inputs, targets) = problem()
    inputs[[5, 17], 0] = torch.nan
    with pytest.raises(ExgradError, match=r"gradients of rows \[5, 17\] are not finite"):
        cluster_gradients(model, (inputs, targets), n_clusters=3, chunk_size=10, sketch_dim=sketch_dim)


def test_a_shuffling_loader_is_refused():
    model, data = problem()
    with pytest.raises(ExgradError, match="shuffles"):
        cluster_gradients(model, DataLoader(TensorDataset(*data), shuffle=True), n_clusters=3)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"n_clusters": 25}, "more than the 24 examples"),
        ({"n_clusters": 0}, "at least 1"),
        ({"n_clusters": 2.5}, "integer"),
        ({"n_clusters": 2, "within_class": True}, "fewer than the 3 classes"),
        ({"layers": "head"}, "no part of the model"),
        ({"layers": nn.Linear(1, 1)}, "no part of the model"),
        ({"layers": "1"}, "no trainable parameter"),
        ({"layers": "0", "on": "inputs"}, "Leave one out"),
        ({"on": "outputs"}, "'gradients' or 'inputs'"),
        ({"warm_start": Clustering([0, 1])}, "covers 2 examples"),
        ({"warm_start": [0, 1]}, "not a Clustering"),
        ({"labels": [0, 1]}, "covers 2 examples"),
        ({"labels": [0] * 24, "n_clusters": 2}, "fixes the partition"),
        ({"sketch_dim": 0}, "at least 1"),
    ],
)
def test_bad_arguments(keywords, message):
    with pytest.raises(ExgradError, match=message):
        cluster_gradients(*problem(), **keywords)


@pytest.mark.parametrize(
    ("arguments", "keywords", "message"),
    [
        (([],), {}, "flat sequence"),
        (([[0, 1]],), {}, "flat sequence"),
        (([0.0, np.nan],), {}, "flat sequence"),
        ((["a", None],), {}, "flat sequence"),
        (([0, 5], [1.0]), {}, "form 2 clusters"),
        (([0, 1], [1.0, -1.0]), {}, "negative"),
        (([0, 1], ["a", "b"]), {}, "not an array of numbers"),
        (([0, 1],), {"features": [[1.0]]}, "one row of features"),
        (([0, 1],), {"features": [[1.0], [np.inf]]}, r"rows \[1\]"),
        (([0], [1.0]), {"features": [[1.0]]}, "only one"),
    ],
)
def test_bad_clusterings(arguments, keywords, message):
    with pytest.raises(ExgradError, match=message):
        Clustering(*arguments, **keywords)


def test_typical_examples_are_nearest_to_the_centre():
    model, data = problem()
    clustering, gradients = cluster_gradients(model, data, n_clusters=2), loop_gradients(model, data)
    for k, rows in enumerate(clustering.typical(3)):
        distances = (gradients - gradients[clustering.labels == k].mean(0)).norm(dim=1)
        assert rows.equal(distances.masked_fill(clustering.labels != k, torch.inf).argsort()[:3])
    with pytest.raises(ExgradError, match="no features"):
        Clustering([0, 1]).typical()


def test_the_plot_shows_every_cluster_and_example():
    import matplotlib.pyplot as pyplot

    pyplot.switch_backend("agg")
    clustering = cluster_gradients(*problem(), n_clusters=4)
    clusters, examples = (axes.collections[0].get_offsets() for axes in clustering.plot().axes)
    np.testing.assert_allclose(clusters, torch.stack([clustering.sizes, clustering.variances.sqrt()], dim=1))
    np.testing.assert_allclose(np.sort(examples[:, 1]), clustering.features.norm(dim=1).sort().values)
    assert len(Clustering([0, 1], [0.0, 0.0]).plot().axes) == 1
    pyplot.close("all")


def test_gradients_whose_squares_overflow_keep_their_norms():
    sizes = torch.tensor([1e20, 1e20, 2e20, 2e20])
    data = sizes[:, None].expand(4, 2), torch.zeros(4)
    model = nn.Linear(2, 1, bias=False)
    clustering = cluster_gradients(model, data, loss=lambda outputs, _: outputs, labels=[0, 0, 1, 1])
    torch.testing.assert_close(clustering.state_dict()["norms"], sizes * 2**0.5)
