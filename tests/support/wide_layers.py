"""Layers wide enough for the planner to choose factored routes. Each builder returns (losses, parameters)."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations

from tests.support.plain_matrices import score

WIDTH = 48


def through(layer, *shape):
    return lambda n: (score((model := layer())(torch.randn(n, *shape))), model)


def with_weight(make, positions=2, **shapes):
    """A linear map whose weight is made from bare parameters."""

    def build(n):
        parameters = {name: (0.2 * torch.randn(shape)).requires_grad_() for name, shape in shapes.items()}
        weight = make(**parameters)
        return score(F.linear(torch.randn(n, positions, weight.shape[1]), weight)), parameters

    return build


def tied(n):
    table = torch.randn(60, WIDTH).mul_(0.2).requires_grad_()
    hidden = F.embedding(torch.randint(5, (n, 3)), table, padding_idx=1) + table[:3]
    hidden = F.conv1d(hidden.mT, table.view(20, WIDTH, 3)[:12], padding=1).mT.repeat(1, 1, 4).tanh()
    return score(F.linear(hidden, table) + hidden @ table.view(WIDTH, 60)), {"table": table}


def cross_attention(n):
    model = nn.MultiheadAttention(WIDTH, 4, add_bias_kv=True, add_zero_attn=True)
    memory = torch.randn(3, n, WIDTH)
    return score(model(torch.randn(2, n, WIDTH), memory, memory)[0].transpose(0, 1)), model


def experts(n):
    """The last expert gets no row, and the others unequal numbers."""
    weights = torch.randn(4, WIDTH, WIDTH).mul_(0.2).requires_grad_()
    rows, choices = torch.randn(3 * n, WIDTH), torch.randint(3, (3 * n,))
    outputs = torch.zeros_like(rows)
    for expert in range(4):
        (chosen,) = torch.where(choices == expert)
        outputs = outputs.index_add(0, chosen, F.linear(rows[chosen], weights[expert]))
    return score(outputs.view(n, -1)), {"weights": weights}


def graph_network(n):
    model = nn.ModuleList([nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)])
    owners = torch.cat([torch.arange(n), torch.randint(n, (2 * n,))])
    hidden = model[0](torch.randn(3 * n, WIDTH)).relu()
    hidden = model[1]((owners[:, None] == owners).to(hidden) @ hidden)
    return score(torch.zeros(n, WIDTH).index_add(0, owners, hidden)), model


def standardised(w):
    return (w - w.mean(1, keepdim=True)) / w.std(1, keepdim=True)


SQUARE, THIN = (WIDTH, WIDTH), (4, WIDTH)
WIDE = {
    "linear": through(lambda: nn.Linear(WIDTH, WIDTH), 2, WIDTH),
    "convolution": through(lambda: nn.Conv2d(16, 32, 3, padding=1), 16, 9, 7),
    "few_positions": through(lambda: nn.Conv2d(16, 32, 3, stride=2), 16, 4, 6),
    "grouped": through(lambda: nn.Conv2d(32, 32, (3, 2), (2, 1), (2, 0), (1, 2), groups=2), 32, 14, 12),
    "transposed": through(lambda: nn.ConvTranspose2d(32, 32, 3, 2, 1, 1, groups=2), 32, 7, 8),
    "transposed_dilated": through(lambda: nn.ConvTranspose1d(16, 16, 3, 1, 0, 1, dilation=2), 16, 60),
    "volume": through(lambda: nn.Conv3d(16, 16, 2, stride=(1, 2, 1)), 16, 5, 7, 5),
    "weight_norm": through(lambda: parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH)), WIDTH),
    "weight_norm_last": through(lambda: parametrizations.weight_norm(nn.Conv1d(16, 32, 3), dim=2), 16, 4),
    "weight_norm_middle": through(lambda: parametrizations.weight_norm(nn.Conv1d(16, 32, 3), dim=1), 16, 4),
    "spectral_norm": through(lambda: parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH)), 2, WIDTH),
    "spectral_convolution": through(lambda: parametrizations.spectral_norm(nn.Conv2d(16, 16, 3)), 16, 4, 4),
    "orthogonal": through(lambda: parametrizations.orthogonal(nn.Linear(12, 12)), 12),
    "lora": with_weight(lambda w, a, b: w - b.T @ a / 2, w=SQUARE, a=THIN, b=THIN),
    "dora": with_weight(
        lambda w, a, b, m: m * F.normalize(w + b.T @ a), w=SQUARE, a=THIN, b=THIN, m=(WIDTH, 1)
    ),
    "masked": with_weight(lambda w: w * (torch.rand(SQUARE) < 0.5), w=SQUARE),
    "gated": with_weight(lambda w, s: w * s.sigmoid(), w=SQUARE, s=SQUARE),
    "symmetric": with_weight(lambda w: w.triu() + w.triu(1).T, w=SQUARE),
    "gram": with_weight(lambda w: w @ w.T, w=SQUARE),
    "cosine": with_weight(lambda w: F.normalize(w), 1, w=SQUARE),
    "standardised": with_weight(standardised, w=SQUARE),
    "kronecker": with_weight(lambda a, b: torch.kron(a, b), a=(6, 8), b=(8, 6)),
    "joined": with_weight(lambda a, b: torch.cat([a, b, a[1:3]]), a=THIN, b=SQUARE),
    "nested_windows": with_weight(lambda w: w[4:40][::3, 5:].T[2:], w=SQUARE),
    "regrouped": with_weight(lambda w: w.view(6, 8, 3, 16).transpose(1, 2).reshape(36, 64), w=SQUARE),
    "hashed": with_weight(lambda w: w[torch.randint(50, SQUARE)], w=(50,)),
    "tied": tied,
    "cross_attention": cross_attention,
    "experts": experts,
    "graph_network": graph_network,
}
