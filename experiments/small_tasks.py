"""Images, texts and a language model that are small enough to train on many times with one core."""

from functools import cache
from pydoc_data.topics import topics

import torch
from torch import nn
from torch.nn import functional as F

from experiments.datasets import fashion_mnist

CONTEXT = 16
ALPHABET = ' abcdefghijklmnopqrstuvwxyz.,"()'


def losses(model, inputs, labels):
    """One loss per image or sequence."""
    logits = model(inputs)
    return (
        F.cross_entropy(logits.flatten(0, -2), labels.flatten(), reduction="none")
        .view(len(labels), -1)
        .mean(1)
    )


@cache
def images():
    """Fashion-MNIST, pooled to 14x14 and standardized."""
    (inputs, labels), test = fashion_mnist("train"), fashion_mnist("test")
    parts = {
        "train": (inputs[:10240], labels[:10240]),
        "validation": (inputs[-5000:], labels[-5000:]),
        "test": test,
    }
    mean, deviation = parts["train"][0].mean(), parts["train"][0].std()
    return {
        name: (F.avg_pool2d((x.view(-1, 1, 28, 28) - mean) / deviation, 2), y)
        for name, (x, y) in parts.items()
    }


class LanguageModel(nn.Module):
    """One causal pre-norm block over characters."""

    def __init__(self, width=32, heads=2):
        super().__init__()
        self.heads = heads
        self.embed = nn.Embedding(len(ALPHABET), width)
        self.position = nn.Parameter(torch.randn(CONTEXT, width))
        self.attend = nn.Linear(width, 3 * width, bias=False)
        self.mix = nn.Linear(width, width, bias=False)
        self.up, self.down = nn.Linear(width, 2 * width, bias=False), nn.Linear(2 * width, width, bias=False)
        self.head = nn.Linear(width, len(ALPHABET))

    def forward(self, characters):
        hidden = self.embed(characters) + self.position
        triple = self.attend(_normalized(hidden)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(*triple, is_causal=True)
        hidden = hidden + self.mix(attended.transpose(1, 2).flatten(2))
        hidden = hidden + self.down(self.up(_normalized(hidden)).relu())
        return self.head(_normalized(hidden))


def _normalized(hidden):
    return F.layer_norm(hidden, hidden.shape[-1:])


@cache
def text():
    """The prose of the Python language reference that `help()` shows, split by paragraph."""
    paragraphs = (block for name in sorted(topics) for block in topics[name].lower().split("\n\n"))
    prose = (
        " ".join("".join(filter(ALPHABET.__contains__, " ".join(p.split()))).split())
        for p in paragraphs
        if p[:1].isalpha()
    )
    distinct = list(dict.fromkeys(paragraph for paragraph in prose if len(paragraph) > 100))
    order = torch.randperm(len(distinct), generator=torch.Generator().manual_seed(0))
    codes = torch.tensor([ALPHABET.index(character) for character in " ".join(distinct[at] for at in order)])
    windows = codes.unfold(0, CONTEXT + 1, CONTEXT)
    parts = {"train": windows[:2048], "validation": windows[2100:3600], "test": windows[3650:6650]}
    return {name: (rows[:, :-1], rows[:, 1:]) for name, rows in parts.items()}
