"""Tools over a data set run a compiled model's own Python, so they give its results at its cost."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from exgrad import cluster, influence, sharpness
from exgrad.data import Runner
from exgrad.data.layers import chosen_parameters
from exgrad.mislabel import Tracker
from exgrad.store import GradientStore


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Sequential(nn.Linear(4, 5), nn.Tanh()), nn.Linear(5, 3)

    def forward(self, x):
        return self.head(checkpoint(self.body, x, use_reentrant=False))


def tracked(model, data):
    tracker = Tracker(model, data, neighbours=3)
    tracker.record()
    return tracker.signals()["self_influence"].tolist()


TOOLS = [
    sharpness.gradient_noise_scale,
    sharpness.top_eigenvalue,
    lambda model, data: cluster.cluster_gradients(model, data, labels=data[1], layers="head").variances,
    lambda model, data: influence.scores(model, GradientStore.build(model, data, sketch_dim=8), data),
    lambda model, data: influence.scores(model, data, data, layers=["head.weight"]),
    tracked,
]


@pytest.mark.filterwarnings("ignore:Using `torch.compile")
@pytest.mark.parametrize("part", ["model", "in place", "block"])
def test_no_tool_runs_the_compiler(part):
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    torch.manual_seed(0)
    torch.compiler.reset()
    model, data = Net().double(), (torch.randn(12, 4).double(), torch.arange(12) % 3)
    expected = [tool(model, data) for tool in TOOLS]
    if part == "model":
        model = torch.compile(model, backend=backend)
    elif part == "block":
        model.body = torch.compile(model.body, backend=backend)
    else:
        model.compile(backend=backend)
    names = [name for name, _ in model.named_parameters()]
    assert len(chosen_parameters(Runner(model, data).model, [model, *names])) == 4
    torch.testing.assert_close([tool(model, data) for tool in TOOLS], expected)
    assert not graphs
    F.cross_entropy(model(data[0]), data[1])
    assert graphs
