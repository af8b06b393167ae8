"""Models as their libraries write them, with lines that pick, route and scatter rows."""

from typing import NamedTuple

import torch
from torch import nn

WORDS = 1000


class Logits(nn.Module):
    def __init__(self, network, **options):
        super().__init__()
        self.network, self.options = network, options

    def forward(self, inputs):
        return self.network(inputs, **self.options).logits


def decoder(architecture, **sizes):
    """Width 256 and 3 layers, on 16 texts of 64 tokens."""
    import transformers

    kind = getattr(transformers, architecture)
    config = kind.config_class(
        vocab_size=WORDS,
        hidden_size=256,
        intermediate_size=688,
        num_hidden_layers=3,
        num_attention_heads=4,
        num_key_value_heads=4,
        pad_token_id=0,
        eos_token_id=2,
        **sizes,
    )
    return Logits(kind(config), use_cache=False).train(), torch.randint(1, WORDS, (16, 64))


def swin():
    from transformers import SwinConfig, SwinForImageClassification

    sizes = {"image_size": 112, "embed_dim": 32, "depths": [2, 2], "num_heads": [2, 4]}
    return Logits(SwinForImageClassification(SwinConfig(**sizes, num_labels=10, drop_path_rate=0.0))).train()


class Graphs:
    """Graphs of different sizes as one large graph, with as much of a tensor's interface as the benchmark needs."""

    class One(NamedTuple):
        nodes: torch.Tensor
        edges: torch.Tensor

    def __init__(self, graphs):
        self.graphs, self.device = graphs, graphs[0].nodes.device
        sizes = torch.tensor([len(graph.nodes) for graph in graphs], device=self.device)
        starts = (sizes.cumsum(0) - sizes).tolist()
        self.nodes, self.owners = torch.cat([graph.nodes for graph in graphs]), torch.repeat_interleave(sizes)
        self.edges = torch.cat([graph.edges + start for graph, start in zip(graphs, starts, strict=True)], 1)

    @classmethod
    def random(cls, count):
        sizes = torch.randint(10, 101, (count,)).tolist()
        return cls([cls.One(torch.randn(size, 32), torch.randint(size, (2, 4 * size))) for size in sizes])

    def __len__(self):
        return len(self.graphs)

    def to(self, device):
        return Graphs([self.One(*(part.to(device) for part in graph)) for graph in self.graphs])

    def split(self, size):
        return [Graphs(self.graphs[at : at + size]) for at in range(0, len(self), size)]


class MessagePassing(nn.Module):
    def __init__(self, width=128):
        super().__init__()
        self.first, self.head = nn.Linear(32, width), nn.Linear(width, 10)
        self.messages, self.updates = (
            nn.ModuleList(nn.Linear(width, width) for _ in range(3)) for _ in range(2)
        )

    def forward(self, batch):
        h, (source, target) = self.first(batch.nodes), batch.edges
        for message, update in zip(self.messages, self.updates, strict=True):
            h = update(h).index_add(0, target, message(h).index_select(0, source), alpha=0.25).relu()
        return self.head(h.new_zeros(len(batch), h.shape[1]).index_add(0, batch.owners, h) / 50)
