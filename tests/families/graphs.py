"""Message passing over one batch of graphs of different sizes, written as graph libraries write it."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

from tests.families import tasks

SIZES, WIDTH = torch.tensor([9, 1, 4, 14, 3]), 6


def scattered(values, index, count, reduce="sum"):
    index = index.view(-1, *[1] * (values.ndim - 1)).expand_as(values)
    zeros = values.new_zeros(count, *values.shape[1:])
    if reduce == "sum":
        return zeros.scatter_add_(0, index, values)
    return zeros.scatter_reduce_(0, index, values, reduce, include_self=False)


def softmax_by(scores, index, count):
    scores = (scores - scattered(scores.detach(), index, count, "amax")[index]).exp()
    return scores / scattered(scores, index, count).index_select(0, index)


def convolution(m, h, source, target):
    scale = (1 + target.bincount(minlength=len(h))).rsqrt()
    return h.index_add(
        0, target, m.node(h).index_select(0, source) * (scale[source] * scale[target])[:, None]
    )


def sparse_convolution(m, h, source, target):
    adjacency = torch.sparse_coo_tensor(
        torch.stack([target, source]), torch.rand(len(source)), (len(h), len(h))
    )
    return h + torch.sparse.mm(adjacency, m.node(h))


def neighbourhood_mean(m, h, source, target):
    return F.normalize(m.pair(torch.cat([h, scattered(h[source], target, len(h), "mean")], 1)), dim=1)


def attention(m, h, source, target):
    heads = m.node(h).view(-1, 2, WIDTH // 2)
    scores = (F.leaky_relu(heads[source] + heads[target]) * m.vector.view(1, 2, -1)).sum(-1)
    return h + scattered(
        heads[source] * softmax_by(scores, target, len(h))[..., None], target, len(h)
    ).flatten(1)


def isomorphism(m, h, source, target):
    return m.node((1 + m.vector[0]) * h + scattered(h[source], target, len(h)))


def edge_convolution(m, h, source, target):
    return h + scattered(m.pair(torch.cat([h[target], h[source] - h[target]], 1)), target, len(h), "amax")


def gated(m, h, source, target):
    return m.cell(scattered(m.node(h)[source], target, len(h)), h)


def relational(m, h, source, target):
    messages = torch.bmm(h[source, None], m.relations[(source + target) % 3]).squeeze(1)
    return h + scattered(messages, target, len(h))


def build(layer):
    m = nn.ModuleDict(
        {"atoms": nn.Embedding(7, WIDTH), "head": nn.Linear(2 * WIDTH, 3), "norm": nn.LayerNorm(WIDTH)}
    )
    m.node, m.pair, m.cell = nn.Linear(WIDTH, WIDTH), nn.Linear(2 * WIDTH, WIDTH), nn.GRUCell(WIDTH, WIDTH)
    m.vector, m.relations = nn.Parameter(torch.randn(WIDTH)), nn.Parameter(torch.randn(3, WIDTH, WIDTH))
    graph, count = torch.repeat_interleave(SIZES), len(SIZES)
    of_edge = torch.repeat_interleave(2 * (SIZES - 1))
    source, target = (SIZES.cumsum(0) - SIZES)[of_edge] + (
        torch.rand(2, len(of_edge)) * SIZES[of_edge]
    ).long()
    h = m.atoms(torch.randint(7, graph.shape))
    for _ in range(2):
        h = m.norm(layer(m, h, source, target)).tanh()
    pooled = torch.cat([scattered(h, graph, count, "mean"), scattered(h, graph, count, "amax")], 1)
    return m, tasks.classified(m.head(pooled))


LAYERS = {
    "GCN": convolution,
    "GCN by a sparse matrix": sparse_convolution,
    "GraphSAGE": neighbourhood_mean,
    "GAT": attention,
    "GIN": isomorphism,
    "EdgeConv": edge_convolution,
    "GGNN": gated,
    "R-GCN": relational,
}
FAMILIES = {name: partial(build, layer) for name, layer in LAYERS.items()}
